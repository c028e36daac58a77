// What the stand-in headers need from the simulator's runtime.
#pragma once
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
struct dim3 {
  uint32_t x, y, z;
  constexpr dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};

namespace simulator {

constexpr int kMaxLanes = 64;

struct Launch {
  dim3 grid, block;
  int lanes;
  size_t dynamic_shared_bytes, shared_limit_bytes;
  char *static_shared_begin, *static_shared_end;
  void (*thread)(const void* closure);
  const void* closure;
};
void launch(const Launch&);
int processors();

// CUDA and HIP share these codes. The message of the last failure stays until the next one.
enum Error { kSuccess = 0, kInvalidValue = 1, kInvalidConfiguration = 9, kLaunchFailure = 719 };
int take_error();
const char* error_message();
// Records an error. Inside a kernel it also abandons the launch, and does not return.
[[gnu::format(printf, 2, 3)]] void fail(Error, const char* format, ...);

struct Position {
  dim3 thread, block, block_size, grid_size;
  int lane;
};
[[gnu::const]] const Position& position();
[[gnu::const]] void* dynamic_shared();

// Waits for the block's live threads. Returns how many of them voted, and how many were live.
struct Votes {
  int yes, total;
};
[[clang::convergent]] Votes barrier(bool vote);

// AMD: waits for the wave, and shows each lane what the others brought. Absent lanes bring zeros.
struct Exchange {
  uint64_t active;
  alignas(16) unsigned char lanes[kMaxLanes][64];
};
constexpr int kEveryLane = -1;
[[clang::convergent]] const Exchange& exchange(const void* value, size_t bytes, int source_lane);

// Lane l holds A[l % 16][depth * (l / 16) + i] and B[depth * (l / 16) + i][l % 16] for i < depth,
// and C[4 * (l / 16) + i][l % 16] for i < 4.
struct Fragments {
  float a[8], b[8];
};
[[clang::convergent]] void multiply_tile(const Fragments&, int depth, float* c);

// Memory with red zones, which kernels may not touch.
void* allocate(size_t bytes, size_t alignment = 256);
void release(void*);
// Where kernels reach this byte of the simulator's memory; null for any other memory.
void* device_address(const void* pointer);

struct Float8 {
  int mantissa_bits;
  bool fnuz;
};
float decode(Float8, uint32_t byte);
uint32_t encode(Float8, float);  // rounds to nearest even and, like the chips, does not saturate

}  // namespace simulator
#pragma GCC visibility pop

// What the stand-in CUDA headers need from the simulator's runtime. Addresses of 32 bits are shared ones.
#pragma once
#include "../simulator.h"

#pragma GCC visibility push(default)
namespace simulator {

// The dynamic shared memory that a kernel may ask for.
size_t& shared_limit(const void* kernel);

enum class Half { f16, bf16 };
[[gnu::const]] float widen(Half, uint16_t bits);
[[gnu::const]] uint16_t narrow(Half, double);  // rounds to nearest even

// shared.cpp
[[gnu::const]] uint32_t shared_address(const void* pointer);
void fence_proxy_async();

// warps.cpp. A lane that takes no part gives a shuffle junk.
void sync_warp(uint32_t mask);
uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane);
uint32_t reduce(uint32_t mask, uint32_t value, uint32_t (*join)(uint32_t, uint32_t));
void mma_m16n8k16(Half, float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);
void ldmatrix(uint32_t* matrices, int count, bool transposes, uint32_t row);
void stmatrix(uint32_t* matrices, int count, bool transposes, uint32_t row);
uint32_t movmatrix(uint32_t pair);

// barriers.cpp
void named_barrier(uint32_t barrier, uint32_t threads, bool waits);
void setmaxnreg(int registers, bool rises);
void mbarrier_init(uint32_t barrier, uint32_t arrivals);
void mbarrier_arrive(uint32_t barrier, uint32_t arrivals);
void mbarrier_expect_tx(uint32_t barrier, uint32_t bytes);
void mbarrier_wait(uint32_t barrier, uint32_t parity);

// copies.cpp
void cp_async(uint32_t target, const void* source, uint32_t bytes, uint32_t source_bytes);
void cp_async_commit_group();
void cp_async_wait_group(size_t pending);
void cp_async_mbarrier_arrive_noinc(uint32_t barrier);

struct TensorMap {
  uint32_t mark;  // set once it has passed the driver's checks
  uint16_t rank, element_bytes, swizzle_bytes, box[5];
  const char* address;
  uint64_t sizes[5], strides[5];
};
// Returns whether the driver would take it. `steps` are the driver's element strides.
bool encode_tensor_map(TensorMap*, int element_bytes, uint32_t rank, const void* address, const uint64_t* sizes,
                       const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int swizzle_bytes);
void tma_load(uint32_t target, const TensorMap*, int rank, const int32_t* corner, uint32_t barrier);

// wgmma.cpp
struct Wgmma {
  Half type;
  int n;
  bool accumulates, transposes_a, transposes_b, a_is_in_registers;
  uint64_t a_descriptor, b_descriptor;
  bool operator==(const Wgmma&) const = default;
};
// The registers behind `d` are in use until the wait that retires the product.
void wgmma(const Wgmma&, float* const* d, const uint32_t (&a)[4]);
void wgmma_fence();
void wgmma_commit_group();
void wgmma_wait_group(size_t pending);

}  // namespace simulator
#pragma GCC visibility pop

// What any kernel may use on NVIDIA: lane exchanges, dependent launch and conversions.
#pragma once
#include <cuda_runtime.h>

#include "common/context.h"
#include "common/format.h"

#define JITKV_DEVICE __device__ __forceinline__
#define JITKV_HOST_DEVICE __host__ __device__ __forceinline__
#define JITKV_KERNEL(threads) __global__ __launch_bounds__(threads)
#define JITKV_UNROLL _Pragma("unroll")
// Lets a kernel index its arguments where they lie, with no copy to local memory.
#define JITKV_GRID_CONSTANT const __grid_constant__

namespace jitkv {

constexpr int kWarpSize = 32;

// Every lane of the warp must reach these.
JITKV_DEVICE uint32_t shuffle_xor(uint32_t x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
JITKV_DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
JITKV_DEVICE uint32_t shuffle(uint32_t x, int lane) { return __shfl_sync(~0u, x, lane); }
JITKV_DEVICE float shuffle(float x, int lane) { return __shfl_sync(~0u, x, lane); }
JITKV_DEVICE uint64_t ballot(bool vote) { return __ballot_sync(~0u, vote); }
JITKV_DEVICE int lowest_lane(uint64_t votes) { return __ffs(uint32_t(votes)) - 1; }
JITKV_DEVICE int count_bits(uint64_t bits) { return __popcll(bits); }
JITKV_DEVICE void sync_warp() { __syncwarp(); }

// Dependent launch. No global access may come before the wait, and ptxas hoists loads that it
// knows to be read-only: kernels use neither `const __restrict__` nor __ldg.
JITKV_DEVICE void wait_for_previous_kernel() {
#if JITKV_SM >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, with the arithmetic behind `address`, which is not null, done while waiting: ptxas
// would otherwise put the wait first. The predicate is always true, but it cannot know.
JITKV_DEVICE void wait_for_previous_kernel(uintptr_t address) {
#if JITKV_SM >= 90
  asm volatile("{.reg .pred p; setp.ne.u64 p, %0, 0; @p griddepcontrol.wait;}" ::"l"(address) : "memory");
#endif
}

// The same, with a JITKV_GRID_CONSTANT argument read while waiting, or each of its lines would miss
// the constant caches at its first use. Fixed and indexed reads have a cache each; threadIdx.y is
// 0.
template <class Argument>
JITKV_DEVICE void wait_for_previous_kernel(const void* address, const Argument& argument) {
  constexpr int kWords = sizeof(Argument) / 4, kLineWords = 16;
  const uint32_t* const words = reinterpret_cast<const uint32_t*>(&argument);
  uint32_t any = 0;
  JITKV_UNROLL
  for (int line = 0; line < kWords + kLineWords - 1; line += kLineWords) {
    const int word = line < kWords ? line : kWords - 1;
    any |= words[word + threadIdx.y] | words[word];
  }
  wait_for_previous_kernel(uintptr_t(address) | any);
}

// Safe before the wait: it returns nothing, and the L2 cache is where all writes meet.
JITKV_DEVICE void prefetch(char* address) {
#if JITKV_SM >= 90
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Here release_next_kernel() already keeps loads from moving towards their use.
JITKV_DEVICE void issue_loads() {}

JITKV_DEVICE void release_next_kernel() {
#if JITKV_SM >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <>
struct Hardware<Format::kFloat16> {
  static constexpr bool kConverts = true;
  static JITKV_DEVICE uint32_t encode(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static JITKV_DEVICE void decode(uint32_t pair, float& low, float& high) {
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(low), "=f"(high)
        : "r"(pair));
  }
};

template <>
struct Hardware<Format::kBfloat16> {
  static constexpr bool kConverts = true;
  static JITKV_DEVICE uint32_t encode(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static JITKV_DEVICE void decode(uint32_t pair, float& low, float& high) {
    low = __uint_as_float(pair << 16);
    high = __uint_as_float(pair & 0xffff0000u);
  }
};

#if JITKV_SM >= 89
#define JITKV_FP8_HARDWARE(format, type)                                                   \
  template <>                                                                              \
  struct Hardware<format> {                                                                \
    static constexpr bool kConverts = true;                                                \
    static JITKV_DEVICE uint32_t encode(float low, float high) {                           \
      uint16_t pair;                                                                       \
      asm("cvt.rn.satfinite." type ".f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low)); \
      return pair;                                                                         \
    }                                                                                      \
    static JITKV_DEVICE void decode(uint32_t pair, float& low, float& high) {              \
      uint32_t halves;                                                                     \
      asm("cvt.rn.f16x2." type " %0, %1;" : "=r"(halves) : "h"(uint16_t(pair)));           \
      Hardware<Format::kFloat16>::decode(halves, low, high);                               \
    }                                                                                      \
  }
JITKV_FP8_HARDWARE(Format::kE4m3fn, "e4m3x2");
JITKV_FP8_HARDWARE(Format::kE5m2, "e5m2x2");
#endif

}  // namespace jitkv

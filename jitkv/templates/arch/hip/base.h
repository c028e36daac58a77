// What any kernel may use on AMD: lane exchanges, dependent launch and conversions.
#pragma once
#include <hip/hip_runtime.h>

#include "common/context.h"
#include "common/format.h"

#define JITKV_DEVICE __device__ __forceinline__
#define JITKV_HOST_DEVICE __host__ __device__ __forceinline__
#define JITKV_KERNEL(threads) __global__ __launch_bounds__(threads)
#define JITKV_UNROLL _Pragma("unroll")
#define JITKV_GRID_CONSTANT const

namespace jitkv {

constexpr int kWarpSize = 64;

// Every lane of the warp must reach these.
JITKV_DEVICE uint32_t shuffle_xor(uint32_t x, int mask) { return __shfl_xor(x, mask); }
JITKV_DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor(x, mask); }
// From a fixed lane, this instruction tells the compiler that the result is uniform.
JITKV_DEVICE uint32_t shuffle(uint32_t x, int lane) {
  return __builtin_constant_p(lane) ? __builtin_amdgcn_readlane(x, lane) : __shfl(x, lane);
}
JITKV_DEVICE float shuffle(float x, int lane) { return __shfl(x, lane); }
JITKV_DEVICE uint64_t ballot(bool vote) { return __ballot(vote); }
JITKV_DEVICE int lowest_lane(uint64_t votes) { return __builtin_ctzll(votes); }
JITKV_DEVICE int count_bits(uint64_t bits) { return __builtin_popcountll(bits); }
JITKV_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// There is no dependent launch: a kernel starts when the one before it has ended.
JITKV_DEVICE void wait_for_previous_kernel(uintptr_t = 0) {}
template <class Argument>
JITKV_DEVICE void wait_for_previous_kernel(const void*, const Argument&) {}
JITKV_DEVICE void prefetch(char*) {}
JITKV_DEVICE void release_next_kernel() {}

// The loads before this start here. The compiler would otherwise move them towards their use.
JITKV_DEVICE void issue_loads() {
  asm volatile("" ::: "memory");
  __builtin_amdgcn_sched_barrier(0);
}

template <>
struct Hardware<Format::kFloat16> {
  static constexpr bool kConverts = true;
  static JITKV_DEVICE uint32_t encode(float low, float high) { return bits(low) | bits(high) << 16; }
  static JITKV_DEVICE void decode(uint32_t pair, float& low, float& high) {
    low = value(pair);
    high = value(pair >> 16);
  }

 private:
  // The chip keeps a NaN's payload; the other back ends do not.
  static JITKV_DEVICE uint32_t bits(float x) {
    return x != x ? 0x7fff : __builtin_bit_cast(uint16_t, static_cast<_Float16>(x));
  }
  static JITKV_DEVICE float value(uint16_t bits) {
    const float x = __builtin_bit_cast(_Float16, bits);
    return x != x ? __builtin_bit_cast(float, 0x7fffffff) : x;
  }
};

#if defined(__gfx942__) || defined(__gfx950__)
#if defined(__gfx942__)
constexpr Format kChipE4m3 = Format::kE4m3fnuz;
#else
constexpr Format kChipE4m3 = Format::kE4m3fn;
#endif

// The conversions do not saturate, and a min or max instruction would drop a NaN.
template <Format F>
JITKV_DEVICE float saturate(float x) {
  return x > kLargest<F> ? kLargest<F> : x < -kLargest<F> ? -kLargest<F> : x;
}

template <>
struct Hardware<kChipE4m3> {
  static constexpr bool kConverts = true;
  static JITKV_DEVICE uint32_t encode(float low, float high) {
    return 0xffff & __builtin_amdgcn_cvt_pk_fp8_f32(saturate<kChipE4m3>(low), saturate<kChipE4m3>(high), 0, false);
  }
  static JITKV_DEVICE void decode(uint32_t pair, float& low, float& high) {
    const auto both = __builtin_amdgcn_cvt_pk_f32_fp8(pair, false);
    low = both[0];
    high = both[1];
  }
};
#endif

#if defined(__gfx950__)
template <>
struct Hardware<Format::kE5m2> {
  static constexpr bool kConverts = true;
  static JITKV_DEVICE uint32_t encode(float low, float high) {
    const uint32_t pair =
        __builtin_amdgcn_cvt_pk_bf8_f32(saturate<Format::kE5m2>(low), saturate<Format::kE5m2>(high), 0, false);
    // This format has three NaNs; 0x7f is the one that every back end writes.
    return (pair & 0xffff) | (low != low ? 0x7f : 0) | (high != high ? 0x7f00 : 0);
  }
  static JITKV_DEVICE void decode(uint32_t pair, float& low, float& high) {
    const auto both = __builtin_amdgcn_cvt_pk_f32_bf8(pair, false);
    low = both[0];
    high = both[1];
  }
};
#endif

}  // namespace jitkv

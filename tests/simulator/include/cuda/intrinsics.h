// The device functions that only CUDA has.
#pragma once
#include "../device.h"
#include "sm90.h"

#define __grid_constant__
constexpr int warpSize = 32;

inline size_t __cvta_generic_to_shared(const void* pointer) { return simulator::shared_address(pointer); }
inline void __syncwarp(unsigned mask = ~0u) { simulator::sync_warp(mask); }
inline void __trap() { simulator::fail(simulator::kLaunchFailure, "a trap"); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a shuffle moves 4 or 8 bytes");
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = simulator::shuffle(mask, bits, (simulator::position().lane & -width) + (lane & (width - 1)));
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
  const int self = simulator::position().lane, lane = self ^ (bits & 31);
  return __shfl_sync(mask, value, lane > (self | (width - 1)) ? self : lane);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const int self = simulator::position().lane, lane = self - int(delta & 31);
  return __shfl_sync(mask, value, lane < (self & -width) ? self : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const int self = simulator::position().lane, lane = self + int(delta & 31);
  return __shfl_sync(mask, value, lane > (self | (width - 1)) ? self : lane);
}

#define SIMULATED_REDUCTION(name, joined)                                                             \
  template <class T>                                                                                  \
  T __reduce_##name##_sync(unsigned mask, T value) {                                                  \
    return simulator::reduce(mask, value, [](uint32_t a, uint32_t b) -> uint32_t { return joined; }); \
  }
SIMULATED_REDUCTION(add, a + b)
SIMULATED_REDUCTION(or, a | b)
SIMULATED_REDUCTION(and, a& b)
SIMULATED_REDUCTION(min, min(T(a), T(b)))
SIMULATED_REDUCTION(max, max(T(a), T(b)))

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return __reduce_or_sync(mask, unsigned(vote != 0) << simulator::position().lane);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

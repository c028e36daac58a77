// The unnormalised Hadamard transform of Sylvester's order, on values that a group of lanes holds.
//
// It is one round of butterflies, (a, b) -> (a + b, a - b), for each bit of a dim's index within its
// block. Any order of the rounds is right, but a write must go from the lowest bit up, or its
// rounding would differ from the other back ends'.
#pragma once
#include "common/gpu.h"

namespace jitkv {

// The round for a bit that sets x[k] and x[k + distance] apart. `distance` must be a constant after
// unrolling.
template <int N>
JITKV_DEVICE void butterflies_in_lane(float (&x)[N], int distance) {
  JITKV_UNROLL
  for (int k = 0; k < N; ++k) {
    if (k & distance || k + distance >= N) continue;
    const float a = x[k], b = x[k + distance];
    x[k] = a + b, x[k + distance] = a - b;
  }
}

// The round for a bit that sets two lanes `distance` apart. Every lane of the warp must come here.
template <int N>
JITKV_DEVICE void butterflies_over_lanes(float (&x)[N], int distance) {
  const float sign = threadIdx.x & distance ? -1.f : 1.f;
  JITKV_UNROLL
  for (int k = 0; k < N; ++k) x[k] = fmaf(sign, x[k], shuffle_xor(x[k], distance));
}

// All rounds, for blocks of kBlock dims. A row lies in kLanes lanes, kStride apart, which take turns
// of kVector dims: x[k] of the group's lane l is dim (k / kVector * kLanes + l) * kVector + k % kVector.
// Values past the row's last block mix only with each other.
template <int kBlock, int kVector, int kLanes, int kStride = 1, int N>
JITKV_DEVICE void hadamard(float (&x)[N]) {
  static_assert(!(kBlock & (kBlock - 1)) && !(kVector & (kVector - 1)) && !(kLanes & (kLanes - 1)),
                "a dim's bits must split between the lanes and the values");
  static_assert(kLanes * kStride <= kWarpSize, "the lanes must lie in one warp");
  JITKV_UNROLL
  for (int bit = 1; bit < kBlock; bit *= 2) {
    if (bit < kVector) butterflies_in_lane(x, bit);
    else if (bit < kVector * kLanes) butterflies_over_lanes(x, bit / kVector * kStride);
    else butterflies_in_lane(x, bit / kLanes);
  }
}

}  // namespace jitkv

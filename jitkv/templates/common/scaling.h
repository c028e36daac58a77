// How scales are computed and applied.
#pragma once
#include "common/pack.h"

namespace jitkv {

// Scaling in ops/sides.py: where a side's scale comes from.
enum class Scaling { kNone, kGiven, kPerToken, kPerPage, kPerTile };

JITKV_DEVICE float finite_max(float amax, float x) {
  const float magnitude = fabsf(x);
  return magnitude > amax && magnitude < bits_float(kInfinityBits) ? magnitude : amax;
}

template <int N>
JITKV_DEVICE float finite_max(float amax, const Floats<N>& x) {
  JITKV_UNROLL
  for (int i = 0; i < N; ++i) amax = finite_max(amax, x[i]);
  return amax;
}

JITKV_DEVICE float computed_scale(float amax, float scale_max) {
  return greater(amax / scale_max, 1e-12f);
}

// The next power of two.
JITKV_DEVICE float tile_scale(float amax) {
  const float exact = greater(amax / kLargest<Format::kE4m3fn>, 1e-4f);
  return bits_float((float_bits(exact) + 0x7fffff) & kInfinityBits);
}

struct Divisor {
  float value, reciprocal;
  JITKV_DEVICE Divisor(float value) : value(value), reciprocal(1.f / value) {}
};

// x / scale, as IEEE division gives it wherever an 8-bit format can tell the difference.
// A GPU's own division branches once per element, which serialises them. From a correctly rounded
// reciprocal, one correction makes a quotient faithful and a second makes it exact (Markstein).
template <int N>
JITKV_DEVICE Floats<N> divide(Floats<N> x, Divisor scale) {
  if (scale.value > 0x1p-45f && scale.value < 0x1p45f) {  // so that no remainder underflows
    JITKV_UNROLL
    for (int i = 0; i < N; ++i) {
      const float rough = x[i] * scale.reciprocal;
      const float faithful = fmaf(-fmaf(rough, scale.value, -x[i]), scale.reciprocal, rough);
      const float exact = fmaf(-fmaf(faithful, scale.value, -x[i]), scale.reciprocal, faithful);
      x[i] = fabsf(rough) < 0x1p20f ? exact : rough;  // the corrections turn infinity into NaN
    }
  } else {
    JITKV_UNROLL
    for (int i = 0; i < N; ++i) x[i] /= scale.value;
  }
  return x;
}

template <int N>
JITKV_DEVICE Floats<N> multiply(Floats<N> x, float scale) {
  JITKV_UNROLL
  for (int i = 0; i < N; ++i) x[i] *= scale;
  return x;
}

}  // namespace jitkv

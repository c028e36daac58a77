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

// Divides as IEEE division does, wherever an 8-bit format can tell the difference. A GPU's own
// division branches once per element, which serialises them. From a correctly rounded reciprocal,
// one correction makes a quotient faithful and a second makes it exact (Markstein).
class Divisor {
 public:
  JITKV_DEVICE Divisor(float scale) {
    // Both sides are shifted to where no remainder underflows, and the divisor made positive.
    const float size = fabsf(scale);
    shift_ = copysignf(size < 0x1p-45f ? 0x1p90f : size > 0x1p45f ? 0x1p-90f : 1.f, scale);
    divisor_ = scale * shift_;
    reciprocal_ = 1.f / divisor_;
    // The corrections would turn an infinity on either side into NaN.
    correct_below_ = reciprocal_ > 0 ? 0x1p20f : 0;
  }

  JITKV_DEVICE float quotient(float x) const {
    x *= shift_;
    const float rough = x * reciprocal_;
    return fabsf(rough) < correct_below_ ? corrected(corrected(rough, x), x) : rough;
  }

 private:
  JITKV_DEVICE float corrected(float guess, float x) const {
    return fmaf(-fmaf(guess, divisor_, -x), reciprocal_, guess);  // these signs keep a zero's
  }

  float shift_, divisor_, reciprocal_, correct_below_;
};

template <int N>
JITKV_DEVICE Floats<N> divide(Floats<N> x, Divisor scale) {
  JITKV_UNROLL
  for (int i = 0; i < N; ++i) x[i] = scale.quotient(x[i]);
  return x;
}

template <int N>
JITKV_DEVICE Floats<N> multiply(Floats<N> x, float scale) {
  JITKV_UNROLL
  for (int i = 0; i < N; ++i) x[i] *= scale;
  return x;
}

}  // namespace jitkv

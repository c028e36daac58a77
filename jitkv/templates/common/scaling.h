// How scales are computed and applied.
#pragma once
#include "common/pack.h"

namespace jitkv {

// Scaling in ops/arguments/kv.py: where an operand's scale comes from.
enum class Scaling { kNone, kGiven, kPerToken, kPerPage, kPerBlock };
// ScaleRule there: how a token's scale follows from its largest magnitude.
enum class ScaleRule { kPlain, kIndexer, kIndexerPowerOfTwo, kIndexerExponents };

// x * 0 + x turns an infinity into a NaN, which fmaxf drops.
JITKV_DEVICE float finite_max(float amax, float x) { return fmaxf(amax, fabsf(x * 0.f + x)); }

template <int N>
JITKV_DEVICE float finite_max(float amax, const Floats<N>& x) {
  JITKV_UNROLL
  for (int i = 0; i < N; ++i) amax = finite_max(amax, x[i]);
  return amax;
}

// A GPU's own division branches once per element, which serialises them. With a correctly rounded
// reciprocal, one correction by the remainder gives IEEE's quotient (Brisebarre, Muller and Raina,
// 2004) while nothing overflows or underflows.

// For a divisor of 1e-12 or more and quotients that stay finite, as with a computed scale.
class BoundedDivisor {
 public:
  JITKV_DEVICE BoundedDivisor(float divisor) : divisor_(divisor), reciprocal_(1.f / divisor) {}

  JITKV_DEVICE float quotient(float x) const {
    const float rough = x * reciprocal_;
    // An infinite x makes the remainder NaN, which fminf drops. These signs keep a zero's.
    return fmaf(-fminf(fmaf(rough, divisor_, -x), 0x1p127f), reciprocal_, rough);
  }

 private:
  float divisor_, reciprocal_;
};

// For any divisor. It is exact wherever an 8-bit format can tell the difference.
class Divisor {
 public:
  JITKV_DEVICE Divisor(float scale) {
    // Both sides are shifted to where no remainder underflows, and the divisor made positive.
    const float size = fabsf(scale);
    shift_ = copysignf(size < 0x1p-45f ? 0x1p90f : size > 0x1p45f ? 0x1p-90f : 1.f, scale);
    divisor_ = scale * shift_;
    reciprocal_ = 1.f / divisor_;
    // The correction would turn an infinity on either side into NaN.
    correct_below_ = reciprocal_ > 0 ? 0x1p20f : 0;
  }

  JITKV_DEVICE float quotient(float x) const {
    x *= shift_;
    const float rough = x * reciprocal_;
    const float exact = fmaf(-fmaf(rough, divisor_, -x), reciprocal_, rough);
    return fabsf(rough) < correct_below_ ? exact : rough;
  }

 private:
  float shift_, divisor_, reciprocal_, correct_below_;
};

// The CPU's division is as fast as any.
struct PlainDivisor {
  float divisor;
  JITKV_DEVICE float quotient(float x) const { return x / divisor; }
};

JITKV_DEVICE float ceil_to_power_of_two(float x) { return bits_float((float_bits(x) + 0x7fffff) & kInfinityBits); }

template <ScaleRule kRule = ScaleRule::kPlain>
JITKV_DEVICE float computed_scale(float amax, auto scale_max) {
  if constexpr (kRule == ScaleRule::kPlain) return greater(scale_max.quotient(amax), 1e-12f);
  const float scale = scale_max.quotient(greater(amax, 1e-4f));
  return kRule == ScaleRule::kIndexer ? scale : ceil_to_power_of_two(scale);
}

// The 4 bytes that stand for a computed scale: itself, or its exponent four times.
template <ScaleRule kRule>
JITKV_DEVICE float as_stored(float scale) {
  return kRule == ScaleRule::kIndexerExponents ? bits_float((float_bits(scale) >> 23) * 0x01010101) : scale;
}

template <int N, class By>
JITKV_DEVICE Floats<N> divide(Floats<N> x, By scale) {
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

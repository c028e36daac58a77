// The chips' narrow floats. Those of 8 bits come from the definition of each format and by search: slow, and unlike the
// bit tricks of the kernels under test.
#include <math.h>

#include "runtime.h"

namespace simulator {
namespace {

// The value of a 7-bit magnitude, were no code reserved.
double magnitude(Float8 format, uint32_t code) {
  const int bias = (1 << (6 - format.mantissa_bits)) - !format.fnuz, one = 1 << format.mantissa_bits;
  const int exponent = code / one, mantissa = code % one;
  return ldexp(exponent ? one + mantissa : mantissa, (exponent ? exponent : 1) - bias - format.mantissa_bits);
}

bool has_infinity(Float8 format) { return !format.fnuz && format.mantissa_bits == 2; }
uint32_t largest(Float8 format) { return format.fnuz ? 0x7f : has_infinity(format) ? 0x7b : 0x7e; }

}  // namespace

float decode(Float8 format, uint32_t byte) {
  const uint32_t code = byte & 0x7f;
  if (format.fnuz && byte == 0x80) return NAN;
  const float value = code <= largest(format)                ? magnitude(format, code)
                      : has_infinity(format) && code == 0x7c ? INFINITY
                                                             : NAN;
  return byte & 0x80 ? -value : value;
}

uint32_t encode(Float8 format, float value) {
  if (isnan(value)) return format.fnuz ? 0x80 : 0x7f;
  const double size = fabs(value);
  uint32_t below = 0, above = largest(format) + 1;
  while (above - below > 1) {
    const uint32_t middle = (below + above) / 2;
    (magnitude(format, middle) <= size ? below : above) = middle;
  }
  const double halfway = (magnitude(format, below) + magnitude(format, above)) / 2;
  const uint32_t code = size > halfway || (size == halfway && below % 2) ? above : below;
  // One past the largest code is NaN or infinity in every format; fnuz has no negative zero.
  return code | (signbit(value) && (code || !format.fnuz) ? 0x80 : 0);
}

const float* values_of(Half type) {
  static const auto* const tables = [] {
    auto* const values = new float[2][1 << 16];
    for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
      values[int(Half::f16)][bits] = __builtin_bit_cast(_Float16, uint16_t(bits));
      values[int(Half::bf16)][bits] = __builtin_bit_cast(float, bits << 16);
    }
    return values;
  }();
  return tables[int(type)];
}

float widen(Half type, uint16_t bits) { return values_of(type)[bits]; }

uint16_t narrow(Half type, double value) {
  if (isnan(value)) return 0x7fff;
  // Rounding to an odd float first keeps the second rounding right.
  const float near = value;
  uint32_t bits = __builtin_bit_cast(uint32_t, near);
  if (near != value) bits = (bits - (fabs(near) > fabs(value))) | 1;
  const float odd = __builtin_bit_cast(float, bits);
  return type == Half::f16 ? __builtin_bit_cast(uint16_t, _Float16(odd)) : __builtin_bit_cast(uint16_t, __bf16(odd));
}

}  // namespace simulator

// clang calls this for a cast to __bf16, and libgcc has it only from version 13.
extern "C" [[gnu::visibility("default")]] __bf16 __truncsfbf2(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  const uint16_t rounded = isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_bit_cast(__bf16, rounded);
}

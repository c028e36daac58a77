// Exact conversions between float and each format, in software: round to nearest even.
#pragma once
#include "common/math.h"

namespace jitkv {

template <Format F>
constexpr int kMantissaBits = F == Format::kFloat16 ? 10
                              : F == Format::kE5m2  ? 2
                                                    : 3;

template <Format F>
constexpr int kExponentBias = F == Format::kE4m3fn     ? 7
                              : F == Format::kE4m3fnuz ? 8
                                                       : 15;

constexpr uint32_t kInfinityBits = 0x7f800000, kNanBits = 0x7fffffff;

// The exponent and mantissa fields nearest to a float's magnitude, with no upper bound.
template <Format F>
JITKV_DEVICE uint32_t round_magnitude(uint32_t magnitude) {
  constexpr int kShift = 23 - kMantissaBits<F>;
  constexpr uint32_t kRebias = (127 - kExponentBias<F>) << 23;
  // Adding this float leaves a subnormal's rounded mantissa in the lowest bits.
  constexpr uint32_t kAligner = kRebias + ((kShift + 1) << 23);
  const uint32_t subnormal = float_bits(bits_float(magnitude) + bits_float(kAligner)) - kAligner;
  const uint32_t bias_to_even = (1u << (kShift - 1)) - 1 + (magnitude >> kShift & 1);
  const uint32_t normal = (magnitude - kRebias + bias_to_even) >> kShift;
  return magnitude < kRebias + (1 << 23) ? subnormal : normal;
}

// 8-bit formats saturate; 16-bit ones overflow to infinity.
template <Format F>
JITKV_DEVICE uint32_t encode(float x) {
  const uint32_t bits = float_bits(x), magnitude = bits & 0x7fffffff;
  const bool is_nan = magnitude > kInfinityBits;
  if constexpr (F == Format::kFloat32) {
    return bits;
  } else if constexpr (F == Format::kBfloat16) {
    return is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  } else if constexpr (F == Format::kFloat16) {
    return is_nan ? 0x7fff : lesser(round_magnitude<F>(magnitude), 0x7c00) | (bits >> 16 & 0x8000);
  } else if constexpr (F == Format::kInt8) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the lowest bits.
    return is_nan ? 0 : float_bits(lesser(greater(x, -127.f), 127.f) + 12582912.f) & 0xff;
  } else {
    const uint32_t code = round_magnitude<F>(lesser(magnitude, float_bits(kLargest<F>)));
    const uint32_t sign = bits >> 24 & 0x80;
    if constexpr (F == Format::kE4m3fnuz) return is_nan ? 0x80 : code == 0 ? 0 : code | sign;
    else return is_nan ? 0x7f : code | sign;
  }
}

template <Format F>
JITKV_DEVICE float decode(uint32_t bits) {
  if constexpr (F == Format::kFloat32) {
    return bits_float(bits);
  } else if constexpr (F == Format::kBfloat16) {
    return bits_float(bits << 16);
  } else if constexpr (F == Format::kInt8) {
    return static_cast<int8_t>(bits);
  } else if constexpr (F == Format::kUint4) {
    return static_cast<int>(bits & 15);
  } else if constexpr (F == Format::kE2m1) {
    const uint32_t code = bits & 7, magnitude = code < 2 ? code * float_bits(0.5f) : (code << 22) + float_bits(0.5f);
    return bits_float(magnitude | bits >> 3 << 31);
  } else if constexpr (F == Format::kE5m2) {
    return decode<Format::kFloat16>(bits << 8);
  } else {
    constexpr int kSignBit = 8 * kBytes<F> - 1;
    constexpr uint32_t kRebias = (127 - kExponentBias<F>) << 23, kSmallestNormal = kRebias + (1 << 23);
    const uint32_t code = bits & ((1 << kSignBit) - 1), fields = code << (23 - kMantissaBits<F>);
    // No float subnormal is made on the way: the caller may have set flush-to-zero.
    const float subnormal = bits_float(kSmallestNormal + fields) - bits_float(kSmallestNormal);
    uint32_t magnitude = fields < (1 << 23) ? float_bits(subnormal) : fields + kRebias;
    if constexpr (F == Format::kFloat16) magnitude = code == 0x7c00 ? kInfinityBits : magnitude;
    const bool is_nan = F == Format::kFloat16 ? code > 0x7c00 : F == Format::kE4m3fn ? code == 0x7f : bits == 0x80;
    return bits_float(is_nan ? kNanBits : magnitude | bits >> kSignBit << 31);
  }
}

template <Format F>
JITKV_DEVICE float load_float(char* address) {
  return decode<F>(at<Bits<F>>(address));
}

template <Format F>
JITKV_DEVICE void store_float(char* address, float x) {
  at<Bits<F>>(address) = encode<F>(x);
}

}  // namespace jitkv

// Prepares a query for keys of another format.
#pragma once
#include "common/gpu.h"

namespace jitkv {

// A row of bf16 pairs, held by four lanes kLaneStride apart, becomes fp16 after a shift of its largest
// value to 2^14: exact down to 2^-31 of that value. Returns what undoes the shift.
template <int kLaneStride, int kWords>
JITKV_DEVICE float shift_to_fp16(uint32_t (&words)[kWords]) {
  const auto low = [&](int w) { return bits_float(words[w] << 16); };
  const auto high = [&](int w) { return bits_float(words[w] & 0xffff0000u); };
  float largest = 0x1p-100f;
  JITKV_UNROLL
  for (int w = 0; w < kWords; ++w) largest = fmaxf(largest, fmaxf(fabsf(low(w)), fabsf(high(w))));
  const uint32_t exponent = float_bits(max_over_lanes<4, kLaneStride>(largest)) >> 23;
  const float shift = bits_float((254 + 14 - exponent) << 23);
  JITKV_UNROLL
  for (int w = 0; w < kWords; ++w) words[w] = Hardware<Format::kFloat16>::encode(low(w) * shift, high(w) * shift);
  return bits_float((exponent - 14) << 23);
}

}  // namespace jitkv

// Prepares a query for keys of another format.
#pragma once
#include "attention/softmax.h"
#include "common/hadamard.h"

namespace jitkv {

template <class T, Format kTo>
constexpr bool kConvertsQuery = kTo != T::Query::format || CodecOf<typename T::Key>::kIsInt4;

// A row, which four lanes kLaneStride apart hold, takes the format kTo. For fp16 its largest value is shifted to
// 2^14, which keeps bf16 exact down to 2^-31 of that value. Returns what undoes the shift.
template <Format kTo, int kLaneStride, int kWords>
JITKV_DEVICE float narrow_query(const float (&x)[2 * kWords], uint32_t (&words)[kWords]) {
  float shift = 1.f, undo = 1.f;
  if constexpr (kTo == Format::kFloat16) {
    const float largest = fmaxf(max_of<2 * kWords>([&](int i) { return fabsf(x[i]); }), 0x1p-100f);
    const uint32_t exponent = float_bits(max_over_lanes<4, kLaneStride>(largest)) >> 23;
    shift = bits_float((254 + 14 - exponent) << 23), undo = bits_float((exponent - 14) << 23);
  }
  JITKV_UNROLL
  for (int w = 0; w < kWords; ++w)
    words[w] = to_pack<kTo>(Floats<2>{{x[2 * w] * shift, x[2 * w + 1] * shift}}).words[0];
  return undo;
}

// The same for a row of pairs in turns of kVector dims, which also takes the keys' rotation.
template <class T, Format kTo, int kVector, int kLaneStride, int kWords>
JITKV_DEVICE float convert_query(uint32_t (&words)[kWords]) {
  float x[2 * kWords];
  JITKV_UNROLL
  for (int w = 0; w < kWords; ++w) {
    const Floats<2> pair = to_floats(Pack<T::Query::format, 2>{{words[w]}});
    x[2 * w] = pair[0], x[2 * w + 1] = pair[1];
  }
  if constexpr (CodecOf<typename T::Key>::kIsInt4) hadamard<hadamard_order(T::kKeyDims), kVector, 4, kLaneStride>(x);
  return narrow_query<kTo, kLaneStride>(x, words);
}

}  // namespace jitkv

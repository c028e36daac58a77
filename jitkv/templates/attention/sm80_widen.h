// How codes of 8 and 4 bits become the 16-bit operands of NVIDIA's matrix instructions.
#pragma once
#include "arch/cuda/mma.h"
#include "attention/params.h"

namespace jitkv {

// The four E2M1 codes in one half of a word, as e4m3 bytes: a table gives each one's magnitude.
template <int kHalf>
JITKV_DEVICE uint32_t e2m1_to_e4m3(uint32_t codes) {
  const uint32_t magnitudes = prmt(0x3c383000, 0x4c484440, (codes & 0x77777777) >> 16 * kHalf);
  return magnitudes | (prmt(codes << 4, codes, kHalf ? 0xfbea : 0xd9c8) & 0x80808080);
}

// A 4-bit code at bit kShift of an fp16 is a subnormal. This gives (code - zero) * kInt4Unit, for
// two codes and what int4_offsets() made of their zero points.
constexpr float kInt4Unit = 0x1p-9f;
template <int kShift = 0>
JITKV_DEVICE uint32_t int4_to_f16x2(uint32_t codes, uint32_t offsets) {
  return fma_x2<Format::kFloat16>(codes & 0x000f000f << kShift, kShift ? 0x68006800 : 0x78007800, offsets);
}

JITKV_DEVICE uint32_t int4_offsets(uint32_t first_word, uint32_t second_word) {
  return mul_x2<Format::kFloat16>(prmt(first_word, second_word, 0x5410), 0x98009800);
}

// Two 8-bit codes' values, each multiplied by its scale, in format kTo.
template <Format kTo>
JITKV_DEVICE uint32_t scale_f16x2(uint32_t exact, float low_scale, float high_scale) {
  float low, high;
  Hardware<Format::kFloat16>::decode(exact, low, high);
  return Hardware<kTo>::encode(low * low_scale, high * high_scale);
}

// N neighbouring dims of one key. `scale` is the key's 4-byte scale, or for nvfp4 the dims' e4m3 one.
// With kScaled the result is the values themselves. Without, it is exact, and lacks the key's scale.
template <Format F, Format kTo, bool kScaled, int N>
JITKV_DEVICE Pack<kTo, N> widen(const uint32_t* codes, uint32_t scale) {
  Pack<kTo, N> pack;
  JITKV_UNROLL
  for (int w = 0; w < N * kElementBits<F> / 32; ++w) {
    const uint32_t word = codes[w];
    uint32_t* const pairs = pack.words + w * 16 / kElementBits<F>;
    if constexpr (F == Format::kUint4) {
      static_assert(kTo == (kScaled ? Format::kBfloat16 : Format::kFloat16), "a step has the range of bf16");
      // Under the exponent of 128, a code is its own mantissa. Most of the zero point leaves exactly.
      const Int4Scale row{scale};
      const float whole = rintf(fminf(fmaxf(row.zero(), 0.f), 15.f)), rest = (whole - row.zero()) * row.step();
      const auto both = [](float x) { return Hardware<kTo>::encode(x, x); };
      JITKV_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t pair = prmt(word, word >> 4, 0x4400 + 0x1111 * i);
        pairs[i] = kScaled ? fma_x2<kTo>(add_x2<kTo>(and_or(pair, 0x000f000f, 0x43004300), both(-128 - whole)),
                                         prmt(scale, 0, 0x3232), both(rest))
                           : int4_to_f16x2(pair, int4_offsets(scale, scale));
      }
    } else if constexpr (F == Format::kE2m1) {
      static_assert(kTo == Format::kFloat16 && !kScaled, "fp16 holds a code times its scale exactly");
      const uint32_t scales = cvt_f16x4<Format::kE4m3fn>(scale * 0x101).x;
      const uint2 low = cvt_f16x4<Format::kE4m3fn>(e2m1_to_e4m3<0>(word));
      const uint2 high = cvt_f16x4<Format::kE4m3fn>(e2m1_to_e4m3<1>(word));
      pairs[0] = mul_x2<kTo>(low.x, scales), pairs[1] = mul_x2<kTo>(low.y, scales);
      pairs[2] = mul_x2<kTo>(high.x, scales), pairs[3] = mul_x2<kTo>(high.y, scales);
    } else if constexpr (kBytes<F> == 1) {
      const uint2 exact = cvt_f16x4<F>(word);
      pairs[0] = kScaled ? scale_f16x2<kTo>(exact.x, bits_float(scale), bits_float(scale)) : exact.x;
      pairs[1] = kScaled ? scale_f16x2<kTo>(exact.y, bits_float(scale), bits_float(scale)) : exact.y;
    } else {
      pairs[0] = word;
    }
  }
  return pack;
}

}  // namespace jitkv

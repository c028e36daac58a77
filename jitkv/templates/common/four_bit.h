// How values become 4-bit codes and their scales, rounding for rounding as in docs/numerics.md.
// Products that a compiler could fuse into a sum are exact or spelled fmaf, so all targets agree.
#pragma once
#include "common/codec.h"

namespace jitkv {

// For a rotated row whose values go from `low` to `high`.
class Int4Encoder {
 public:
  JITKV_DEVICE Int4Encoder(float low, float high)
      : is_finite_((fabsf(low) < bits_float(kInfinityBits)) & (fabsf(high) < bits_float(kInfinityBits))) {
    // The floor keeps the zero point under 1024, where fp16 is within a quarter of a step. With the
    // step's own rounding that still leaves every code from 0 to 15, so none needs clamping.
    const float least = fmaxf(fmaxf(high, -low) * 0.001f, 0x1p-126f);
    const float step = fmaxf(fmaf(high, 0.5f, low * -0.5f) * (2.f / 15), least);
    scale_.word = to_pack<Format::kBfloat16>(Floats<2>{{0, step}}).words[0];
    inverse_ = 1.f / scale_.step();
    // The end nearer to 0 comes back exactly. An error common to all dims would add up in dim 0.
    const bool from_low = fabsf(low) <= fabsf(high);
    const float zero = fmaf(from_low ? -low : -high, inverse_, from_low ? 0.f : 15.f);
    scale_.word |= to_pack<Format::kFloat16>(Floats<2>{{zero, 0}}).words[0];
    bias_ = scale_.zero() + 128.5f;
  }

  // A row that is not finite gets a step of NaN, and codes of 0.
  JITKV_DEVICE Int4Scale scale() const { return is_finite_ ? scale_ : Int4Scale{0x7fff0000}; }
  JITKV_DEVICE uint32_t code(float y) const { return is_finite_ ? biased(y) >> 16 & 15 : 0; }

  template <int N>
  JITKV_DEVICE Pack<Format::kUint4, N> codes(const float* y) const {
    Pack<Format::kUint4, N> pack;
    if constexpr (N % 8) {
      JITKV_UNROLL
      for (int i = 0; i < N; ++i) pack.fill(i, code(y[i]));
    } else {
      // A byte permute and a multiply-add for two codes. What the exponents add is known.
      JITKV_UNROLL
      for (int w = 0; w < N / 8; ++w, y += 8) {
        uint32_t word = -(0x43004300u * 0x1111);
        JITKV_UNROLL
        for (int i = 0; i < 4; ++i) word += (biased(y[i]) >> 16 | (biased(y[i + 4]) & 0xffff0000u)) << 4 * i;
        pack.words[w] = is_finite_ ? word : 0;
      }
    }
    return pack;
  }

 private:
  // The bits of 128 + code + a fraction, whose high half is 0x4300 + code.
  JITKV_DEVICE uint32_t biased(float y) const { return float_bits(fmaf(y, inverse_, bias_)); }

  bool is_finite_;
  Int4Scale scale_;
  float inverse_, bias_;
};

// For a block whose largest magnitude is `amax`, in a tensor with this factor.
class Nvfp4Encoder {
 public:
  JITKV_DEVICE Nvfp4Encoder(float amax, float factor) {
    // No check on the host can see a bad factor, so it must not read back as zeros.
    const float wanted = factor > 0 ? amax / (6 * factor) : bits_float(kNanBits);
    scale_ = to_pack<Format::kE4m3fn>(Floats<2>{{wanted, 0}});
    const float scale = to_floats(scale_)[0];
    inverse_ = scale > 0 ? 1.f / (scale * factor) : 0;
  }

  JITKV_DEVICE uint8_t scale() const { return scale_.get(0); }
  JITKV_DEVICE uint32_t code(float x) const { return (magnitude(scaled(x)) & 7) | (float_bits(scaled(x)) >> 28 & 8); }

  template <int N>
  JITKV_DEVICE Pack<Format::kE2m1, N> codes(const float* x) const {
    static_assert(N == kNvfp4Block, "the codes are those of one block");
    Pack<Format::kE2m1, N> pack;
    JITKV_UNROLL
    for (int w = 0; w < N / 8; ++w, x += 8) {
      uint32_t magnitudes = -(float_bits(kRounder) * 0x11111111), signs = 0;
      JITKV_UNROLL
      for (int i = 7; i >= 0; --i) {
        magnitudes += magnitude(scaled(x[i])) << 4 * i;
        signs = signs << 4 | float_bits(scaled(x[i])) >> 28;
      }
      pack.words[w] = magnitudes | (signs & 0x88888888);
    }
    return pack;
  }

 private:
  // Adding this rounds to an integer, ties to even, and leaves it in the lowest bits.
  static constexpr float kRounder = 0x1p23f;

  JITKV_DEVICE float scaled(float x) const {
    x *= inverse_;
    return x == x ? x : 0;
  }

  // The bits of kRounder + the index into 0, 0.5, 1, 1.5, 2, 3, 4, 6: the lowest of four lines.
  static JITKV_DEVICE uint32_t magnitude(float x) {
    const float size = fabsf(x);
    const int32_t fine = float_bits(size * 2 + kRounder), middle = float_bits(size + (kRounder + 2));
    const int32_t coarse = float_bits(size * 0.5f + (kRounder + 4)), last = float_bits(kRounder + 7);
    return lesser(lesser(lesser(fine, middle), coarse), last);
  }

  Pack<Format::kE4m3fn, 2> scale_;
  float inverse_;
};

}  // namespace jitkv

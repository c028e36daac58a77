// How a cache's rows hold their values: the C++ side of CacheFormat in jitkv/formats.py.
#pragma once
#include "common/address.h"
#include "common/scaling.h"

namespace jitkv {

// The 4 bytes that go with an int4 row, where other formats have an fp32 scale. The row holds
// y = H x / B, for the Hadamard matrix H of order B, and y is about step * (code - zero).
struct Int4Scale {
  uint32_t word;

  JITKV_DEVICE float step() const { return bits_float(word & 0xffff0000u); }
  JITKV_DEVICE float zero() const { return to_floats(Pack<Format::kFloat16, 2>{{word}})[0]; }
};

// B: the largest power of two that divides the head size.
JITKV_HOST_DEVICE constexpr int hadamard_order(int head_dim) { return head_dim & -head_dim; }

// An nvfp4 row has an e4m3 scale for this many codes.
constexpr int kNvfp4Block = 16;

// A row is codes of one element format. With block scales it also holds, from byte `scale_offset`
// on, an fp32 power of two for each `scale_block` codes.
//
// `given` is the operand's Scale (ops/arguments/scales.py). For int4 that has an Int4Scale for each
// token. For nvfp4 it is the tensor's factor, and `given.blocks` is a cache of the e4m3 scales.
template <class Cache>
struct Codec {
  static constexpr Format kElement = Cache::format;
  static constexpr bool kIsQuantized = kBytes<kElement> == 1;
  static constexpr bool kIsInt4 = kElement == Format::kUint4, kIsNvfp4 = kElement == Format::kE2m1;
  static constexpr int kScaleBlock = Cache::scale_block;
  static constexpr bool kHasBlockScales = kScaleBlock > 0;

  static JITKV_DEVICE char* scale_in_row(char* row, uint32_t block) {
    return row + Cache::scale_offset + block * sizeof(float);
  }

  static JITKV_DEVICE char* scale_address(const Cache& cache, Place place, uint32_t head, uint32_t dim) {
    return scale_in_row(cache_address(cache, place, head), dim / greater(kScaleBlock, 1));
  }

  // Of the 4-byte scale that goes with a row's dims from `dim` on.
  static JITKV_DEVICE char* row_scale_address(const Cache& cache, const auto& given, Place place, uint32_t head,
                                              uint32_t dim) {
    return kHasBlockScales ? scale_address(cache, place, head, dim) : jitkv::scale_address(given, place, head);
  }

  // What the codes from `dim` to the end of its block are multiplied by.
  static JITKV_DEVICE float scale_of(const Cache& cache, const auto& given, Place place, uint32_t head, uint32_t dim) {
    return kHasBlockScales ? at<float>(scale_address(cache, place, head, dim)) : load_scale(given, place, head);
  }

  static JITKV_DEVICE Int4Scale int4_scale(const auto& given, Place place, uint32_t head) {
    return at<Int4Scale>(jitkv::scale_address(given, place, head));
  }

  static JITKV_DEVICE char* nvfp4_scale_address(const auto& given, Place place, uint32_t head, uint32_t dim) {
    return cache_address(given.blocks, place, head, dim / kNvfp4Block);
  }

  // What all of a row's values from read() are multiplied by.
  static JITKV_DEVICE float row_scale(const auto& given, Place place, uint32_t head) {
    if constexpr (kIsInt4) return int4_scale(given, place, head).step();
    else return load_scale(given, place, head);
  }

  // What a 4-bit code stands for, before the row's scale. An int4 value is still rotated.
  static JITKV_DEVICE float value_of(float code, const auto& given, Place place, uint32_t head, uint32_t dim) {
    if constexpr (kIsInt4) return code - int4_scale(given, place, head).zero();
    else return code * load_float<Format::kE4m3fn>(nvfp4_scale_address(given, place, head, dim));
  }

  // One value, before the row's scale.
  static JITKV_DEVICE float read(const Cache& cache, const auto& given, Place place, uint32_t head, uint32_t dim) {
    char* const address = cache_address(cache, place, head, dim);
    if constexpr (kIsFourBit<kElement>) {
      return value_of(decode<kElement>(at<uint8_t>(address) >> dim % 2 * 4 & 15), given, place, head, dim);
    } else {
      const float value = load_float<kElement>(address);
      return kHasBlockScales ? value * at<float>(scale_address(cache, place, head, dim)) : value;
    }
  }

  // A value that was read, on its way into format F. The error of 4 bits can carry a value near F's
  // largest past it, where it should not become infinite.
  template <Format F>
  static JITKV_DEVICE float fit(float x) {
    if constexpr (kIsFourBit<kElement>) return fabsf(x) > kLargest<F> ? copysignf(kLargest<F>, x) : x;
    else return x;
  }

  // The scale that a write gives to values of magnitude up to `amax`.
  template <ScaleRule kRule = ScaleRule::kPlain>
  static JITKV_DEVICE float scale_for(float amax, auto scale_max) {
    if (!kHasBlockScales) return computed_scale<kRule>(amax, scale_max);
    return ceil_to_power_of_two(greater(scale_max.quotient(amax), 1e-4f));
  }
};

}  // namespace jitkv

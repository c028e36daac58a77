// How a cache's rows hold their values: the C++ side of CacheFormat in jitkv/formats.py.
#pragma once
#include "common/address.h"
#include "common/scaling.h"

namespace jitkv {

// A row is codes of one element format. With block scales it also holds, from byte `scale_offset`
// on, an fp32 power of two for each `scale_block` codes.
template <class Cache>
struct Codec {
  static constexpr Format kElement = Cache::format;
  static constexpr bool kIsQuantized = kBytes<kElement> == 1;
  static constexpr int kScaleBlock = Cache::scale_block;
  static constexpr bool kHasBlockScales = kScaleBlock > 0;

  static JITKV_DEVICE char* scale_in_row(char* row, uint32_t block) {
    return row + Cache::scale_offset + block * sizeof(float);
  }

  static JITKV_DEVICE char* scale_address(const Cache& cache, Place place, uint32_t head, uint32_t dim) {
    return scale_in_row(cache_address(cache, place, head), dim / greater(kScaleBlock, 1));
  }

  // What the codes from `dim` to the end of its block are multiplied by.
  static JITKV_DEVICE float scale_of(const Cache& cache, const auto& given, Place place, uint32_t head, uint32_t dim) {
    return kHasBlockScales ? at<float>(scale_address(cache, place, head, dim)) : load_scale(given, place, head);
  }

  // One value, before any scale that lies outside the row.
  static JITKV_DEVICE float read(const Cache& cache, Place place, uint32_t head, uint32_t dim) {
    const float value = load_float<kElement>(cache_address(cache, place, head, dim));
    return kHasBlockScales ? value * at<float>(scale_address(cache, place, head, dim)) : value;
  }

  // The scale that a write gives to values of magnitude up to `amax`.
  static JITKV_DEVICE float scale_for(float amax, auto scale_max) {
    if (!kHasBlockScales) return computed_scale(amax, scale_max);
    const float least = greater(scale_max.quotient(amax), 1e-4f);
    return bits_float((float_bits(least) + 0x7fffff) & kInfinityBits);
  }
};

}  // namespace jitkv

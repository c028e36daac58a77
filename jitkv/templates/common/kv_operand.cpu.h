// Moves rows of K or V between its rows and its cache. See ops/arguments/kv.py.
#pragma once
#include "common/codec.h"

namespace jitkv {

// Calls visit(dim, address) for each element of a cached row, without a division for each.
template <class Cache, class Visit>
JITKV_DEVICE void for_each_cached(const Cache& cache, Place place, uint32_t head, int64_t begin, int64_t end,
                                  Visit visit) {
  char* const row = cache_address(cache, place, head);
  const bool is_split = cache.dim.inner > 1;
  const int64_t stride = is_split ? cache.dim.inner_stride : cache.dim.stride;
  const int64_t run = is_split ? cache.dim.inner : end, run_stride = cache.dim.stride;
  int64_t index = is_split ? begin / run : 0;
  for (int64_t dim = begin, stop; dim < end; dim = stop, ++index) {
    stop = lesser((index + 1) * run, end);
    char* const start = row + index * run_stride + (dim - index * run) * stride;
    if (stride == kBytes<Cache::format>) {  // spelled out so that it vectorises
      for (int64_t i = 0; i < stop - dim; ++i) visit(dim + i, start + i * kBytes<Cache::format>);
    } else {
      for (int64_t i = 0; i < stop - dim; ++i) visit(dim + i, start + i * stride);
    }
  }
}

// Calls visit(begin, end, scale) for each run of a cached row's dims that has one scale.
template <class Operand, class Visit>
JITKV_DEVICE void for_each_scale(const Operand& kv, Place place, uint32_t head, Visit visit) {
  using RowCodec = Codec<decltype(Operand::cache)>;
  const int64_t step = RowCodec::kHasBlockScales ? RowCodec::kScaleBlock : kv.head_dim;
  for (int64_t dim = 0; dim < kv.head_dim; dim += step)
    visit(dim, dim + step, RowCodec::scale_of(kv.cache, kv.scale, place, head, dim));
}

template <class Operand>
bool is_plain_copy(const Operand& kv) {
  constexpr Format kFormat = decltype(Operand::cache)::format;
  return decltype(Operand::rows)::format == kFormat && kv.rows.dim_stride == kBytes<kFormat> &&
         kv.cache.dim.inner == 1 && kv.cache.dim.stride == kBytes<kFormat>;
}

// Writes elements [begin, end) of the row at `source`, whose elements lie `stride` bytes apart.
template <class Operand>
void write_elements(const Operand& kv, char* source, int64_t stride, Place place, uint32_t head, int64_t begin,
                    int64_t end, float scale) {
  constexpr Format kFrom = decltype(Operand::rows)::format, kTo = decltype(Operand::cache)::format;
  for_each_cached(kv.cache, place, head, begin, end, [=](int64_t dim, char* target) {
    char* const element = source + dim * stride;
    if constexpr (kFrom == kTo) at<Bits<kTo>>(target) = at<Bits<kFrom>>(element);
    else if constexpr (Operand::scaling == Scaling::kNone) store_float<kTo>(target, load_float<kFrom>(element));
    else store_float<kTo>(target, load_float<kFrom>(element) / scale);
  });
}

template <class Rows>
float row_amax(const Rows& rows, int64_t token, uint32_t head, int64_t begin, int64_t end) {
  // Magnitudes order as their bits do, and integers vectorise where fmaxf does not.
  int32_t amax = 0;
  for (int64_t dim = begin; dim < end; ++dim) {
    const float x = load_float<Rows::format>(row_address(rows, token, head, dim));
    const int32_t magnitude = float_bits(fabsf(x));
    amax = greater(amax, magnitude < int32_t(kInfinityBits) ? magnitude : 0);
  }
  return bits_float(amax);
}

bool is_skipped(const auto& slots, int64_t slot) { return slot < 0 || slot == slots.pad; }

// Comes before any write, so that a bad call changes nothing.
Status check_slots(const auto& slots, int64_t tokens, Context& context) {
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t slot = load_index(slots, token);
    if (!is_skipped(slots, slot) && slot >= slots.limit) return context.fail(Fault::kSlot, slot);
  }
  return Status::kOk;
}

}  // namespace jitkv

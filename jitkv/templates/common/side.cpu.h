// Moves rows of one side (K or V) between its rows and its cache. See ops/sides.py.
#pragma once
#include "common/address.h"
#include "common/scaling.h"

namespace jitkv {

// Calls visit(dim, address) for each element of a cached row, without a division for each.
template <class Cache, class Visit>
JITKV_DEVICE void for_each_cached(const Cache& cache, Place place, uint32_t head, int64_t begin,
                                  int64_t end, Visit visit) {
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

template <class Side>
bool is_plain_copy(const Side& side) {
  constexpr Format kFormat = decltype(Side::cache)::format;
  return decltype(Side::rows)::format == kFormat && side.rows.dim_stride == kBytes<kFormat> &&
         side.cache.dim.inner == 1 && side.cache.dim.stride == kBytes<kFormat>;
}

// Writes elements [begin, end) of the row at `source`, whose elements lie `stride` bytes apart.
template <class Side>
void write_elements(const Side& side, char* source, int64_t stride, Place place, uint32_t head,
                    int64_t begin, int64_t end, float scale) {
  constexpr Format kFrom = decltype(Side::rows)::format, kTo = decltype(Side::cache)::format;
  for_each_cached(side.cache, place, head, begin, end, [=](int64_t dim, char* target) {
    char* const element = source + dim * stride;
    if constexpr (kFrom == kTo) at<Bits<kTo>>(target) = at<Bits<kFrom>>(element);
    else if constexpr (Side::scaling == Scaling::kNone)
      store_float<kTo>(target, load_float<kFrom>(element));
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

template <class Slots>
bool is_skipped(const Slots& slots, int64_t slot) { return slot < 0 || slot == slots.pad; }

// Comes before any write, so that a bad call changes nothing.
template <class Slots>
Status check_slots(const Slots& slots, int64_t tokens, Context& context) {
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t slot = load_index(slots, token);
    if (!is_skipped(slots, slot) && slot >= slots.limit) return context.fail(Fault::kSlot, slot);
  }
  return Status::kOk;
}

}  // namespace jitkv

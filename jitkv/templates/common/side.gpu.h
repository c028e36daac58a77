// Moves vectors of one side (K or V) between its rows and its cache. See ops/sides.py.
#pragma once
#include "common/gpu.h"
#include "common/scaling.h"

namespace jitkv {

template <class Side>
using RowPack = Pack<decltype(Side::rows)::format, Side::vector>;

template <class Side>
using CachePack = Pack<decltype(Side::cache)::format, Side::vector>;

template <int N, class Rows>
JITKV_DEVICE Pack<Rows::format, N> load_row(const Rows& rows, int64_t token, uint32_t head,
                                            uint32_t dim) {
  char* const start = row_address(rows, token, head, dim);
  return Pack<Rows::format, N>::template load<Rows::access>(
      [&](int i) { return start + i * rows.dim_stride; });
}

template <int N, class Rows>
JITKV_DEVICE void store_row(const Rows& rows, int64_t token, uint32_t head, uint32_t dim,
                            const Pack<Rows::format, N>& pack) {
  char* const start = row_address(rows, token, head, dim);
  pack.template store<Rows::access>([&](int i) { return start + i * rows.dim_stride; });
}

template <int N, class Cache>
JITKV_DEVICE Pack<Cache::format, N> load_cached(const Cache& cache, Place place, uint32_t head,
                                                uint32_t dim) {
  char* const row = cache_address(cache, place, head);
  return Pack<Cache::format, N>::template load<Cache::access>(
      [&](int i) { return row + axis_offset(cache.dim, dim + i); });
}

template <int N, class Cache>
JITKV_DEVICE void store_cached(const Cache& cache, Place place, uint32_t head, uint32_t dim,
                               const Pack<Cache::format, N>& pack) {
  char* const row = cache_address(cache, place, head);
  pack.template store<Cache::access>([&](int i) { return row + axis_offset(cache.dim, dim + i); });
}

template <class Side>
using DivisorOf = std::conditional_t<Side::scaling == Scaling::kGiven, Divisor, BoundedDivisor>;

// Into the cache's format: a bit copy, a cast, or a division by the scale and a cast.
template <class Side>
JITKV_DEVICE CachePack<Side> to_cache(const RowPack<Side>& pack, DivisorOf<Side> scale) {
  constexpr Format kFormat = decltype(Side::cache)::format;
  if constexpr (decltype(Side::rows)::format == kFormat) return pack;
  else if constexpr (Side::scaling == Scaling::kNone) return to_pack<kFormat>(to_floats(pack));
  else return to_pack<kFormat>(divide(to_floats(pack), scale));
}

// A thread's share of a flat grid. Neighbouring threads take `token_lanes` tokens, then the
// `lanes` parts of a row, then the heads.
struct RowThread {
  int64_t token;
  uint32_t head, lane;

  // Where the thread's vector number `step` begins.
  template <class Params>
  JITKV_DEVICE uint32_t dim(const Params& p, int step, int vector) const {
    return (step * uint32_t(p.lanes) + lane) * vector;
  }
};

template <class Params>
JITKV_DEVICE RowThread row_thread(const Params& p, int64_t first_token) {
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t token_lanes = p.token_lanes, lanes = p.lanes, heads = p.heads;
  const uint32_t part = index / token_lanes, row = part / lanes;
  return {first_token + (row / heads * token_lanes + index % token_lanes), row % heads, part % lanes};
}

template <class Slots>
JITKV_DEVICE bool is_writable(const Slots& slots, int64_t slot) {
  return (slot != slots.pad) & in_range(slot, slots.limit);
}

template <class Slots>
JITKV_DEVICE void report_if_past_end(const Slots& slots, int64_t slot, FaultSink sink) {
  if (slot >= slots.limit && slot != slots.pad) report(sink, Fault::kSlot, slot);
}

// A small launch gets small blocks, which spread it over more multiprocessors.
inline int spread_block(int64_t threads, int largest, int smallest = kWaveSize) {
  constexpr int64_t kBlocksToFillAGpu = 128;
  int block = largest;
  while (block > smallest && threads < block * kBlocksToFillAGpu) block /= 2;
  return block;
}

}  // namespace jitkv

// Moves vectors of K or V between its rows and its cache. See ops/arguments/kv.py.
#pragma once
#include "common/codec.h"
#include "common/gpu.h"

namespace jitkv {

template <class Operand>
using RowPack = Pack<decltype(Operand::rows)::format, Operand::vector>;

template <class Operand>
using CachePack = Pack<decltype(Operand::cache)::format, Operand::vector>;

template <int N, class Rows>
JITKV_DEVICE Pack<Rows::format, N> load_row(const Rows& rows, int64_t token, uint32_t head, uint32_t dim) {
  char* const start = row_address(rows, token, head, dim);
  return Pack<Rows::format, N>::template load<Rows::access>([&](int i) { return start + i * rows.dim_stride; });
}

template <int N, class Rows>
JITKV_DEVICE void store_row(const Rows& rows, int64_t token, uint32_t head, uint32_t dim,
                            const Pack<Rows::format, N>& pack) {
  char* const start = row_address(rows, token, head, dim);
  pack.template store<Rows::access>([&](int i) { return start + i * rows.dim_stride; });
}

template <int N, class Cache>
JITKV_DEVICE Pack<Cache::format, N> load_cached(const Cache& cache, Place place, uint32_t head, uint32_t dim) {
  char* const row = cache_address(cache, place, head);
  return Pack<Cache::format, N>::template load<Cache::access>([&](int i) { return row + dim_offset(cache, dim + i); });
}

template <int N, class Cache>
JITKV_DEVICE void store_cached(const Cache& cache, Place place, uint32_t head, uint32_t dim,
                               const Pack<Cache::format, N>& pack) {
  char* const row = cache_address(cache, place, head);
  pack.template store<Cache::access>([&](int i) { return row + dim_offset(cache, dim + i); });
}

template <class Operand>
using DivisorOf = std::conditional_t<Operand::scaling == Scaling::kGiven, Divisor, BoundedDivisor>;

// Into the cache's format: a bit copy, a cast, or a division by the scale and a cast.
template <class Operand>
JITKV_DEVICE CachePack<Operand> to_cache(const RowPack<Operand>& pack, DivisorOf<Operand> scale) {
  constexpr Format kFormat = decltype(Operand::cache)::format;
  if constexpr (decltype(Operand::rows)::format == kFormat) return pack;
  else if constexpr (Operand::scaling == Scaling::kNone) return to_pack<kFormat>(to_floats(pack));
  else return to_pack<kFormat>(divide(to_floats(pack), scale));
}

// A thread's share of a flat grid. Neighbouring threads take `token_lanes` tokens, then the
// `lanes` parts of a row, then the heads.
struct RowThread {
  int64_t token;
  uint32_t head, lane;

  // Where the thread's vector number `step` begins.
  JITKV_DEVICE uint32_t dim(const auto& p, int step, int vector) const {
    return (step * uint32_t(p.lanes) + lane) * vector;
  }
};

JITKV_DEVICE RowThread row_thread(const auto& p, int64_t first_token) {
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t token_lanes = p.token_lanes, lanes = p.lanes, heads = p.heads;
  const uint32_t part = index / token_lanes, row = part / lanes;
  return {first_token + (row / heads * token_lanes + index % token_lanes), row % heads, part % lanes};
}

JITKV_DEVICE bool is_writable(const auto& slots, int64_t slot) {
  return (slot != slots.pad) & in_range(slot, slots.limit);
}

JITKV_DEVICE void report_if_past_end(const auto& slots, int64_t slot, FaultSink errors) {
  if (slot >= slots.limit && slot != slots.pad) report(errors, Fault::kSlot, slot);
}

// A small launch gets small blocks, which spread it over more multiprocessors.
inline int spread_block(int64_t threads, int largest, int smallest = kWarpSize) {
  constexpr int64_t kBlocksToFillAGpu = 128;
  int block = largest;
  while (block > smallest && threads < block * kBlocksToFillAGpu) block /= 2;
  return block;
}

}  // namespace jitkv

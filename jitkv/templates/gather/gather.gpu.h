// gather. The grid runs over the output's rows, so one long request fills the GPU.
#pragma once
#include "common/hadamard.h"
#include "common/kv_operand.gpu.h"

namespace jitkv {

constexpr int kBlockThreads = 128;

template <class Params, class Operand>
struct OperandReader {
  static constexpr int kVector = Operand::vector, kSteps = Operand::steps;
  CachePack<Operand> packs[kSteps];
  float scales[kSteps] = {};

  JITKV_DEVICE void load(const Params& p, const Operand& kv, RowThread me, Place place) {
    if constexpr (Operand::present) {
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t dim = me.dim(p, step, kVector);
        if (dim >= kv.head_dim) continue;
        packs[step] = load_cached<kVector>(kv.cache, place, me.head, dim);
        scales[step] = Codec<decltype(kv.cache)>::scale_of(kv.cache, kv.scale, place, me.head, dim);
      }
    }
  }

  JITKV_DEVICE void store(const Params& p, const Operand& kv, RowThread me) {
    if constexpr (Operand::present) {
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t dim = me.dim(p, step, kVector);
        if (dim < kv.head_dim) store_row(kv.rows, me.token, me.head, dim, converted(step));
      }
    }
  }

  JITKV_DEVICE RowPack<Operand> converted(int step) {
    constexpr Format kFormat = decltype(Operand::rows)::format;
    if constexpr (decltype(Operand::cache)::format == kFormat) return packs[step];
    else if constexpr (Operand::scaling == Scaling::kNone) return to_pack<kFormat>(to_floats(packs[step]));
    else return to_pack<kFormat>(multiply(to_floats(packs[step]), scales[step]));
  }
};

template <class Params, class Operand>
struct FourBitReader {
  using RowCodec = Codec<decltype(Operand::cache)>;
  static constexpr int kVector = Operand::vector, kSteps = Operand::steps;
  float values[kSteps * kVector] = {}, scale = 0;

  JITKV_DEVICE void load(const Params& p, const Operand& kv, RowThread me, Place place) {
    scale = RowCodec::row_scale(kv.scale, place, me.head);
    JITKV_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t dim = me.dim(p, step, kVector);
      if (dim >= kv.head_dim) continue;
      const auto codes = to_floats(load_cached<kVector>(kv.cache, place, me.head, dim));
      JITKV_UNROLL
      for (int i = 0; i < kVector; ++i)
        values[step * kVector + i] = RowCodec::value_of(codes[i], kv.scale, place, me.head, dim);
    }
  }

  JITKV_DEVICE void store(const Params& p, const Operand& kv, RowThread me) {
    constexpr Format kFormat = decltype(Operand::rows)::format;
    // A warp then has one token, so all of its lanes are here. The step comes last, so that no sum overflows.
    if constexpr (RowCodec::kIsInt4) hadamard<hadamard_order(Operand::head_dim), kVector, Params::lanes>(values);
    JITKV_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Floats<kVector> x;
      JITKV_UNROLL
      for (int i = 0; i < kVector; ++i) x[i] = RowCodec::template fit<kFormat>(values[step * kVector + i] * scale);
      const uint32_t dim = me.dim(p, step, kVector);
      if (dim < kv.head_dim) store_row(kv.rows, me.token, me.head, dim, to_pack<kFormat>(x));
    }
  }
};

template <class Params, class Operand>
using ReaderOf = std::conditional_t<Operand::present && kIsFourBit<decltype(Operand::cache)::format>,
                                    FourBitReader<Params, Operand>, OperandReader<Params, Operand>>;

template <class Params>
JITKV_KERNEL(kBlockThreads)
void gather_kernel(JITKV_GRID_CONSTANT Params p, FaultSink errors, int64_t first_row) {
  const RowThread me = row_thread(p, first_row);
  const bool reports = me.head + me.lane == 0;
  if constexpr (Params::may_fill_pages) {  // which other libraries read before their own wait
    wait_for_previous_kernel();
  } else {
    wait_for_previous_kernel(p.starts.address + me.token, p);
    if (p.releases_early) release_next_kernel();
  }
  if (me.token >= p.rows) return;

  // 1. The row's request, and its position there.
  const int64_t request = request_of(p.starts, p.requests, me.token);
  const int64_t start = load_index(p.starts, request), end = load_index(p.starts, request + 1);
  const int64_t position = (p.has_first ? load_index(p.first, request) : 0) + me.token - start;
  if (start < 0 || end > p.rows) {
    if (reports) report(errors, Fault::kRow, start < 0 ? start : end);
    return;
  }
  if (me.token < start || me.token >= end) return;

  // 2. Its page.
  Place place = place_of(position, p.page_size);
  if (position < 0 || place.page >= p.table.columns) {
    if (reports) report(errors, Fault::kPosition, position);
    return;
  }
  const int64_t entry = table_entry(p.table, request, place.page);
  place.page = page_of(p.table, entry);
  if (entry >= 0 && place.page >= p.pages) {
    if (reports) report(errors, Fault::kPage, place.page);
    return;
  }

  // 3. The values, or zeros where there is no page.
  ReaderOf<Params, decltype(p.key)> key;
  ReaderOf<Params, decltype(p.value)> value;
  if (entry >= 0) {
    key.load(p, p.key, me, place);
    value.load(p, p.value, me, place);
  }
  key.store(p, p.key, me);
  value.store(p, p.value, me);
}

template <class Params>
Status run_gather(const Params& p, Context& context) {
  const int block = spread_block(p.rows * p.heads * p.lanes, kBlockThreads);
  return launch_over_tokens(context, gather_kernel<Params>, p, p.rows, p.heads * p.lanes, block, p.token_lanes);
}

}  // namespace jitkv

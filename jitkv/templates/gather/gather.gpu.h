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

  // Every lane of the warp must come here. The step comes later, so that no sum overflows.
  JITKV_DEVICE void rotate_back() { hadamard<hadamard_order(Operand::head_dim), kVector, Params::lanes>(values); }

  JITKV_DEVICE void store(const Params& p, const Operand& kv, RowThread me) {
    constexpr Format kFormat = decltype(Operand::rows)::format;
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

// Calls read(place, has_page) if the thread's row is to be written.
JITKV_DEVICE void find_row(const auto& p, FaultSink errors, RowThread me, auto read) {
  const bool reports = me.head + me.lane == 0;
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
  read(place, entry >= 0);
}

template <class Params>
JITKV_KERNEL(kBlockThreads)
void gather_kernel(Params p, FaultSink errors, int64_t first_row) {
  constexpr bool kRotatesKey = Codec<decltype(p.key.cache)>::kIsInt4;
  constexpr bool kRotatesValue = decltype(p.value)::present && Codec<decltype(p.value.cache)>::kIsInt4;
  const RowThread me = row_thread(p, first_row);
  wait_for_previous_kernel();
  ReaderOf<Params, decltype(p.key)> key;
  ReaderOf<Params, decltype(p.value)> value;
  bool is_written = false;
  find_row(p, errors, me, [&](Place place, bool has_page) {
    // The readers start with zeros.
    if (has_page) {
      key.load(p, p.key, me, place);
      value.load(p, p.value, me, place);
    }
    if (!kRotatesKey) key.store(p, p.key, me);
    if (!kRotatesValue) value.store(p, p.value, me);
    is_written = true;
  });
  if constexpr (kRotatesKey) key.rotate_back();
  if constexpr (kRotatesValue) value.rotate_back();
  if (kRotatesKey && is_written) key.store(p, p.key, me);
  if (kRotatesValue && is_written) value.store(p, p.value, me);
}

template <class Params>
Status run_gather(const Params& p, Context& context) {
  const int block = spread_block(p.rows * p.heads * p.lanes, kBlockThreads);
  return launch_over_tokens(context, gather_kernel<Params>, p, p.rows, p.heads * p.lanes, block, p.token_lanes);
}

}  // namespace jitkv

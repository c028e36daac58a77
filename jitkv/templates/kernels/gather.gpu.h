// gather. The grid runs over the output's rows, so one long request fills the GPU.
#include "common/side.gpu.h"

namespace jitkv {

JITKV_PARAMS;

constexpr int kBlockThreads = 128;

template <class Side>
struct SideReader {
  static constexpr int kVector = Side::vector, kSteps = Side::steps;
  CachePack<Side> packs[kSteps];
  float scales[kSteps] = {};

  JITKV_DEVICE void load(const Params& p, const Side& side, RowThread me, Place place) {
    if constexpr (Side::present) {
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t dim = me.dim(p, step, kVector);
        if (dim >= side.width) continue;
        packs[step] = load_cached<kVector>(side.cache, place, me.head, dim);
        scales[step] = Side::scaling == Scaling::kPerTile
                           ? at<float>(tile_scale_address(side.cache, place, me.head, dim))
                           : load_scale(side.scale, place, me.head);
      }
    }
  }

  JITKV_DEVICE void store(const Params& p, const Side& side, RowThread me) {
    if constexpr (Side::present) {
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t dim = me.dim(p, step, kVector);
        if (dim < side.width) store_row(side.rows, me.token, me.head, dim, converted(step));
      }
    }
  }

  JITKV_DEVICE RowPack<Side> converted(int step) {
    constexpr Format kFormat = decltype(Side::rows)::format;
    if constexpr (decltype(Side::cache)::format == kFormat) return packs[step];
    else if constexpr (Side::scaling == Scaling::kNone) return to_pack<kFormat>(to_floats(packs[step]));
    else return to_pack<kFormat>(multiply(to_floats(packs[step]), scales[step]));
  }
};

JITKV_KERNEL(kBlockThreads) void gather_kernel(Params p, FaultSink sink, int64_t first_row) {
  const RowThread me = row_thread(p, first_row);
  const bool reports = me.head + me.lane == 0;
  wait_for_previous_kernel();
  if (me.token >= p.rows) return;

  // 1. The row's request, and its position there.
  const int64_t request = request_of(p.starts, p.requests, me.token);
  const int64_t start = load_index(p.starts, request), end = load_index(p.starts, request + 1);
  const int64_t position = (p.has_first ? load_index(p.first, request) : 0) + me.token - start;
  if (start < 0 || end > p.rows) {
    if (reports) report(sink, Fault::kRow, start < 0 ? start : end);
    return;
  }
  if (me.token < start || me.token >= end) return;

  // 2. Its page.
  Place place = place_of(position, p.page_size);
  if (position < 0 || place.page >= p.table.columns) {
    if (reports) report(sink, Fault::kPosition, position);
    return;
  }
  const int64_t entry = table_entry(p.table, request, place.page);
  place.page = page_of(p.table, entry);
  if (entry >= 0 && place.page >= p.pages) {
    if (reports) report(sink, Fault::kPage, place.page);
    return;
  }

  // 3. The values, or zeros where there is no page.
  SideReader<Params::KeyParams> key;
  SideReader<Params::ValueParams> value;
  if (entry >= 0) {
    key.load(p, p.key, me, place);
    value.load(p, p.value, me, place);
  }
  key.store(p, p.key, me);
  value.store(p, p.value, me);
}

inline Status run(const Params& p, Context& context) {
  const int block = spread_block(p.rows * p.heads * p.lanes, kBlockThreads);
  return launch_over_tokens(context, gather_kernel, p, p.rows, p.heads * p.lanes, block, p.token_lanes);
}

}  // namespace jitkv

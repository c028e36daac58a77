// Split-KV with no plan step. The key tiles of all Q tiles, laid end to end, are the work list. It
// is cut into equal ranges, and every block works out from the lengths where its own begins. The
// blocks of one range take different head tiles, so they read the same pages at about the same
// time.
//
// A Q tile is split where a range ends. If results must be invariant, its own length says where it is
// split, and each split belongs to the range that holds its middle.
#pragma once
#include "attention/combine.h"
#include "attention/decode/warps.h"
#include "common/divider.h"

namespace jitkv {

// The work list is measured in units of 2^granularity_bits key tiles, so that it fits 31 bits.
struct SplitSchedule {
  Divider ranges;
  Divider alignment;  // of a Q tile's room on the work list, so that equal requests end where ranges do
  uint32_t least_size, tile_cost, granularity_bits;
  uint32_t runs, run_slots = 1;  // of partial results, for each of a range's blocks

  SplitSchedule(const auto& p, int64_t most_ranges) : granularity_bits(p.config.granularity_bits) {
    const int64_t longest = p.longest / kTileKeys;
    const auto most_work = [&] {
      return p.tokens * ((longest >> granularity_bits) + 1 + (p.config.tile_cost >> granularity_bits));
    };
    while (most_work() > INT32_MAX - 2 * most_ranges) ++granularity_bits;
    least_size = p.config.least_range, tile_cost = p.config.tile_cost >> granularity_bits;
    // With equal lengths, a count that suits the batch makes no block start a second request.
    const int64_t requests = greater(p.requests, 1);
    const int64_t even = requests <= most_ranges ? most_ranges / requests * requests
                                                 : ceil_div(requests, ceil_div(requests, most_ranges));
    const int64_t count = lesser(even * 16 >= most_ranges * 15 ? even : most_ranges, ceil_div(most_work(), least_size));
    const bool aligns = count % requests == 0 && p.tokens <= requests * p.config.tile_queries;
    ranges = Divider::by(count), alignment = Divider::by(aligns ? count / requests : 1);
    runs = p.is_invariant ? lesser<int64_t>(2 * count, p.tokens) : 2 * count;
    if (p.is_invariant)
      run_slots = lesser<int64_t>(longest / p.config.least_fixed_split + 1, p.config.most_fixed_splits);
  }

  JITKV_DEVICE uint32_t aligned(uint32_t size) const { return alignment.ceil(size) * alignment.divisor; }
  JITKV_DEVICE uint32_t range_size(uint32_t total) const { return greater(ranges.ceil(total), least_size); }
};

template <class T>
class SplitKvScheduler {
  using P = typename T::Params;

  struct alignas(8) Cursor {
    QueryTile queries;
    uint32_t request, position;
  };

  // A request on the work list: each Q tile has `units`, and then room for what starting one costs.
  struct Extent {
    uint32_t q_tiles, tiles, units, stride;

    JITKV_DEVICE Extent(const P& p, const SplitSchedule& schedule, QueryTile request) {
      const Mask<P> mask{p, request};
      q_tiles = P::is_ragged ? ceil_div<uint32_t>(request.count, T::kTileQueries) : 1;
      tiles = greater(TileList<>(mask.keys_for(request)).count, 1);
      if (q_tiles > 1)  // they share one bound
        tiles = lesser(tiles, mask.most_keys(T::kTileQueries) / kTileKeys + 4);
      units = ((tiles - 1) >> schedule.granularity_bits) + 1;
      stride = schedule.aligned(units + schedule.tile_cost);
    }

    JITKV_DEVICE uint32_t size() const { return q_tiles * stride; }
  };

 public:
  struct SharedStorage {
    Cursor found;
    uint32_t warp_sums[T::kWarps];
  };

  struct WorkRange {
    uint32_t begin, end, size;
    Cursor at;  // the request that holds `begin`
  };

  // Every thread of the block must call this.
  static JITKV_DEVICE WorkRange find_range(const P& p, const WarpCoord<T>& me, FaultSink errors,
                                           const SplitSchedule& schedule, SharedStorage& shared) {
    const auto note = [&](Fault fault, int64_t value) {
      if (blockIdx.x == 0) report(errors, fault, value);
    };
    const uint32_t span = ceil_div<uint32_t>(p.requests, T::kThreads);
    const uint32_t first = threadIdx.x * span, last = lesser<uint32_t>(first + span, p.requests);
    Cursor cursor = {};
    uint32_t own = 0, size = 0;
#pragma unroll 1
    for (uint32_t request = first; request < last; ++request) {
      cursor = {read_request(p, request, note), request};
      own += size = Extent(p, schedule, cursor.queries).size();
    }

    uint32_t through = sum_through_lane(own, me.lane), total = 0;
    if (me.lane == kWarpSize - 1) shared.warp_sums[me.warp] = through;
    // Starts that are out of order may leave no finder.
    if (threadIdx.x == 0) shared.found.request = p.requests;
    __syncthreads();
    JITKV_UNROLL
    for (uint32_t warp = 0; warp < T::kWarps; ++warp) {
      if (warp == me.warp) through += total;
      total += shared.warp_sums[warp];
    }

    const uint32_t range_size = schedule.range_size(total);
    const uint32_t begin = blockIdx.x / T::kRangeBlocks * range_size;
    if (begin >= total) return {};
    if (through - own <= begin && begin < through) {
      cursor.position = through - size;
#pragma unroll 1
      while (cursor.position > begin && cursor.request > first) {
        cursor.queries = read_request(p, --cursor.request);
        cursor.position -= Extent(p, schedule, cursor.queries).size();
      }
      shared.found = cursor;
    }
    __syncthreads();
    return {begin, lesser(begin + range_size, total), range_size, shared.found};
  }

  // Calls attend(split, split_tiles, slot, publish) for each split of the range. publish() notes the
  // split as pending. It is slow: call it at a time when the warp would wait. combine() frees the block's slots.
  static JITKV_DEVICE void for_each_split(const P& p, const SplitSchedule& schedule, WorkRange range,
                                          PendingTiles& pending, auto attend, auto combine) {
    Cursor& at = range.at;
    while (at.position < range.end && at.request < uint32_t(p.requests)) {
      const Extent extent(reloaded(p), reloaded(schedule), at.queries);
      uint32_t q_tile =
          extent.q_tiles > 1 && range.begin > at.position ? (range.begin - at.position) / extent.stride : 0;
      for (; q_tile < extent.q_tiles; ++q_tile) {
        const uint32_t start = at.position + q_tile * extent.stride;
        if (start >= range.end) break;
        const uint32_t from = greater(range.begin, start) - start, to = lesser(range.end - start, extent.units);
        if (from >= to) continue;
        const KvSplit part = {int(at.request),
                              at.queries,
                              at.queries.part(q_tile * T::kTileQueries, T::kTileQueries),
                              int(from << schedule.granularity_bits),
                              int(to << schedule.granularity_bits),
                              from == 0 && to == extent.units};
        if constexpr (P::is_invariant) {
          if (attend_fixed_splits(p, schedule, part, start / range.size, extent.tiles, pending, attend)) combine();
        } else {
          attend(part, 0, 2 * blockIdx.x + (from == 0), [&] {
            if (part.is_whole || threadIdx.x) return;
            const uint32_t before = ceil_div(from, range.size), first = blockIdx.x - before * T::kRangeBlocks;
            const uint32_t splits = before + 1 + ceil_div(extent.units - to, range.size);
            pending.add(describe(p, part, first, 2 * first, splits, before, before + 1));
          });
        }
      }
      at.position += extent.size();
      if (++at.request < uint32_t(p.requests) && at.position < range.end)
        at.queries = read_request(reloaded(p), at.request);
    }
  }

  // A block's first slot is for the tile that it continues, and its second for the one that it begins.
  static JITKV_DEVICE uint32_t slot_of(const SplitTile& tile, uint32_t split) {
    return tile.first_slot + (P::is_invariant ? split : split ? 2 * T::kRangeBlocks * split : 1);
  }

 private:
  // The splits that belong to `part`. With few tokens, each has a run of slots. Otherwise each range has two:
  // for the Q tile that starts in it and goes on, and for those that it has whole. Returns true for one of those.
  static JITKV_DEVICE bool attend_fixed_splits(const P& p, const SplitSchedule& schedule, KvSplit part,
                                               uint32_t first_range, uint32_t tiles, PendingTiles& pending,
                                               auto attend) {
    constexpr uint32_t kUnit = T::Config::fixed_split_unit;
    const uint32_t size = greater<uint32_t>(ceil_div<uint32_t>(tiles, kUnit * T::Config::most_fixed_splits) * kUnit,
                                            p.config.least_fixed_split);
    const uint32_t splits = ceil_div(tiles, size), from = (part.from + size / 2) / size;
    const uint32_t to = part.to >= tiles ? splits : (part.to + size / 2) / size,
                   first = first_range * T::kRangeBlocks + blockIdx.x % T::kRangeBlocks;
    const uint32_t run = schedule.runs == p.tokens ? part.queries.first_row
                         : to - from == splits     ? blockIdx.x / T::kRangeBlocks * 2
                                                   : 2 * first_range + 1;
    const uint32_t first_slot = (run * T::kRangeBlocks + blockIdx.x % T::kRangeBlocks) * schedule.run_slots;
#pragma unroll 1
    for (uint32_t split = from, next; split < to; split = next) {
      next = T::Config::streams_splits ? to : split + 1;
      part.from = split * size, part.to = next * size, part.is_whole = splits == 1;
      attend(part, size, first_slot + split, [] {});
    }
    if (from >= to || splits == 1) return false;
    if (threadIdx.x == 0) pending.add(describe(p, part, first, first_slot, splits, from, to));
    return to - from == splits;
  }

  static JITKV_DEVICE SplitTile describe(const P& p, const KvSplit& part, uint32_t first_block, uint32_t first_slot,
                                         uint32_t splits, uint32_t from, uint32_t to) {
    // Only starts that are out of order, and were reported, can make a tile reach past the list.
    const uint32_t span = P::is_invariant ? 0 : (splits - 1) * T::kRangeBlocks;
    if (first_block >= gridDim.x || span >= gridDim.x - first_block) return {0, 1};
    return {first_slot, splits, from, to, first_result(p, part), part.queries.count, blockIdx.x % T::kRangeBlocks,
            first_block};
  }
};

}  // namespace jitkv

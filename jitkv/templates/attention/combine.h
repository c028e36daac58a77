// Combines the KV splits of a Q tile, within the launch that makes them.
//
// Once a block has no other work, it counts the splits that it stored, waits for each tile's last split,
// and combines its own share of the rows. No wait is without end: a block that
// cannot wait leaves a mark, and the one that brings the last split then combines every share.
#pragma once
#include "attention/counters.h"
#include "attention/epilogue.h"

namespace jitkv {

// A mean of kQuads quads of one row, weighted by their denominators.
template <int kQuads>
struct WeightedMean {
  Quad sums[kQuads] = {};
  float max = kLowestScore, total = 0;

  JITKV_DEVICE void move_max(float peak) {
    const float rescale = fast_exp2(max - peak);
    JITKV_UNROLL
    for (Quad& sum : sums) sum = sum * rescale;
    max = peak, total *= rescale;
  }

  // `max` must have reached the denominator's.
  JITKV_DEVICE void add(const Quad (&quads)[kQuads], Denominator denominator) {
    const float weight = denominator.sum * fast_exp2(denominator.max - max);
    JITKV_UNROLL
    for (int q = 0; q < kQuads; ++q) sums[q] = sums[q] + quads[q] * weight;
    total += weight;
  }

  // Over the lanes that lie a multiple of `stride` apart.
  JITKV_DEVICE void join_lanes(uint32_t stride) {
    float peak = max;
    for (uint32_t mask = stride; mask < kWarpSize; mask *= 2) peak = fmaxf(peak, shuffle_xor(peak, mask));
    move_max(peak);
    for (uint32_t mask = stride; mask < kWarpSize; mask *= 2) {
      const auto other = [&](float x) { return shuffle_xor(x, mask); };
      JITKV_UNROLL
      for (Quad& sum : sums) sum = sum + Quad{other(sum.x), other(sum.y), other(sum.z), other(sum.w)};
      total += other(total);
    }
  }
};

// A Q tile of which this block made the splits [from, to).
struct SplitTile {
  uint32_t first_slot, splits, from, to;
  int first_result, queries;
  uint32_t head_group, counter;
};

// What a block has yet to combine, in shared memory. One thread fills it.
struct PendingTiles {
  static constexpr uint32_t kMost = 8;
  Counters counters;
  uint32_t count;
  SplitTile tiles[kMost];

  JITKV_DEVICE void add(const SplitTile& tile) { tiles[count++] = tile; }
};

// For kThreads threads, which meet at sync().
template <class T, class Partial, int kThreads>
class SplitCombiner {
  using P = typename T::Params;
  static constexpr uint32_t kGaveUp = 1 << 16;
  // Each takes about half a microsecond. A block that has not entered may need this one's place.
  static constexpr int kMostPolls = 4096, kPollsForEntry = 4;

 public:
  // `warp` counts among those threads, and must be known to be uniform.
  JITKV_DEVICE explicit SplitCombiner(uint32_t warp) : warp_(warp) {}

  // Split i of a tile is partials[slot_of(tile, i)]. A block may wait only if it has no work left.
  JITKV_DEVICE void run(const P& p, PendingTiles& pending, const Partial* partials, bool may_wait, auto slot_of,
                        auto sync) const {
    sync();
    const uint32_t count = pending.count;
    if (count == 0) return;
    if (warp_ == 0) {
      SplitTile& tile = pending.tiles[lane_ % PendingTiles::kMost];
      const bool is_complete = lane_ >= count || arrive(tile, pending.counters);
      sync_warp();  // no lane waits before all have arrived
      if (!is_complete) wait(tile, pending.counters, may_wait);
      sync_warp();
    }
    sync();
#pragma unroll 1
    for (uint32_t i = 0; i < count; ++i) {
      const SplitTile tile = pending.tiles[i];
      const auto partial_of = [&](uint32_t split) -> const Partial& { return partials[slot_of(tile, split)]; };
      // The fewer the splits, the more quads a thread takes, so that it always has many loads in flight.
      if (kPair > 1 && tile.splits == 2) combine<kPair, 2>(p, tile, partial_of);
      else if (kWide > 1 && tile.splits <= 4) combine<kWide, 4>(p, tile, partial_of);
      else combine<kUsual, T::Config::combine_loads>(p, tile, partial_of);
    }
  }

 private:
  static constexpr int kWide = T::kRowQuads % 4 == 0 && Partial::kQuads >= 4 * kThreads ? 4 : 1;
  static constexpr int kUsual = lesser<int>(kWide, T::Config::combine_quads);
  static constexpr int kPair = kUsual == 4 && T::kRowQuads % 8 == 0 ? 8 : 1;

  // Returns whether these were the tile's last splits.
  static JITKV_DEVICE bool arrive(SplitTile& tile, const Counters& counters) {
    const uint32_t own = tile.to - tile.from;
    const uint32_t state = own + (own == tile.splits ? 0 : atomic_add_acq_rel(counters[tile.counter], own));
    if (state % kGaveUp != tile.splits) return false;
    if (state >= kGaveUp) tile.from = 0, tile.to = tile.splits;
    return true;
  }

  static JITKV_DEVICE void wait(SplitTile& tile, const Counters& counters, bool may_wait) {
    uint32_t* const counter = counters[tile.counter];
#pragma unroll 1
    for (int poll = 1; may_wait && poll <= kMostPolls; ++poll) {
      if (load_acquire(counter) % kGaveUp == tile.splits) return;
      if (poll == kPollsForEntry && !counters.have_all_entered()) break;
    }
    if (atomic_add_acq_rel(counter, kGaveUp) % kGaveUp != tile.splits) tile.to = tile.from;
  }

  // A thread takes kQuads quads of a row, and loads kLoads splits of them at once. Where there are more,
  // the lanes of a warp take turns, as many as leave each a whole sector. The order of the sums follows from the number
  // of splits alone.
  template <int kQuads, int kLoads>
  JITKV_DEVICE void combine(const P& p, const SplitTile& tile, auto partial_of) const {
    constexpr uint32_t kRowThreads = T::kRowQuads / kQuads;
    const uint32_t turn_bits =
        lesser(floor_log2(2 * ceil_div<uint32_t>(tile.splits, kLoads) - 1), floor_log2(sizeof(Partial::quads[0])));
    const uint32_t turns = 1 << turn_bits, width = kWarpSize >> turn_bits;
    const uint32_t turn = lane_ >> floor_log2(width);
    const uint32_t size = tile.queries * T::kTileHeads * T::kBlockTiles * kRowThreads;
    const uint32_t share = 4 * ceil_div(size, 4 * tile.splits), end = lesser(tile.to * share, size);
#pragma unroll 1
    for (uint32_t first = tile.from * share + warp_ * width; first < end; first += kThreads >> turn_bits) {
      const uint32_t index = first + (lane_ & (width - 1)), line = index / kRowThreads, row = line / T::kBlockTiles;
      const auto column = [&](int q) { return index % kRowThreads + q * kRowThreads; };
      const typename T::HeadTile heads{int(tile.head_group * T::kBlockTiles + line % T::kBlockTiles)};
      const bool exists = index < end && heads.has(row, {0, tile.queries});
      const int result = tile.first_result + T::query_of(row), head = heads.head(row);
      WeightedMean<kQuads> mean;
      Denominator own = {kLowestScore, 0};
      Quad own_quads[kQuads] = {};
      if constexpr (kReadsPrefixes<P>) {
        if (exists && !turn) own = own_denominator(p, result, head);
        JITKV_UNROLL
        for (int q = 0; q < kQuads; ++q) {
          if (exists && !turn) own_quads[q] = Quad::of(own_values<4>(p, result, head, 4 * column(q)));
        }
      }
#pragma unroll 1
      for (uint32_t next = turn; exists && next < tile.splits; next += kLoads * turns) {
        Denominator denominators[kLoads];
        Quad quads[kLoads][kQuads];
        float peak = mean.max;
        JITKV_UNROLL
        for (int i = 0; i < kLoads; ++i) {
          // A split past the last reads that one again and gets no weight: this needs no branch.
          const Partial& partial = partial_of(lesser(next + i * turns, tile.splits - 1));
          denominators[i] = partial.denominators[line], peak = fmaxf(peak, denominators[i].max);
          JITKV_UNROLL
          for (int q = 0; q < kQuads; ++q) quads[i][q] = partial.load(line, column(q));
        }
        mean.move_max(peak);
        JITKV_UNROLL
        for (int i = 0; i < kLoads; ++i)
          mean.add(quads[i], {denominators[i].max, (next + i * turns < tile.splits) * denominators[i].sum});
      }
      if (kReadsPrefixes<P>) mean.move_max(fmaxf(mean.max, own.max)), mean.add(own_quads, own);
      if (turns > 1) mean.join_lanes(width);
      if (!exists || turn) continue;
      const float factor = mean.total == 0 ? 0 : fast_reciprocal(mean.total);
      JITKV_UNROLL
      for (int q = 0; q < kQuads; ++q) store_output(p, result, head, 4 * column(q), mean.sums[q] * factor);
      if (column(0) == 0) store_lse(p, result, head, {mean.max, mean.total});
    }
  }

  const uint32_t warp_, lane_ = threadIdx.x % kWarpSize;
};

}  // namespace jitkv

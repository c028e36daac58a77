// Combines the KV splits of a Q tile, by their denominators.
#pragma once
#include "attention/epilogue.h"

namespace jitkv {

// Where a Q tile's splits are, and which of the output's rows they make.
struct alignas(16) SplitInfo {
  int first, splits, first_row, queries;
};

// A mean of quads, weighted by their denominators.
struct WeightedMean {
  Quad sum;
  float max, total;

  template <int N>
  JITKV_DEVICE void add(const WeightedMean (&others)[N]) {
    float peak = max;
    JITKV_UNROLL
    for (int i = 0; i < N; ++i) peak = fmaxf(peak, others[i].max);
    const float rescale = fast_exp2(max - peak);
    *this = {sum * rescale, peak, total * rescale};
    JITKV_UNROLL
    for (int i = 0; i < N; ++i) {
      const float weight = fast_exp2(others[i].max - peak);
      sum = sum + others[i].sum * weight, total += others[i].total * weight;
    }
  }
};

constexpr int kCombineThreads = 256;

JITKV_DEVICE uint32_t ceil_log2(uint32_t x) { return floor_log2(2 * x - 1); }

// This block is number `rank` of the (splits - 1) * combine_blocks that share the tile's quads, so
// it loads about as much whether there are two splits or hundreds. partial_of(i) gives split
// min(i, splits - 1), and `group` says which head tiles they hold.
template <class T, class PartialOf>
JITKV_DEVICE void combine_splits(const typename T::Params& p, SplitInfo info, uint32_t group, uint32_t rank,
                                 PartialOf partial_of) {
  constexpr int kLoads = T::Config::combine_loads, kBlocks = T::Config::combine_blocks;
  constexpr int kRowQuads = T::kRowQuads;
  constexpr WeightedMean kEmpty = {{}, kLowestScore, 0};
  __shared__ WeightedMean means[kCombineThreads];
  const uint32_t quads = info.queries * T::kTileHeads * T::kBlockTiles * kRowQuads;
  const uint32_t share_bits = greater<int>(ceil_log2(quads) - floor_log2((info.splits - 1) * kBlocks), 3);
  const uint32_t end = lesser((rank + 1) << share_bits, quads);
  // Neighbouring threads take neighbouring quads; threads `width` apart take turns over the splits.
  const uint32_t thread_bits = floor_log2(kCombineThreads);
  const uint32_t turn_bits =
      lesser<int>(greater<int>(thread_bits - share_bits, 0), ceil_log2(ceil_div(info.splits, kLoads)));
  const uint32_t turns = 1 << turn_bits, width = kCombineThreads >> turn_bits;
  const uint32_t turn = threadIdx.x >> (thread_bits - turn_bits);

  for (uint32_t first = rank << share_bits; first < end; first += width) {
    const uint32_t quad = first + (threadIdx.x & (width - 1)), line = quad / kRowQuads;
    const uint32_t row = line / T::kBlockTiles;
    const typename T::HeadTile heads{int(group * T::kBlockTiles + line % T::kBlockTiles)};
    const bool exists = quad < end && heads.has(row, {info.first_row, info.queries, 0});
    WeightedMean mean = kEmpty;
    for (uint32_t next = turn; exists && next < info.splits; next += kLoads * turns) {
      WeightedMean loaded[kLoads];
      JITKV_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        // A split past the last reads that one again and gets no weight: this needs no branch.
        const uint32_t split = next + i * turns;
        const auto& partial = partial_of(split);
        const auto [max, sum] = partial.denominators[line];
        loaded[i] = {partial.load(quad) * sum, split < info.splits ? max : -bits_float(kInfinityBits), sum};
      }
      mean.add(loaded);
    }
    // Four turns become one at each level.
    for (uint32_t left = turns; left > 1; left = ceil_div<uint32_t>(left, 4)) {
      const uint32_t kept = ceil_div<uint32_t>(left, 4);
      if (turn >= kept && turn < left) means[threadIdx.x] = mean;
      __syncthreads();
      if (turn >= kept) continue;
      WeightedMean others[3];
      JITKV_UNROLL
      for (int i = 1; i < 4; ++i) others[i - 1] = i * kept < left ? means[threadIdx.x + i * kept * width] : kEmpty;
      mean.add(others);
    }
    if (exists && turn == 0) {
      const int token = info.first_row + T::query_of(row), head = heads.head(row);
      store_output(p, token, head, quad % kRowQuads * 4,
                   mean.sum * (mean.total == 0 ? 0 : fast_reciprocal(mean.total)));
      if (quad % kRowQuads == 0) store_lse(p, token, head, {mean.max, mean.total});
    }
    if (turns > 1) __syncthreads();
  }
}

}  // namespace jitkv

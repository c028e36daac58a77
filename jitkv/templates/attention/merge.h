// The kernel that joins the pieces of passes that chunks cut apart.
#pragma once
#include "attention/results.h"
#include "platform/resident.h"

namespace jitkv {

// A mean of quads, weighted by 2^lse.
struct Mean {
  Quad sum;
  float base, total;

  template <int N>
  JITKV_DEVICE void add(const Mean (&others)[N]) {
    float peak = base;
    JITKV_UNROLL
    for (int i = 0; i < N; ++i) peak = fmaxf(peak, others[i].base);
    const float shrink = fast_exp2(base - peak);
    *this = {sum * shrink, peak, total * shrink};
    JITKV_UNROLL
    for (int i = 0; i < N; ++i) {
      const float weight = fast_exp2(others[i].base - peak);
      sum = sum + others[i].sum * weight, total += others[i].total * weight;
    }
  }
};

constexpr int kMergeThreads = 256, kMergeParts = Tiling::merge_parts;

JITKV_DEVICE uint32_t ceil_log2(uint32_t x) { return floor_log2(2 * x - 1); }

// kMergeParts blocks stand for each block that continued a pass. Those of one pass share its quads
// equally, so a block loads about as much whether the pass has two pieces or hundreds.
JITKV_KERNEL(kMergeThreads) void merge_pieces(JITKV_IN_PLACE Params p, BlockResults* results) {
  constexpr int kLoads = Tiling::merge_loads;
  constexpr Mean kEmpty = {{}, kLowestScore, 0};
  __shared__ Mean means[kMergeThreads];
  // Attention writes no table and no page, and what came before it has ended.
  release_next_kernel();
  const uint32_t block = blockIdx.x / kMergeParts, group = block % kChunkBlocks;
  wait_for_previous_kernel(results + block, p);
  const Handover pass = results[block].handover;
  if (pass.pieces == 0) return;
  // Only starts that are out of order, and were reported, can make a pass reach past the line.
  if (pass.first_chunk < 0 ||
      uint32_t(pass.first_chunk + pass.pieces) > gridDim.x / (kMergeParts * kChunkBlocks))
    return;

  const uint32_t quads = pass.queries * kUnitHeads * kUnits * kRowQuads;
  const uint32_t share_bits =
      greater<int>(ceil_log2(quads) - floor_log2((pass.pieces - 1) * kMergeParts), 3);
  const uint32_t rank =
      (block / kChunkBlocks - pass.first_chunk - 1) * kMergeParts + blockIdx.x % kMergeParts;
  const uint32_t end = lesser((rank + 1) << share_bits, quads);
  // Neighbouring threads take neighbouring quads; threads `width` apart take turns over the pieces.
  const uint32_t thread_bits = floor_log2(kMergeThreads);
  const uint32_t turn_bits = lesser<int>(greater<int>(thread_bits - share_bits, 0),
                                         ceil_log2(ceil_div(pass.pieces, kLoads)));
  const uint32_t turns = 1 << turn_bits, width = kMergeThreads >> turn_bits;
  const uint32_t turn = threadIdx.x >> (thread_bits - turn_bits);
  BlockResults* const pieces = results + pass.first_chunk * kChunkBlocks + group;

  for (uint32_t first = rank << share_bits; first < end; first += width) {
    const uint32_t quad = first + (threadIdx.x & (width - 1)), line = quad / kRowQuads,
                   row = line / kUnits;
    const Unit unit{int(group * kUnits + line % kUnits)};
    const bool exists = quad < end && unit.has(row, {pass.first_row, pass.queries, 0});
    Mean mean = kEmpty;
    for (uint32_t next = turn; exists && next < pass.pieces; next += kLoads * turns) {
      Mean loaded[kLoads];
      JITKV_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const uint32_t piece = next + i * turns;
        // A piece past the last reads that one again and gets no weight: this needs no branch.
        const uint32_t offset = piece ? lesser<uint32_t>(piece, pass.pieces - 1) * kChunkBlocks *
                                            uint32_t(sizeof(BlockResults))
                                      : sizeof(Partial);
        const Partial& partial = at<Partial>(reinterpret_cast<char*>(&pieces->continued) + offset);
        const float lse = partial.lse[line];
        loaded[i] = {partial.load(quad), piece < pass.pieces ? lse : -bits_float(kInfinityBits), 1};
      }
      mean.add(loaded);
    }
    // Four turns become one at each level.
    for (uint32_t left = turns; left > 1; left = ceil_div<uint32_t>(left, 4)) {
      const uint32_t kept = ceil_div<uint32_t>(left, 4);
      if (turn >= kept && turn < left) means[threadIdx.x] = mean;
      __syncthreads();
      if (turn >= kept) continue;
      Mean others[3];
      JITKV_UNROLL
      for (int i = 1; i < 4; ++i)
        others[i - 1] = i * kept < left ? means[threadIdx.x + i * kept * width] : kEmpty;
      mean.add(others);
    }
    if (exists && turn == 0) {
      const int token = pass.first_row + query_of(row), head = unit.head(row);
      store_output(p, token, head, quad % kRowQuads * 4,
                   mean.sum * (mean.total == 0 ? 0 : fast_reciprocal(mean.total)));
      if (quad % kRowQuads == 0) store_lse(p, token, head, mean.base + fast_log2(mean.total));
    }
    if (turns > 1) __syncthreads();
  }
}

template <class Memory>
Status launch_and_merge(Context& context, void (*attend)(Params, FaultSink, BlockResults*, Cut),
                        const Params& p) {
  int processors = 0;
  Status status = prepare_resident<Memory>(context, attend, processors);
  if (status != Status::kOk) return status;
  const Cut cut(p, greater<int64_t>(processors * p.tiling.occupancy / kChunkBlocks, 1));
  const int blocks = cut.chunks * kChunkBlocks;
  auto* const results =
      static_cast<BlockResults*>(context.workspace(blocks * sizeof(BlockResults)));
  status = launch_resident<Memory>(context, attend, blocks, kThreads, p, fault_sink(context),
                                   results, cut);
  if (status != Status::kOk || cut.chunks == 1) return status;
  return launch(context, merge_pieces, blocks * kMergeParts, kMergeThreads, p, results);
}

}  // namespace jitkv

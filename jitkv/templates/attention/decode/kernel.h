// The two launches of decode: split-KV attention around a main loop, and the combine.
#pragma once
#include "arch/persistent.h"
#include "attention/decode/scheduler.h"

namespace jitkv {

// A block's share of the workspace. Only its first and last split can be less than a whole Q tile.
template <class Partial>
struct BlockResults {
  SplitInfo info;
  Partial continued, begun;  // the combine counts on this order
};

// `Block` attends to one split at a time: see WarpBlock.
template <class Block, class T = typename Block::T>
JITKV_PERSISTENT_KERNEL(T::kThreads)
void split_kv_attention(JITKV_GRID_CONSTANT typename T::Params p, FaultSink errors,
                        BlockResults<typename Block::Partial>* results, SplitSchedule schedule) {
  using Scheduler = SplitKvScheduler<T>;
  auto& shared = shared_storage<typename Block::SharedStorage>();
  const WarpCoord<T> me = Block::coord();
  wait_for_previous_kernel(results, p);
  release_next_kernel();
  Block block(p, me);
  auto& own = results[blockIdx.x];

  const auto range = Scheduler::find_range(p, me, errors, schedule, shared.scheduler);
  Scheduler::for_each_split(p, schedule, range, own.info, [&](const KvSplit& split, auto publish) {
    block.attend(p, me, errors, split, publish, shared, own);
  });
  if (T::Params::is_ragged) clear_unowned_rows<T, T::kThreads>(p);
}

// `combine_blocks` blocks stand for each block that continued a Q tile.
template <class T, class Partial>
JITKV_KERNEL(kCombineThreads)
void split_kv_combine(JITKV_GRID_CONSTANT typename T::Params p, BlockResults<Partial>* results) {
  constexpr int kBlocks = T::Config::combine_blocks, kRangeBlocks = T::kRangeBlocks;
  // Attention writes no table and no page, and what came before it has ended.
  release_next_kernel();
  const uint32_t block = blockIdx.x / kBlocks, group = block % kRangeBlocks;
  wait_for_previous_kernel(results + block, p);
  const SplitInfo info = results[block].info;
  if (info.splits == 0) return;
  // Only starts that are out of order, and were reported, can make a tile reach past the list.
  if (info.first < 0 || uint32_t(info.first + info.splits) > gridDim.x / (kBlocks * kRangeBlocks)) return;

  const uint32_t rank = (block / kRangeBlocks - info.first - 1) * kBlocks + blockIdx.x % kBlocks;
  auto* const first = results + info.first * kRangeBlocks + group;
  combine_splits<T>(p, info, group, rank, [&](uint32_t split) -> const Partial& {
    const uint32_t offset =
        split ? lesser<uint32_t>(split, info.splits - 1) * kRangeBlocks * uint32_t(sizeof(*results)) : sizeof(Partial);
    return at<Partial>(reinterpret_cast<char*>(&first->continued) + offset);
  });
}

template <class Block, class P>
Status launch_split_kv(const P& p, Context& context) {
  using T = typename Block::T;
  using Shared = typename Block::SharedStorage;
  using Results = BlockResults<typename Block::Partial>;
  static_assert(sizeof(Shared) <= T::Config::shared_kib * 1024, "the config does not fit the chip");
  const auto attend = split_kv_attention<Block>;
  int processors = 0;
  JITKV_TRY(prepare_persistent<Shared>(context, attend, processors));
  const SplitSchedule schedule(p, greater<int64_t>(processors * p.config.occupancy / T::kRangeBlocks, 1));
  const int blocks = schedule.ranges * T::kRangeBlocks;
  auto* const results = static_cast<Results*>(context.workspace(blocks * sizeof(Results)));
  JITKV_TRY(launch_persistent<Shared>(context, attend, blocks, T::kThreads, p, fault_sink(context), results, schedule));
  if (schedule.ranges == 1) return Status::kOk;
  return launch(context, split_kv_combine<T, typename Block::Partial>, blocks * T::Config::combine_blocks,
                kCombineThreads, p, results);
}

}  // namespace jitkv

// The three launches of a prefill: the scheduler, attention, and the combine.
#pragma once
#include "arch/persistent.h"
#include "attention/prefill/scheduler.h"

namespace jitkv {

template <class T>
JITKV_KERNEL(kCombineThreads)
void prefill_combine(JITKV_GRID_CONSTANT typename T::Params p, PrefillWorkspace<T> workspace) {
  constexpr uint32_t kBlocks = T::Config::combine_blocks;
  // Attention writes no table and no page, and what came before it has ended.
  release_next_kernel();
  wait_for_previous_kernel(workspace.queue, p);
  SlotInfo info = workspace.infos[blockIdx.x / kBlocks];  // before the count is known, to wait only once
  const uint32_t end = lesser(workspace.queue->slots, workspace.slots) * kBlocks;
#pragma unroll 1
  for (uint32_t block = blockIdx.x; block < end; block += gridDim.x) {
    if (block != blockIdx.x) info = workspace.infos[block / kBlocks];
    const SplitInfo split = info.split;
    if (block / kBlocks == uint32_t(split.first)) continue;
    combine_splits<T>(p, split, info.head_tile, block - (split.first + 1) * kBlocks, [&](uint32_t i) -> const auto& {
      return workspace.partials[split.first + lesser<uint32_t>(i, split.splits - 1)];
    });
  }
  clear_unowned_rows<T, kCombineThreads>(p);
}

// launch_attention(workspace) launches `kernel`, on workspace.blocks blocks.
template <class T, class Storage>
Status launch_prefill(const typename T::Params& p, Context& context, auto kernel, auto launch_attention) {
  static_assert(sizeof(Storage) <= T::Config::shared_kib * 1024, "the config does not fit the chip");
  int processors = 0;
  JITKV_TRY(prepare_persistent<Storage>(context, kernel, processors));
  const PrefillWorkspace<T> workspace(context, p.requests, processors * p.config.occupancy);
  JITKV_TRY(launch(context, schedule_prefill<T>, 1, kScheduleThreads, p, fault_sink(context), workspace));
  JITKV_TRY(launch_attention(workspace));
  return launch(context, prefill_combine<T>, processors * T::Config::combine_blocks, kCombineThreads, p, workspace);
}

}  // namespace jitkv

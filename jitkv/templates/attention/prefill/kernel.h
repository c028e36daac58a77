// What every prefill kernel does around its main loop: the launch, and the combine.
#pragma once
#include "arch/persistent.h"
#include "attention/prefill/scheduler.h"

namespace jitkv {

// The kThreads threads that store results call this when the queue has ended.
template <class T, int kThreads>
JITKV_DEVICE void finish_prefill(const typename T::Params& p, const PrefillWorkspace<T>& workspace, WorkQueue& queue,
                                 uint32_t warp, auto sync) {
  const auto slot_of = [](const SplitTile& tile, uint32_t split) { return tile.first_slot + split; };
  SplitCombiner<T, typename T::Partial, kThreads>(warp).run(p, queue.pending, workspace.partials, true, slot_of, sync);
}

// launch_attention(workspace) launches `kernel`, on workspace.blocks blocks.
template <class T, class Storage>
Status launch_prefill(const typename T::Params& p, Context& context, auto kernel, auto launch_attention) {
  static_assert(sizeof(Storage) <= T::Config::shared_kib * 1024, "the config does not fit the chip");
  int processors = 0;
  JITKV_TRY(prepare_persistent<Storage>(context, kernel, processors));
  const int64_t blocks =
      lesser<int64_t>(processors * p.config.occupancy, (kMostCounters - WorkQueue::kCounters) / kBlockSlots);
  PrefillWorkspace<T> workspace(context, p.requests, blocks);
  JITKV_TRY(find_shared_state(context, workspace.state));
  return launch_attention(workspace);
}

}  // namespace jitkv

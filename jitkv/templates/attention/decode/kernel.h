// Split-KV attention around a main loop, and the combine, in one launch.
#pragma once
#include "arch/persistent.h"
#include "attention/decode/scheduler.h"

namespace jitkv {

// A Block's SharedStorage has one of these, called `kernel`.
template <class T>
struct KernelStorage {
  typename SplitKvScheduler<T>::SharedStorage scheduler;
  PendingTiles pending;
};

// `Block` attends to one split at a time: see WarpBlock.
template <class Block, class T = typename Block::T>
JITKV_PERSISTENT_KERNEL(T::kThreads)
void split_kv_attention(JITKV_GRID_CONSTANT typename T::Params p, FaultSink errors, typename Block::Partial* partials,
                        CounterSets* state, SplitSchedule schedule) {
  using Scheduler = SplitKvScheduler<T>;
  auto& shared = shared_storage<typename Block::SharedStorage>();
  const WarpCoord<T> me = Block::coord();
  if (threadIdx.x == 0) shared.kernel.pending.count = 0;
  wait_for_previous_kernel(state, p);
  // Attention writes no table and no page, and what came before it has ended.
  release_next_kernel();
  const Counters counters = Counters::enter(state);
  Block block(p, me);
  const auto combine = [&](bool may_wait) {
    if (threadIdx.x == 0) shared.kernel.pending.counters = counters;
    const auto slot_of = [](const SplitTile& tile, uint32_t split) { return Scheduler::slot_of(tile, split); };
    const SplitCombiner<T, typename Block::Partial, T::kThreads> combiner(me.warp);
    combiner.run(reloaded(p), shared.kernel.pending, partials, may_wait, slot_of, [] { __syncthreads(); });
  };
  const auto attend = [&](const KvSplit& split, int split_tiles, uint32_t slot, auto publish) {
    block.attend(p, me, errors, split, split_tiles, publish, shared, partials + slot);
  };

  const auto range = Scheduler::find_range(p, me, errors, schedule, shared.kernel.scheduler);
  Scheduler::for_each_split(p, schedule, range, shared.kernel.pending, attend, [&] {
    combine(false), __syncthreads();
    if (threadIdx.x == 0) shared.kernel.pending.count = 0;
  });
  if (me.warp == 0) counters.clear_other_set();
  if (T::Params::is_ragged) clear_unowned_rows<T, T::kThreads>(reloaded(p), threadIdx.x);
  combine(true);
}

template <class Block, class P>
Status launch_split_kv(const P& p, Context& context) {
  using T = typename Block::T;
  using Shared = typename Block::SharedStorage;
  using Partial = typename Block::Partial;
  static_assert(sizeof(Shared) <= T::Config::shared_kib * 1024, "the config does not fit the chip");
  if (p.most_queries == 0) return Status::kOk;
  const auto attend = split_kv_attention<Block>;
  int processors = 0;
  CounterSets* state = nullptr;
  JITKV_TRY(prepare_persistent<Shared>(context, attend, processors));
  JITKV_TRY(find_shared_state(context, state));
  // A split tile takes the counter of the block that begins it.
  const int64_t most_blocks = lesser<int64_t>(processors * p.config.occupancy, kMostCounters);
  const SplitSchedule schedule(p, greater<int64_t>(most_blocks / T::kRangeBlocks, 1));
  const int64_t blocks = schedule.ranges.divisor * T::kRangeBlocks;
  auto* const partials =
      static_cast<Partial*>(context.workspace(sizeof(Partial) * T::kRangeBlocks * schedule.runs * schedule.run_slots));
  return launch_persistent<Shared>(context, attend, blocks, T::kThreads, p, fault_sink(context), partials, state,
                                   schedule);
}

}  // namespace jitkv

// Prefill on SM90: a persistent, warp-specialised kernel. One warpgroup produces tiles of Q, K and V
// in shared memory, and the others consume them with wgmma.
#pragma once
#include "attention/prefill/sm90_consumer.h"
#include "attention/prefill/sm90_producer.h"

namespace jitkv {

template <class T>
JITKV_PERSISTENT_KERNEL(T::kThreads)
void prefill_attention(JITKV_GRID_CONSTANT typename T::Params p, FaultSink errors, PrefillWorkspace<T> workspace,
                       JITKV_GRID_CONSTANT TensorMaps maps) {
  using Producer = Sm90Producer<T>;
  // The block starts with this many registers for each thread, and shares them out anew.
  constexpr int kRegisters = 65536 / T::kThreads / 8 * 8, kProducerRegisters = T::Config::producer_registers;
  constexpr int kConsumerRegisters = (kRegisters + (kRegisters - kProducerRegisters) / T::kConsumers) / 8 * 8;
  constexpr uint32_t kConsumerWarps = 4 * T::kConsumers;
  auto& shared = shared_storage<typename T::SharedStorage>();
  const uint32_t warp = shuffle(uint32_t(threadIdx.x / kWarpSize), 0);
  if (threadIdx.x == 0) {
    shared.key_pipeline.init(KeyLoader<T>::kArrivals, kConsumerWarps);
    shared.value_pipeline.init(ValueLoader<T>::kArrivals, kConsumerWarps);
    shared.query_pipeline.init(Producer::kQueryThreads, kConsumerWarps);
    shared.item_pipeline.init(1, 4 + kConsumerWarps);
    if (T::Config::uses_tma) fence_proxy_async(), prefetch_tensormap(maps.keys), prefetch_tensormap(maps.values);
  }
  if constexpr (kReadsPrefixes<typename T::Params>) {
    // This launch follows one of attention, which has waited, so only the consumers wait for its results. If
    // anything is shared it does not release the next kernel, which measured up to 5 microseconds slower.
    if (load_index(p.starts, p.requests) == 0) {
      release_next_kernel();
      if (blockIdx.x == 0) wait_for_previous_kernel();  // or the next kernel would wait for neither
      return;
    }
  } else {
    wait_for_previous_kernel(workspace.state, p);
    // Attention writes no table and no page, and what came before it has ended.
    release_next_kernel();
  }
  T::Scheduler::run(p, errors, workspace, shared.plans(p, workspace), shared.scheduler, shared.queue, warp);
  if (warp < 4) {
    setmaxnreg_dec<kProducerRegisters>();
    Producer::run(p, errors, workspace, maps, shared, warp);
  } else {
    setmaxnreg_inc<kConsumerRegisters>();
    Sm90Consumer<T>(p, shared, warp - 4).run(workspace);
  }
}

template <class P>
Status run_prefill(const P& p, Context& context) {
  using T = Sm90PrefillTraits<P>;
  using Shared = typename T::SharedStorage;
  const auto kernel = prefill_attention<T>;
  return launch_prefill<T, Shared>(p, context, kernel, [&](const PrefillWorkspace<T>& workspace) {
    TensorMaps maps{};
    if constexpr (T::Config::uses_tma) {
      JITKV_TRY(KeyLoader<T>::make_map(context, p, p.key, maps.keys));
      JITKV_TRY(ValueLoader<T>::make_map(context, p, p.value, maps.values));
    }
    return launch_persistent<Shared>(context, kernel, workspace.blocks, T::kThreads, p, fault_sink(context), workspace,
                                     maps);
  });
}

}  // namespace jitkv

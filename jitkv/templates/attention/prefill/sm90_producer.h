// The producer warpgroup of the SM90 prefill kernel. Its first two warps take work items and load K.
// The other two load Q and V.
#pragma once
#include "attention/prefill/sm90_loaders.h"

namespace jitkv {

struct TensorMaps {
  TensorMap keys, values;
};

template <class T>
struct Sm90Producer {
  using P = typename T::Params;
  using Shared = typename T::SharedStorage;
  static constexpr uint32_t kQueryThreads = 2 * kWarpSize;

  static JITKV_DEVICE void run(const P& p, FaultSink errors, const PrefillWorkspace<T>& workspace,
                               const TensorMaps& maps, Shared& shared, uint32_t warp) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    if (warp < 2) {
      KeyLoader<T> loader{
          {p, p.key, errors, shared.keys, shared.key_pipeline, shared.key_staging[warp], maps.keys, warp, lane}};
      load_keys(p, workspace, shared, loader);
    } else {
      ValueLoader<T> loader{{p, p.value, errors, shared.values, shared.value_pipeline, shared.value_staging[warp % 2],
                             maps.values, warp % 2, lane}};
      load_queries_and_values(p, shared, loader);
    }
  }

 private:
  static JITKV_DEVICE void load_keys(const P& p, const PrefillWorkspace<T>& workspace, Shared& shared,
                                     KeyLoader<T>& loader) {
    WorkFetcher<T> fetcher;
    uint32_t steps_done = 0;
    for (Pipeline<2>::Position at;; sync_warp(), shared.item_pipeline.release(at)) {
      if (loader.warp == 0) {
        const WorkItem next = fetcher.next(p, workspace, shared.plans(p, workspace), shared.queue, loader.lane);
        shared.item_pipeline.acquire(at);
        if (loader.lane == 0) shared.items[at.stage] = next, mbarrier_arrive(shared.item_pipeline.full + at.stage);
      }
      shared.item_pipeline.wait(at);
      const WorkItem& item = shared.items[at.stage];
      if (!item.exists()) return;
      const KeyRange common = Mask<P>{p, item.split.all_queries}.common_keys(item.split.queries);
      loader.load(item.split, typename T::HeadTile{item.head_tile}.kv_head(),
                  [&](int first_key, uint32_t tile, uint32_t present, bool has_tile) {
                    auto& info = shared.steps[steps_done++ % T::kStepInfos];
                    const bool needs_mask =
                        ballot(has_tile && present != 0xffff) || !common.holds(first_key, T::kStepKeys);
                    if (has_tile) info.present[tile] = present;
                    if (loader.lane == 0 && loader.warp == 0) info.first_key = first_key;
                    if (loader.lane < 3 - KeyLoader<T>::kWarps) info.needs_mask[loader.warp + loader.lane] = needs_mask;
                  });
    }
  }

  static JITKV_DEVICE void load_queries_and_values(const P& p, Shared& shared, ValueLoader<T>& loader) {
    Pipeline<1>::Position query_at;
    for (Pipeline<2>::Position at;; sync_warp(), shared.item_pipeline.release(at)) {
      shared.item_pipeline.wait(at);
      const WorkItem& item = shared.items[at.stage];
      if (!item.exists()) return;
      if (item.split.from == item.split.to) continue;
      const typename T::HeadTile heads{item.head_tile};
      load_query(p, heads, item.split.queries, shared, query_at, loader.warp * kWarpSize + loader.lane);
      loader.load(item.split, heads.kv_head(), [](auto...) {});
    }
  }

  // The rows of the warpgroups that have any. The buffer is free only near the last item's end, so
  // the rows are first asked into L2.
  static JITKV_DEVICE void load_query(const P& p, typename T::HeadTile heads, const QueryTile queries, Shared& shared,
                                      Pipeline<1>::Position& at, uint32_t thread) {
    constexpr uint32_t kVectors = T::kKeyDims / 8, kAtoms = T::QueryRows::kAtoms;
    const uint32_t rows = ceil_div(queries.count * T::kTileHeads, 64) * 64;
#pragma unroll 1
    for (uint32_t row = thread; row < rows; row += kQueryThreads) {
      JITKV_UNROLL
      for (uint32_t atom = 0; atom < kAtoms; ++atom) {
        if (heads.has(row, queries)) prefetch(heads.query_address(p, queries, row, 64 * atom));
      }
    }
    shared.query_pipeline.acquire(at);
#pragma unroll 2
    for (uint32_t row = thread / 8; row < rows; row += kQueryThreads / 8) {
      char* const source = heads.query_address(p, queries, row, thread % 8 * 8);
      JITKV_UNROLL
      for (uint32_t atom = 0; atom < kAtoms; ++atom) {
        const bool exists = heads.has(row, queries) && (8 * atom + 8 <= kVectors || 8 * atom + thread % 8 < kVectors);
        cp_async_16(shared.query.vector(row, thread % 8) + atom * 1024, source + atom * 128, exists);
      }
    }
    cp_async_mbarrier_arrive_noinc(shared.query_pipeline.full);
    at.advance();
  }
};

}  // namespace jitkv

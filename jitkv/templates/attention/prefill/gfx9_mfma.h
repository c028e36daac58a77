// Prefill on AMD. Every warp has some rows of the Q tile, and loads one tile of each step's keys, a step
// ahead. It leaves that tile in shared memory as finished operands, where all warps read it.
#pragma once
#include "arch/hip/registers.h"
#include "attention/gfx9_operands.h"
#include "attention/prefill/kernel.h"
#include "attention/softmax.h"

namespace jitkv {

// An operand for each lane of each product. A lane reads those of two steps of a sum at once.
template <int kSums, int kSteps>
struct alignas(16) SmemOperands {
  Operand operands[kSums][ceil_div(kSteps, 2)][kWarpSize][2];

  JITKV_DEVICE Operand& operator()(uint32_t sum, uint32_t step, uint32_t lane) {
    return operands[sum][step / 2][lane][step % 2];
  }
};

template <class P>
struct Gfx9PrefillTraits : PrefillTraits<P> {
  using T = PrefillTraits<P>;
  static constexpr int kWarps = T::kStepTiles, kThreads = kWarps * kWarpSize, kRangeBlocks = 1;
  static constexpr int kWarpRows = T::kRows / kWarps;
  static_assert(kWarps == 4 && kWarpRows % 16 == 0, "a step has 64 keys, and a product 16 rows");
  using Keys = KeyFragment<typename T::Config, typename T::Key, ceil_div(T::kKeyDims, 16) * 16>;
  using Values = ValueFragment<typename T::Config, typename T::Value, ceil_div(T::kValueDims, 16) * 16>;

  // Where both do not fit, V takes K's place.
  static constexpr bool kSharesBuffer = T::Config::stages == 1;
  struct SharedStorage {
    union {
      SmemOperands<kWarps, Keys::kSteps> keys;
      SmemOperands<Values::kSteps, kWarps> values;
    } buffers[T::Config::stages];
    float key_scales[T::kStepKeys];
    alignas(VisibleKeys) char visible[T::kRows][sizeof(VisibleKeys)];
    alignas(8) uint16_t present[kWarps];
    typename PrefillScheduler<Gfx9PrefillTraits, kThreads>::Scratch scheduler;
    WorkQueue queue;
    WorkItem item;
  };
};

// One warp's share of a work item.
template <class T>
class Gfx9PrefillWarp {
  using P = typename T::Params;
  using Keys = typename T::Keys;
  using Values = typename T::Values;
  static constexpr Format kFormat = T::Query::format;
  static constexpr int kLaneRows = T::kWarpRows / 16, kTiles = T::kStepTiles, kLaneDims = 4 * Values::kSteps;
  using Layout = ScoreLayout<kLaneRows, 4 * kTiles, 4, 16>;
  using Scores = typename Layout::Scores;

 public:
  JITKV_DEVICE Gfx9PrefillWarp(const WarpCoord<T>& me, typename T::SharedStorage& shared) : me_(me), shared_(shared) {}

  JITKV_DEVICE void attend(const P& p, FaultSink errors, const KvSplit& split) {
    PagedKvSource<P, kTiles, kTiles> source(p, me_.lane, errors, split, me_.warp);
    const Mask<P> mask{p, split.all_queries};
    const KeyRange common = mask.common_keys(split.queries);
    const bool has_rows = me_.warp * T::kWarpRows < split.queries.count * T::kTileHeads;
    const uint32_t own_row = me_.warp * T::kWarpRows + me_.lane % T::kWarpRows;
    at<VisibleKeys>(shared_.visible[own_row]) = mask.visible(split.queries, T::query_of(own_row));
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      query_[j].load(p, me_, split.queries, row(j), me_.lane / 16, 0);
      head_scales_[j] = me_.head_scale(p.key);
      if constexpr (kConvertsQuery<T, kFormat>) head_scales_[j] *= convert_query<T, kFormat, 16, 16>(query_[j].words);
    }
    auto tile = source.tile(0);
    const auto fetch_keys = [&] { keys_.fetch(p.key, tile, me_), key_scales_.fetch(p.key, tile, me_); };
    const auto fetch_values = [&] { values_.fetch(p.value, tile, me_), value_scales_.fetch(p.value, tile, me_); };
    fetch_keys(), issue_loads(), fetch_values();
#pragma unroll 1
    for (int step = 0; step < (split.to - split.from) / kTiles; ++step) {
      const uint32_t present = tile.mask;
      const int first_key = tile.first_key - me_.warp * kTileKeys;
      tile = source.tile(step + 1);

      if (T::kSharesBuffer) __syncthreads();
      stage_keys(present), fetch_keys();
      __syncthreads();
      Operand probabilities[kLaneRows][kTiles];
      if (has_rows) compute_probabilities(p, first_key, common.holds(first_key, T::kStepKeys), probabilities);

      if (T::kSharesBuffer) __syncthreads();
      stage_values(present), fetch_values();
      __syncthreads();
      if (has_rows) multiply_values(probabilities);
    }
  }

  JITKV_DEVICE void epilogue(const P& p, const KvSplit& split, typename T::Partial& partial) {
    const QueryTile queries = split.queries;
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      const int own = row(j), result = first_result(p, split) + T::query_of(own), head = me_.heads.head(own);
      const bool exists = me_.heads.has(own, queries), speaks_for_row = exists && me_.lane < 16;
      const bool has_sink = p.sinks.address && exists && split.from == 0 && queries.position(T::query_of(own)) >= 0;
      if constexpr (CodecOf<typename T::Value>::kIsInt4) Values::rotate(output_[j]);
      Denominator denominator;
      float factor = softmax_.finish(j, has_sink ? sink_logit(p, head) : -bits_float(kInfinityBits), denominator) *
                     me_.head_scale(p.value);
      if (!split.is_whole) factor = partial.template fit<4, 16>(output_[j], factor, own, speaks_for_row);
      float own_weight = 0;
      if constexpr (kReadsPrefixes<P>) {
        if (exists && split.is_whole) own_weight = join_own_keys(p, result, head, denominator, factor);
      }
      if (speaks_for_row && split.is_whole) store_lse(p, result, head, denominator);
      else if (speaks_for_row) partial.denominators[own] = denominator;
      JITKV_UNROLL
      for (int k = 0; k < kLaneDims; k += 4) {
        const auto value = [&](int i) { return output_[j][Values::accumulator_of(k + i)] * factor; };
        const int first = Values::accumulator_of(k), dim = Values::dim(first / 4, lane_key(me_.lane, first % 4));
        Quad quad = {value(0), value(1), value(2), value(3)};
        if (!exists || (T::kValueDims % 16 && dim >= T::kValueDims)) continue;
        if constexpr (kReadsPrefixes<P>) {
          if (split.is_whole) quad = quad + Quad::of(own_values<4>(p, result, head, dim)) * own_weight;
        }
        if (split.is_whole) store_output(p, result, head, dim, quad);
        else partial.store(own * T::kRowQuads + dim / 4, quad);
      }
    }
  }

 private:
  JITKV_DEVICE int row(int j) const { return me_.warp * T::kWarpRows + 16 * j + me_.lane % 16; }
  JITKV_DEVICE auto& staged_keys() const { return shared_.buffers[0].keys; }
  JITKV_DEVICE auto& staged_values() const { return shared_.buffers[!T::kSharesBuffer].values; }

  JITKV_DEVICE void stage_keys(uint32_t present) {
    JITKV_UNROLL
    for (int s = 0; s < Keys::kSteps; ++s)
      staged_keys()(me_.warp, s, me_.lane) = keys_.template operand<kFormat>(s, me_.lane);
    if (T::Key::has_token_scales) shared_.key_scales[me_.warp * kTileKeys + me_.lane % 16] = key_scales_.of_own_key();
    shared_.present[me_.warp] = present;
  }

  // A token's scale goes into its values, which then need the range of the query's format.
  JITKV_DEVICE void stage_values(uint32_t present) {
    values_.arrive();
    const ValueMask mask(present, me_.lane);
    float scales[4];
    JITKV_UNROLL
    for (int i = 0; i < 4; ++i) scales[i] = value_scales_.of_lane_key(me_.lane, i);
    JITKV_UNROLL
    for (int s = 0; s < Values::kSteps; ++s) {
      Floats<4> x = values_.codes(s).floats();
      JITKV_UNROLL
      for (int i = 0; i < 4; ++i) x[i] = CodecOf<typename T::Value>::template fit<kFormat>(x[i] * scales[i]);
      staged_values()(s, me_.warp, me_.lane) =
          mask(T::Value::has_token_scales ? to_operand<kFormat>(x) : values_.codes(s).template operand<kFormat>());
    }
  }

  // P = softmax(Q @ K^T)
  JITKV_DEVICE void compute_probabilities(const P& p, int first_key, bool is_common,
                                          Operand (&probabilities)[kLaneRows][kTiles]) {
    Scores scores;
    JITKV_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      JITKV_UNROLL
      for (int j = 0; j < kLaneRows; ++j) {
        const Accumulator sum = mfma<kFormat, Keys::kSteps>([&](int s) { return staged_keys()(t, s, me_.lane); },
                                                            [&](int s) { return query_operand(query_[j], s); });
        JITKV_UNROLL
        for (int i = 0; i < 4; ++i) {
          const uint32_t key = t * kTileKeys + lane_key(me_.lane, i);
          scores[j][4 * t + i] = T::Key::has_token_scales ? sum[i] * shared_.key_scales[key] : sum[i];
        }
      }
    }
    const uint64_t present = *reinterpret_cast<const uint64_t*>(shared_.present);
    float factors[kLaneRows];
    const bool has_moved = softmax_.template exponentiate<kFormat>(p, head_scales_, scores, factors, [&] {
      if (is_common && present == ~uint64_t(0)) return;
      JITKV_UNROLL
      for (int j = 0; j < kLaneRows; ++j) {
        const VisibleKeys keys = at<VisibleKeys>(shared_.visible[row(j)]);
        const uint64_t seen = uint64_t(keys.bits(first_key + 32)) << 32 | keys.bits(first_key);
        const uint64_t own = (present & seen) >> lane_key(me_.lane, 0);
        apply_mask(scores[j], [&](int i) { return own >> (i / 4 * kTileKeys + i % 4) & 1; });
      }
    });
    if (has_moved) {
      JITKV_UNROLL
      for (int k = 0; k < kLaneRows * kLaneDims; ++k) output_[k % kLaneRows][k / kLaneRows] *= factors[k % kLaneRows];
    }
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      JITKV_UNROLL
      for (int t = 0; t < kTiles; ++t) {
        const float* const four = scores[j] + 4 * t;
        probabilities[j][t] = to_operand<kFormat>({{four[0], four[1], four[2], four[3]}});
      }
    }
  }

  // O += P @ V
  JITKV_DEVICE void multiply_values(const Operand (&probabilities)[kLaneRows][kTiles]) {
    JITKV_UNROLL
    for (int s = 0; s < Values::kSteps; ++s) {
      JITKV_UNROLL
      for (int j = 0; j < kLaneRows; ++j) {
        add_product<kFormat, kTiles>([&](int t) { return staged_values()(s, t, me_.lane); },
                                     [&](int t) { return probabilities[j][t]; }, s, output_[j]);
      }
    }
  }

  const WarpCoord<T>& me_;
  typename T::SharedStorage& shared_;
  QueryFragment<T, Keys::kFormat, 16 * Keys::kSteps> query_[kLaneRows];
  float head_scales_[kLaneRows];
  Keys keys_;
  Values values_;
  TokenScales<typename T::Key> key_scales_;
  TokenScales<typename T::Value> value_scales_;
  OnlineSoftmax<Layout> softmax_;
  float output_[kLaneRows][kLaneDims] = {};
};

template <class T>
__global__ __launch_bounds__(T::kThreads,
                             T::Config::waves_per_simd) void prefill_attention(JITKV_GRID_CONSTANT typename T::Params p,
                                                                               FaultSink errors,
                                                                               PrefillWorkspace<T> workspace) {
  auto& shared = shared_storage<typename T::SharedStorage>();
  WarpCoord<T> me;
  PrefillScheduler<T, T::kThreads>::run(p, errors, workspace, workspace.plans, shared.scheduler, shared.queue, me.warp);
  clear_unowned_rows<T, T::kThreads>(reloaded(p), threadIdx.x);
  WorkFetcher<T> fetcher;
  for (;; __syncthreads()) {
    me.lane = from_here(me.lane) % kWarpSize;
    if (me.warp == 0) {
      const WorkItem next =
          fetcher.next(reloaded(p), reloaded(workspace), reloaded(workspace).plans, shared.queue, me.lane);
      if (me.lane == 0) shared.item = next;
    }
    __syncthreads();
    const WorkItem item = shared.item;
    if (!item.exists()) break;
    me.heads = {item.head_tile};
    Gfx9PrefillWarp<T> warp(me, shared);
    warp.attend(reloaded(p), reloaded(errors), item.split);
    me.lane = from_here(me.lane) % kWarpSize;
    warp.epilogue(reloaded(p), shared.item.split, reloaded(workspace).partials[shared.item.slot]);
  }
  finish_prefill<T, T::kThreads>(reloaded(p), reloaded(workspace), shared.queue, me.warp, [] { __syncthreads(); });
}

template <class P>
Status run_prefill(const P& p, Context& context) {
  using T = Gfx9PrefillTraits<P>;
  using Shared = typename T::SharedStorage;
  const auto kernel = prefill_attention<T>;
  return launch_prefill<T, Shared>(p, context, kernel, [&](const PrefillWorkspace<T>& workspace) {
    return launch_persistent<Shared>(context, kernel, workspace.blocks, T::kThreads, p, fault_sink(context), workspace);
  });
}

}  // namespace jitkv

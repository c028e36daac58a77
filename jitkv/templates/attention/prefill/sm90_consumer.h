// A consumer warpgroup of the SM90 prefill kernel: 64 rows of each Q tile, from scores to the output.
#pragma once
#include "arch/barrier.h"
#include "arch/cuda/mma.h"
#include "attention/prefill/sm90_loaders.h"
#include "attention/query.h"
#include "attention/softmax.h"
#include "common/transpose.h"

namespace jitkv {

template <class T>
class Sm90Consumer {
  using P = typename T::Params;
  using Config = typename T::Config;
  using Shared = typename T::SharedStorage;
  using Layout = ScoreLayout<2, T::kStepKeys / 4, 4, 1>;
  using Scores = typename Layout::Scores;
  using Softmax = OnlineSoftmax<Layout>;
  static constexpr Format kKeyFormat = T::template kOperandFormat<typename T::Key>;
  static constexpr Format kValueFormat = T::template kOperandFormat<typename T::Value>;
  static constexpr int kKeySteps = ceil_div(T::kKeyDims, 16), kLaneDims = T::ValueTile::kAtoms * 16;
  using Output = float[2][kLaneDims];
  using Probabilities = uint4[T::kStepTiles];
  static constexpr int kThreads = T::kConsumers * kWarpgroupThreads;
  // Named barriers: one for all consumers, one for each warpgroup's turn, and one for it to meet at.
  static constexpr uint32_t kCombine = 1, kTurn = 2, kMeeting = kTurn + T::kConsumers;

 public:
  JITKV_DEVICE Sm90Consumer(const P& p, Shared& shared, uint32_t warp) : p_(p), shared_(shared), warp_(warp) {}

  JITKV_DEVICE void run(const PrefillWorkspace<T>& workspace) {
    clear_unowned_rows<T, kThreads>(p_, threadIdx.x - kWarpgroupThreads);
    if (group() == T::kConsumers - 1) pass_turn();
    for (Pipeline<2>::Position at;; sync_warp(), shared_.item_pipeline.release(at)) {
      shared_.item_pipeline.wait(at);
      const WorkItem& item = shared_.items[at.stage];
      if (!item.exists()) break;
      // Through a shuffle, the compiler knows these to be the same in all lanes.
      const int steps = shuffle(uint32_t(item.split.to - item.split.from) / T::kStepTiles, 0);
      if (shuffle(uint32_t(item.split.queries.count * T::kTileHeads), 0) <= group() * 64) {
        skip(steps);
        continue;
      }
      Output output = {};
      Softmax softmax;
      if (steps) attend(item, steps, softmax, output);
      epilogue(item, softmax, output, workspace);
    }
    if (group() == 0) take_turn();  // so that no arrival is left over
    if (kReadsPrefixes<P>) wait_for_previous_kernel();
    finish_prefill<T, kThreads>(p_, workspace, shared_.queue, warp_, [] { named_barrier_sync<kThreads>(kCombine); });
  }

 private:
  JITKV_DEVICE uint32_t group() const { return warp_ / 4; }
  static JITKV_DEVICE uint32_t lane() { return threadIdx.x % kWarpSize; }
  JITKV_DEVICE uint32_t row(int j) const { return 16 * warp_ + 8 * j + lane() / 4; }

  // Two warpgroups start their products in turn, so that one's softmax runs beside the other's products.
  // Three or four keep the tensor cores busy without that.
  JITKV_DEVICE void take_turn() const {
    if (Config::overlaps) named_barrier_sync<2 * kWarpgroupThreads>(kTurn + group());
  }
  JITKV_DEVICE void pass_turn() const {
    if (Config::overlaps)
      named_barrier_arrive<2 * kWarpgroupThreads>(kTurn + (group() + 1 == T::kConsumers ? 0 : group() + 1));
  }

  // A warpgroup with no rows still gives back each buffer.
  JITKV_DEVICE void skip(int steps) {
    if (steps) shared_.query_pipeline.wait(query_at_), sync_warp(), shared_.query_pipeline.release(query_at_);
    steps_done_ += steps;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      take_turn(), pass_turn();
      shared_.key_pipeline.wait(key_at_), sync_warp(), shared_.key_pipeline.release(key_at_);
      shared_.value_pipeline.wait(value_at_), sync_warp(), shared_.value_pipeline.release(value_at_);
    }
  }

  JITKV_DEVICE void attend(const WorkItem& item, int steps, Softmax& softmax, Output& output) {
    Scores scores;
    Probabilities probabilities;
    float factors[2];
    prepare_query(item);
    if constexpr (Config::overlaps) {
      // The softmax of one step runs beside the second product of the step before.
      wait_for_keys(), start_scores(scores), pass_turn();
      finish_scores<0>(scores, steps == 1);
      exponentiate(item, softmax, scores, factors);
      round(scores, probabilities);
      if (steps > 1) wait_for_keys();
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        start_scores(scores);
        start_output(probabilities, output), pass_turn();
        finish_scores<1>(scores, step + 1 == steps);
        const bool has_moved = exponentiate(item, softmax, scores, factors);
        // Here, this wait also stops ptxas from moving the next one up before the exponentials.
        if (step + 1 < steps) wait_for_keys();
        finish_output(output);
        if (has_moved) rescale(output, factors);
        round(scores, probabilities);
      }
      start_output(probabilities, output), finish_output(output);
    } else {
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        wait_for_keys(), start_scores(scores);
        finish_scores<0>(scores, step + 1 == steps);
        if (exponentiate(item, softmax, scores, factors)) rescale(output, factors);
        round(scores, probabilities);
        start_output(probabilities, output), finish_output(output);
      }
    }
  }

  JITKV_DEVICE void prepare_query(const WorkItem& item) {
    const uint32_t kv_head = typename T::HeadTile{item.head_tile}.kv_head();
    key_scales_[0] = key_scales_[1] = T::Key::has_token_scales ? 1.f : load_scale(p_.key.scale, {}, kv_head);
    shared_.query_pipeline.wait(query_at_);
    if constexpr (kConvertsQuery<T, kKeyFormat>) {
      JITKV_UNROLL
      for (int j = 0; j < 2; ++j) key_scales_[j] *= convert_row(row(j));
    }
    fence_proxy_async();
    if (kConvertsQuery<T, kKeyFormat>) named_barrier_sync<kWarpgroupThreads>(kMeeting + group());
  }

  // Four lanes convert a row of Q in place. Returns what its scores must be multiplied by.
  JITKV_DEVICE float convert_row(uint32_t row) {
    constexpr int kLaneVectors = T::QueryRows::kVectors / 4;
    uint32_t words[4 * kLaneVectors];
    const auto vector = [&](int v) -> auto& {
      return at<AlignedWords<4>>(shared_.query.vector(row, 4 * v + lane() % 4));
    };
    JITKV_UNROLL
    for (int v = 0; v < kLaneVectors; ++v) {
      const AlignedWords<4> loaded = vector(v);
      JITKV_UNROLL
      for (int w = 0; w < 4; ++w) words[4 * v + w] = loaded.words[w];
    }
    const float factor = convert_query<T, kKeyFormat, 8, 1>(words);
    JITKV_UNROLL
    for (int v = 0; v < kLaneVectors; ++v)
      vector(v) = {{words[4 * v], words[4 * v + 1], words[4 * v + 2], words[4 * v + 3]}};
    return factor;
  }

  JITKV_DEVICE void wait_for_keys() {
    shared_.key_pipeline.wait(key_at_);
    if (KeyLoader<T>::kNeedsFence) fence_proxy_async();
  }

  // S = Q @ K^T. Q stays in shared memory: in registers, ptxas 13 may overwrite it with P.
  JITKV_DEVICE void start_scores(Scores& scores) {
    take_turn();
    const auto& keys = shared_.keys[key_at_.stage];
    wgmma_fence();
    JITKV_UNROLL
    for (int k = 0; k < kKeySteps; ++k)
      wgmma_ss<kKeyFormat>(scores, shared_.query.dims_from(k, 64 * group()), keys.dims_from(k), k);
    wgmma_commit_group();
  }

  template <int kPending>
  JITKV_DEVICE void finish_scores(Scores& scores, bool is_last) {
    const auto& info = shared_.steps[steps_done_ % T::kStepInfos];
    needs_mask_ = *reinterpret_cast<const uint32_t*>(info.needs_mask);
    wgmma_wait_group<kPending>(scores);
    shared_.key_pipeline.release(key_at_);
    if (is_last) shared_.query_pipeline.release(query_at_);
  }

  // S becomes P. Returns whether O must first be multiplied by `factors`.
  JITKV_DEVICE bool exponentiate(const WorkItem& item, Softmax& softmax, Scores& scores, float (&factors)[2]) {
    const auto& info = shared_.steps[steps_done_++ % T::kStepInfos];
    return softmax.template exponentiate<kValueFormat>(p_, key_scales_, scores, factors, [&] {
      if (!needs_mask_) return;
      const Mask<P> mask{p_, item.split.all_queries};
      JITKV_UNROLL
      for (int j = 0; j < 2; ++j) {
        const VisibleKeys keys = mask.visible(item.split.queries, T::query_of(row(j)));
        uint32_t words[ceil_div(T::kStepKeys, 32)];
        JITKV_UNROLL
        for (int w = 0; 32 * w < T::kStepKeys; ++w) {
          const uint32_t present = reinterpret_cast<const uint32_t*>(info.present)[w];
          words[w] = (present & keys.bits(info.first_key + 32 * w)) >> wgmma_column(lane(), 0);
        }
        apply_mask(scores[j], [&](int i) { return words[i / 8] >> wgmma_column(0, i % 8) & 1; });
      }
    });
  }

  static JITKV_DEVICE void round(const Scores& scores, Probabilities& probabilities) {
    JITKV_UNROLL
    for (int k = 0; k < T::kStepTiles; ++k) {
      const auto pair = [&](int j, int i) {
        return Hardware<kValueFormat>::encode(scores[j][4 * k + i], scores[j][4 * k + i + 1]);
      };
      probabilities[k] = {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
    }
  }

  static JITKV_DEVICE void rescale(Output& output, const float (&factors)[2]) {
    JITKV_UNROLL
    for (int k = 0; k < 2 * kLaneDims; ++k) output[k % 2][k / 2] *= factors[k % 2];
  }

  // O += P @ V
  JITKV_DEVICE void start_output(Probabilities& probabilities, Output& output) {
    shared_.value_pipeline.wait(value_at_);
    if (ValueLoader<T>::kNeedsFence) fence_proxy_async();
    pin_registers(probabilities), pin_registers(output);
    wgmma_fence();
    JITKV_UNROLL
    for (int k = 0; k < T::kStepTiles; ++k) {
      const uint64_t values = shared_.values[value_at_.stage].rows_from(k);
      wgmma_rs<kValueFormat, !T::ValueTile::kIsTransposed>(output, probabilities[k], values);
    }
    wgmma_commit_group();
  }

  JITKV_DEVICE void finish_output(Output& output) {
    wgmma_wait_group<0>(output);
    shared_.value_pipeline.release(value_at_);
  }

  JITKV_DEVICE void epilogue(const WorkItem& item, Softmax& softmax, Output& output,
                             const PrefillWorkspace<T>& workspace) const {
    const typename T::HeadTile heads{item.head_tile};
    const QueryTile queries = item.split.queries;
    if (16 * warp_ >= queries.count * T::kTileHeads) return;
    const float value_scale = T::Value::has_token_scales ? 1.f : load_scale(p_.value.scale, {}, heads.kv_head());
    JITKV_UNROLL
    for (int j = 0; j < 2; ++j) {
      const int own = row(j), result = first_result(p_, item.split) + T::query_of(own), head = heads.head(own);
      const bool exists = heads.has(own, queries), speaks_for_row = exists && lane() % 4 == 0;
      const bool has_sink =
          p_.sinks.address && exists && item.split.from == 0 && queries.position(T::query_of(own)) >= 0;
      if constexpr (CodecOf<typename T::Value>::kIsInt4) hadamard<hadamard_order(T::kValueDims), 2, 4>(output[j]);
      Denominator denominator;
      float factor =
          softmax.finish(j, has_sink ? sink_logit(p_, head) : -bits_float(kInfinityBits), denominator) * value_scale;
      if (item.split.is_whole) {
        using Out = decltype(P::out);
        if constexpr (kReadsPrefixes<P>) {
          if (exists) add_own_keys(result, head, denominator, factor, output[j]);
        }
        if (speaks_for_row) store_lse(p_, result, head, denominator);
        store_row<Out::format, Out::access>(output[j], factor, exists, result_addresses(p_, result, head));
      } else {
        auto& partial = workspace.partials[item.slot];
        char* const start = reinterpret_cast<char*>(partial.quads) + own * T::kRowQuads * sizeof(partial.quads[0]);
        if (speaks_for_row) partial.denominators[own] = denominator;
        // The columns past the head's end are sums of whatever shared memory held.
        const auto& values = reinterpret_cast<const float (&)[T::kValueDims / 4]>(output[j]);
        store_row<Format::kFloat16, 8>(output[j], partial.template fit<4>(values, factor, own, speaks_for_row), exists,
                                       [&](int dim) { return start + 2 * dim; });
      }
    }
  }

  JITKV_DEVICE void add_own_keys(int result, int head, Denominator& denominator, float& factor,
                                 float (&values)[kLaneDims]) const {
    wait_for_previous_kernel();
    const float weight = join_own_keys(p_, result, head, denominator, factor);
    JITKV_UNROLL
    for (int k = 0; 4 * k < T::kValueDims; k += 2) {
      const Floats<2> own = own_values<2>(p_, result, head, wgmma_column(lane(), k));
      values[k] = values[k] * factor + own[0] * weight, values[k + 1] = values[k + 1] * factor + own[1] * weight;
    }
    factor = 1;
  }

  // Four lanes trade their pairs of dims, so that each stores 16 bytes at once.
  template <Format F, int kAccess>
  static JITKV_DEVICE void store_row(const float (&values)[kLaneDims], float factor, bool exists, auto address_of) {
    JITKV_UNROLL
    for (int first = 0; first < T::kValueDims; first += 32) {
      Pack<Format::kBits32, 4> pairs;
      JITKV_UNROLL
      for (int w = 0; w < 4; ++w) {
        const auto value = [&](int i) {
          return CodecOf<typename T::Value>::template fit<F>(values[first / 4 + 2 * w + i] * factor);
        };
        pairs.words[w] = Hardware<F>::encode(value(0), value(1));
      }
      pairs = transpose(pairs);
      const Pack<F, 8> eight = {{pairs.words[0], pairs.words[1], pairs.words[2], pairs.words[3]}};
      const int dim = first + lane() % 4 * 8;
      if (exists && (first + 32 <= T::kValueDims || dim < T::kValueDims))
        eight.template store<kAccess>([&](int i) { return address_of(dim + i); });
    }
  }

  const P& p_;
  Shared& shared_;
  const uint32_t warp_;  // among the consumers
  typename Pipeline<T::kStages>::Position key_at_, value_at_;
  Pipeline<1>::Position query_at_;
  uint32_t steps_done_ = 0, needs_mask_;
  float key_scales_[2];
};

}  // namespace jitkv

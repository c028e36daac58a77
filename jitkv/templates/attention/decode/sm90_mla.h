// decode_mla with many query heads on SM90, where the products cost more than the loads. A block
// takes 64 rows and 64 keys a step. Its first warpgroup finds P while the second, the producer,
// fetches the next step. Then each adds up half of O's dims, at its own pace.
#pragma once
#include "arch/barrier.h"
#include "attention/decode/kernel.h"
#include "attention/decode/sm90_mla_loader.h"
#include "attention/softmax.h"

namespace jitkv {

template <class P>
class Sm90MlaBlock {
 public:
  using T = DecodeTraits<P>;
  // 64 rows of MLA in fp32 would be as many bytes as a hundred keys.
  using Partial = Fp16Partial<T>;

 private:
  static_assert(T::kRows == 64 && T::kKvWarps == 4 && T::kDimWarps == 2 && T::kBlockTiles == 1,
                "two warpgroups share the 64 rows of one head tile");
  static_assert(P::is_latent && T::kValueDims == 256, "V is the first 512 dims of K");
  using Coord = WarpCoord<T>;
  using Loader = MlaLoader<T>;
  static constexpr Format kFormat = Loader::kFormat;
  static constexpr int kStepTiles = 4, kStepKeys = kStepTiles * kTileKeys;
  using Layout = ScoreLayout<2, kStepKeys / 4, 4, 1>;
  using Softmax = OnlineSoftmax<Layout>;
  using Output = float[2][T::kValueDims / 4];
  using Probabilities = uint4[kStepTiles];

  struct Source {
    typename T::KvSource tiles;
    typename T::KvTile next;
    typename Loader::Codes codes;
  };

  // Named barriers. There is one kKeysRead for each set of keys, as the first warpgroup may arrive
  // at the next before the second has passed the last.
  enum Barrier { kKeysIn = 1, kProbabilitiesIn, kKeysRead };

 public:
  struct SharedStorage {
    typename Loader::Rows query;
    union {
      typename Loader::Rows keys[2];
      Quad output[T::kWarps][16][T::kWarpQuads + 2];  // padded, to spread rows over the banks
    };
    // From each thread of the first warpgroup to its twin in the second.
    uint4 probabilities[kStepTiles][kWarpgroupThreads];
    float2 rescales[kWarpgroupThreads], normalisers[kWarpgroupThreads];
    alignas(8) uint16_t masks[2][kStepTiles];
    KernelStorage<T> kernel;
  };

  // A warpgroup's warps are consecutive. Each loads one tile of a step, and holds 16 rows of O.
  static JITKV_DEVICE Coord coord() {
    Coord me;
    me.dim_part = me.warp / kStepTiles, me.kv_part = me.warp % kStepTiles;
    return me;
  }

  JITKV_DEVICE Sm90MlaBlock(const P& p, const Coord& me) : scale_(me.head_scale(p.key)) {}

  JITKV_DEVICE void attend(const P& p, const Coord& me, FaultSink errors, const KvSplit& split, int, auto publish,
                           SharedStorage& shared, Partial* partial) {
    const bool is_producer = me.dim_part;
    Source source{{p, me.lane, errors, split, me.kv_part}};
    const int keys = lesser(split.to * kTileKeys, split.queries.length) - split.from * kTileKeys;
    const int steps = ceil_div(greater(keys, 0), kStepKeys);
    if (is_producer && steps) {
      Loader::fetch_query(p, me, split.queries, shared.query);
      load_codes(p, me, source, 0), fetch_keys(p, me, source, 0, shared);
    }
    publish();
    Softmax softmax;
    Output output = {};
    if (is_producer) produce(p, me, source, steps, shared, output);
    else consume(p, me, split, steps, softmax, shared, output);
    epilogue(p, me, split, softmax, output, shared, *partial);
  }

 private:
  static JITKV_DEVICE uint32_t twin() { return threadIdx.x % kWarpgroupThreads; }
  static JITKV_DEVICE int row(const Coord& me, int j) { return me.kv_part * 16 + j * 8 + me.lane / 4; }
  static JITKV_DEVICE void arrive(uint32_t barrier) { named_barrier_arrive<T::kThreads>(barrier); }
  static JITKV_DEVICE void sync(uint32_t barrier) { named_barrier_sync<T::kThreads>(barrier); }

  // Codes pass through registers, so they can be loaded before their buffer is free.
  static JITKV_DEVICE void load_codes(const P& p, const Coord& me, Source& source, int step) {
    if (!Loader::kWidens) return;
    source.next = source.tiles.tile(step);
    source.codes = Loader::load_codes(p, me, source.next);
  }

  static JITKV_DEVICE void fetch_keys(const P& p, const Coord& me, Source& source, int step, SharedStorage& shared) {
    const auto tile = Loader::kWidens ? source.next : source.tiles.tile(step);
    Loader::fetch_keys(p, me, tile, source.codes, shared.keys[step % 2]);
    if (me.lane == 0) shared.masks[step % 2][me.kv_part] = tile.mask;
    cp_async_commit_group();
  }

  static JITKV_DEVICE void rescale(Output& output, const float (&factors)[2]) {
    if (!ballot(factors[0] != 1 || factors[1] != 1)) return;
    JITKV_UNROLL
    for (int k = 0; k < 2 * T::kValueDims / 4; ++k) output[k % 2][k / 2] *= factors[k % 2];
  }

  // O += P @ V, while meanwhile() runs.
  static JITKV_DEVICE void multiply_values(const Coord& me, const SwizzledBlock* keys,
                                           const Probabilities& probabilities, Output& output, auto meanwhile) {
    const SwizzledBlock* const values = keys + me.dim_part * (T::kValueDims / 64);
    pin_registers(output), wgmma_fence();
    JITKV_UNROLL
    for (int k = 0; k < kStepTiles; ++k)
      wgmma_rs<kFormat, true>(output, probabilities[k], values->descriptor(k * kTileKeys * 128));
    wgmma_commit_group();
    meanwhile();
    wgmma_wait_group<0>(output);
  }

  // P = softmax(Q @ K^T) for one step, and the factors by which O must shrink first.
  JITKV_DEVICE void find_probabilities(const P& p, const Coord& me, const KvSplit& split, int step, Softmax& softmax,
                                       SharedStorage& shared, Probabilities& probabilities, float (&factors)[2]) const {
    typename Layout::Scores scores;
    pin_registers(scores), wgmma_fence();
    JITKV_UNROLL
    for (int k = 0; k < 4 * Loader::kRowBlocks; ++k) {
      const uint32_t offset = k / 4 * sizeof(SwizzledBlock) + k % 4 * 32;
      wgmma_ss<kFormat>(scores, shared.query->descriptor(offset), shared.keys[step % 2]->descriptor(offset), k);
    }
    wgmma_commit_group();
    wgmma_wait_group<0>(scores);
    JITKV_UNROLL
    for (int i = 0; i < 2 * Layout::kKeys; ++i) scores[i % 2][i / 2] *= scale_ * p.softmax_scale * kLog2E;

    const Mask<P> mask{p, split.all_queries};
    const uint64_t present = *reinterpret_cast<uint64_t*>(shared.masks[step % 2]);
    const int first_key = split.from * kTileKeys + step * kStepKeys;
    if (~present || !mask.common_keys(split.queries).holds(first_key, kStepKeys)) {
      JITKV_UNROLL
      for (int j = 0; j < 2; ++j) {
        const VisibleKeys keys = mask.visible(split.queries, T::query_of(row(me, j)));
        const uint64_t visible = present & (uint64_t(keys.bits(first_key + 32)) << 32 | keys.bits(first_key));
        const uint64_t own = visible >> wgmma_column(me.lane, 0);
        apply_mask(scores[j], [&](int i) { return own >> wgmma_column(0, i) & 1; });
      }
    }

    factors[0] = factors[1] = 1.f;
    softmax.update_max([&](int j) { return max_of<Layout::kKeys>([&](int i) { return scores[j][i]; }); },
                       [&](int j, float factor) { factors[j] = factor; });
    uint32_t pairs[2][Layout::kKeys / 2];
    JITKV_UNROLL
    for (int i = 0; i < Layout::kKeys; ++i) {
      const int j = i % 2;
      float &low = scores[j][i - j], &high = scores[j][i - j + 1];
      pairs[j][i / 2] = Hardware<kFormat>::encode(softmax.probability(j, low), softmax.probability(j, high));
      Hardware<kFormat>::decode(pairs[j][i / 2], low, high);
    }
    softmax.add_to_sums(scores);
    JITKV_UNROLL
    for (int k = 0; k < kStepTiles; ++k)
      probabilities[k] = {pairs[0][2 * k], pairs[1][2 * k], pairs[0][2 * k + 1], pairs[1][2 * k + 1]};
  }

  JITKV_DEVICE void consume(const P& p, const Coord& me, const KvSplit& split, int steps, Softmax& softmax,
                            SharedStorage& shared, Output& output) const {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      Probabilities probabilities;
      float factors[2];
      sync(kKeysIn);
      find_probabilities(p, me, split, step, softmax, shared, probabilities, factors);
      JITKV_UNROLL
      for (int k = 0; k < kStepTiles; ++k) shared.probabilities[k][twin()] = probabilities[k];
      shared.rescales[twin()] = {factors[0], factors[1]};
      arrive(kProbabilitiesIn);
      rescale(output, factors);
      multiply_values(me, shared.keys[step % 2], probabilities, output, [] {});
      if (step + 2 < steps) arrive(kKeysRead + step % 2);
    }
  }

  // The query and the first step's keys are on their way.
  static JITKV_DEVICE void produce(const P& p, const Coord& me, Source& source, int steps, SharedStorage& shared,
                                   Output& output) {
    const auto pass_keys_on = [] { cp_async_wait_group<0>(), fence_proxy_async(), arrive(kKeysIn); };
    if (steps) pass_keys_on(), load_codes(p, me, source, 1);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const bool has_next = step + 1 < steps;
      if (has_next) {
        if (step) sync(kKeysRead + (step - 1) % 2);
        fetch_keys(p, me, source, step + 1, shared);
      }
      sync(kProbabilitiesIn);
      Probabilities probabilities;
      JITKV_UNROLL
      for (int k = 0; k < kStepTiles; ++k) probabilities[k] = shared.probabilities[k][twin()];
      rescale(output, {shared.rescales[twin()].x, shared.rescales[twin()].y});
      multiply_values(me, shared.keys[step % 2], probabilities, output, [&] {
        if (has_next) pass_keys_on();
        load_codes(p, me, source, step + 2);
      });
    }
  }

  JITKV_DEVICE void epilogue(const P& p, const Coord& me, const KvSplit& split, Softmax& softmax, Output& output,
                             SharedStorage& shared, Partial& partial) const {
    float factors[2];
    if (me.dim_part == 0) {
      JITKV_UNROLL
      for (int j = 0; j < 2; ++j) {
        const int own = row(me, j);
        Denominator denominator;
        factors[j] = softmax.finish(j, -bits_float(kInfinityBits), denominator) * scale_;
        if (me.lane % 4 || !me.heads.has(own, split.queries)) continue;
        if (split.is_whole) store_lse(p, split.queries.first_row + T::query_of(own), me.heads.head(own), denominator);
        else partial.denominators[own] = denominator;
      }
      shared.normalisers[twin()] = {factors[0], factors[1]};
    }
    __syncthreads();  // O takes the keys' place
    factors[0] = shared.normalisers[twin()].x, factors[1] = shared.normalisers[twin()].y;
    JITKV_UNROLL
    for (int j = 0; j < 2 && !split.is_whole; ++j) {
      const bool stores = me.lane % 4 == 0 && me.heads.has(row(me, j), split.queries);
      factors[j] = partial.template fit<4>(output[j], factors[j], row(me, j) * 2 + me.dim_part, stores);
    }
    rescale(output, factors);
    store_rows(p, me, split, output, shared, partial);
    __syncthreads();  // and the next split's keys take its place
  }

  // A lane's values lie in pairs along two rows. Through shared memory they become whole lines.
  static JITKV_DEVICE void store_rows(const P& p, const Coord& me, const KvSplit& split, const Output& output,
                                      SharedStorage& shared, Partial& partial) {
    auto& rows = shared.output[me.warp];
    JITKV_UNROLL
    for (int i = 0; i < T::kValueDims / 4; ++i) {
      const int j = i % 2;
      float2* const pairs = reinterpret_cast<float2*>(rows[j * 8 + me.lane / 4]);
      pairs[i / 2 * 4 + me.lane % 4] = {output[j][i - j], output[j][i - j + 1]};
    }
    sync_warp();
#pragma unroll 4
    for (int i = 0; i < 16; ++i) {
      const int row = me.kv_part * 16 + i, token = split.queries.first_row + T::query_of(row);
      JITKV_UNROLL
      for (int first = 0; first < T::kWarpQuads; first += kWarpSize) {
        const Quad quad = rows[i][first + me.lane];
        const int column = me.dim_part * T::kWarpQuads + first + me.lane;
        if (!me.heads.has(row, split.queries)) continue;
        if (split.is_whole) store_output(p, token, me.heads.head(row), 4 * column, quad);
        else partial.store(row * T::kRowQuads + column, quad);
      }
    }
  }

  const float scale_;
};

template <class P>
Status run_decode_wide(const P& p, Context& context) {
  return launch_split_kv<Sm90MlaBlock<P>>(p, context);
}

}  // namespace jitkv

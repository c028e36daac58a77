// The decode main loop on NVIDIA. Each warp keeps its own ring of tiles in shared memory, so warps
// never wait for each other's loads. It computes S^T = K @ Q^T and O^T = V^T @ P^T.
#pragma once
#include "attention/decode/fragments.h"
#include "attention/decode/warp_block.h"
#include "attention/sm80_tiles.h"

namespace jitkv {

template <class P>
class Sm80Mainloop {
 public:
  using T = DecodeTraits<P>;
  using Key = typename T::Key;
  using Rope = typename T::Rope;
  using Value = typename T::Value;
  static_assert(T::kRows % 8 == 0, "a product covers 8 query rows");
  static constexpr int kFragments = T::kRows / 8, kLaneRows = 2 * kFragments;
  using Layout = ScoreLayout<kLaneRows, 2, 8, 4>;
  using Scores = typename Layout::Scores;
  static constexpr int kLookahead = T::Config::stages - 1, kLaneDims = T::kValueDims / 8;
  using Keys = RowTile<Key, T::kKeyDims>;
  using Values = CacheTile<Value, P::is_latent ? 0 : T::kValueDims>;  // in MLA, V is the keys' tile
  using Ropes = RowTile<Rope, T::kRopeDims>;

  struct alignas(128) Stage {
    Keys keys;
    Values values;
    Ropes rope;
    typename Keys::Scales key_scales;
    typename Values::Scales value_scales;
    uint32_t mask;
  };
  struct WarpStorage {
    Stage stages[T::Config::stages];
  };

  // With 32 rows the registers cannot hold the query, so the warps along the keys share it here.
  static constexpr bool kParksQuery = T::kRows == 32;
  static constexpr int kKeySteps = T::kKeyDims / 16;
  struct BlockStorage {
    uint2 query[kParksQuery ? T::kBlockTiles * T::kDimWarps * kFragments * kKeySteps : 1][kWarpSize];
  };

  JITKV_DEVICE int row(int j) const { return j / 2 * 8 + me_.lane % 4 * 2 + j % 2; }
  JITKV_DEVICE int key(int i) const { return me_.lane / 4 + 8 * i; }
  JITKV_DEVICE int dim(int k) const { return Values::column(me_.lane, k); }

  JITKV_DEVICE Sm80Mainloop(const P& p, const WarpCoord<T>& me, QueryTile queries, WarpStorage& ring,
                            BlockStorage& block)
      : p_(p), me_(me), ring_(ring), block_(block) {
    JITKV_UNROLL
    for (int n = 0; n < kFragments; ++n) {
      const int row = 8 * n + me.lane / 4;
      query_[n].load(p, me, queries, row, me.lane % 4, me.dim_part * T::kKeyDims);
      query_rope_[n].load(p, me, queries, row, me.lane % 4, Key::head_dim + me.dim_part * T::kRopeDims);
    }
  }

  JITKV_DEVICE void prepare_query() {
    if (CodecOf<Key>::kIsInt4 && !kParksQuery && !has_tiles_) return;  // a rotation takes long
    JITKV_UNROLL
    for (int n = 0; n < kFragments; ++n) {
      float factor;
      if constexpr (CodecOf<Key>::kIsInt4) factor = rotate_query(query_[n].words);
      else factor = query_[n].template prepare<1>();
      const float rope_factor = query_rope_[n].template prepare<1>();
      JITKV_UNROLL
      for (int j = 2 * n; j < 2 * n + 2; ++j) {
        factors_[j] = KeyQuery::kIsShifted ? shuffle(factor, row(j) % 8 * 4) * Keys::Scales::kUnit : 1.f;
        rope_factors_[j] = RopeQuery::kIsShifted ? shuffle(rope_factor, row(j) % 8 * 4) : 1.f;
      }
      if (!kParksQuery || me_.kv_part) continue;
      JITKV_UNROLL
      for (int step = 0; step < kKeySteps; ++step) parked(n, step) = operand(query_[n], step);
    }
    if (kParksQuery && T::kKvWarps > 1) __syncthreads();
  }

  JITKV_DEVICE void fetch(typename T::KvSource& source, int step) {
    if (step < source.num_tiles()) {
      const auto tile = source.tile(step);
      has_tiles_ = true;
      Stage& stage = ring_.stages[filling_];
      sync_warp();  // every lane has finished with the stage's last tile
      constexpr L2 kHint = P::is_sparse ? L2::kSectors : T::kGroupTiles == 1 ? L2::kReadOnce : L2::kWholeLine;
      const uint32_t head = me_.heads.kv_head(), part = me_.dim_part, lane = me_.lane;
      stage.keys.template fetch<kHint>(p_.key, tile, head, part * T::kKeyDims, lane);
      stage.rope.template fetch<kHint>(p_.rope, tile, head, part * T::kRopeDims, lane);
      stage.values.template fetch<kHint>(p_.value, tile, head, part * T::kValueDims, lane);
      stage.key_scales.fetch(p_.key, tile, head, part * T::kKeyDims, lane);
      stage.value_scales.fetch(p_.value, tile, head, part * T::kValueDims, lane);
      if (me_.lane == 0) stage.mask = tile.mask;
    }
    cp_async_commit_group();
    filling_ = filling_ == kLookahead ? 0 : filling_ + 1;
  }

  JITKV_DEVICE uint32_t wait() {
    cp_async_wait_group<kLookahead>();
    sync_warp();
    return current().mask;
  }

  JITKV_DEVICE void multiply_keys(Scores& scores) {
    Scores latent = {}, rope = {};
    multiply(current().keys, current().key_scales, latent,
             [&](int n, int step) { return kParksQuery ? parked(n, step) : operand(query_[n], step); });
    multiply(current().rope, {}, rope, [&](int n, int step) { return operand(query_rope_[n], step); });
    JITKV_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float scale = current().key_scales.of_key(key(i));
      JITKV_UNROLL
      for (int j = 0; j < kLaneRows; ++j) {
        scores[j][i] = latent[j][i] * factors_[j] * scale;
        if (T::kRopeDims) scores[j][i] += rope[j][i] * rope_factors_[j] * (Rope::has_token_scales ? scale : 1.f);
      }
    }
  }

  JITKV_DEVICE float value_scale(int i) {
    return P::is_latent ? current().key_scales.of_key(key(i)) : current().value_scales.of_key(key(i));
  }

  // Leaves P as it was rounded.
  JITKV_DEVICE void multiply_values(Scores& probabilities, float (&output)[kLaneRows][kLaneDims]) {
    constexpr Format kFormat = kMmaFormat<kFormatOf<Value>>;
    uint32_t b[kFragments][2];
    JITKV_UNROLL
    for (int n = 0; n < kFragments; ++n) {
      JITKV_UNROLL
      for (int i = 0; i < 2; ++i) {
        float &even = probabilities[2 * n][i], &odd = probabilities[2 * n + 1][i];
        const uint32_t pair = Hardware<kFormat>::encode(even, odd);
        Hardware<kFormat>::decode(pair, even, odd);
        b[n][i] = movmatrix_trans(pair);
      }
    }
    const auto add = [&](int step, uint2 first, uint2 second) {
      JITKV_UNROLL
      for (int n = 0; n < kFragments; ++n) {
        mma_m16n8k16<kFormat>(output[2 * n][2 * step], output[2 * n + 1][2 * step], output[2 * n][2 * step + 1],
                              output[2 * n + 1][2 * step + 1], first, second, {b[n][0], b[n][1]});
      }
    };
    Stage& stage = current();
    if constexpr (P::is_latent) stage.keys.for_each_column_step(stage.key_scales, me_.lane, add);
    else if constexpr (Value::is_transposed) stage.values.for_each_column_step(stage.mask, me_.lane, add);
    else stage.values.for_each_column_step(stage.value_scales, me_.lane, add);
  }

 private:
  using KeyQuery = QueryFragment<T, kFormatOf<Key>, T::kKeyDims>;
  using RopeQuery = QueryFragment<T, kFormatOf<Rope>, T::kRopeDims>;

  // As convert_query(), but a product with the Hadamard matrix of order 16 does the rounds within each step.
  JITKV_DEVICE float rotate_query(uint32_t (&words)[KeyQuery::kWords]) const {
    constexpr Format kFormat = T::Query::format;
    const float sign = count_bits(me_.lane / 8 & me_.lane % 4) % 2 ? -1.f : 1.f, odd = me_.lane & 4 ? -sign : sign;
    const uint32_t signs = Hardware<kFormat>::encode(sign, odd), negated = Hardware<kFormat>::encode(-sign, -odd);
    float x[2 * KeyQuery::kWords] = {};
    JITKV_UNROLL
    for (int w = 0; w < KeyQuery::kWords; ++w) {
      if (w & 2) continue;  // a product takes two steps
      const int first = w & ~1, i = 2 * w;
      mma_m16n8k16<kFormat>(x[i], x[i + 1], x[i + 4], x[i + 5], {words[first], words[first + 1]},
                            {words[first + 2], words[first + 3]}, {signs, w % 2 ? negated : signs});
    }
    JITKV_UNROLL
    for (int distance = 4; distance < hadamard_order(T::kKeyDims) / 4; distance *= 2) butterflies_in_lane(x, distance);
    return narrow_query<Format::kFloat16, 1>(x, words);
  }

  // query(n, step) gives the right operand.
  template <class Tile>
  JITKV_DEVICE void multiply(Tile& tile, const typename Tile::Scales& scales, Scores& scores, auto query) {
    tile.for_each_row_run(scales, me_.lane, [&](int first_step, uint32_t, const auto first, const auto second) {
      JITKV_UNROLL
      for (int i = 0; i < first.kWords / 2 * kFragments; ++i) {
        const int step = i / kFragments, n = i % kFragments;
        mma_m16n8k16<kMmaFormat<Tile::F>>(scores[2 * n][0], scores[2 * n + 1][0], scores[2 * n][1],
                                          scores[2 * n + 1][1], operand(first, step), operand(second, step),
                                          query(n, first_step + step));
      }
    });
  }

  static JITKV_DEVICE uint2 operand(const auto& row, int step) {
    return {row.words[2 * step], row.words[2 * step + 1]};
  }

  JITKV_DEVICE uint2& parked(int n, int step) {
    return block_.query[(me_.peer(0) * kFragments + n) * kKeySteps + step][me_.lane];
  }

  // The oldest stage, which the next fetch will refill.
  JITKV_DEVICE Stage& current() { return ring_.stages[filling_]; }

  const P& p_;
  const WarpCoord<T>& me_;
  WarpStorage& ring_;
  BlockStorage& block_;
  uint32_t filling_ = 0;
  bool has_tiles_ = false;
  KeyQuery query_[kFragments];
  RopeQuery query_rope_[kFragments];
  float factors_[kLaneRows], rope_factors_[kLaneRows];
};

template <class P>
constexpr float kValueUnit<Sm80Mainloop<P>> = Sm80Mainloop<P>::Values::Scales::kUnit;

template <class P>
struct LargeBatchParams : P {
  decltype(decltype(P::config)::for_large_batches) config;
};

template <class P>
Status run_decode(const P& p, Context& context) {
  if constexpr (requires { p.config.for_large_batches; }) {
    using Large = LargeBatchParams<P>;
    constexpr int kBlocksToFillAGpu = 128;
    if (p.requests * DecodeTraits<Large>::kRangeBlocks >= kBlocksToFillAGpu)
      return launch_split_kv<WarpBlock<Sm80Mainloop<Large>>>(Large{p, p.config.for_large_batches}, context);
  }
  return launch_split_kv<WarpBlock<Sm80Mainloop<P>>>(p, context);
}

}  // namespace jitkv

// The decode main loop on AMD, one tile ahead in registers. It computes S^T = K @ Q^T and
// O^T = V^T @ P^T. An MFMA's result is laid out as its right operand is, so P needs no
// transposition.
#pragma once
#include "attention/decode/gfx9_loaders.h"
#include "attention/decode/warp_block.h"

namespace jitkv {

template <class P>
class Gfx9Mainloop {
 public:
  using T = DecodeTraits<P>;
  using Key = typename T::Key;
  using Rope = typename T::Rope;
  using Value = typename T::Value;
  using Values = ValueLoader<kFormatOf<Value>, T::kValueDims>;
  static_assert(T::kRows % 16 == 0, "a product covers 16 query rows");
  static constexpr int kLaneRows = T::kRows / 16;
  using Layout = ScoreLayout<kLaneRows, 4, 4, 16>;
  using Scores = typename Layout::Scores;
  static constexpr int kLookahead = 1, kLaneDims = 4 * Values::kSteps;

  struct WarpStorage {};
  struct BlockStorage {};

  JITKV_DEVICE int row(int j) const { return 16 * j + me_.lane % 16; }
  JITKV_DEVICE int key(int i) const { return me_.lane / 16 * 4 + i; }
  JITKV_DEVICE int dim(int k) const { return key(k % 4) * Values::kSteps + k / 4; }

  JITKV_DEVICE Gfx9Mainloop(const P& p, const WarpCoord<T>& me, QueryTile queries, WarpStorage&, BlockStorage&)
      : p_(p), me_(me) {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      query_[j].load(p, me, queries, row(j), me.lane / 16, me.dim_part * T::kKeyDims);
      query_rope_[j].load(p, me, queries, row(j), me.lane / 16, Key::head_dim + me.dim_part * T::kRopeDims);
    }
  }

  JITKV_DEVICE void prepare_query() {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      factors_[j] = query_[j].template prepare<16>();
      rope_factors_[j] = query_rope_[j].template prepare<16>();
    }
  }

  JITKV_DEVICE void fetch(typename T::KvSource& source, int step) {
    current_ = next_;
    if (step >= source.num_tiles()) return;
    const auto tile = source.tile(step);
    next_.mask = tile.mask;
    next_.keys.fetch(p_.key.cache, tile, me_);
    if (T::kRopeDims) next_.rope.fetch(p_.rope.cache, tile, me_);
    JITKV_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Place place = tile.place(key(i));
      char* const values = Values::address(p_.value.cache, place, me_);
      next_.values.keys[i] = {};
      next_.key_scales[i] = next_.value_scales[i] = 0;
      if (!tile.has(key(i))) continue;
      next_.values.fetch(i, values);
      if (Key::has_token_scales) next_.key_scales[i] = at<float>(me_.token_scale_address(p_.key, place));
      if (Value::has_token_scales) next_.value_scales[i] = at<float>(me_.token_scale_address(p_.value, place));
    }
  }

  JITKV_DEVICE uint32_t wait() { return current_.mask; }

  JITKV_DEVICE void multiply_keys(Scores& scores) {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      const Four<float> latent = multiply(current_.keys, query_[j]) * factors_[j];
      const Four<float> rope = multiply(current_.rope, query_rope_[j]) * rope_factors_[j];
      JITKV_UNROLL
      for (int i = 0; i < 4; ++i) {
        scores[j][i] = latent[i] * (Key::has_token_scales ? current_.key_scales[i] : 1.f);
        if (T::kRopeDims) scores[j][i] += rope[i] * (Rope::has_token_scales ? current_.key_scales[i] : 1.f);
      }
    }
  }

  JITKV_DEVICE float value_scale(int i) { return current_.value_scales[i]; }

  // Leaves P as it was rounded.
  JITKV_DEVICE void multiply_values(Scores& probabilities, float (&output)[kLaneRows][kLaneDims]) {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      float (&row)[4] = probabilities[j];
      const auto rounded = to_pack<kMmaFormat<kFormatOf<Value>>>(Floats<4>{{row[0], row[1], row[2], row[3]}});
      JITKV_UNROLL
      for (int i = 0; i < 4; ++i) row[i] = to_floats(rounded)[i];
      JITKV_UNROLL
      for (int step = 0; step < Values::kSteps; ++step) {
        Four<float> sum;
        JITKV_UNROLL
        for (int i = 0; i < 4; ++i) sum[i] = output[j][4 * step + i];
        sum = mfma_16x16x16(current_.values.operand(step), rounded, sum);
        JITKV_UNROLL
        for (int i = 0; i < 4; ++i) output[j][4 * step + i] = sum[i];
      }
    }
  }

 private:
  struct Stage {
    KeyLoader<kFormatOf<Key>, T::kKeyDims> keys;
    KeyLoader<kFormatOf<Rope>, T::kRopeDims> rope;
    Values values;
    float key_scales[4], value_scales[4];
    uint32_t mask;
  };

  // Keys 4 (lane / 16) to 4 (lane / 16) + 3, times row (lane % 16).
  template <class Keys, class Query>
  static JITKV_DEVICE Four<float> multiply(const Keys& keys, const Query& query) {
    Four<float> scores = {};
    JITKV_UNROLL
    for (int s = 0; s < Keys::kSteps; ++s)
      scores = mfma_16x16x16(keys.operand(s), {{query.words[2 * s], query.words[2 * s + 1]}}, scores);
    return scores;
  }

  const P& p_;
  const WarpCoord<T>& me_;
  Stage current_, next_ = {};
  QueryFragment<T, kFormatOf<Key>, T::kKeyDims> query_[kLaneRows];
  QueryFragment<T, kFormatOf<Rope>, T::kRopeDims> query_rope_[kLaneRows];
  float factors_[kLaneRows], rope_factors_[kLaneRows];
};

template <class P>
Status run_decode(const P& p, Context& context) {
  return launch_split_kv<WarpBlock<Gfx9Mainloop<P>>>(p, context);
}

}  // namespace jitkv

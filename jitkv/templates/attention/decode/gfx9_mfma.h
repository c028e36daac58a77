// The decode main loop on AMD. Each warp keeps several tiles in flight, in a ring of registers. An MFMA's
// result is laid out as its right operand is, so P needs no transposition.
#pragma once
#include "arch/hip/registers.h"
#include "attention/decode/warp_block.h"
#include "attention/gfx9_operands.h"

namespace jitkv {

template <class P>
class Gfx9Mainloop {
 public:
  using T = DecodeTraits<P>;
  using Key = typename T::Key;
  using Rope = typename T::Rope;
  using Value = typename T::Value;
  using Keys = KeyFragment<typename T::Config, Key, T::kKeyDims>;
  using Values = ValueFragment<typename T::Config, Value, T::kValueDims>;
  static_assert(T::kRows % 16 == 0, "a product covers 16 query rows");
  static constexpr int kLaneRows = T::kRows / 16;
  using Layout = ScoreLayout<kLaneRows, 4, 4, 16>;
  using Scores = typename Layout::Scores;
  static constexpr int kLookahead = T::Config::stages - 1, kLaneDims = 4 * Values::kSteps;

  struct WarpStorage {};
  struct BlockStorage {};

  JITKV_DEVICE int row(int j) const { return 16 * j + me_.lane % 16; }
  JITKV_DEVICE int key(int i) const { return lane_key(me_.lane, i); }
  JITKV_DEVICE int dim(int k) const {
    return P::is_latent ? Keys::dim(k / 4, me_.lane / 16) + k % 4 : Values::dim(k / 4, key(k % 4));
  }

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

  // Once the steps are unrolled, the ring turns without moving a register.
  JITKV_DEVICE void fetch(typename T::KvSource& source, int step) {
    current_ = ahead_[0];
    JITKV_UNROLL
    for (int i = 1; i < kLookahead; ++i) ahead_[i - 1] = ahead_[i];
    Stage& next = ahead_[kLookahead - 1];
    const auto tile = source.tile(step);
    next.mask = tile.mask;
    next.keys.fetch(p_.key, tile, me_), next.rope.fetch(p_.rope, tile, me_), next.key_scales.fetch(p_.key, tile, me_);
    if (!P::is_latent) next.values.fetch(p_.value, tile, me_), next.value_scales.fetch(p_.value, tile, me_);
    issue_loads();
  }

  JITKV_DEVICE uint32_t wait() { return current_.mask; }

  JITKV_DEVICE void multiply_keys(Scores& scores) {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      const Accumulator latent = multiply(current_.keys, query_[j]) * factors_[j];
      const Accumulator rope = multiply(current_.rope, query_rope_[j]) * rope_factors_[j];
      JITKV_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float scale = current_.key_scales.of_lane_key(me_.lane, i);
        scores[j][i] = latent[i] * scale;
        if (T::kRopeDims) scores[j][i] += rope[i] * (Rope::has_token_scales ? scale : 1.f);
      }
    }
  }

  JITKV_DEVICE float value_scale(int i) {
    const float scale =
        P::is_latent ? current_.key_scales.of_lane_key(me_.lane, i) : current_.value_scales.of_lane_key(me_.lane, i);
    return current_.mask >> key(i) & 1 ? scale : 0.f;
  }

  // Leaves P as it was rounded.
  JITKV_DEVICE void multiply_values(Scores& probabilities, float (&output)[kLaneRows][kLaneDims]) {
    constexpr Format kFormat = kMmaFormat<Values::kFormat>;
    Operand rounded[kLaneRows];
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      float (&row)[4] = probabilities[j];
      rounded[j] = to_operand<kFormat>({{row[0], row[1], row[2], row[3]}});
      JITKV_UNROLL
      for (int i = 0; i < 4; ++i) row[i] = to_floats(__builtin_bit_cast(Pack<kFormat, 4>, rounded[j]))[i];
    }
    if (!P::is_latent) current_.values.arrive();
    const ValueMask mask(current_.mask, me_.lane);
    JITKV_UNROLL
    for (int step = 0; step < Values::kSteps; ++step) {
      const Operand values =
          mask(P::is_latent ? keys_as_values<kFormat>(current_.keys.template operand<kFormat>(step, me_.lane), me_.lane)
                            : current_.values.codes(step).template operand<kFormat>());
      JITKV_UNROLL
      for (int j = 0; j < kLaneRows; ++j)
        add_product<kFormat, 1>([&](int) { return values; }, [&](int) { return rounded[j]; }, step, output[j]);
    }
  }

 private:
  struct Stage {
    Keys keys;
    KeyFragment<typename T::Config, Rope, T::kRopeDims> rope;
    Values values;
    TokenScales<Key> key_scales;
    TokenScales<Value> value_scales;
    uint32_t mask;
  };

  // The lane's keys, times row (lane % 16).
  template <class Part>
  JITKV_DEVICE Accumulator multiply(const Part& keys, const auto& query) const {
    constexpr Format kFormat = kMmaFormat<Part::kFormat>;
    return mfma<kFormat, Part::kSteps>([&](int step) { return keys.template operand<kFormat>(step, me_.lane); },
                                       [&](int step) { return query_operand(query, step); });
  }

  const P& p_;
  const WarpCoord<T>& me_;
  Stage current_, ahead_[kLookahead] = {};
  QueryFragment<T, kFormatOf<Key>, T::kKeyDims> query_[kLaneRows];
  QueryFragment<T, kFormatOf<Rope>, T::kRopeDims> query_rope_[kLaneRows];
  float factors_[kLaneRows], rope_factors_[kLaneRows];
};

template <class P>
constexpr int kUnrolledSteps<Gfx9Mainloop<P>> = decltype(P::config)::stages;

template <class P>
constexpr bool kStoresDirectly<Gfx9Mainloop<P>> = P::is_latent && decltype(P::config)::kv_warps == 1;

// Keeps what a split needs out of the registers until the split begins.
template <class P, class Base = WarpBlock<Gfx9Mainloop<P>>>
struct Gfx9Block : Base {
  using Base::Base;

  JITKV_DEVICE void attend(const P& p, WarpCoord<typename Base::T> me, auto&&... others) {
    me.lane = from_here(me.lane) % kWarpSize;
    Base::attend(reloaded(p), me, others...);
  }
};

template <class P>
Status run_decode(const P& p, Context& context) {
  return launch_split_kv<Gfx9Block<P>>(p, context);
}

}  // namespace jitkv

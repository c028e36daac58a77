// The tile loop on AMD. Keys and values go from memory straight into the lanes that the 16x16x16
// MFMA wants them in, one tile ahead. Its result is laid out as its right operand is, so weights
// need no transposition.
#pragma once
#include "attention/fragments.h"

namespace jitkv {

template <class T>
using Four = T __attribute__((ext_vector_type(4)));

// c += a * b, for four 16-bit values of each.
template <Format F>
JITKV_DEVICE Four<float> multiply_add(Four<float> c, Pack<F, 4> a, Pack<F, 4> b) {
  using Operand = Four<std::conditional_t<F == Format::kFloat16, _Float16, short>>;
  const auto left = __builtin_bit_cast(Operand, a), right = __builtin_bit_cast(Operand, b);
  if constexpr (F == Format::kFloat16)
    return __builtin_amdgcn_mfma_f32_16x16x16f16(left, right, c, 0, 0, 0);
  else return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(left, right, c, 0, 0, 0);
}

template <Format F>
JITKV_DEVICE Pack<kOperand<F>, 4> widen(const Pack<F, 4>& four) {
  if constexpr (kBytes<F> == 2) {
    return four;
  } else {
    const Floats<4> x = to_floats(four);
    const Four<_Float16> halves = {_Float16(x[0]), _Float16(x[1]), _Float16(x[2]), _Float16(x[3])};
    return __builtin_bit_cast(Pack<Format::kFloat16, 4>, halves);
  }
}

// A quarter of kWidth dims of token (lane % 16).
template <Format F, int kWidth>
struct KeyFragment {
  static constexpr int kSteps = kWidth / 16;
  Pack<F, 4> steps[kSteps + (kSteps == 0)];

  template <class Cache>
  JITKV_DEVICE void fetch(const Cache& cache, const Tile& tile, const Role& role) {
    const uint32_t token = role.lane % 16;
    char* const row =
        cache_address(cache, tile.place(token), role.unit.kv_head(), role.slice * kWidth);
    *this = {};
    if (!tile.has(token)) return;
    for_each_run<F, kWidth>(role.lane / 16, [&](int step, uint32_t dim, auto dims) {
      constexpr int kWords = decltype(dims)::value * kBytes<F> / 4;
      const auto run = at<AlignedWords<kWords>>(row + dim * kBytes<F>);
      JITKV_UNROLL
      for (int w = 0; w < kWords; ++w)
        steps[step + w / kBytes<F>].words[w % kBytes<F>] = run.words[w];
    });
  }

  // Tokens 4 (lane / 16) to 4 (lane / 16) + 3, times row (lane % 16).
  JITKV_DEVICE Four<float> times(const QueryFragment<F, kWidth>& query) const {
    Four<float> products = {};
    JITKV_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      products =
          multiply_add(products, widen(steps[s]), {{query.words[2 * s], query.words[2 * s + 1]}});
    }
    return products;
  }
};

class Tiles {
 public:
  static constexpr int kLookahead = 1, kValueSteps = kSliceValues / 16;
  static constexpr int kLaneRows = kRows / 16, kLaneTokens = 4, kLaneDims = 4 * kValueSteps;
  static constexpr int kTokenLanes = 4, kTokenLaneStride = 16;
  static constexpr Format kValues = kFormatOf<Value>, kWeights = kOperand<kValues>;

  struct Memory {};
  struct Common {};

  JITKV_DEVICE int row(int j) const { return 16 * j + role_.lane % 16; }
  JITKV_DEVICE int token(int i) const { return role_.lane / 16 * 4 + i; }
  // A lane loads kValueSteps adjacent dims of a token, and gives one to each step.
  JITKV_DEVICE int dim(int k) const { return token(k % 4) * kValueSteps + k / 4; }

  JITKV_DEVICE Tiles(const Params& p, const Role& role, Queries pass, Memory&, Common&)
      : p_(p), role_(role) {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      query_[j].load(p, role, pass, row(j), role.lane / 16, role.slice * kSliceKeys);
      query_tail_[j].load(p, role, pass, row(j), role.lane / 16,
                          Key::width + role.slice * kSliceTail);
    }
  }

  JITKV_DEVICE void prepare_query() {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      factors_[j] = query_[j].prepare<16>(), tail_factors_[j] = query_tail_[j].prepare<16>();
    }
  }

  JITKV_DEVICE void fetch(TileCursor& cursor, int step) {
    oldest_ = newest_;
    if (step >= cursor.count()) return;
    const Tile tile = cursor.tile(step);
    newest_.mask = tile.mask;
    newest_.keys.fetch(p_.key.cache, tile, role_);
    if (kSliceTail) newest_.tail.fetch(p_.tail.cache, tile, role_);
    JITKV_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      const Place place = tile.place(token(i));
      const uint32_t first_dim = role_.slice * kSliceValues + role_.lane % 16 * kValueSteps;
      char* const values = cache_address(p_.value.cache, place, role_.unit.kv_head(), first_dim);
      constexpr int kAccess = lesser(kValueSteps & -kValueSteps, 16 / kBytes<kValues>);
      newest_.values[i] = {};
      newest_.key_scales[i] = newest_.value_scales[i] = 0;
      if (!tile.has(token(i))) continue;
      newest_.values[i] =
          ValueRun::load<kAccess>([&](int d) { return values + d * kBytes<kValues>; });
      if (Key::has_token_scales)
        newest_.key_scales[i] = at<float>(token_scale_address(p_.key, place, role_));
      if (Value::has_token_scales)
        newest_.value_scales[i] = at<float>(token_scale_address(p_.value, place, role_));
    }
  }

  // The mask of the oldest tile, which the calls below read.
  JITKV_DEVICE uint32_t await() { return oldest_.mask; }

  JITKV_DEVICE void multiply_keys(float (&products)[kLaneRows][kLaneTokens]) {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      const Four<float> body = oldest_.keys.times(query_[j]) * factors_[j];
      const Four<float> tail = oldest_.tail.times(query_tail_[j]) * tail_factors_[j];
      JITKV_UNROLL
      for (int i = 0; i < kLaneTokens; ++i) {
        products[j][i] = body[i] * (Key::has_token_scales ? oldest_.key_scales[i] : 1.f);
        if (kSliceTail)
          products[j][i] += tail[i] * (Tail::has_token_scales ? oldest_.key_scales[i] : 1.f);
      }
    }
  }

  JITKV_DEVICE float value_scale(int i) { return oldest_.value_scales[i]; }

  // Leaves the weights as they were rounded.
  JITKV_DEVICE void add_values(float (&weights)[kLaneRows][kLaneTokens],
                               float (&sums)[kLaneRows][kLaneDims]) {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      const auto rounded = to_pack<kWeights>(
          Floats<4>{{weights[j][0], weights[j][1], weights[j][2], weights[j][3]}});
      JITKV_UNROLL
      for (int i = 0; i < kLaneTokens; ++i) weights[j][i] = to_floats(rounded)[i];
      JITKV_UNROLL
      for (int s = 0; s < kValueSteps; ++s) {
        Pack<kValues, 4> column;
        Four<float> sum;
        JITKV_UNROLL
        for (int i = 0; i < 4; ++i)
          column.fill(i, oldest_.values[i].get(s)), sum[i] = sums[j][4 * s + i];
        sum = multiply_add(sum, widen(column), rounded);
        JITKV_UNROLL
        for (int i = 0; i < 4; ++i) sums[j][4 * s + i] = sum[i];
      }
    }
  }

 private:
  using ValueRun = Pack<kValues, kValueSteps>;

  struct Stage {
    KeyFragment<kFormatOf<Key>, kSliceKeys> keys;
    KeyFragment<kFormatOf<Tail>, kSliceTail> tail;
    ValueRun values[kLaneTokens];
    float key_scales[kLaneTokens], value_scales[kLaneTokens];
    uint32_t mask;
  };

  const Params& p_;
  const Role& role_;
  Stage oldest_, newest_ = {};
  QueryFragment<kFormatOf<Key>, kSliceKeys> query_[kLaneRows];
  QueryFragment<kFormatOf<Tail>, kSliceTail> query_tail_[kLaneRows];
  float factors_[kLaneRows], tail_factors_[kLaneRows];
};

}  // namespace jitkv

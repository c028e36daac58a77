// One wave's running softmax. `Tiles` says which rows, tokens and dims a lane holds.
#pragma once
#include "attention/pages.h"

namespace jitkv {

constexpr int kLaneRows = Tiles::kLaneRows, kLaneTokens = Tiles::kLaneTokens,
              kLaneDims = Tiles::kLaneDims;
using Scores = float[kLaneRows][kLaneTokens];

// Turns products into logits, and those of keys that a row does not see into -inf.
JITKV_DEVICE void to_masked_logits(const Params& p, const Tiles& tiles, Queries pass,
                                   int first_token, uint32_t mask, float key_scale,
                                   Scores& scores) {
  const auto convert = [&] {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      JITKV_UNROLL
      for (int i = 0; i < kLaneTokens; ++i) scores[j][i] = to_logit(p, scores[j][i] * key_scale);
    }
  };
  // One branch for the tile in place of one for each score.
  if (p.softcap > 0) convert();
  else convert();

  JITKV_UNROLL
  for (int j = 0; j < kLaneRows; ++j) {
    JITKV_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      bool sees = mask >> tiles.token(i) & 1;
      if (kPassQueries > 1) {
        const int key = first_token + tiles.token(i);
        const uint32_t reach = key < int(p.sink_tokens) ? INT32_MAX : p.window;
        sees &= uint32_t(pass.position(query_of(tiles.row(j)))) - key < reach;
      }
      if (!sees) scores[j][i] = -bits_float(kInfinityBits);
    }
  }
}

struct Softmax {
  // `base` follows a row's largest logit only once that is this far above it, which soon is rare.
  static constexpr float kSlack = 4.f;
  // 8-bit values take fp16 weights. Times 2^kLift, small ones stay clear of its subnormals.
  static constexpr float kLift = kBytes<kFormatOf<Value>> == 1 ? 10.f : -0.f;

  float base[kLaneRows], total[kLaneRows] = {};  // total: this lane's sum of 2^(logit - base)
  float sums[kLaneRows][kLaneDims] = {};

  JITKV_DEVICE Softmax() {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) base[j] = kLowestScore;
  }

  JITKV_DEVICE void add(Tiles& tiles, Scores& logits) {
    // A value's own scale goes into its 16-bit weight, so the base must allow for its exponent.
    float scales[kLaneTokens], exponents[kLaneTokens];
    JITKV_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      scales[i] = Value::has_token_scales ? tiles.value_scale(i) : 1.f;
      exponents[i] = lesser(greater(int(float_bits(scales[i]) >> 23 & 0xff) - 127, -80), 80);
    }
    float peaks[kLaneRows];
    bool is_outgrown = false;
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      peaks[j] = base[j];
      JITKV_UNROLL
      for (int i = 0; i < kLaneTokens; ++i) {
        peaks[j] =
            fmaxf(peaks[j], Value::has_token_scales ? logits[j][i] + exponents[i] : logits[j][i]);
      }
      is_outgrown |= peaks[j] > base[j] + kSlack;
    }
    if (ballot(is_outgrown)) rebase(peaks);

    Scores weights;
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      JITKV_UNROLL
      for (int i = 0; i < kLaneTokens; ++i) {
        weights[j][i] = fast_exp2(logits[j][i] - base[j] + kLift);
        if (Value::has_token_scales) total[j] += weights[j][i], weights[j][i] *= scales[i];
      }
    }
    tiles.add_values(weights, sums);
    // Summed as rounded, the weights' errors cancel where one key dominates.
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows && !Value::has_token_scales; ++j) {
      JITKV_UNROLL
      for (int i = 0; i < kLaneTokens; ++i) total[j] += weights[j][i];
    }
  }

 private:
  JITKV_DEVICE void rebase(const float (&peaks)[kLaneRows]) {
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      const float peak = max_over_lanes<Tiles::kTokenLanes, Tiles::kTokenLaneStride>(peaks[j]);
      const float shrink = fast_exp2(base[j] - peak);
      base[j] = peak;
      total[j] *= shrink;
      JITKV_UNROLL
      for (int k = 0; k < kLaneDims; ++k) sums[j][k] *= shrink;
    }
  }
};

}  // namespace jitkv

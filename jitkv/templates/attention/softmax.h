// The online softmax of every GPU kernel, in base 2.
#pragma once
#include "attention/epilogue.h"
#include "attention/mask.h"

namespace jitkv {

// How the accumulators of S = Q @ K^T lie in a warp. A lane holds kKeys keys of each of kRows rows,
// and kKeyLanes lanes, kKeyLaneStride apart, hold the same rows.
template <int kRowCount, int kKeyCount, int kLanes, int kStride>
struct ScoreLayout {
  static constexpr int kRows = kRowCount, kKeys = kKeyCount;
  static constexpr int kKeyLanes = kLanes, kKeyLaneStride = kStride;
  using Scores = float[kRows][kKeys];
};

template <class P, int kRows, int kKeys>
JITKV_DEVICE void to_logits(const P& p, float key_scale, float (&scores)[kRows][kKeys]) {
  const auto convert = [&] {
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      JITKV_UNROLL
      for (int i = 0; i < kKeys; ++i) scores[j][i] = to_logit(p, scores[j][i] * key_scale);
    }
  };
  // One branch for the tile in place of one for each score.
  if (p.softcap > 0) convert();
  else convert();
}

// Sets a row's scores[i] to -inf unless is_visible(i).
template <int kKeys>
JITKV_DEVICE void apply_mask(float (&scores)[kKeys], auto is_visible) {
  JITKV_UNROLL
  for (int i = 0; i < kKeys; ++i) {
    if (!is_visible(i)) scores[i] = -bits_float(kInfinityBits);
  }
}

// P is 2^(logit - row_max + kLift). A lift keeps a small P clear of fp16's subnormals.
template <class Layout, int kLiftBits = 0>
struct OnlineSoftmax {
  static constexpr int kRows = Layout::kRows, kKeys = Layout::kKeys;
  using Scores = typename Layout::Scores;
  static constexpr float kLift = kLiftBits ? kLiftBits : -0.f;  // adding -0 is no instruction
  // `row_max` follows a row's largest logit only once that is this far above it, which soon is
  // rare. Most tiles then need no shuffle and no rescaling of O.
  static constexpr float kSlack = 4.f;

  float row_max[kRows], row_sum[kRows] = {};  // a lane's own share of the sum

  JITKV_DEVICE OnlineSoftmax() {
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) row_max[j] = kLowestScore;
  }

  // logit(j, i) gives the tile's logits. If the maxima move, calls rescale(j, factor) for each row.
  JITKV_DEVICE void update_max(auto logit, auto rescale) {
    float peaks[kRows];
    bool is_outgrown = false;
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      peaks[j] = row_max[j];
      JITKV_UNROLL
      for (int i = 0; i < kKeys; ++i) peaks[j] = fmaxf(peaks[j], logit(j, i));
      is_outgrown |= peaks[j] > row_max[j] + kSlack;
    }
    if (!ballot(is_outgrown)) return;
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      const float peak = max_over_lanes<Layout::kKeyLanes, Layout::kKeyLaneStride>(peaks[j]);
      const float factor = fast_exp2(row_max[j] - peak);
      row_max[j] = peak;
      row_sum[j] *= factor;
      rescale(j, factor);
    }
  }

  JITKV_DEVICE float probability(int j, float logit) const { return fast_exp2(logit - row_max[j] + kLift); }

  JITKV_DEVICE void add_to_sums(const Scores& probabilities) {
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      JITKV_UNROLL
      for (int i = 0; i < kKeys; ++i) row_sum[j] += probabilities[j][i];
    }
  }

  // After the last tile: gives each lane the whole of its row's sum.
  JITKV_DEVICE void reduce_sum(int j) {
    row_sum[j] = sum_over_lanes<Layout::kKeyLanes, Layout::kKeyLaneStride>(row_sum[j]);
  }

  static JITKV_DEVICE Denominator denominator(float max, float sum) { return {max, sum * (1.f / (1 << kLiftBits))}; }
};

}  // namespace jitkv

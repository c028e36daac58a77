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

// Elements of Q @ K^T as logits, in base 2.
template <int kKeys>
JITKV_DEVICE void to_logits(const auto& p, float key_scale, float (&scores)[kKeys]) {
  if (p.softcap > 0) {
    const float inner = p.softmax_scale / p.softcap;
    JITKV_UNROLL
    for (float& score : scores) score = p.softcap * kLog2E * tanhf(score * key_scale * inner);
  } else {
    JITKV_UNROLL
    for (float& score : scores) score = score * key_scale * (p.softmax_scale * kLog2E);
  }
}

// Sets a row's scores[i] to -inf unless is_visible(i).
template <int kKeys>
JITKV_DEVICE void apply_mask(float (&scores)[kKeys], auto is_visible) {
  JITKV_UNROLL
  for (int i = 0; i < kKeys; ++i) {
    if (!is_visible(i)) scores[i] = -bits_float(kInfinityBits);
  }
}

// In two chains, which halves the wait.
template <int kKeys>
JITKV_DEVICE float max_of(auto value) {
  float even = value(0), odd = value(kKeys > 1);
  JITKV_UNROLL
  for (int i = 2; i < kKeys; ++i) (i % 2 ? odd : even) = fmaxf(i % 2 ? odd : even, value(i));
  return kKeys > 1 ? fmaxf(even, odd) : even;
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

  // peak(j) is the largest of a row's logits in this lane. If the maxima move, calls rescale(j, factor)
  // for each row and returns true.
  JITKV_DEVICE bool update_max(auto peak, auto rescale) {
    float peaks[kRows];
    bool is_outgrown = false;
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j)
      peaks[j] = fmaxf(row_max[j], peak(j)), is_outgrown |= peaks[j] - row_max[j] > kSlack;
    if (!ballot(is_outgrown)) return false;
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      const float max = max_over_lanes<Layout::kKeyLanes, Layout::kKeyLaneStride>(peaks[j]);
      const float factor = fast_exp2(row_max[j] - max);
      row_max[j] = max;
      row_sum[j] *= factor;
      rescale(j, factor);
    }
    return true;
  }

  JITKV_DEVICE float probability(int j, float logit) const { return fast_exp2(logit - row_max[j] + kLift); }

  JITKV_DEVICE void add_to_sums(const Scores& probabilities) {
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      JITKV_UNROLL
      for (int i = 0; i < kKeys; ++i) row_sum[j] += probabilities[j][i];
    }
  }

  // All of a step, for main loops that spend their time here: scores become P in format F, most often by
  // one multiply-add each. mask() hides keys. Returns whether O must be multiplied by `factors`.
  template <Format F>
  JITKV_DEVICE bool exponentiate(const auto& p, const float (&key_scales)[kRows], Scores& scores,
                                 float (&factors)[kRows], auto mask) {
    constexpr float kHeadroom = F == Format::kFloat16 ? 7.f : 0.f;  // a lift, as part of `row_max`
    float scales[kRows];
    bool is_plain = !(p.softcap > 0);
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      scales[j] = key_scales[j] * (p.softmax_scale * kLog2E);
      is_plain &= scales[j] > 0x1p-100f && scales[j] < 0x1p100f;
    }
    if (!is_plain) {
      JITKV_UNROLL
      for (int j = 0; j < kRows; ++j) {
        // One at a time: taken together, they make ptxas spill in the usual path.
        JITKV_UNROLL
        for (float& score : scores[j]) to_logits(p, key_scales[j], reinterpret_cast<float (&)[1]>(score));
        scales[j] = 1.f;
      }
    }
    mask();
    const bool has_moved =
        !(is_settled_ && stays_below_max(scores, scales, kHeadroom)) && follow_max(scores, scales, kHeadroom, factors);
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      JITKV_UNROLL
      for (float& score : scores[j]) score = fast_exp2(fmaf(score, scales[j], -row_max[j]));
    }
    add_to_sums(scores);
    return has_moved;
  }

  // Ends a row whose keys all lie in this warp. Returns what normalises its O.
  JITKV_DEVICE float finish(int j, float sink, Denominator& result) {
    reduce_sum(j);
    const float max = fmaxf(row_max[j], sink), rescale = fast_exp2(row_max[j] - max);
    const float sum = row_sum[j] * rescale + fast_exp2(sink - max + kLift);
    result = denominator(max, sum);
    return sum == 0 ? 0 : rescale * fast_reciprocal(sum);
  }

  // After the last tile: gives each lane the whole of its row's sum.
  JITKV_DEVICE void reduce_sum(int j) {
    row_sum[j] = sum_over_lanes<Layout::kKeyLanes, Layout::kKeyLaneStride>(row_sum[j]);
  }

  static JITKV_DEVICE Denominator denominator(float max, float sum) { return {max, sum * (1.f / (1 << kLiftBits))}; }

 private:
  static constexpr float kHuge = 0x1p16f;

  // One instruction compares three integers, and that bounds floats too if the bound is not negative.
  JITKV_DEVICE bool stays_below_max(const Scores& scores, const float (&scales)[kRows], float headroom) const {
    bool is_outgrown = false;
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      int bounds[2] = {};
      JITKV_UNROLL
      for (int i = 0; i < kKeys; ++i) bounds[i / 2 % 2] = greater<int>(bounds[i / 2 % 2], float_bits(scores[j][i]));
      is_outgrown |= !(fmaf(bits_float(greater(bounds[0], bounds[1])), scales[j], -row_max[j]) <= kSlack + headroom);
    }
    return !ballot(is_outgrown);
  }

  JITKV_DEVICE bool follow_max(Scores& scores, float (&scales)[kRows], float headroom, float (&factors)[kRows]) {
    float peaks[kRows];
    bool is_huge = false, is_unsettled = false;
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      peaks[j] = max_of<kKeys>([&](int i) { return scores[j][i]; });
      is_huge |= fabsf(peaks[j] * scales[j]) > kHuge && peaks[j] > kLowestScore;
    }
    // A multiply-add keeps what the rounding of a huge maximum lost, which could overflow.
    if (ballot(is_huge)) {
      JITKV_UNROLL
      for (int j = 0; j < kRows; ++j) {
        JITKV_UNROLL
        for (float& score : scores[j]) score *= scales[j];
        peaks[j] *= scales[j], scales[j] = 1.f;
      }
    }
    const bool has_moved = update_max([&](int j) { return fmaf(peaks[j], scales[j], -headroom); },
                                      [&](int j, float factor) { factors[j] = factor; });
    JITKV_UNROLL
    for (float max : row_max) is_unsettled |= !(max >= -(kSlack + headroom) && max < kHuge / 2);
    is_settled_ = !ballot(is_unsettled);
    return has_moved;
  }

  bool is_settled_ = false;  // whether stays_below_max() can succeed
};

}  // namespace jitkv

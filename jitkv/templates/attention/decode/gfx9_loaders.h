// How K and V reach the 16x16x16 MFMA as its left operand: from memory straight into the lanes
// that it wants them in.
#pragma once
#include "arch/hip/mfma.h"
#include "attention/decode/fragments.h"

namespace jitkv {

// A quarter of kDims dims of key (lane % 16), in for_each_run's order.
template <Format F, int kDims>
struct KeyLoader {
  static constexpr int kSteps = kDims / 16;
  Pack<F, 4> steps[kSteps + (kSteps == 0)];

  template <class Cache, class T>
  JITKV_DEVICE void fetch(const Cache& cache, const typename T::KvTile& tile, const WarpCoord<T>& me) {
    const uint32_t key = me.lane % 16;
    char* const row = cache_address(cache, tile.place(key), me.heads.kv_head(), me.dim_part * kDims);
    *this = {};
    if (!tile.has(key)) return;
    for_each_run<F, kDims>(me.lane / 16, [&](int step, uint32_t dim, auto dims) {
      constexpr int kWords = decltype(dims)::value * kBytes<F> / 4;
      const auto run = at<AlignedWords<kWords>>(row + dim * kBytes<F>);
      JITKV_UNROLL
      for (int w = 0; w < kWords; ++w) steps[step + w / kBytes<F>].words[w % kBytes<F>] = run.words[w];
    });
  }

  JITKV_DEVICE auto operand(int step) const { return widen_to_16_bits(steps[step]); }
};

// kSteps adjacent dims of each of the keys 4 (lane / 16) to 4 (lane / 16) + 3, one for each step.
template <Format F, int kDims>
struct ValueLoader {
  static constexpr int kSteps = kDims / 16;
  Pack<F, kSteps> keys[4];

  template <class Cache, class T>
  static JITKV_DEVICE char* address(const Cache& cache, Place place, const WarpCoord<T>& me) {
    return cache_address(cache, place, me.heads.kv_head(), me.dim_part * kDims + me.lane % 16 * kSteps);
  }

  JITKV_DEVICE void fetch(int i, char* source) {
    constexpr int kAccess = lesser(kSteps & -kSteps, 16 / kBytes<F>);
    keys[i] = Pack<F, kSteps>::template load<kAccess>([&](int d) { return source + d * kBytes<F>; });
  }

  JITKV_DEVICE auto operand(int step) const {
    Pack<F, 4> column;
    JITKV_UNROLL
    for (int i = 0; i < 4; ++i) column.fill(i, keys[i].get(step));
    return widen_to_16_bits(column);
  }
};

}  // namespace jitkv

// What both vendors' matrix instructions have in common. Keys are the left operand and queries the
// right one, so a few query heads waste little. One step covers 16 dims, four to each of four
// lanes.
#pragma once
#include "attention/decode/warps.h"

namespace jitkv {

// 8-bit values are widened to fp16, which holds every one of them exactly.
template <Format F>
constexpr Format kMmaFormat = kBytes<F> == 1 ? Format::kFloat16 : F;

// A dot product may take its dims in any order. This order gives each lane 16 adjacent bytes of a
// key for as long as the width allows. Calls visit(first step, first dim, dims) for each such run.
template <Format F, int kDims, class Visit>
JITKV_DEVICE void for_each_run(uint32_t quarter, Visit visit) {
  static_assert(kDims % 16 == 0, "a step of the products covers 16 dims");
  constexpr int kWide = 16 / kBytes<F>, kWideEnd = kDims / (4 * kWide) * (4 * kWide);
  JITKV_UNROLL
  for (int dim = 0; dim < kWideEnd; dim += 4 * kWide) {
    visit(dim / 16, dim + quarter * kWide, std::integral_constant<int, kWide>{});
  }
  JITKV_UNROLL
  for (int dim = kWideEnd; dim < kDims; dim += 16) {
    visit(dim / 16, dim + quarter * 4, std::integral_constant<int, 4>{});
  }
}

// A lane's share of kDims dims of one query row, to multiply with keys of format F.
template <class T, Format F, int kDims>
struct QueryFragment {
  using Query = typename T::Query;
  static constexpr int kWords = kDims / 8;
  static constexpr bool kIsShifted = kWords > 0 && kMmaFormat<F> != Query::format;
  uint32_t words[kWords + (kWords == 0)];

  JITKV_DEVICE void load(const typename T::Params& p, const WarpCoord<T>& me, QueryTile queries, int row,
                         uint32_t quarter, uint32_t first_dim) {
    const bool exists = me.heads.has(row, queries);
    char* const start = me.heads.query_address(p, queries, row, first_dim);
    for_each_run<F, kDims>(quarter, [&](int step, uint32_t dim, auto dims) {
      constexpr int kRun = decltype(dims)::value, kAccess = lesser<int>(Query::access, kRun);
      Pack<Query::format, kRun> run;
      if (exists) {
        run = run.template load<kAccess>([&](int i) { return start + (dim + i) * p.query.dim_stride; });
      }
      JITKV_UNROLL
      for (int w = 0; w < kRun / 2; ++w) words[2 * step + w] = run.words[w];
    });
  }

  // Makes the words operands, and returns what their products must be multiplied by. A bf16 row
  // becomes fp16 after a shift of its largest value to 2^14: exact down to 2^-31 of that value.
  template <int kQuarterStride>
  JITKV_DEVICE float prepare() {
    if constexpr (!kIsShifted) {
      return 1.f;
    } else {
      static_assert(Query::format == Format::kBfloat16, "only a bf16 query changes its format");
      float largest = 0x1p-100f;
      JITKV_UNROLL
      for (int w = 0; w < kWords; ++w) largest = fmaxf(largest, fmaxf(fabsf(low(w)), fabsf(high(w))));
      const uint32_t exponent = float_bits(max_over_lanes<4, kQuarterStride>(largest)) >> 23;
      const float shift = bits_float((254 + 14 - exponent) << 23);
      JITKV_UNROLL
      for (int w = 0; w < kWords; ++w) words[w] = Hardware<kMmaFormat<F>>::encode(low(w) * shift, high(w) * shift);
      return bits_float((exponent - 14) << 23);
    }
  }

 private:
  JITKV_DEVICE float low(int w) const { return bits_float(words[w] << 16); }
  JITKV_DEVICE float high(int w) const { return bits_float(words[w] & 0xffff0000u); }
};

}  // namespace jitkv

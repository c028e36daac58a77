// What both vendors' matrix instructions have in common. Keys are the left operand and queries the
// right one, so a few query heads waste little. One step covers 16 dims, four to each of four
// lanes.
#pragma once
#include "attention/decode/warps.h"
#include "attention/query.h"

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

  // Makes the words operands, and returns what their products must be multiplied by.
  template <int kQuarterStride>
  JITKV_DEVICE float prepare() {
    static_assert(!kIsShifted || Query::format == Format::kBfloat16, "only a bf16 query changes its format");
    if constexpr (kIsShifted) return shift_to_fp16<kQuarterStride>(words);
    else return 1.f;
  }
};

}  // namespace jitkv

// The query as an operand of both vendors' matrix instructions. Keys are the left operand and queries
// the right one, so a few query heads waste little.
#pragma once
#include "attention/decode/warps.h"
#include "attention/query.h"
#include "attention/runs.h"

namespace jitkv {

// A lane's share of kDims dims of one query row, to multiply with keys of format F.
template <class T, Format F, int kDims>
struct QueryFragment {
  using Query = typename T::Query;
  static constexpr int kWords = kDims / 8;
  static constexpr bool kIsShifted = kWords > 0 && kConvertsQuery<T, kMmaFormat<F>>;
  uint32_t words[kWords + (kWords == 0)];

  JITKV_DEVICE void load(const typename T::Params& p, const WarpCoord<T>& me, QueryTile queries, int row,
                         uint32_t quarter, uint32_t first_dim) {
    const bool exists = me.heads.has(row, queries);
    char* const start = me.heads.query_address(p, queries, row, first_dim);
    for_each_run<F, kDims>(quarter, [&](int step, uint32_t dim, auto dims) {
      constexpr int kRun = decltype(dims)::value, kAccess = lesser<int>(Query::access, kRun);
      Pack<Query::format, kRun> run;
      if (exists && (T::Key::head_dim % 16 == 0 || dim < T::Key::head_dim)) {
        run = run.template load<kAccess>([&](int i) { return start + (dim + i) * p.query.dim_stride; });
      }
      JITKV_UNROLL
      for (int w = 0; w < kRun / 2; ++w) words[2 * step + w] = run.words[w];
    });
  }

  // Makes the words operands, and returns what their products must be multiplied by.
  template <int kQuarterStride>
  JITKV_DEVICE float prepare() {
    if constexpr (kIsShifted) return convert_query<T, kMmaFormat<F>, 16, kQuarterStride>(words);
    else return 1.f;
  }
};

}  // namespace jitkv

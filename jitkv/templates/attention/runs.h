// The order in which a warp's matrix instructions take a key's dims. One step covers 16 dims, four to
// each of four lanes.
#pragma once
#include "common/gpu.h"

namespace jitkv {

// Codes of 8 and 4 bits are widened to fp16, which holds every one of them exactly.
template <Format F>
constexpr Format kMmaFormat = kBytes<F> == 1 ? Format::kFloat16 : F;

// A dot product may take its dims in any order. This order gives each lane 16 adjacent bytes of a
// key, or 16 dims, for as long as the width allows. Calls visit(first step, first dim, dims) for each such run.
template <Format F, int kDims, class Visit>
JITKV_DEVICE void for_each_run(uint32_t quarter, Visit visit) {
  static_assert(kDims % 16 == 0, "a step of the products covers 16 dims");
  constexpr int kWide = 16 / kBytes<F>, kWideEnd = kDims / (4 * kWide) * (4 * kWide);
  JITKV_UNROLL
  for (int dim = 0; dim < kWideEnd; dim += 4 * kWide) {
    visit(dim / 16, dim + quarter * kWide, std::integral_constant<int, kWide>{});
  }
  if constexpr (kWideEnd < kDims) {
    JITKV_UNROLL
    for (int dim = kWideEnd; dim < kDims; dim += 16)
      visit(dim / 16, dim + quarter * 4, std::integral_constant<int, 4>{});
  }
}

}  // namespace jitkv

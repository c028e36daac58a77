// Single instructions, good to about one unit in the last place. Subnormals count as zero.
#pragma once
#include "arch/base.h"

namespace jitkv {

JITKV_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
JITKV_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
JITKV_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
JITKV_DEVICE uint32_t floor_log2(uint32_t x) { return 31 - __builtin_clz(x); }

}  // namespace jitkv

// Single instructions, good to about two units in the last place. Subnormals count as zero.
#pragma once
#include "arch/base.h"

namespace jitkv {

#define JITKV_APPROXIMATE(name, instruction)              \
  JITKV_DEVICE float name(float x) {                      \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
    return x;                                             \
  }
JITKV_APPROXIMATE(fast_exp2, "ex2")
JITKV_APPROXIMATE(fast_log2, "lg2")
JITKV_APPROXIMATE(fast_reciprocal, "rcp")
#undef JITKV_APPROXIMATE

JITKV_DEVICE uint32_t floor_log2(uint32_t x) { return 31 - __clz(x); }

}  // namespace jitkv

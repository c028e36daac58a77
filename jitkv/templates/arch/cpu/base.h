// The CPU: the common headers' code is ordinary host code here.
#pragma once
#include <math.h>

#include "common/context.h"
#include "common/format.h"

#define JITKV_DEVICE inline __attribute__((always_inline))
#define JITKV_HOST_DEVICE inline
#define JITKV_UNROLL

namespace jitkv {

// Less work than this is not worth waking another thread for.
constexpr int64_t kElementsPerThread = 1 << 15;

inline int count_bits(uint64_t bits) { return __builtin_popcountll(bits); }

}  // namespace jitkv

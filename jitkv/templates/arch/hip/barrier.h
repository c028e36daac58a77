// Barriers for part of a block.
#pragma once
#include "arch/base.h"

namespace jitkv {

template <int kTeams, int kTeamThreads>
JITKV_DEVICE void sync_team(uint32_t) {
  static_assert(kTeams == 1 || kTeamThreads == kWarpSize, "there is no barrier for part of a block");
  __syncthreads();
}

}  // namespace jitkv

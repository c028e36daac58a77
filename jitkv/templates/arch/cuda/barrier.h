// Barriers for part of a block.
#pragma once
#include "arch/base.h"

namespace jitkv {

// Named barriers are numbered 1 to 15, and open once kThreads threads have arrived or wait.
template <int kThreads>
JITKV_DEVICE void named_barrier_arrive(uint32_t barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
JITKV_DEVICE void named_barrier_sync(uint32_t barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// For one of the block's kTeams equal groups of consecutive warps.
template <int kTeams, int kTeamThreads>
JITKV_DEVICE void sync_team(uint32_t team) {
  static_assert(kTeams <= 15, "each team needs a named barrier");
  named_barrier_sync<kTeamThreads>(kTeams == 1 ? 1 : team + 1);
}

}  // namespace jitkv

// Counters that are zero when a launch starts. Launches take turns between two sets, and each clears
// the set that it does not use, so that even one with bad input leaves nothing behind.
#pragma once
#include "arch/shared_state.h"
#include "common/gpu.h"

namespace jitkv {

struct alignas(128) CounterSets {
  uint32_t sets[2][kMostCounters];
  uint32_t entries;  // the blocks of one launch add kLaunch in all
};

struct Counters {
  static constexpr uint32_t kLaunch = 1 << 16;
  CounterSets* state;
  uint32_t entry;

  // Every block starts with this, which gives its first thread the entry. That is long on the way.
  static JITKV_DEVICE Counters enter(CounterSets* state) {
    return {state, threadIdx.x ? 0 : atomicAdd(&state->entries, blockIdx.x ? 1 : kLaunch + 1 - gridDim.x)};
  }

  // The first warp of every block calls this once, at any later time.
  JITKV_DEVICE void clear_other_set() const {
    if (blockIdx.x) return;
    auto* const other = reinterpret_cast<AlignedWords<4>*>(state->sets[~shuffle(entry, 0) / kLaunch % 2]);
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < kMostCounters / 4; i += kWarpSize) other[i] = {};
  }

  JITKV_DEVICE uint32_t* operator[](uint32_t index) const { return state->sets[entry / kLaunch % 2] + index; }

  // If so, one block may wait for another: each is running or has ended.
  JITKV_DEVICE bool have_all_entered() const { return load_acquire(&state->entries) % kLaunch == 0; }
};

}  // namespace jitkv

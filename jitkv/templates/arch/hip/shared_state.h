// Device memory through which the blocks of a launch agree. The NVIDIA header of this name offers the same.
#pragma once
#include "arch/launch.h"

namespace jitkv {

constexpr int kMostCounters = 4096;

// These order the block's earlier writes, and its later reads, for the whole device.
JITKV_DEVICE uint32_t atomic_add_acq_rel(uint32_t* word, uint32_t value) {
  __threadfence();
  value = atomicAdd(word, value);
  __threadfence();
  return value;
}

JITKV_DEVICE uint32_t load_acquire(uint32_t* word) {
  const uint32_t value = atomicAdd(word, 0u);
  __threadfence();
  return value;
}

// A State of zeros, for one launch.
template <class State>
Status find_shared_state(Context& context, State*& state) {
  state = static_cast<State*>(context.workspace(sizeof(State)));
  return status_of(context, hipMemsetAsync(state, 0, sizeof(State), static_cast<hipStream_t>(context.stream)));
}

}  // namespace jitkv

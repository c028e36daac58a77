// For kernels that keep a block or two on every compute unit.
#pragma once
#include "platform/base.h"

#define JITKV_RESIDENT_KERNEL(threads) JITKV_KERNEL(threads)

namespace jitkv {

template <class Memory>
JITKV_DEVICE Memory& block_memory() {
  __shared__ Memory memory;
  return memory;
}

template <int kTeams, int kTeamThreads>
JITKV_DEVICE void sync_team(uint32_t) {
  static_assert(kTeams == 1 || kTeamThreads == kWaveSize,
                "there is no barrier for part of a block");
  __syncthreads();
}

// Counts the device's compute units.
template <class Memory, class Kernel>
Status prepare_resident(Context& context, Kernel, int& processors) {
  int device = 0;
  if (const hipError_t error = hipGetDevice(&device); error != hipSuccess)
    return status_of(context, error);
  return status_of(
      context, hipDeviceGetAttribute(&processors, hipDeviceAttributeMultiprocessorCount, device));
}

template <class Memory, class... Parameters>
Status launch_resident(Context& context, void (*kernel)(Parameters...), int64_t blocks, int threads,
                       std::type_identity_t<Parameters>... arguments) {
  return launch(context, kernel, blocks, threads, arguments...);
}

}  // namespace jitkv

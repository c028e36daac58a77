// For kernels that keep a block or two on every multiprocessor, with most of its shared memory.
#pragma once
#include <atomic>

#include "platform/base.h"

// With no count of blocks, ptxas would spill to fit two of them.
#define JITKV_RESIDENT_KERNEL(threads) __global__ __launch_bounds__(threads, 1)

namespace jitkv {

template <class Memory>
JITKV_DEVICE Memory& block_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<Memory*>(dynamic_shared);
}

// A barrier for one of the block's kTeams equal groups of consecutive waves.
template <int kTeams, int kTeamThreads>
JITKV_DEVICE void sync_team(uint32_t team) {
  asm volatile("bar.sync %0, %1;" ::"r"(kTeams == 1 ? 1 : team + 1), "n"(kTeamThreads) : "memory");
}

// Readies a kernel that uses block_memory<Memory>(), and counts the device's multiprocessors.
template <class Memory, class Kernel>
Status prepare_resident(Context& context, Kernel kernel, int& processors) {
  constexpr int kRemembered = 64;
  static std::atomic<int> known[kRemembered];
  int device = 0;
  cudaError_t error = cudaGetDevice(&device);
  if (device < kRemembered && (processors = known[device])) return status_of(context, error);
  if (!error)
    error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Memory));
  if (!error) error = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  if (!error && device < kRemembered) known[device] = processors;
  return status_of(context, error);
}

template <class Memory, class... Parameters>
Status launch_resident(Context& context, void (*kernel)(Parameters...), int64_t blocks, int threads,
                       std::type_identity_t<Parameters>... arguments) {
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks),   dim3(threads),
                                  sizeof(Memory), static_cast<cudaStream_t>(context.stream),
                                  &dependent,     JITKV_SM >= 90 && context.dependent_launch};
  return status_of(context, cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace jitkv

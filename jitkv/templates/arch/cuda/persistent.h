// For kernels that keep a block or two on every multiprocessor, with most of its shared memory.
#pragma once
#include <atomic>

#include "arch/launch.h"

// With no count of blocks, ptxas would spill to fit two of them.
#define JITKV_PERSISTENT_KERNEL(threads) __global__ __launch_bounds__(threads, 1)

namespace jitkv {

template <class Storage>
JITKV_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

// Readies a kernel that uses shared_storage<Storage>(), and counts the device's multiprocessors.
template <class Storage, class Kernel>
Status prepare_persistent(Context& context, Kernel kernel, int& processors) {
  constexpr int kRemembered = 64;
  static std::atomic<int> known[kRemembered];
  int device = 0;
  cudaError_t error = cudaGetDevice(&device);
  if (device < kRemembered && (processors = known[device])) return status_of(context, error);
  if (!error) error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Storage));
  if (!error) error = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  if (!error && device < kRemembered) known[device] = processors;
  return status_of(context, error);
}

template <class Storage, class... Parameters>
Status launch_persistent(Context& context, void (*kernel)(Parameters...), int64_t blocks, int threads,
                         std::type_identity_t<Parameters>... arguments) {
  return launch<sizeof(Storage)>(context, kernel, blocks, threads, arguments...);
}

}  // namespace jitkv

// For kernels that keep a block or two on every compute unit.
#pragma once
#include "arch/launch.h"

#define JITKV_PERSISTENT_KERNEL(threads) JITKV_KERNEL(threads)

namespace jitkv {

template <class Storage>
JITKV_DEVICE Storage& shared_storage() {
  __shared__ Storage storage;
  return storage;
}

// Counts the device's compute units.
template <class Storage, class Kernel>
Status prepare_persistent(Context& context, Kernel, int& processors) {
  int device = 0;
  if (const hipError_t error = hipGetDevice(&device); error != hipSuccess) return status_of(context, error);
  return status_of(context, hipDeviceGetAttribute(&processors, hipDeviceAttributeMultiprocessorCount, device));
}

template <class Storage, class... Parameters>
Status launch_persistent(Context& context, void (*kernel)(Parameters...), int64_t blocks, int threads,
                         std::type_identity_t<Parameters>... arguments) {
  return launch(context, kernel, blocks, threads, arguments...);
}

}  // namespace jitkv

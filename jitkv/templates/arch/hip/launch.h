// Launching a kernel through AMD's runtime.
#pragma once
#include "arch/base.h"

namespace jitkv {

inline Status status_of(Context& context, hipError_t error) {
  if (error == hipSuccess) return Status::kOk;
  return context.fail(Status::kRuntimeError, "HIP error: %s", hipGetErrorString(error));
}

inline FaultNote* allocate_fault_note() {
  // The first call may come while a graph is being captured.
  hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
  (void)hipThreadExchangeStreamCaptureMode(&mode);
  void* note = nullptr;
  const hipError_t error =
      hipHostMalloc(&note, sizeof(FaultNote), hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent);
  (void)hipThreadExchangeStreamCaptureMode(&mode);
  return error == hipSuccess ? static_cast<FaultNote*>(memset(note, 0, sizeof(FaultNote))) : nullptr;
}

template <class... Parameters>
Status launch(Context& context, void (*kernel)(Parameters...), int64_t blocks, int threads,
              std::type_identity_t<Parameters>... arguments) {
  (void)hipGetLastError();  // an earlier caller's error is not this launch's
  hipLaunchKernelGGL(kernel, dim3(blocks), dim3(threads), 0, static_cast<hipStream_t>(context.stream), arguments...);
  return status_of(context, hipGetLastError());
}

}  // namespace jitkv

// Launching a kernel through NVIDIA's runtime.
#pragma once
#include "arch/base.h"

namespace jitkv {

inline Status status_of(Context& context, cudaError_t error) {
  if (error == cudaSuccess) return Status::kOk;
  cudaGetLastError();  // or torch's next check would report it as its own
  return context.fail(Status::kRuntimeError, "CUDA error: %s", cudaGetErrorString(error));
}

// Lets this thread allocate while a graph is being captured, as it may be at a first call.
struct RelaxedCapture {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;

  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
};

inline FaultNote* allocate_fault_note() {
  RelaxedCapture relaxed;
  void* note = nullptr;
  const cudaError_t error = cudaHostAlloc(&note, sizeof(FaultNote), cudaHostAllocPortable | cudaHostAllocMapped);
  return error == cudaSuccess ? static_cast<FaultNote*>(memset(note, 0, sizeof(FaultNote))) : nullptr;
}

// The kernel must call wait_for_previous_kernel() before it touches global memory.
template <size_t kSharedBytes = 0, class... Parameters>
Status launch(Context& context, void (*kernel)(Parameters...), int64_t blocks, int threads,
              std::type_identity_t<Parameters>... arguments) {
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads),
                                  kSharedBytes, static_cast<cudaStream_t>(context.stream),
                                  &dependent,   JITKV_SM >= 90 && context.dependent_launch};
  return status_of(context, cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace jitkv

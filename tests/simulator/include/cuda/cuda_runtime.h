// A stand-in for CUDA's header, which runs kernels on the host as an SM90 would.
// Work is done by the time a call returns, so streams mean nothing.
#pragma once
#include "cuda.h"
#include "intrinsics.h"
#include "ptx.h"

#define CUDART_VERSION 13000

enum cudaError_t : int {
  cudaSuccess = simulator::kSuccess,
  cudaErrorInvalidValue = simulator::kInvalidValue,
  cudaErrorMemoryAllocation = 2,
};
using cudaStream_t = struct CUstream_st*;

inline cudaError_t cudaGetLastError() { return cudaError_t(simulator::take_error()); }
inline const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaSuccess) return "no error";
  return *simulator::error_message() ? simulator::error_message() : "invalid argument";
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

// Each size of chip is a device of its own, since launchers remember what a device has.
inline cudaError_t cudaGetDevice(int* device) { return *device = simulator::processors(), cudaSuccess; }
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device) {
  return *value = device, cudaSuccess;
}

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  constexpr int kMost = 227 << 10;
  if (bytes <= kMost) simulator::shared_limit((const void*)kernel) = bytes;
  else simulator::fail(simulator::kInvalidValue, "%d bytes of shared memory; the chip has %d", bytes, kMost);
  return cudaGetLastError();
}

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim_, blockDim_;  // the real names are macros here
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};
template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 32764, "kernel arguments take at most 32,764 bytes");
  simulator::launch_kernel(warpSize, simulator::shared_limit((const void*)kernel), kernel, config->gridDim_,
                           config->blockDim_, config->dynamicSmemBytes, arguments...);
  return cudaGetLastError();
}

constexpr unsigned cudaEnableDefault = 0;
inline cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned, void*) {
  *function = __builtin_strcmp(name, "cuTensorMapEncodeTiled") ? nullptr : (void*)cuTensorMapEncodeTiled;
  return cudaSuccess;
}

enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

constexpr unsigned cudaHostAllocPortable = 1, cudaHostAllocMapped = 2;
inline cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  *pointer = simulator::allocate(bytes);
  return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

// What the simulator allocated counts as pinned; other memory, such as numpy's, is pageable.
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeHost };
struct cudaPointerAttributes {
  cudaMemoryType type;
  void* devicePointer;
};
inline cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  void* const device = simulator::device_address(pointer);
  return *attributes = {device ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered, device}, cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t = nullptr) {
  return __builtin_memset(to, byte, bytes), cudaSuccess;
}

inline cudaError_t cudaMalloc(void** pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, 0); }

// There is one stream, and no capture.
constexpr unsigned cudaStreamNonBlocking = 1, cudaUserObjectNoDestructorSync = 1, cudaGraphUserObjectMove = 1;
using cudaGraph_t = struct CUgraph_st*;
using cudaUserObject_t = struct CUuserObject_st*;
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned) { return cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamGetId(cudaStream_t, unsigned long long* id) { return *id = 0, cudaSuccess; }
inline cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, auto*...) {
  return cudaStreamIsCapturing(stream, status);
}
inline cudaError_t cudaUserObjectCreate(cudaUserObject_t*, auto...) { return cudaErrorInvalidValue; }
inline cudaError_t cudaGraphRetainUserObject(cudaGraph_t, auto...) { return cudaErrorInvalidValue; }

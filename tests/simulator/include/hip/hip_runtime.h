// A stand-in for HIP's header, which runs kernels on the host with 64 lanes to a wave.
#pragma once
#include "amdgcn_builtins.h"
#include "device_functions.h"

#define HIP_DYNAMIC_SHARED(type, name) type* name = (type*)::simulator::dynamic_shared();
constexpr int warpSize = simulator::kLanes;

namespace simulator {
#ifdef __gfx950__
constexpr int kSharedBytes = 160 << 10;
#else
constexpr int kSharedBytes = 64 << 10;
#endif

template <class... Parameters, class... Arguments>
void launch_hip(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "kernel arguments take at most 4 KB");
  launch_kernel(kLanes, kSharedBytes, kernel, grid, block, shared_bytes, arguments...);
}
}  // namespace simulator

#define HIP_KERNEL_NAME(...) __VA_ARGS__
#define hipLaunchKernelGGL(kernel, grid, block, shared_bytes, stream, ...) \
  ((void)(hipStream_t)(stream), ::simulator::launch_hip(kernel, grid, block, shared_bytes __VA_OPT__(, ) __VA_ARGS__))

// The host API. Work is done by the time a call returns, so streams mean nothing.
enum hipError_t : int {
  hipSuccess = simulator::kSuccess,
  hipErrorInvalidValue = simulator::kInvalidValue,
  hipErrorOutOfMemory = 2,
  hipErrorInvalidConfiguration = simulator::kInvalidConfiguration,
  hipErrorNotReady = 600,
};
using hipStream_t = struct ihipStream_t*;
using hipEvent_t = struct ihipEvent_t*;

inline hipError_t hipGetLastError() { return hipError_t(simulator::take_error()); }
inline const char* hipGetErrorString(hipError_t error) {
  if (error == hipSuccess) return "no error";
  return *simulator::error_message() ? simulator::error_message() : "invalid argument";
}
inline hipError_t hipDeviceSynchronize() { return hipSuccess; }
inline hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }

enum hipDeviceAttribute_t {
  hipDeviceAttributeMultiprocessorCount,
  hipDeviceAttributeMaxSharedMemoryPerBlock,
  hipDeviceAttributeWarpSize,
};
inline hipError_t hipGetDevice(int* device) { return *device = 0, hipSuccess; }
inline hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  const int values[] = {simulator::processors(), simulator::kSharedBytes, warpSize};
  return *value = values[attribute], hipSuccess;
}
enum hipFuncAttribute { hipFuncAttributeMaxDynamicSharedMemorySize };
inline hipError_t hipFuncSetAttribute(const void*, hipFuncAttribute, int bytes) {
  return bytes <= simulator::kSharedBytes ? hipSuccess : hipErrorInvalidValue;
}

enum hipStreamCaptureMode {
  hipStreamCaptureModeGlobal,
  hipStreamCaptureModeThreadLocal,
  hipStreamCaptureModeRelaxed,
};
enum hipStreamCaptureStatus { hipStreamCaptureStatusNone, hipStreamCaptureStatusActive };
inline hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode*) { return hipSuccess; }
inline hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) {
  return *status = hipStreamCaptureStatusNone, hipSuccess;
}

constexpr unsigned hipHostMallocDefault = 0, hipHostMallocPortable = 1, hipHostMallocMapped = 2,
                   hipHostMallocCoherent = 0x40000000;
template <class T>
hipError_t hipHostMalloc(T** pointer, size_t bytes, unsigned = 0) {
  *pointer = (T*)simulator::allocate(bytes);
  return *pointer ? hipSuccess : hipErrorOutOfMemory;
}
inline hipError_t hipHostFree(void* pointer) { return simulator::release(pointer), hipSuccess; }
inline hipError_t hipHostGetDevicePointer(void** device, void* host, unsigned) {
  *device = simulator::device_address(host);
  return *device ? hipSuccess : hipErrorInvalidValue;
}

// What the simulator allocated counts as pinned; other memory, such as numpy's, is pageable.
enum hipMemoryType { hipMemoryTypeUnregistered, hipMemoryTypeHost };
struct hipPointerAttribute_t {
  hipMemoryType type;
  void* devicePointer;
};
inline hipError_t hipPointerGetAttributes(hipPointerAttribute_t* attributes, const void* pointer) {
  void* const device = simulator::device_address(pointer);
  if (!device) return hipErrorInvalidValue;
  return *attributes = {hipMemoryTypeHost, device}, hipSuccess;
}

enum hipMemcpyKind { hipMemcpyHostToDevice = 1, hipMemcpyDeviceToHost, hipMemcpyDefault = 4 };
inline hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind, hipStream_t = nullptr) {
  return __builtin_memcpy(to, from, bytes), hipSuccess;
}
inline hipError_t hipMemsetAsync(void* to, int byte, size_t bytes, hipStream_t = nullptr) {
  return __builtin_memset(to, byte, bytes), hipSuccess;
}

// What copies ask of NVIDIA's runtime. The AMD header of this name offers the same.
#pragma once
#include "arch/launch.h"

namespace jitkv {

// Room for lists among a kernel's arguments, which were limited to 4 KB before CUDA 12.1.
constexpr int kMostArgumentWords = CUDART_VERSION >= 12010 ? 1040 : 440;
// What just fills a PCIe 5 link. Stores beyond its rate queue up in the memory system, where they
// stall other kernels: four full blocks halve the speed of a matrix product beside them.
constexpr int kLinkBlocks = 2, kToHostBlockThreads = 256;
// Under Linux, registered host memory has the same address on the device.
constexpr bool kRegisteredMemoryMoves = false;

inline cudaPointerAttributes attributes_of(char* address) {
  cudaPointerAttributes attributes{};
  if (cudaPointerGetAttributes(&attributes, address) != cudaSuccess) cudaGetLastError();
  return attributes;
}

// Where the GPU sees this host memory; null if it is pageable.
inline char* mapped_address(char* address) {
  const cudaPointerAttributes attributes = attributes_of(address);
  const bool pageable = attributes.type == cudaMemoryTypeUnregistered;
  return pageable ? nullptr : static_cast<char*>(attributes.devicePointer);
}

inline bool is_pinned(char* address) { return attributes_of(address).type == cudaMemoryTypeHost; }

inline bool is_capturing(Context& context) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(static_cast<cudaStream_t>(context.stream), &status);
  return status != cudaStreamCaptureStatusNone;
}

inline Status wait_for_stream(Context& context) {
  return status_of(context, cudaStreamSynchronize(static_cast<cudaStream_t>(context.stream)));
}

}  // namespace jitkv

// What copies ask of AMD's runtime. The NVIDIA header of this name offers the same.
#pragma once
#include "arch/launch.h"

namespace jitkv {

// Room for lists among a kernel's arguments, which are limited to 4 KB.
constexpr int kMostArgumentWords = 440;
// For a transfer to or from the host. This is SGLang's choice; we have not measured it.
constexpr int kLinkBlocks = 32, kToHostBlockThreads = 1024;
// Storage from hipHostRegister has another address on the device; that of hipHostMalloc does not.
constexpr bool kRegisteredMemoryMoves = true;

inline hipPointerAttribute_t attributes_of(char* address) {
  hipPointerAttribute_t attributes{};
  if (hipPointerGetAttributes(&attributes, address) != hipSuccess) (void)hipGetLastError();
  return attributes;
}

// Where the GPU sees this host memory; null if it is pageable.
inline char* mapped_address(char* address) {
  const hipPointerAttribute_t attributes = attributes_of(address);
  if (attributes.type == hipMemoryTypeUnregistered) return nullptr;
  if (attributes.type != hipMemoryTypeHost) return static_cast<char*>(attributes.devicePointer);
  void* mapped = nullptr;  // for the current device, which may not be the one that registered it
  if (hipHostGetDevicePointer(&mapped, address, 0) != hipSuccess) (void)hipGetLastError();
  return static_cast<char*>(mapped);
}

inline bool is_pinned(char* address) { return attributes_of(address).type == hipMemoryTypeHost; }

inline bool is_capturing(Context& context) {
  hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
  (void)hipStreamIsCapturing(static_cast<hipStream_t>(context.stream), &status);
  return status != hipStreamCaptureStatusNone;
}

inline Status wait_for_stream(Context& context) {
  return status_of(context, hipStreamSynchronize(static_cast<hipStream_t>(context.stream)));
}

}  // namespace jitkv

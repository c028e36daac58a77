// Copies from global to shared memory that bypass the registers.
#pragma once
#include "arch/base.h"

namespace jitkv {

JITKV_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

#define JITKV_CP_ASYNC(kind, bytes, target)                                                       \
  asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async." kind " [%0], [%1], " #bytes \
               ", skip;}" ::"r"(shared_address(target)),                                          \
               "l"(source), "r"(uint32_t(exists))                                                 \
               : "memory")

// Without `exists` nothing is read, and the target becomes zeros.
JITKV_DEVICE void cp_async_16(char* target, char* source, bool exists) {
  JITKV_CP_ASYNC("cg.shared.global.L2::128B", 16, target);
}

// The same for bytes that are read once, to `offset` bytes past `target`. They leave L2 first, so
// tables and code stay there. Before CUDA 13.4, ptxas makes an illegal instruction of this copy if
// it can take a uniform term out of the target; it cannot see through the min.
JITKV_DEVICE void cp_async_16_evict_first(char* target, uint32_t offset, char* source, bool exists) {
#if JITKV_SM == 90
  uint32_t address;
  asm("min.u32 %0, %1, 0x7fffffff;" : "=r"(address) : "r"(shared_address(target)));
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "{.reg .pred skip; setp.eq.u32 skip, %2, 0; "
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, skip, %3;}" ::"r"(address + offset),
      "l"(source), "r"(uint32_t(exists)), "l"(policy)
      : "memory");
#else
  cp_async_16(target + offset, source, exists);
#endif
}

// What L2 should do: fetch no more than is asked, fetch the whole line, or also drop it first as it is read only once.
enum class L2 { kSectors, kWholeLine, kReadOnce };

// Of 16 or 4 bytes, to `offset` bytes past `target`.
template <int kBytes, L2 kHint = L2::kWholeLine>
JITKV_DEVICE void cp_async(char* target, uint32_t offset, char* source, bool exists) {
  static_assert(kBytes == 16 || kBytes == 4, "no cache is copied 8 bytes at a time");
  if constexpr (kBytes == 4) JITKV_CP_ASYNC("ca.shared.global", 4, target + offset);
  else if constexpr (kHint == L2::kSectors) JITKV_CP_ASYNC("cg.shared.global", 16, target + offset);
  else if constexpr (kHint == L2::kReadOnce) cp_async_16_evict_first(target, offset, source, exists);
  else cp_async_16(target + offset, source, exists);
}
#undef JITKV_CP_ASYNC

// Closes a group of this thread's copies.
JITKV_DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last kPending groups.
template <int kPending>
JITKV_DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jitkv

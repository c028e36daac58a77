// Copies from global to shared memory that bypass the registers.
#pragma once
#include "arch/base.h"

namespace jitkv {

JITKV_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Without `exists` nothing is read, and the target becomes zeros.
JITKV_DEVICE void cp_async_16(char* target, char* source, bool exists) {
  asm volatile(
      "{.reg .pred skip; setp.eq.u32 skip, %2, 0; "
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip;}" ::"r"(shared_address(target)),
      "l"(source), "r"(uint32_t(exists))
      : "memory");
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

JITKV_DEVICE void cp_async_4(float* target, char* source, bool exists) {
  asm volatile(
      "{.reg .pred skip; setp.eq.u32 skip, %2, 0; "
      "cp.async.ca.shared.global [%0], [%1], 4, skip;}" ::"r"(shared_address(target)),
      "l"(source), "r"(uint32_t(exists))
      : "memory");
}

// Closes a group of this thread's copies.
JITKV_DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last kPending groups.
template <int kPending>
JITKV_DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jitkv

// Copies from global to shared memory that bypass the registers.
#pragma once
#include "platform/base.h"

namespace jitkv {

JITKV_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Without `exists` nothing is read, and the target becomes zeros.
JITKV_DEVICE void copy_16_async(char* target, char* source, bool exists) {
  asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip;}"
               ::"r"(shared_address(target)), "l"(source), "r"(uint32_t(exists)) : "memory");
}

JITKV_DEVICE void copy_4_async(float* target, char* source, bool exists) {
  asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, skip;}"
               ::"r"(shared_address(target)), "l"(source), "r"(uint32_t(exists)) : "memory");
}

// Closes a group of this thread's copies.
JITKV_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last kPending groups.
template <int kPending>
JITKV_DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory"); }

}  // namespace jitkv

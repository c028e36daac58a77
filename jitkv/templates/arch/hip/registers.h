// Hints for the allocation of registers. The compiler loads a kernel's arguments at its start, and
// computes ahead of a loop whatever it can; it then spills those values rather than make them again.
#pragma once
#include "arch/base.h"

namespace jitkv {

// The same number, but nothing that follows from it is computed before this point.
JITKV_DEVICE uint32_t from_here(uint32_t x) {
#if defined(__AMDGCN__)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// The same kernel argument, but its members are loaded anew after this point.
template <class Argument>
JITKV_DEVICE const Argument& reloaded(const Argument& argument) {
  uint32_t zero = 0;
#if defined(__AMDGCN__)
  asm volatile("" : "+s"(zero));
#endif
  return *reinterpret_cast<const Argument*>(reinterpret_cast<const char*>(&argument) + zero);
}

// index * stride. The compiler's own product names a register that it does not need, and so waits for
// whichever load is bound for that one.
JITKV_DEVICE int64_t offset_of(uint32_t index, int64_t stride) {
  const uint64_t low = uint64_t(index) * uint32_t(stride);
  uint32_t high = index * uint32_t(stride >> 32);
#if defined(__AMDGCN__)
  asm("" : "+v"(high));
#endif
  return uint64_t(high + uint32_t(low >> 32)) << 32 | uint32_t(low);
}

}  // namespace jitkv

// Small helpers that take values, so that they accept constant and run-time members alike.
#pragma once
#include "arch/base.h"

namespace jitkv {

template <class T>
JITKV_HOST_DEVICE constexpr T lesser(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}

template <class T>
JITKV_HOST_DEVICE constexpr T greater(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}

template <class T>
JITKV_HOST_DEVICE constexpr T ceil_div(T a, std::type_identity_t<T> b) {
  return (a + b - 1) / b;
}

// The lowest `count` of 32 bits, for any count.
JITKV_DEVICE uint32_t low_bits(int count) { return count >= 32 ? ~0u : (1u << greater(count, 0)) - 1; }

JITKV_DEVICE uint32_t float_bits(float x) {
  uint32_t bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  return bits;
}

JITKV_DEVICE float bits_float(uint32_t bits) {
  float x;
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

template <class T>
JITKV_DEVICE T& at(char* address) {
  return *reinterpret_cast<T*>(address);
}

}  // namespace jitkv

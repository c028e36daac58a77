// Divides numbers under 2^31 by a run-time constant, with one multiplication.
#pragma once
#include "common/gpu.h"

namespace jitkv {

struct Divider {
  uint32_t divisor, multiplier, shift;

  static Divider by(int64_t divisor) {
    uint32_t shift = 0;
    while (int64_t(1) << shift < divisor) ++shift;
    const int64_t multiplier = (((int64_t(1) << shift) - divisor) << 32) / divisor + 1;
    return {uint32_t(divisor), uint32_t(multiplier), shift};
  }

  JITKV_DEVICE uint32_t floor(uint32_t number) const { return (__umulhi(number, multiplier) + number) >> shift; }
  JITKV_DEVICE uint32_t ceil(uint32_t number) const { return floor(number + divisor - 1); }

  // Leaves the quotient in `number`, and returns the remainder.
  JITKV_DEVICE uint32_t split(uint32_t& number) const {
    const uint32_t whole = number;
    number = floor(whole);
    return whole - number * divisor;
  }
};

}  // namespace jitkv

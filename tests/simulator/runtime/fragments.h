// Which lane holds which element of a warp's 16 rows, in mma and wgmma alike.
#pragma once
#include "runtime.h"

namespace simulator {

constexpr int kDepth = 16;

inline int accumulator_row(int lane, int i) { return lane / 4 + i / 2 % 2 * 8; }
inline int accumulator_column(int lane, int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

// A's halves lie as the accumulators of 16 columns do.
inline void place_a_fragment(uint16_t (*rows)[kDepth], int lane, const uint32_t* words) {
  for (int i = 0; i < 8; ++i) rows[accumulator_row(lane, i)][accumulator_column(lane, i)] = words[i / 2] >> i % 2 * 16;
}

}  // namespace simulator

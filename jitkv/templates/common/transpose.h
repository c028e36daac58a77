// A transposition across lanes.
#pragma once
#include "common/gpu.h"

namespace jitkv {

// Among N neighbouring lanes, element j of lane i becomes element i of lane j.
template <Format F, int N>
JITKV_DEVICE Pack<F, N> transpose(Pack<F, N> pack) {
  constexpr int kBits = Pack<F, N>::kBits, kWords = Pack<F, N>::kWords;
  JITKV_UNROLL
  for (int half = 1; half < N; half *= 2) {
    // Each step swaps the off-diagonal blocks of `half` elements between two lanes.
    const bool is_upper = threadIdx.x & half;
    const int block_bits = half * kBits;
    JITKV_UNROLL
    for (int w = 0; w < kWords; ++w) {
      uint32_t& word = pack.words[w];
      if (block_bits < 32) {
        const uint32_t low = block_bits == 8 ? 0x00ff00ff : 0x0000ffff, shift = block_bits % 32;
        const uint32_t other = shuffle_xor(word, half), kept = is_upper ? ~low : low;
        const uint32_t turn = is_upper ? 32 - shift : shift;
        word = (word & kept) | ((other << turn | other >> (32 - turn)) & ~kept);
      } else if (!(w & block_bits / 32)) {
        uint32_t& second = pack.words[(w + block_bits / 32) % kWords];
        const uint32_t other = shuffle_xor(is_upper ? word : second, half);
        word = is_upper ? other : word;
        second = is_upper ? second : other;
      }
    }
  }
  return pack;
}

}  // namespace jitkv

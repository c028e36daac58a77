// The matrix instructions of gfx942 and gfx950.
#pragma once
#include "common/pack.h"

namespace jitkv {

template <class T>
using Four = T __attribute__((ext_vector_type(4)));

// a @ b + c. Lane l holds a[l % 16][4 (l / 16) + i], and b and c at [4 (l / 16) + i][l % 16].
template <Format F>
JITKV_DEVICE Four<float> mfma_16x16x16(Pack<F, 4> a, Pack<F, 4> b, Four<float> c) {
  static_assert(kBytes<F> == 2, "the operands are fp16 or bf16");
  using Operand = Four<std::conditional_t<F == Format::kFloat16, _Float16, short>>;
  const auto left = __builtin_bit_cast(Operand, a), right = __builtin_bit_cast(Operand, b);
  if constexpr (F == Format::kFloat16) return __builtin_amdgcn_mfma_f32_16x16x16f16(left, right, c, 0, 0, 0);
  else return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(left, right, c, 0, 0, 0);
}

// 8-bit values become fp16, exactly.
template <Format F>
JITKV_DEVICE auto widen_to_16_bits(const Pack<F, 4>& four) {
  if constexpr (kBytes<F> == 2) {
    return four;
  } else {
    const Floats<4> x = to_floats(four);
    const Four<_Float16> halves = {_Float16(x[0]), _Float16(x[1]), _Float16(x[2]), _Float16(x[3])};
    return __builtin_bit_cast(Pack<Format::kFloat16, 4>, halves);
  }
}

}  // namespace jitkv

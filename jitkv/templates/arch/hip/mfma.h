// The matrix instructions of gfx942 and gfx950.
#pragma once
#include "common/pack.h"

namespace jitkv {

template <class T, int N>
using Lanes = T __attribute__((ext_vector_type(N)));
using Accumulator = Lanes<float, 4>;

// Four values of fp16 or bf16: a lane's share of either side of a 16x16x16 product.
using Operand = AlignedWords<2>;

// a @ b + c. Lane l holds a[l % 16][4 (l / 16) + i], and b and c at [4 (l / 16) + i][l % 16].
template <Format F>
JITKV_DEVICE Accumulator mfma_16x16x16(Operand a, Operand b, Accumulator c) {
  static_assert(kBytes<F> == 2, "the operands are fp16 or bf16");
  using Side = Lanes<std::conditional_t<F == Format::kFloat16, _Float16, short>, 4>;
  const auto left = __builtin_bit_cast(Side, a), right = __builtin_bit_cast(Side, b);
  if constexpr (F == Format::kFloat16) return __builtin_amdgcn_mfma_f32_16x16x16f16(left, right, c, 0, 0, 0);
  else return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(left, right, c, 0, 0, 0);
}

// The same for two steps: a(0) @ b(0) + a(1) @ b(1) + c. A sum may take its terms in any order, so the eight
// values of a lane in gfx950's instruction can be the four of each step.
template <Format F>
JITKV_DEVICE Accumulator mfma_16x16x32(const Operand (&a)[2], const Operand (&b)[2], Accumulator c) {
#if defined(__gfx950__)
  using Side = Lanes<std::conditional_t<F == Format::kFloat16, _Float16, __bf16>, 8>;
  const auto left = __builtin_bit_cast(Side, a), right = __builtin_bit_cast(Side, b);
  if constexpr (F == Format::kFloat16) return __builtin_amdgcn_mfma_f32_16x16x32_f16(left, right, c, 0, 0, 0);
  else return __builtin_amdgcn_mfma_f32_16x16x32_bf16(left, right, c, 0, 0, 0);
#else
  return mfma_16x16x16<F>(a[1], b[1], mfma_16x16x16<F>(a[0], b[0], c));
#endif
}

// c plus a(step) @ b(step) for each of kSteps steps.
template <Format F, int kSteps>
JITKV_DEVICE Accumulator mfma(auto a, auto b, Accumulator c = {}) {
  JITKV_UNROLL
  for (int step = 0; step + 1 < kSteps; step += 2)
    c = mfma_16x16x32<F>({a(step), a(step + 1)}, {b(step), b(step + 1)}, c);
  return kSteps % 2 ? mfma_16x16x16<F>(a(kSteps - 1), b(kSteps - 1), c) : c;
}

// Rounds to nearest. kIsExact promises that the format holds the values, which saves bf16's rounding.
template <Format F, bool kIsExact = false>
JITKV_DEVICE Operand to_operand(const Floats<4>& x) {
  if constexpr (F == Format::kFloat16) {
    return __builtin_bit_cast(Operand,
                              __builtin_convertvector(Accumulator{x[0], x[1], x[2], x[3]}, Lanes<_Float16, 4>));
  } else if constexpr (kIsExact) {
    const auto upper_halves = [&](int i) {
      return __builtin_amdgcn_perm(float_bits(x[i + 1]), float_bits(x[i]), 0x07060302);
    };
    return {{upper_halves(0), upper_halves(2)}};
  } else {
    return __builtin_bit_cast(Operand, to_pack<F>(x));
  }
}

}  // namespace jitkv

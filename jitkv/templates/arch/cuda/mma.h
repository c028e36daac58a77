// A warp's matrix instructions, and the conversions that make their operands.
#pragma once
#include "arch/cuda/cp_async.h"
#include "common/pack.h"

namespace jitkv {

// c += a @ b, where `first` and `second` hold a's rows 0 to 7 and 8 to 15.
template <Format F>
JITKV_DEVICE void mma_m16n8k16(float& c0, float& c1, float& c2, float& c3, uint2 first, uint2 second, uint2 b) {
  static_assert(kBytes<F> == 2, "the operands are fp16 or bf16");
#define JITKV_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                          \
      : "r"(first.x), "r"(second.x), "r"(first.y), "r"(second.y), "r"(b.x), "r"(b.y))
  if constexpr (F == Format::kFloat16) JITKV_MMA("f16");
  else JITKV_MMA("bf16");
#undef JITKV_MMA
}

// Transposes an 8 x 8 matrix of 16-bit values, of which each lane holds two.
JITKV_DEVICE uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Loads four such matrices. Lane l names row l % 8 of matrix l / 8.
JITKV_DEVICE uint4 ldmatrix_x4(const char* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

JITKV_DEVICE void ldmatrix_x4_trans(uint32_t (&m)[4], const char* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

JITKV_DEVICE void stmatrix_x4_trans(char* row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

// Four of the eight bytes, one for each nibble of `selector`. A nibble's top bit spreads the byte's sign.
JITKV_DEVICE uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// (a & b) | c. With two constants, the compiler would make it two instructions.
JITKV_DEVICE uint32_t and_or(uint32_t a, uint32_t b, uint32_t c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Arithmetic on pairs of fp16 or bf16.
template <Format F>
JITKV_DEVICE uint32_t fma_x2(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (F == Format::kFloat16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

template <Format F>
JITKV_DEVICE uint32_t mul_x2(uint32_t a, uint32_t b) {
  return fma_x2<F>(a, b, 0x80008000);
}

template <Format F>
JITKV_DEVICE uint32_t add_x2(uint32_t a, uint32_t b) {
  return fma_x2<F>(a, F == Format::kFloat16 ? 0x3c003c00 : 0x3f803f80, b);
}

// Four 8-bit values as two pairs of fp16.
template <Format F>
JITKV_DEVICE uint2 cvt_f16x4(uint32_t four) {
  const uint2 high_bytes = {__byte_perm(four, 0, 0x1404), __byte_perm(four, 0, 0x3424)};
  if constexpr (F == Format::kE5m2) {
    return high_bytes;
  } else if constexpr (F == Format::kE4m3fn && JITKV_SM >= 89) {
    uint2 pairs;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; "
        "cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(four));
    return pairs;
  } else if constexpr (F == Format::kE4m3fn) {
    // The fields, moved into an fp16, are 256 times too small. Only a NaN's carry into bit 14.
    const auto convert = [](uint32_t pair) {
      const uint32_t fields = pair >> 1 & 0x3f803f80;
      pair = (pair & 0x80008000) | fields | ((fields + 0x00800080) & 0x40004000);
      return mul_x2<Format::kFloat16>(pair, 0x5c005c00);
    };
    return {convert(high_bytes.x), convert(high_bytes.y)};
  } else if constexpr (F == Format::kInt8) {
    // Under the exponent of 1,024, code + 128 is its own mantissa.
    const auto convert = [&](uint32_t selector) {
      return add_x2<Format::kFloat16>(prmt(four ^ 0x80808080, 0x64, selector), 0xe480e480);
    };
    return {convert(0x4140), convert(0x4342)};
  } else {
    const auto halves = to_pack<Format::kFloat16>(to_floats(Pack<F, 4>{{four}}));
    return {halves.words[0], halves.words[1]};
  }
}

}  // namespace jitkv

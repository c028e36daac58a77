// SM90's asynchronous warpgroup products, of 64 rows x N columns x 16.
//
// Accumulators are d[2][N / 4]: d[j][i] is row 16 (warp % 4) + 8 j + lane / 4, in column
// wgmma_column(lane, i). Operands in shared memory are atoms of 8 rows x 128 bytes, in which vector
// v of row r lies at v ^ r. With a swizzle of 32, rows have 32 bytes and it lies at v ^ r / 4; with none, they have 16.
#pragma once
#include "arch/cuda/cp_async.h"

namespace jitkv {

constexpr int kWarpgroupThreads = 128;

JITKV_DEVICE int wgmma_column(uint32_t lane, int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }

// Names the operand that starts `offset` bytes into `tile`. The next 8 rows lie kStrideBytes on.
// kLeadingBytes on lie the next 64 columns of a transposed operand or, with no swizzle, the next 8 of any.
template <uint32_t kLeadingBytes, uint32_t kStrideBytes, int kSwizzle = 128>
JITKV_DEVICE uint64_t make_smem_desc(const void* tile, uint32_t offset) {
  static_assert(kStrideBytes % (8 * (kSwizzle ? kSwizzle : 16)) == 0, "atoms are aligned to their size");
  constexpr uint32_t kMode = (kSwizzle == 128 ? 1u : kSwizzle == 32 ? 3u : 0u) << 30;
  // Grouped so that each product's operand costs one addition.
  const uint32_t low = shared_address(tile) % (1 << 18) / 16 + (offset / 16 + (kLeadingBytes / 16 << 16));
  return uint64_t(kMode | kStrideBytes / 16) << 32 | low;
}

// Between a thread's writes to shared memory and the barrier after which products read them.
JITKV_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Changes the registers of each thread of this warpgroup. A rise waits for others to fall.
template <int kRegisters>
JITKV_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
JITKV_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Keeps the compiler from moving its own uses of the accumulators past this point.
template <int kCount>
JITKV_DEVICE void pin_registers(float (&d)[2][kCount]) {
  JITKV_UNROLL
  for (int i = 0; i < 2 * kCount; ++i) asm volatile("" : "+f"(d[i / 2 % 2][i / 4 * 2 + i % 2])::"memory");
}

template <int kCount>
JITKV_DEVICE void pin_registers(uint4 (&a)[kCount]) {
  JITKV_UNROLL
  for (uint4& words : a) asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)::"memory");
}

// Between other uses of registers and the first product that has them as an operand.
JITKV_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

JITKV_DEVICE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last kPending groups, after which `d` may be read.
template <int kPending, int kCount>
JITKV_DEVICE void wgmma_wait_group(float (&d)[2][kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin_registers(d);
}

// An asm statement must spell out each accumulator. JITKV_Nn(X) is X(1) to X(n / 2 - 1).
// clang-format off
#define JITKV_TEN(X, t) X(t##0) X(t##1) X(t##2) X(t##3) X(t##4) X(t##5) X(t##6) X(t##7) X(t##8) X(t##9)
#define JITKV_N60(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) JITKV_TEN(X, 1) JITKV_TEN(X, 2)
#define JITKV_N64(X) JITKV_N60(X) X(30) X(31)
#define JITKV_N80(X) JITKV_N60(X) JITKV_TEN(X, 3)
#define JITKV_N96(X) JITKV_N60(X) JITKV_TEN(X, 3) X(40) X(41) X(42) X(43) X(44) X(45) X(46) X(47)
#define JITKV_N128(X) JITKV_N60(X) JITKV_TEN(X, 3) JITKV_TEN(X, 4) JITKV_TEN(X, 5) X(60) X(61) X(62) X(63)
#define JITKV_N176(X) JITKV_N60(X) JITKV_TEN(X, 3) JITKV_TEN(X, 4) JITKV_TEN(X, 5) JITKV_TEN(X, 6) JITKV_TEN(X, 7) X(80) X(81) X(82) X(83) X(84) X(85) X(86) X(87)
#define JITKV_N192(X) JITKV_N60(X) JITKV_TEN(X, 3) JITKV_TEN(X, 4) JITKV_TEN(X, 5) JITKV_TEN(X, 6) JITKV_TEN(X, 7) JITKV_TEN(X, 8) X(90) X(91) X(92) X(93) X(94) X(95)
#define JITKV_N256(X) JITKV_N60(X) JITKV_TEN(X, 3) JITKV_TEN(X, 4) JITKV_TEN(X, 5) JITKV_TEN(X, 6) \
  JITKV_TEN(X, 7) JITKV_TEN(X, 8) JITKV_TEN(X, 9) JITKV_TEN(X, 10) JITKV_TEN(X, 11)                \
  X(120) X(121) X(122) X(123) X(124) X(125) X(126) X(127)
#define JITKV_NAME(i) ", %" #i
#define JITKV_OPERAND(i) , "+f"(d[i / 2 % 2][i / 4 * 2 + i % 2])
#define JITKV_WGMMA_OF(type, n, before, operands, ...)                                             \
  asm volatile("{" before "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type          \
               " {%0" JITKV_N##n(JITKV_NAME) "}, " operands ";}"                                   \
               : "+f"(d[0][0]) JITKV_N##n(JITKV_OPERAND) : __VA_ARGS__)
#define JITKV_WGMMA(n, ...)                                                                        \
  if constexpr (4 * kCount == n && F == Format::kFloat16) JITKV_WGMMA_OF("f16", n, __VA_ARGS__);   \
  else if constexpr (4 * kCount == n) JITKV_WGMMA_OF("bf16", n, __VA_ARGS__);                      \
  else
// The numbers are those of the operands that follow the accumulators.
#define JITKV_WGMMA_SS(n, i, j, k)                                                                 \
  JITKV_WGMMA(n, ".reg .pred keep; setp.ne.u32 keep, %" #k ", 0; ",                                \
              "%" #i ", %" #j ", keep, 1, 1, 0, 0", "l"(a), "l"(b), "r"(uint32_t(accumulates)))
#define JITKV_WGMMA_RS(n, i, j, k, l, m, o, t)                                                     \
  JITKV_WGMMA(n, ".reg .pred keep; setp.ne.u32 keep, %" #o ", 0; ",                                \
              "{%" #i ", %" #j ", %" #k ", %" #l "}, %" #m ", keep, 1, 1, %" #t,                   \
              "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(uint32_t(accumulates)), "n"(int(kTransposesB)))

// d (+)= a[64, 16] @ b[N, 16]^T, both in shared memory.
template <Format F, int kCount>
JITKV_DEVICE void wgmma_ss(float (&d)[2][kCount], uint64_t a, uint64_t b, bool accumulates) {
  JITKV_WGMMA_SS(64, 32, 33, 34)
  JITKV_WGMMA_SS(80, 40, 41, 42)
  JITKV_WGMMA_SS(96, 48, 49, 50)
  JITKV_WGMMA_SS(128, 64, 65, 66)
  JITKV_WGMMA_SS(176, 88, 89, 90)
  JITKV_WGMMA_SS(192, 96, 97, 98)
  static_assert(kCount == 0, "add a line for this N");
}

// The same with `a` in registers, laid out as mma.m16n8k16 has it. With kTransposesB, `b` is [16, N].
template <Format F, bool kTransposesB, int kCount>
JITKV_DEVICE void wgmma_rs(float (&d)[2][kCount], uint4 a, uint64_t b, bool accumulates = true) {
  JITKV_WGMMA_RS(64, 32, 33, 34, 35, 36, 37, 38)
  JITKV_WGMMA_RS(128, 64, 65, 66, 67, 68, 69, 70)
  JITKV_WGMMA_RS(192, 96, 97, 98, 99, 100, 101, 102)
  JITKV_WGMMA_RS(256, 128, 129, 130, 131, 132, 133, 134)
  static_assert(kCount == 0, "add a line for this N");
}
// clang-format on

}  // namespace jitkv

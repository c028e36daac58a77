// PTX instructions as functions, with their operands in PTX's order. ptx.py says which opcode is which.
#pragma once
#include "intrinsics.h"

namespace simulator::ptx {

using namespace simulator;
using ::exp2f, ::log2f, ::max, ::min, ::sqrtf, ::tanhf;

using pred = bool;
using b16 = uint16_t;
using b32 = uint32_t;
using b64 = uint64_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s32 = int32_t;
using s64 = int64_t;
using f32 = float;
constexpr Half f16 = Half::f16, bf16 = Half::bf16;
constexpr Float8 e4m3{3, false}, e5m2{2, false};

// An asm statement's operands, as registers of their constraint's type.
template <class Register, class T>
SIMULATED Register input(T value) {
  static_assert(sizeof(T) == sizeof(Register), "the operand's size is not its constraint's");
  return __builtin_bit_cast(Register, value);
}
template <class Register, class T>
SIMULATED Register& output(T& value) {
  static_assert(sizeof(T) == sizeof(Register), "the operand's size is not its constraint's");
  return reinterpret_cast<Register&>(value);
}

// An operand in braces, and the operand `_`.
template <class T, int N>
struct List {
  T* at[N];
  SIMULATED T& operator[](int i) const { return *at[i]; }
};
template <class T, class... Rest>
List(T*, Rest...) -> List<T, 1 + sizeof...(Rest)>;
struct Sink {};

// Moves and integer arithmetic.
template <class T>
SIMULATED void mov(auto& d, auto a) {
  if constexpr (sizeof d == sizeof a) __builtin_memcpy(&d, &a, sizeof d);
  else d = a;
}
template <class T, class Part>
SIMULATED void mov(List<Part, 2> d, T a) {
  d[0] = a, d[1] = a >> 8 * sizeof(Part);
}
template <class T, class Part>
SIMULATED void mov(T& d, List<Part, 2> a) {
  d = T(a[1]) << 8 * sizeof(Part) | a[0];
}

SIMULATED void prmt(b32& d, b32 a, b32 b, b32 selectors) {
  d = __byte_perm(a, b, selectors);
  // A selector's fourth bit spreads the byte's sign.
  for (int i = 0; i < 4; ++i)
    if (selectors >> 4 * i & 8) d = (d & ~(0xffu << 8 * i)) | (d >> (8 * i + 7) & 1) * 0xffu << 8 * i;
}

SIMULATED void lop3(b32& d, b32 a, b32 b, b32 c, b32 table) {
  d = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) d |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
}

SIMULATED u32 atomic_add(u64 address, u32 value) { return atomicAdd((u32*)address, value); }

// Floats.
SIMULATED f32 flushed(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

template <Half H>
SIMULATED b32 pack(double low, double high) {
  return narrow(H, low) | b32(narrow(H, high)) << 16;
}

template <Half H>
b32 fma(b32 a, b32 b, b32 c) {
  const auto half = [=](int bit) { return double(widen(H, a >> bit)) * widen(H, b >> bit) + widen(H, c >> bit); };
  return pack<H>(half(0), half(16));
}

inline b32 saturated(Float8 format, f32 x) {
  const f32 largest = format.mantissa_bits == 3 ? 448 : 57344;
  return encode(format, fabsf(x) > largest ? copysignf(largest, x) : x);
}

// Copies. cp.async's last operand is a predicate that skips the source, or the source's size.
SIMULATED void cp_async(u32 target, u64 source, u32 bytes) { simulator::cp_async(target, (void*)source, bytes, bytes); }
SIMULATED void cp_async(u32 target, u64 source, u32 bytes, auto last) {
  simulator::cp_async(target, (void*)source, bytes, __is_same(decltype(last), pred) ? !last * bytes : last);
}

template <int kRank>
SIMULATED void tma_load(u32 target, u64 map, List<u32, kRank> corner, u32 barrier) {
  s32 indices[kRank];
  for (int i = 0; i < kRank; ++i) indices[i] = corner[i];
  simulator::tma_load(target, (const TensorMap*)map, kRank, indices, barrier);
}

// The state that an arrival returns is not simulated.
SIMULATED void mbarrier_arrive(Sink, u32 barrier, u32 count = 1) { simulator::mbarrier_arrive(barrier, count); }

// Matrices.
template <Half H>
SIMULATED void mma(List<f32, 4> d, List<b32, 4> a, List<b32, 2> b, List<f32, 4> c) {
  f32 sums[] = {c[0], c[1], c[2], c[3]};
  mma_m16n8k16(H, sums, {a[0], a[1], a[2], a[3]}, {b[0], b[1]});
  d[0] = sums[0], d[1] = sums[1], d[2] = sums[2], d[3] = sums[3];
}

template <int kCount>
SIMULATED void ldmatrix(bool transposes, List<b32, kCount> d, u32 row) {
  b32 matrices[kCount];
  simulator::ldmatrix(matrices, kCount, transposes, row);
#pragma clang loop unroll(full)
  for (int i = 0; i < kCount; ++i) d[i] = matrices[i];
}

template <int kCount>
SIMULATED void stmatrix(bool transposes, u32 row, List<b32, kCount> a) {
  b32 matrices[kCount];
  for (int i = 0; i < kCount; ++i) matrices[i] = a[i];
  simulator::stmatrix(matrices, kCount, transposes, row);
}

template <int N, Half H, int kScaleA, int kScaleB>
SIMULATED void wgmma(const List<f32, N / 2>& d, u64 a, u64 b, pred accumulates, bool transposes_a, bool transposes_b) {
  static_assert(N % 8 == 0 && N <= 256 && kScaleA == 1 && kScaleB == 1, "this wgmma is not simulated");
  simulator::wgmma({H, N, accumulates, transposes_a, transposes_b, false, a, b}, d.at, {});
}
template <int N, Half H, int kScaleA, int kScaleB>
SIMULATED void wgmma(const List<f32, N / 2>& d, List<b32, 4> a, u64 b, pred accumulates, bool transposes_b) {
  static_assert(N % 8 == 0 && N <= 256 && kScaleA == 1 && kScaleB == 1, "this wgmma is not simulated");
  simulator::wgmma({H, N, accumulates, false, transposes_b, true, 0, b}, d.at, {a[0], a[1], a[2], a[3]});
}

}  // namespace simulator::ptx

// Vectors of fp32, and the choice of their width. A binary may be built on one machine and run on
// another, so it holds code for each width and chooses as it runs.
#pragma once
#include <stdlib.h>

#include <utility>

#include "common/math.h"

// Code gets the instructions of the function that it is inlined into.
#define JITKV_INLINE __attribute__((always_inline))
// So no vector crosses a real call, which is what this warning is about.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace jitkv {

constexpr int kMostLanes = 16;

template <class T, int kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};

template <int kLanes, class T = float>
using Vector = typename VectorOf<T, kLanes>::Type;

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(float);

// vectorised(body) calls body.operator()<kLanes>(), compiled for the widest vectors that the CPU has.
#ifdef __x86_64__
__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))) void with_avx512(auto body) {
  body.template operator()<16>();
}

__attribute__((target("avx2,fma"))) void with_avx2(auto body) { body.template operator()<8>(); }

// The variable that limits torch's own kernels limits these too.
inline int widest_lanes() {
  const char* const limit = getenv("ATEN_CPU_CAPABILITY");
  const auto is_limit = [=](const char* name) { return limit && !strcmp(limit, name); };
  if (is_limit("default") || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 4;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has_avx512 && !is_limit("avx2") ? 16 : 8;
}

inline const int kWidestLanes = widest_lanes();

void vectorised(auto body) {
  if (kWidestLanes == 16) with_avx512(body);
  else if (kWidestLanes == 8) with_avx2(body);
  else body.template operator()<4>();
}
#else
void vectorised(auto body) { body.template operator()<4>(); }
#endif

// The floats at an address that is aligned to the vector's size.
template <int kLanes>
JITKV_DEVICE Vector<kLanes>& vector_at(float* address) {
  return *reinterpret_cast<Vector<kLanes>*>(address);
}

template <class V>
JITKV_DEVICE V broadcast(float x) {
#if defined(__x86_64__) && !defined(__clang__)
  // GCC would fill the lanes one by one, as this function has no target of its own.
  if constexpr (kLanesOf<V> > 4) {
    V lanes;
    asm("vbroadcastss %1, %0" : "=v"(lanes) : "vm"(x));
    return lanes;
  }
#endif
  return x - V{};
}

// a * b + c, fused wherever the target can. It is spelled out because a compiler that is free to fuse
// may do so in one loop and not in the next.
template <class V>
JITKV_DEVICE V multiply_add(V a, V b, V c) {
#if defined(__clang__)
#pragma clang fp contract(on)
#elif defined(__x86_64__)
  if constexpr (kLanesOf<V> > 4) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
#elif defined(__aarch64__)
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#endif
  return a * b + c;
}

// It is b where either is NaN.
template <class V>
JITKV_DEVICE V maximum(V a, V b) {
  return a > b ? a : b;
}

// Lane i of the result is lane kSource(i) of a followed by b.
template <auto kSource, class V, int... kLane>
JITKV_DEVICE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Vector<kLanesOf<V>, int>{kSource(kLane)...});
#endif
}

template <class V>
constexpr std::make_integer_sequence<int, kLanesOf<V>> kEachLane;

// Gives every lane the largest.
template <class V, int kStep = kLanesOf<V> / 2>
JITKV_DEVICE V max_over_lanes(V x) {
  if constexpr (kStep == 0) return x;
  else return max_over_lanes<V, kStep / 2>(maximum(x, shuffle<[](int i) { return i ^ kStep; }>(x, x, kEachLane<V>)));
}

// Transposes a square: swaps its two off-diagonal quarters, then those of each quarter, and so on.
template <class V, int kLanes, int kStep = kLanes / 2>
JITKV_DEVICE void transpose(V (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & kStep) continue;
    const V a = rows[row], b = rows[row + kStep];
    rows[row] = shuffle<[](int i) { return i & kStep ? kLanes + i - kStep : i; }>(a, b, kEachLane<V>);
    rows[row + kStep] = shuffle<[](int i) { return i & kStep ? kLanes + i : i + kStep; }>(a, b, kEachLane<V>);
  }
  if constexpr (kStep > 1) transpose<V, kLanes, kStep / 2>(rows);
}

// Lane i is a's if bit i is set, and otherwise b's. GCC would compare lane by lane.
template <class V, int... kLane>
JITKV_DEVICE V select(uint32_t bits, V a, V b, std::integer_sequence<int, kLane...>) {
  using Ints = Vector<kLanesOf<V>, int>;
  const Ints takes_b = ((int(bits) & Ints{1 << kLane...}) - 1) >> 31;
  return V((Ints(a) & ~takes_b) | (Ints(b) & takes_b));
}

// 2^x is power * (1 + excess), for x <= 0 or NaN. Below -126.5 the power is 0.
template <class V>
JITKV_DEVICE void split_exp2(V x, V& power, V& excess) {
  // Adding this rounds to an integer, and leaves it in the lowest bits with an exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  // A fit of (2^f - 1) / f on [-0.5, 0.5], from the highest power down.
  constexpr float kTerms[] = {0.000154614478f, 0.00133908668f, 0.00961805694f,
                              0.0555035695f,   0.240226507f,   0.693147182f};
  x = maximum(broadcast<V>(-127), x);
  const V rounded = x + kRounder, fraction = x - (rounded - kRounder);
  V sum = broadcast<V>(kTerms[0]);
  for (int i = 1; i < 6; ++i) sum = multiply_add(sum, fraction, broadcast<V>(kTerms[i]));
  power = V(Vector<kLanesOf<V>, uint32_t>(rounded) << 23), excess = sum * fraction;
}

// For x <= 0 or NaN.
template <class V>
JITKV_DEVICE V vector_exp2(V x) {
  V power, excess;
  split_exp2(x, power, excess);
  return multiply_add(power, excess, power);
}

// tanh |x| = -m / (2 + m) with m = e^(-2 |x|) - 1, which keeps its precision near 0.
template <class V>
JITKV_DEVICE V vector_tanh(V x) {
  using Words = Vector<kLanesOf<V>, uint32_t>;
  const Words sign = Words(x) & 0x80000000;
  V power, excess;
  split_exp2(V(Words(x) ^ sign) * float(-2 * M_LOG2E), power, excess);
  const V m = multiply_add(power, excess, power - 1);
  return V(Words(-m / (2 + m)) ^ sign);
}

}  // namespace jitkv

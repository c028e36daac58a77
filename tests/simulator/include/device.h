// What CUDA and HIP share: keywords, launches, the block's barrier, atomics, vector types and maths.
// The stand-ins include no C++ library header, since hundreds of tests wait for them to compile.
#pragma once
#include "simulator.h"

#define __host__
#define __device__
#define __global__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// Blocks run one at a time, so they can share statics. The section lets each start from junk.
#define __shared__ static __attribute__((section("simulated_shared")))
extern "C" [[gnu::weak, gnu::visibility("hidden")]] char __start_simulated_shared[], __stop_simulated_shared[];

#define threadIdx (::simulator::position().thread)
#define blockIdx (::simulator::position().block)
#define blockDim (::simulator::position().block_size)
#define gridDim (::simulator::position().grid_size)

// Wave operations are inlined so that the runtime can tell their call sites apart.
#define SIMULATED inline __attribute__((always_inline))

namespace simulator {
template <class... Parameters, class... Arguments>
void launch_kernel(int lanes, size_t shared_limit_bytes, void (*kernel)(Parameters...), dim3 grid, dim3 block,
                   size_t shared_bytes, const Arguments&... arguments) {
  auto thread = [&] { kernel(arguments...); };
  launch({grid, block, lanes, shared_bytes, shared_limit_bytes, __start_simulated_shared, __stop_simulated_shared,
          [](const void* closure) { (*(decltype(&thread))closure)(); }, &thread});
}
}  // namespace simulator

SIMULATED void __syncthreads() { simulator::barrier(false); }
SIMULATED int __syncthreads_count(int vote) { return simulator::barrier(vote).yes; }
SIMULATED int __syncthreads_or(int vote) { return simulator::barrier(vote).yes != 0; }
SIMULATED int __syncthreads_and(int vote) { return simulator::barrier(!vote).yes == 0; }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}

// One fibre runs at a time, so plain updates are atomic.
#define SIMULATED_ATOMIC(name, update)                \
  template <class T>                                  \
  T name(T* address, decltype(+T()) value) {          \
    const T old = *address;                           \
    *address = update;                                \
    return old;                                       \
  }                                                   \
  template <class T>                                  \
  T name##_system(T* address, decltype(+T()) value) { \
    return name(address, value);                      \
  }
SIMULATED_ATOMIC(atomicAdd, old + value)
SIMULATED_ATOMIC(atomicSub, old - value)
SIMULATED_ATOMIC(atomicOr, old | value)
SIMULATED_ATOMIC(atomicAnd, old& value)
SIMULATED_ATOMIC(atomicExch, value)
SIMULATED_ATOMIC(atomicMax, old < value ? value : old)
SIMULATED_ATOMIC(atomicMin, value < old ? value : old)
SIMULATED_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
template <class T>
T atomicCAS(T* address, decltype(+T()) expected, decltype(+T()) value) {
  const T old = *address;
  if (old == expected) *address = value;
  return old;
}
template <class T>
T atomicCAS_system(T* address, decltype(+T()) expected, decltype(+T()) value) {
  return atomicCAS(address, expected, value);
}

#define SIMULATED_VECTORS(name, T)                           \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIMULATED_VECTORS(int, int)
SIMULATED_VECTORS(uint, unsigned)
SIMULATED_VECTORS(float, float)

extern "C" {
float expf(float) noexcept, exp2f(float) noexcept, logf(float) noexcept, log2f(float) noexcept, tanhf(float) noexcept,
    sqrtf(float) noexcept, fabsf(float) noexcept, rintf(float) noexcept, nearbyintf(float) noexcept,
    floorf(float) noexcept, ceilf(float) noexcept, fmaxf(float, float) noexcept, fminf(float, float) noexcept,
    copysignf(float, float) noexcept, fmaf(float, float, float) noexcept, ldexpf(float, int) noexcept;
}
#define __expf expf
#define __logf logf
#define __log2f log2f
#define rsqrtf(x) (1.0f / sqrtf(x))
#ifndef INFINITY
#define INFINITY (__builtin_inff())
#endif
inline float __fdividef(float a, float b) { return a / b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline int __float2int_rn(float x) { return x == x ? int(rintf(x)) : 0; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(unsigned long long x) { return __builtin_ffsll(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
template <class A, class B>
constexpr auto min(A a, B b) {
  return b < a ? b : a;
}
template <class A, class B>
constexpr auto max(A a, B b) {
  return a < b ? b : a;
}

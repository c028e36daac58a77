// The compiler builtins of gfx942 and gfx950, as functions.
#pragma once
#include "device_functions.h"

namespace simulator {
#ifdef __gfx950__
constexpr Float8 kFp8{3, false}, kBf8{2, false};
#else
constexpr Float8 kFp8{3, true}, kBf8{2, true};
#endif

template <class T, int N>
using Vector = T __attribute__((vector_size(N * sizeof(T))));

inline int encode_pair(Float8 format, float low, float high, unsigned old, bool upper_half) {
  const unsigned pair = encode(format, low) | encode(format, high) << 8;
  return upper_half ? (old & 0xffff) | pair << 16 : (old & 0xffff0000) | pair;
}
inline Vector<float, 2> decode_pair(Float8 format, unsigned word, bool upper_half) {
  if (upper_half) word >>= 16;
  return Vector<float, 2>{decode(format, word & 0xff), decode(format, word >> 8 & 0xff)};
}

inline float widen(_Float16 value) { return value; }
inline float widen(short bits) { return __uint_as_float(unsigned(uint16_t(bits)) << 16); }

template <int K, class V>
[[gnu::noinline]] Vector<float, 4> mfma(V a, V b, Vector<float, 4> c) {
  Fragments mine;
  for (int k = 0; k < K; ++k) mine.a[k] = widen(a[k]), mine.b[k] = widen(b[k]);
  multiply_tile(mine, K, (float*)&c);
  return c;
}
}  // namespace simulator

#define SIMULATED_FLOAT8(name, format)                                                          \
  inline int __builtin_amdgcn_cvt_pk_##name##_f32(float low, float high, int old, bool upper) { \
    return simulator::encode_pair(format, low, high, old, upper);                               \
  }                                                                                             \
  inline simulator::Vector<float, 2> __builtin_amdgcn_cvt_pk_f32_##name(int word, bool upper) { \
    return simulator::decode_pair(format, word, upper);                                         \
  }                                                                                             \
  inline float __builtin_amdgcn_cvt_f32_##name(int word, int byte) {                            \
    return simulator::decode(format, unsigned(word) >> 8 * byte & 0xff);                        \
  }
SIMULATED_FLOAT8(fp8, simulator::kFp8)
SIMULATED_FLOAT8(bf8, simulator::kBf8)

#define SIMULATED_MFMA(name, Element, Bits, K)                                                                        \
  inline simulator::Vector<float, 4> __builtin_amdgcn_mfma_f32_##name(simulator::Vector<Element, K> a,                \
                                                                      simulator::Vector<Element, K> b,                \
                                                                      simulator::Vector<float, 4> c, int, int, int) { \
    return simulator::mfma<K>((simulator::Vector<Bits, K>)a, (simulator::Vector<Bits, K>)b, c);                       \
  }
SIMULATED_MFMA(16x16x16f16, _Float16, _Float16, 4)
SIMULATED_MFMA(16x16x16bf16_1k, short, short, 4)
#ifdef __gfx950__
SIMULATED_MFMA(16x16x32_f16, _Float16, _Float16, 8)
SIMULATED_MFMA(16x16x32_bf16, __bf16, short, 8)
#endif

// Selectors 0-3 pick a byte of `low`, 4-7 one of `high`, 8-11 a sign, 12 zero and the rest 0xff.
inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const unsigned pick = selectors >> shift & 0xff;
    const unsigned byte = pick < 8    ? bytes >> 8 * pick & 0xff
                          : pick < 12 ? (bytes >> (16 * (pick - 8) + 15) & 1) * 0xff
                                      : (pick > 12) * 0xff;
    result |= byte << shift;
  }
  return result;
}

// With a NaN among its operands the instruction returns the least of the others.
inline float __builtin_amdgcn_fmed3f(float a, float b, float c) {
  if (a != a || b != b || c != c) return fminf(fminf(a, b), c);
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}
inline float __builtin_amdgcn_exp2f(float x) { return exp2f(x); }
inline float __builtin_amdgcn_logf(float x) { return log2f(x); }
inline float __builtin_amdgcn_rcpf(float x) { return 1.0f / x; }
inline float __builtin_amdgcn_rsqf(float x) { return rsqrtf(x); }

SIMULATED void __builtin_amdgcn_s_barrier() { __syncthreads(); }
SIMULATED void __builtin_amdgcn_wave_barrier() { __ballot(0); }
SIMULATED int __builtin_amdgcn_readlane(int value, int lane) { return __shfl(value, lane); }
SIMULATED int __builtin_amdgcn_ds_bpermute(int byte, int value) { return __shfl(value, byte / 4); }
SIMULATED int __builtin_amdgcn_readfirstlane(int value) {
  const auto& all = simulator::exchange(&value, sizeof value, simulator::kEveryLane);
  return simulator::lane_value<int>(all, __builtin_ctzll(all.active));
}
inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_sched_barrier(int) {}
inline void __builtin_amdgcn_s_waitcnt(int) {}

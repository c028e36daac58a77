// How K and V reach mma.m16n8k16 as its left operand: by cp.async into shared memory, and from
// there into registers, where 8-bit values are widened.
#pragma once
#include "arch/cuda/cp_async.h"
#include "arch/cuda/mma.h"
#include "attention/decode/fragments.h"

namespace jitkv {

// kDims dims of a tile's keys in shared memory, a row for each key.
template <Format F, int kDims>
struct alignas(16) SmemTile {
  static constexpr int kRowBytes = kDims * kBytes<F>, kVectors = kRowBytes / 16;
  static constexpr int kPitch = kRowBytes <= 32 ? kRowBytes : ceil_div(kRowBytes, 128) * 128;
  static_assert(kRowBytes % 16 == 0, "rows are copied 16 bytes at a time");
  char bytes[kDims ? kTileKeys * kPitch : 16];

  // The swizzle spreads both 2 keys x 64 bytes (K) and 8 keys x 16 (V) over all banks.
  static JITKV_DEVICE uint32_t offset(uint32_t key, uint32_t byte) {
    if (kPitch <= 32) return key * kPitch + byte;
    const uint32_t swizzle = (key & 1) << 6 | (key & 6) << 3;
    return byte / 128 * (kTileKeys * 128) + key * 128 + (byte % 128 ^ swizzle);
  }

  JITKV_DEVICE char* find(uint32_t key, uint32_t byte) { return bytes + offset(key, byte); }

  template <class Cache, class T>
  JITKV_DEVICE void fetch(const Cache& cache, const typename T::KvTile& tile, const WarpCoord<T>& me) {
    constexpr uint32_t kRowLanes = kVectors > 4 ? 8 : kVectors > 2 ? 4 : 2;
    JITKV_UNROLL
    for (int first = 0; first < (kDims ? kTileKeys : 0); first += kWarpSize / kRowLanes) {
      const uint32_t key = first + me.lane / kRowLanes, vector = me.lane % kRowLanes;
      // Within a page the rows lie a constant apart, which saves most of the address arithmetic.
      const bool is_even = T::KvTile::kIsInOnePage && cache.token.inner == 1;
      char* const row = cache_address(cache, tile.place(is_even ? key - first : key), me.heads.kv_head()) +
                        (me.dim_part * kRowBytes + vector * 16) + (is_even ? first * cache.token.stride : 0);
      JITKV_UNROLL
      for (int v = 0; v < kVectors; v += kRowLanes) {
        if (kVectors % kRowLanes && v + vector >= kVectors) continue;
        // Spelled so that the constant part stands out: the swizzle repeats every 8 keys.
        char* const target = find(key - first + first % 8, vector * 16);
        const uint32_t further = offset(first / 8 * 8, v * 16);
        const bool exists = tile.mask >> (key - first) & (1 << first);
        // Only one head tile reads these bytes, so they need not stay in L2.
        if (T::kGroupTiles == 1) cp_async_16_evict_first(target, further, row + v * 16, exists);
        else cp_async_16(target + further, row + v * 16, exists);
      }
    }
  }
};

template <Format F, int kDims>
struct KeyLoader : SmemTile<F, kDims> {
  // Calls visit(step, keys 0 to 7, keys 8 to 15) for each 16 dims, in for_each_run's order.
  JITKV_DEVICE void for_each_step(uint32_t lane, auto visit) {
    for_each_run<F, kDims>(lane % 4, [&](int step, uint32_t dim, auto dims) {
      constexpr int kSteps = decltype(dims)::value / 4;
      using Run = AlignedWords<kSteps * kBytes<F>>;
      const Run first = at<Run>(this->find(lane / 4, dim * kBytes<F>));
      const Run second = at<Run>(this->find(lane / 4 + 8, dim * kBytes<F>));
      const auto operand = [](const Run& run, int s) {
        if constexpr (kBytes<F> == 1) return cvt_f16x4<F>(run.words[s]);
        else return uint2{run.words[2 * s], run.words[2 * s + 1]};
      };
      JITKV_UNROLL
      for (int s = 0; s < kSteps; ++s) {
        const uint2 a = operand(first, s), b = operand(second, s);
        visit(step + s, a, b);
      }
    });
  }
};

// In MLA it reads the tile that the keys' loader fetched.
template <Format F, int kDims>
struct ValueLoader : SmemTile<F, kDims> {
  using Tile = SmemTile<F, kDims>;

  // The dim that a lane's accumulator k stands for.
  static JITKV_DEVICE int dim(uint32_t lane, int k) {
    const int within = kBytes<F> == 1 ? lane / 4 * 2 + k % 2 : lane / 4 + 8 * (k % 2);
    return k / 2 * 16 + within;
  }

  // Calls visit(step, first 8 dims, last 8 dims) with the transposed values of each 16 dims.
  static JITKV_DEVICE void for_each_step(Tile& tile, uint32_t lane, auto visit) {
    constexpr int kVectors = Tile::kVectors;
    JITKV_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const uint32_t key = lane % 8 + lane / 16 * 8;
      const uint32_t vector = v + (v + 1 < kVectors ? lane / 8 % 2 : 0);
      uint32_t m[4];  // keys 0 to 7 of two vectors, then keys 8 to 15
      ldmatrix_x4_trans(m, tile.find(key, vector * 16));
      if constexpr (kBytes<F> == 2) {
        visit(v / 2, uint2{m[0], m[2]}, uint2{m[1], m[3]});
      } else {
        // The transposition moved pairs of bytes: a word is 2 keys x 2 dims.
        JITKV_UNROLL
        for (int h = 0; h < 2 && v + h < kVectors; ++h) {
          const uint2 early = cvt_f16x4<F>(__byte_perm(m[h], 0, 0x3120));
          const uint2 late = cvt_f16x4<F>(__byte_perm(m[h + 2], 0, 0x3120));
          visit(v + h, uint2{early.x, late.x}, uint2{early.y, late.y});
        }
      }
    }
  }
};

}  // namespace jitkv

// How MLA's rows and queries reach the shared memory that wgmma reads. Each warp of one warpgroup
// loads 16 of 64 rows.
#pragma once
#include "arch/cuda/wgmma.h"
#include "attention/decode/warps.h"

namespace jitkv {

// 64 rows of 64 dims, in wgmma's 128-byte swizzle.
struct alignas(1024) SwizzledBlock {
  char bytes[64 * 128];

  JITKV_DEVICE char* vector(uint32_t row, uint32_t index) { return bytes + row * 128 + (index ^ row % 8) * 16; }
  // Groups of 8 rows lie 1,024 bytes apart, and a transposed operand continues in the next block.
  JITKV_DEVICE uint64_t descriptor(uint32_t offset) const { return make_smem_desc<sizeof(bytes), 1024>(bytes, offset); }
};

template <class T>
struct MlaLoader {
  using P = typename T::Params;
  using Key = typename T::Key;
  using Rope = typename T::Rope;
  static constexpr Format kFormat = T::Query::format;
  static constexpr int kRowBlocks = (Key::head_dim + Rope::head_dim) / 64;
  static constexpr bool kWidens = kFormatOf<Key> != kFormat;
  static constexpr L2 kHint = P::is_sparse ? L2::kSectors : L2::kWholeLine;
  using Rows = SwizzledBlock[kRowBlocks];

  static JITKV_DEVICE void prefetch_keys(const P& p, const WarpCoord<T>& me, const typename T::KvTile& tile) {
    const uint32_t key = me.lane / 2;
    const Place place = tile.place(key);
    if (!tile.has(key)) return;
    char* const row = cache_address(p.key.cache, place, me.heads.kv_head());
    JITKV_UNROLL
    for (int byte = 0; byte < Key::head_dim; byte += 256) prefetch(row + byte + me.lane % 2 * 128);
    prefetch(cache_address(p.rope.cache, place, me.heads.kv_head(), me.lane % 2 * (Rope::head_dim - 1)));
  }

  static JITKV_DEVICE void fetch_query(const P& p, const WarpCoord<T>& me, QueryTile queries, Rows& target) {
    copy_rows<kRowBlocks>(me, target, [&](uint32_t i, bool& exists) {
      const int row = me.kv_part * 16 + i;
      exists = me.heads.has(row, queries);
      return me.heads.query_address(p, queries, row);
    });
  }

  static JITKV_DEVICE void fetch_keys(const P& p, const WarpCoord<T>& me, const typename T::KvTile& tile,
                                      Rows& target) {
    constexpr int kWidened =
        ((kFormatOf<Key> != kFormat) * Key::head_dim + (kFormatOf<Rope> != kFormat) * Rope::head_dim) / 64;
    copy_rows<kRowBlocks - kWidened>(me, target + kWidened, [&](uint32_t key, bool& exists) {
      exists = tile.has(key);
      const Place place = tile.place(key);
      return kWidened ? cache_address(p.rope.cache, place, me.heads.kv_head())
                      : cache_address(p.key.cache, place, me.heads.kv_head());
    });
    if constexpr (kWidened > 0) widen_rows<kWidened>(p, me, tile, target);
  }

 private:
  // find_row(i, exists) gives the address of the warp's i-th row.
  template <int kBlocks, class FindRow>
  static JITKV_DEVICE void copy_rows(const WarpCoord<T>& me, SwizzledBlock* blocks, FindRow find_row) {
    JITKV_UNROLL
    for (int first = 0; first < 16; first += 4) {
      const uint32_t row = first + me.lane / 8;
      bool exists;
      char* const source = find_row(row, exists) + me.lane % 8 * 16;
      char* const target = blocks->vector(me.kv_part * 16 + row, me.lane % 8);
      JITKV_UNROLL
      for (int b = 0; b < kBlocks; ++b)
        cp_async<16, kHint>(target, b * sizeof(SwizzledBlock), source + b * 128, exists);
    }
  }

  // 8-bit values become the query's type: exactly, as block scales are powers of two.
  template <int kBlocks>
  static JITKV_DEVICE void widen_rows(const P& p, const WarpCoord<T>& me, const typename T::KvTile& tile,
                                      SwizzledBlock* blocks) {
    using Codec = CodecOf<Key>;
    using Eight = Pack<kFormatOf<Key>, 8>;
    static_assert(!Codec::kHasBlockScales || Key::head_dim == 4 * Codec::kScaleBlock, "four lanes hold a row's scales");
    Eight loaded[4][kBlocks];
    float scales[4] = {};  // of block (lane % 4)
    JITKV_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t key = 4 * i + me.lane / 8;
      char* const row = cache_address(p.key.cache, tile.place(key), me.heads.kv_head());
      if (!tile.has(key)) continue;
      if (Codec::kHasBlockScales) scales[i] = at<float>(Codec::scale_in_row(row, me.lane % 4));
      JITKV_UNROLL
      for (int b = 0; b < kBlocks; ++b)
        loaded[i][b] = Eight::template load<8>([&](int) { return row + b * 64 + me.lane % 8 * 8; });
    }
    JITKV_UNROLL
    for (int i = 0; i < 4; ++i) {
      char* const target = blocks->vector(me.kv_part * 16 + 4 * i + me.lane / 8, me.lane % 8);
      JITKV_UNROLL
      for (int b = 0; b < kBlocks; ++b) {
        Floats<8> values = to_floats(loaded[i][b]);
        if constexpr (Codec::kHasBlockScales) {
          const int block = b * 64 / Codec::kScaleBlock;
          values = multiply(values, shuffle(scales[i], me.lane / 4 * 4 + block));
        }
        to_pack<kFormat>(values).template store<8>([&](int) { return target + b * sizeof(SwizzledBlock); });
      }
    }
  }
};

}  // namespace jitkv

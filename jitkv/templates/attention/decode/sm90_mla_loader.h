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
  using Codec = CodecOf<Key>;
  static constexpr Format kFormat = T::Query::format;
  static constexpr int kRowBlocks = (Key::head_dim + Rope::head_dim) / 64;
  static constexpr bool kWidens = kFormatOf<Key> != kFormat;
  static constexpr int kWidenedBlocks = (kWidens * Key::head_dim + (kFormatOf<Rope> != kFormat) * Rope::head_dim) / 64;
  static constexpr L2 kHint = P::is_sparse ? L2::kSectors : L2::kWholeLine;
  using Rows = SwizzledBlock[kRowBlocks];

  static JITKV_DEVICE void fetch_query(const P& p, const WarpCoord<T>& me, QueryTile queries, Rows& target) {
    copy_rows<kRowBlocks>(me, target, [&](uint32_t i, bool& exists) {
      const int row = me.kv_part * 16 + i;
      exists = me.heads.has(row, queries);
      return me.heads.query_address(p, queries, row);
    });
  }

  // A warp's 8-bit values, on their way through its registers.
  struct Codes {
    Pack<kFormatOf<Key>, 8> values[4][greater(kWidenedBlocks, 1)];
    float scales[4] = {};  // of block (lane % 4)
  };

  static JITKV_DEVICE Codes load_codes(const P& p, const WarpCoord<T>& me, const typename T::KvTile& tile) {
    Codes codes;
    JITKV_UNROLL
    for (int i = 0; i < 4 * kWidens; ++i) {
      const uint32_t key = 4 * i + me.lane / 8;
      char* const row = cache_address(p.key.cache, tile.place(key), me.heads.kv_head());
      if (!tile.has(key)) continue;
      if (Codec::kHasBlockScales) codes.scales[i] = at<float>(Codec::scale_in_row(row, me.lane % 4));
      JITKV_UNROLL
      for (int b = 0; b < kWidenedBlocks; ++b)
        codes.values[i][b] = codes.values[i][b].template load<8>([&](int) { return row + b * 64 + me.lane % 8 * 8; });
    }
    return codes;
  }

  // Starts the copies of the 16-bit values, and stores the others.
  static JITKV_DEVICE void fetch_keys(const P& p, const WarpCoord<T>& me, const typename T::KvTile& tile,
                                      const Codes& codes, Rows& target) {
    copy_rows<kRowBlocks - kWidenedBlocks>(me, target + kWidenedBlocks, [&](uint32_t key, bool& exists) {
      exists = tile.has(key);
      const Place place = tile.place(key);
      return kWidens ? cache_address(p.rope.cache, place, me.heads.kv_head())
                     : cache_address(p.key.cache, place, me.heads.kv_head());
    });
    if constexpr (kWidens) widen_rows(me, codes, target);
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
  static JITKV_DEVICE void widen_rows(const WarpCoord<T>& me, const Codes& codes, SwizzledBlock* blocks) {
    static_assert(!Codec::kHasBlockScales || Key::head_dim == 4 * Codec::kScaleBlock, "four lanes hold a row's scales");
    JITKV_UNROLL
    for (int i = 0; i < 4; ++i) {
      char* const target = blocks->vector(me.kv_part * 16 + 4 * i + me.lane / 8, me.lane % 8);
      [[maybe_unused]] float scale;
      JITKV_UNROLL
      for (int b = 0; b < kWidenedBlocks; ++b) {
        Floats<8> values = to_floats(codes.values[i][b]);
        if constexpr (Codec::kHasBlockScales) {
          if (b * 64 % Codec::kScaleBlock == 0)
            scale = shuffle(codes.scales[i], me.lane / 4 * 4 + b * 64 / Codec::kScaleBlock);
          values = multiply(values, scale);
        }
        to_pack<kFormat>(values).template store<8>([&](int) { return target + b * sizeof(SwizzledBlock); });
      }
    }
  }
};

}  // namespace jitkv

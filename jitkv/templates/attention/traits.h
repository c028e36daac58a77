// The shape of a block's work, from the config that ops/attention/kernels.py chose.
//   row        one query head of one query token
//   head tile  query heads of one KV head that are served together
//   Q tile     as many of a request's queries as the rows of a head tile hold
#pragma once
#include "attention/params.h"
#include "attention/requests.h"

namespace jitkv {

template <class P>
struct Traits {
  using Params = P;
  using Config = decltype(P::config);
  using Query = decltype(P::query);
  using Key = decltype(P::key);
  using Rope = decltype(P::rope);
  using Value = decltype(P::value);

  static constexpr int kRows = Config::rows;
  static constexpr int kTileHeads = Config::tile_heads, kTileQueries = Config::tile_queries;
  static constexpr int kUsedRows = kTileHeads * kTileQueries;
  static constexpr int kGroupHeads = P::query_heads / P::kv_heads;
  static constexpr int kGroupTiles = ceil_div(kGroupHeads, kTileHeads);
  static constexpr int kHeadTiles = P::kv_heads * kGroupTiles;
  static_assert(kUsedRows <= kRows, "a Q tile must fit the rows of the products");

  // A block's warps go along head tiles, along the keys and along the head dimension.
  static constexpr int kBlockTiles = Config::block_tiles;
  static constexpr int kKvWarps = Config::kv_warps, kDimWarps = Config::dim_warps;
  static_assert(kHeadTiles % kBlockTiles == 0, "blocks must share the head tiles equally");
  static constexpr int kKeyDims = Key::head_dim / kDimWarps, kRopeDims = Rope::head_dim / kDimWarps;
  static constexpr int kValueDims = Value::head_dim / kDimWarps;
  static_assert(kKeyDims * kDimWarps == Key::head_dim && kValueDims * kDimWarps == Value::head_dim,
                "warps must share the head dimension equally");

  // Results move four values at a time.
  static constexpr int kWarpQuads = ceil_div(kValueDims, 4), kRowQuads = kWarpQuads * kDimWarps;

  static JITKV_DEVICE int query_of(uint32_t row) { return kTileQueries == 1 ? 0 : row / kTileHeads; }

  struct HeadTile {
    int index;

    JITKV_DEVICE int kv_head() const { return uint32_t(index) / kGroupTiles; }
    JITKV_DEVICE int head_in_group(uint32_t row) const {
      return uint32_t(index) % kGroupTiles * kTileHeads + row % kTileHeads;
    }
    JITKV_DEVICE int head(int row) const { return kv_head() * kGroupHeads + head_in_group(row); }
    JITKV_DEVICE bool has(int row, QueryTile queries) const {
      return row < (kTileQueries == 1 ? 1 : queries.count) * kTileHeads &&
             (kGroupHeads % kTileHeads == 0 || head_in_group(row) < kGroupHeads);
    }
    JITKV_DEVICE char* query_address(const P& p, QueryTile queries, int row, uint32_t dim = 0) const {
      return row_address(p.query, query_row(p, queries.first_row + query_of(row)), head(row), dim);
    }
  };
};

}  // namespace jitkv

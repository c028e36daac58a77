// The tile loop for any layout, format and width: element by element, in fp32.
#pragma once
#include "attention/pages.h"

namespace jitkv {

class Tiles {
 public:
  static constexpr int kLookahead = 0;
  static constexpr int kLaneRows = kRows, kLaneTokens = 1;
  static constexpr int kLaneDims = (kSliceValues + kWaveSize - 1) / kWaveSize;
  static constexpr int kTokenLanes = kTileTokens, kTokenLaneStride = 1;

  struct Memory {
    float query[kRows][Key::width + Tail::width];
  };
  struct Common {};

  JITKV_DEVICE int row(int j) const { return j; }
  JITKV_DEVICE int token(int) const { return role_.lane % kTileTokens; }
  JITKV_DEVICE int dim(int k) const { return k * kWaveSize + role_.lane; }

  JITKV_DEVICE Tiles(const Params& p, const Role& role, Queries pass, Memory& memory, Common&)
      : p_(p), role_(role), memory_(memory) {
    for (int row = 0; row < kRows; ++row) {
      for (int dim = role.lane; dim < Key::width + Tail::width; dim += kWaveSize) {
        char* const source =
            row_address(p.query, pass.first_row + query_of(row), role.unit.head(row), dim);
        memory.query[row][dim] = role.unit.has(row, pass) ? load_float<Query::format>(source) : 0.f;
      }
    }
  }

  JITKV_DEVICE void prepare_query() { sync_wave(); }

  JITKV_DEVICE void fetch(TileCursor& cursor, int step) {
    tile_ = cursor.tile(step);
    place_ = tile_.place(token(0));
  }

  JITKV_DEVICE uint32_t await() { return tile_.mask; }

  JITKV_DEVICE void multiply_keys(float (&products)[kLaneRows][kLaneTokens]) {
    Floats<kRows> sums = {};
    if (tile_.has(token(0))) {
      add_products(p_.key, 0, sums);
      add_products(p_.tail, Key::width, sums);
    }
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) {
      for (int mask = kTileTokens; mask < kWaveSize; mask *= 2)
        sums[j] += shuffle_xor(sums[j], mask);
      products[j][0] = sums[j];
    }
  }

  JITKV_DEVICE float value_scale(int) { return tile_.has(token(0)) ? token_scale(p_.value) : 0.f; }

  JITKV_DEVICE void add_values(float (&weights)[kLaneRows][kLaneTokens],
                               float (&sums)[kLaneRows][kLaneDims]) {
#pragma unroll 4
    for (int token = 0; token < kTileTokens; ++token) {
      const Place place = tile_.place(token);
      Floats<kRows> weight;
      JITKV_UNROLL
      for (int j = 0; j < kRows; ++j) weight[j] = shuffle(weights[j][0], token);
      JITKV_UNROLL
      for (int k = 0; k < kLaneDims; ++k) {
        const float value =
            tile_.has(token) && dim(k) < kSliceValues ? read(p_.value, place, dim(k)) : 0.f;
        JITKV_UNROLL
        for (int j = 0; j < kRows; ++j) sums[j][k] += weight[j] * value;
      }
    }
  }

 private:
  template <class Side>
  JITKV_DEVICE float read(const Side& side, Place place, uint32_t dim) const {
    const uint32_t head = role_.unit.kv_head();
    const float value = load_float<kFormatOf<Side>>(cache_address(side.cache, place, head, dim));
    return Side::has_tile_scales
               ? value * at<float>(tile_scale_address(side.cache, place, head, dim))
               : value;
  }

  template <class Side>
  JITKV_DEVICE float token_scale(const Side& side) const {
    return Side::has_token_scales ? load_scale(side.scale, place_, role_.unit.kv_head()) : 1.f;
  }

  // The lanes that share a token take turns over its dims.
  template <class Side>
  JITKV_DEVICE void add_products(const Side& side, int first_dim, Floats<kRows>& sums) const {
    const float scale = token_scale(side);
#pragma unroll 8
    for (int dim = role_.lane / kTileTokens; dim < Side::width; dim += kWaveSize / kTileTokens) {
      const float key = read(side, place_, dim) * scale;
      JITKV_UNROLL
      for (int j = 0; j < kRows; ++j) sums[j] += memory_.query[j][first_dim + dim] * key;
    }
  }

  const Params& p_;
  const Role& role_;
  Memory& memory_;
  Tile tile_;
  Place place_;
};

}  // namespace jitkv

// The main loop for any layout, format and head size: element by element, in fp32.
#pragma once
#include "attention/decode/warp_block.h"
#include "common/hadamard.h"

namespace jitkv {

template <class P>
class SimtMainloop {
 public:
  using T = DecodeTraits<P>;
  static constexpr int kRows = T::kRows, kQueryDims = T::kKeyDims + T::kRopeDims;
  using Layout = ScoreLayout<kRows, 1, kTileKeys, 1>;
  static constexpr int kLookahead = 0, kLaneDims = ceil_div(T::kValueDims, kWarpSize);
  static_assert(T::kDimWarps == 1, "a warp takes whole rows");

  struct WarpStorage {
    float query[kRows][kQueryDims];
  };
  struct BlockStorage {};

  JITKV_DEVICE int row(int j) const { return j; }
  JITKV_DEVICE int key(int) const { return me_.lane % kTileKeys; }
  JITKV_DEVICE int dim(int k) const { return k * kWarpSize + me_.lane; }

  JITKV_DEVICE SimtMainloop(const P& p, const WarpCoord<T>& me, QueryTile queries, WarpStorage& storage, BlockStorage&)
      : p_(p), me_(me), storage_(storage) {
    for (int row = 0; row < kRows; ++row) {
      for (int dim = me.lane; dim < int64_t(kQueryDims); dim += kWarpSize) {
        char* const source = me.heads.query_address(p, queries, row, dim);
        storage.query[row][dim] = me.heads.has(row, queries) ? load_float<T::Query::format>(source) : 0.f;
      }
    }
  }

  JITKV_DEVICE void prepare_query() {
    if constexpr (CodecOf<typename T::Key>::kIsInt4) {
      for (int row = 0; row < kRows; ++row) rotate_query(storage_.query[row]);
    }
    sync_warp();
  }

  JITKV_DEVICE void fetch(typename T::KvSource& source, int step) {
    tile_ = source.tile(step);
    place_ = tile_.place(key(0));
  }

  JITKV_DEVICE uint32_t wait() { return tile_.mask; }

  JITKV_DEVICE void multiply_keys(float (&scores)[kRows][1]) {
    Floats<kRows> sums = {};
    if (tile_.has(key(0))) {
      add_products(p_.key, 0, sums);
      add_products(p_.rope, T::kKeyDims, sums);
    }
    JITKV_UNROLL
    for (int j = 0; j < kRows; ++j) scores[j][0] = sum_over_lanes<kWarpSize / kTileKeys, kTileKeys>(sums[j]);
  }

  JITKV_DEVICE float value_scale(int) { return tile_.has(key(0)) ? token_scale(p_.value) : 0.f; }

  JITKV_DEVICE void multiply_values(float (&probabilities)[kRows][1], float (&output)[kRows][kLaneDims]) {
#pragma unroll 4
    for (int key = 0; key < kTileKeys; ++key) {
      const Place place = tile_.place(key);
      Floats<kRows> probability;
      JITKV_UNROLL
      for (int j = 0; j < kRows; ++j) probability[j] = shuffle(probabilities[j][0], key);
      JITKV_UNROLL
      for (int k = 0; k < kLaneDims; ++k) {
        const float value = tile_.has(key) && dim(k) < T::kValueDims ? read(p_.value, place, dim(k)) : 0.f;
        JITKV_UNROLL
        for (int j = 0; j < kRows; ++j) output[j][k] += probability[j] * value;
      }
    }
  }

 private:
  // q . x = (H q) . y. A lane takes the dims that it stored itself.
  JITKV_DEVICE void rotate_query(float (&query)[kQueryDims]) const {
    constexpr int kCount = ceil_div(kQueryDims, kWarpSize);
    float x[kCount];
    JITKV_UNROLL
    for (int k = 0; k < kCount; ++k) x[k] = dim(k) < kQueryDims ? query[dim(k)] : 0.f;
    hadamard<hadamard_order(kQueryDims), 1, kWarpSize>(x);
    JITKV_UNROLL
    for (int k = 0; k < kCount; ++k) {
      if (dim(k) < kQueryDims) query[dim(k)] = x[k];
    }
  }

  template <class Operand>
  JITKV_DEVICE float read(const Operand& kv, Place place, uint32_t dim) const {
    return CodecOf<Operand>::read(kv.cache, kv.scale, place, me_.heads.kv_head(), dim);
  }

  template <class Operand>
  JITKV_DEVICE float token_scale(const Operand& kv) const {
    return Operand::has_token_scales ? CodecOf<Operand>::row_scale(kv.scale, place_, me_.heads.kv_head()) : 1.f;
  }

  // The lanes that share a key take turns over its dims.
  template <class Operand>
  JITKV_DEVICE void add_products(const Operand& kv, int first_dim, Floats<kRows>& sums) const {
    const float scale = token_scale(kv);
#pragma unroll 8
    for (int dim = me_.lane / kTileKeys; dim < Operand::head_dim; dim += kWarpSize / kTileKeys) {
      const float key = read(kv, place_, dim) * scale;
      JITKV_UNROLL
      for (int j = 0; j < kRows; ++j) sums[j] += storage_.query[j][first_dim + dim] * key;
    }
  }

  const P& p_;
  const WarpCoord<T>& me_;
  WarpStorage& storage_;
  typename T::KvTile tile_;
  Place place_;
};

template <class P>
Status run_decode_plain(const P& p, Context& context) {
  return launch_split_kv<WarpBlock<SimtMainloop<P>>>(p, context);
}

}  // namespace jitkv

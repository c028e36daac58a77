// Which part of a decode block's work a warp does.
#pragma once
#include "attention/kv_source.h"
#include "attention/traits.h"

namespace jitkv {

template <class P>
struct DecodeTraits : Traits<P> {
  using T = Traits<P>;
  using KvSource = PagedKvSource<P, T::kKvWarps>;
  using KvTile = typename KvSource::Tile;
  static constexpr int kWarps = T::kBlockTiles * T::kKvWarps * T::kDimWarps;
  static constexpr int kThreads = kWarps * kWarpSize;
  // The blocks that share a range of the work list, each with its own head tiles.
  static constexpr int kRangeBlocks = T::kHeadTiles / T::kBlockTiles;
};

// The warps along the head dimension form a team. The teams of a head tile take turns over its
// keys.
template <class T>
struct WarpCoord {
  uint32_t lane = threadIdx.x % kWarpSize;
  uint32_t warp = shuffle(uint32_t(threadIdx.x / kWarpSize), 0);  // known to be uniform this way
  uint32_t dim_part = warp % T::kDimWarps;
  uint32_t team = warp / T::kDimWarps;
  uint32_t kv_part = T::kKvWarps == 1 ? 0 : team / T::kBlockTiles;
  typename T::HeadTile heads{int(blockIdx.x % T::kRangeBlocks * T::kBlockTiles + team % T::kBlockTiles)};

  // The warp that has these heads and dims, and another share of the keys.
  JITKV_DEVICE uint32_t peer(uint32_t other_kv_part) const {
    return warp + (other_kv_part - kv_part) * T::kBlockTiles * T::kDimWarps;
  }

  // Where the scale of one key's dims lies.
  template <class Operand>
  JITKV_DEVICE char* token_scale_address(const Operand& kv, Place place) const {
    return CodecOf<Operand>::row_scale_address(kv.cache, kv.scale, place, heads.kv_head(), dim_part * T::kKeyDims);
  }

  // A scale that holds for a whole head; the main loops apply the other kinds.
  template <class Operand>
  JITKV_DEVICE float head_scale(const Operand& kv) const {
    return Operand::has_token_scales ? 1.f : load_scale(kv.scale, {}, heads.kv_head());
  }
};

}  // namespace jitkv

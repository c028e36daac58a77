// How K or V reaches shared memory in the SM90 prefill kernel. Two warps run one of these loaders.
// Each has kArrivals, and load(item, describe), which fills a stage for each of the item's steps. It
// calls describe(step, tile, present) for each tile, before it publishes the step.
#pragma once
#include "arch/cuda/mma.h"
#include "arch/cuda/tma.h"
#include "attention/prefill/sm90_pipeline.h"

namespace jitkv {

template <class T, class Operand, class Tile>
struct LoaderBase {
  using P = typename T::Params;
  using Ring = Pipeline<T::kStages>;
  const P& p;
  const Operand& kv;
  FaultSink errors;
  Tile* stages;
  Ring& ring;
  char* staging;
  const TensorMap& map;
  uint32_t warp, lane;  // the first or the second of the two
  typename Ring::Position at = {};

  // Starts the copies of 16 keys of 16-bit values. Those that the tile lacks become zeros.
  JITKV_DEVICE void copy_tile(const auto& tile, uint32_t kv_head, uint32_t index) {
    constexpr uint32_t kVectors = Operand::head_dim / 8;
#pragma unroll 2
    for (uint32_t first = 0; first < kTileKeys; first += 4) {
      const uint32_t key = first + lane / 8;
      char* const row = cache_address(kv.cache, tile.place(key), kv_head, lane % 8 * 8);
      char* const target = stages[at.stage].vector(index * kTileKeys + key, lane % 8);
      JITKV_UNROLL
      for (uint32_t v = 0; v < Tile::kVectors; v += 8) {
        const bool exists = tile.has(key) && (v + 8 <= kVectors || v + lane % 8 < kVectors);
        cp_async_16(target + v / 8 * 1024, row + axis_offset(kv.cache.dim, 8 * v), exists);
      }
    }
  }
};

// For pages of whole tiles: one warp, one lane for each tile of a step.
template <class T, class Operand, class Tile, bool kIsValue>
struct TmaLoader : LoaderBase<T, Operand, Tile> {
  using P = typename T::Params;
  static constexpr uint32_t kArrivals = 1, kWarps = 1, kPageSize = P::page_size;
  static_assert(kPageSize % kTileKeys == 0 && Operand::head_dim % 64 == 0, "a box is 16 keys of whole atoms");

  // The first axis spans the heads, as a box needs the other four.
  static Status make_map(Context& context, const P& p, const Operand& kv, TensorMap& map) {
    const uint64_t token_stride = kv.cache.token.stride;
    return make_tensor_map(context, map, kv.cache.address,
                           {{uint64_t((P::kv_heads - 1) * kv.cache.head_stride / 2 + 64), 2, 64},
                            {8, token_stride, 8},
                            {Tile::kAtoms, 128, Tile::kAtoms},
                            {kPageSize / 8, 8 * token_stride, 2},
                            {uint64_t(p.pages), uint64_t(kv.cache.page_stride), 1}});
  }

  JITKV_DEVICE void load(const KvSplit& split, uint32_t kv_head, auto describe) {
    if (this->warp) return;
    const P& p = this->p;
    const uint32_t lane = this->lane;
    const Mask<P> mask{p, split.all_queries};
    const typename T::KeyTiles list(mask.keys_for(split.queries));
    const KeyRange readable = mask.keys_for(split.all_queries);
    PageLookup<P> lookup(p, split.request);
    const auto look_up = [&](int first_tile) {
      const int key = list.first_key(first_tile + lane);
      lookup.request(key, (lane < T::kStepTiles) & (first_tile < split.to) & list.keys.meets(key, kTileKeys));
    };
    look_up(split.from);
#pragma unroll 1
    for (int first_tile = split.from; first_tile < split.to; first_tile += T::kStepTiles) {
      const int page = lookup.page(this->errors), key = list.first_key(first_tile + lane);
      look_up(first_tile + T::kStepTiles);
      // A box brings whole tiles, but 0 x NaN is NaN: stale rows of V must become zeros.
      const uint32_t rows = page < 0 ? 0 : kIsValue ? readable.bits(key) & 0xffff : 0xffff;
      const uint32_t ragged = kIsValue ? ballot(rows != 0 && rows != 0xffff) : 0;
      uint64_t* const full = this->ring.full + this->at.stage;
      this->ring.acquire(this->at);
      if (lane < T::kStepTiles && !(ragged >> lane & 1)) {
        cp_async_bulk_tensor_5d(this->stages[this->at.stage].vector(lane * kTileKeys, 0), this->map, full,
                                kv_head * (this->kv.cache.head_stride / 2), 0, 0, uint32_t(key) % kPageSize / 8, page);
      }
      if (ragged) {
        for (uint32_t left = ragged; left; left &= left - 1) {
          const int index = lowest_lane(left);
          const typename PagedKvSource<P, 1>::Tile tile = {shuffle(uint32_t(key), index), shuffle(rows, index),
                                                           shuffle(uint32_t(page), index)};
          this->copy_tile(tile, kv_head, index);
        }
        cp_async_commit_group(), cp_async_wait_group<0>(), fence_proxy_async();
      }
      describe(list.first_key(first_tile), lane, rows, lane < T::kStepTiles);
      sync_warp();
      if (lane == 0) mbarrier_arrive_expect_tx(full, (T::kStepTiles - count_bits(ragged)) * 2 * Tile::kGroupBytes);
      this->at.advance();
    }
  }
};

// The tiles of a split as two warps share them: each takes every other tile of a step.
template <class T>
struct SharedTiles {
  static_assert(T::kStepTiles % 2 == 0, "two warps share a step's tiles");
  static constexpr uint32_t kWarpTiles = T::kStepTiles / 2;
  using Source = PagedKvSource<typename T::Params, 2, T::kStepTiles>;
};

// For 16-bit values in pages of any size.
template <class T, class Operand, class Tile>
struct CopyLoader : LoaderBase<T, Operand, Tile> {
  static constexpr uint32_t kArrivals = 2 * (kWarpSize + 1), kWarps = 2, kWarpTiles = SharedTiles<T>::kWarpTiles;

  JITKV_DEVICE void load(const KvSplit& split, uint32_t kv_head, auto describe) {
    typename SharedTiles<T>::Source source(this->p, this->lane, this->errors, split, this->warp);
#pragma unroll 1
    for (int first = 0; first < (split.to - split.from) / 2; first += kWarpTiles) {
      uint32_t rows = 0;  // of tile (first + lane)
      this->ring.acquire(this->at);
#pragma unroll 1
      for (uint32_t i = 0; i < kWarpTiles; ++i) {
        const auto tile = source.tile(first + i);
        this->copy_tile(tile, kv_head, 2 * i + this->warp);
        if (i == this->lane) rows = tile.mask;
      }
      describe(source.first_key(first) - this->warp * kTileKeys, 2 * this->lane + this->warp, rows,
               this->lane < kWarpTiles);
      uint64_t* const full = this->ring.full + this->at.stage;
      cp_async_mbarrier_arrive_noinc(full);
      sync_warp();
      if (this->lane == 0) mbarrier_arrive(full);
      this->at.advance();
    }
  }
};

// For 8-bit values. A lane copies codes into a ring of its own, some tiles ahead, and then widens
// those same codes into the stage: once for all of the block's rows.
template <class T, class Operand, class Tile>
struct WideningLoader : LoaderBase<T, Operand, Tile> {
  static constexpr uint32_t kArrivals = 2, kWarps = 2, kWarpTiles = SharedTiles<T>::kWarpTiles;
  // A lane has 16 codes of each 64, of two keys.
  static constexpr uint32_t kVectors = Operand::head_dim / 16, kLaneVectors = Tile::kAtoms;
  struct Codes {
    AlignedWords<4> vectors[2][kLaneVectors][kWarpSize];
    float scales[2][Operand::has_token_scales ? kWarpSize : 2];
  };
  static constexpr uint32_t kLookahead = lesser<uint32_t>(T::Config::staging_bytes / sizeof(Codes), 2 * kWarpTiles);
  static_assert(kLookahead >= 2, "the staging ring needs room for two tiles");

  JITKV_DEVICE void load(const KvSplit& split, uint32_t kv_head, auto describe) {
    typename SharedTiles<T>::Source source(this->p, this->lane, this->errors, split, this->warp);
    const uint32_t tiles = (split.to - split.from) / 2;
    uint32_t rows = 0, slot = 0;
#pragma unroll 1
    for (uint32_t next = 0; next < tiles + kLookahead; ++next) {
      Codes& codes = reinterpret_cast<Codes*>(this->staging)[slot];
      slot = slot + 1 == kLookahead ? 0 : slot + 1;
      if (next >= kLookahead) {
        cp_async_wait_group<kLookahead - 1>();
        widen(codes, (next - kLookahead) % kWarpTiles);
      }
      if (next < tiles) {
        const auto tile = source.tile(next);
        fetch(tile, kv_head, codes);
        if (next % kWarpTiles == this->lane) rows = tile.mask;
        if (next % kWarpTiles == kWarpTiles - 1) {
          describe(tile.first_key - (T::kStepTiles - 2 + this->warp) * kTileKeys, 2 * this->lane + this->warp, rows,
                   this->lane < kWarpTiles);
        }
      }
      cp_async_commit_group();
    }
  }

 private:
  JITKV_DEVICE void fetch(const auto& tile, uint32_t kv_head, Codes& codes) {
    const uint32_t lane = this->lane;
    JITKV_UNROLL
    for (uint32_t j = 0; j < 2; ++j) {
      const uint32_t key = 8 * j + lane / 4;
      const Place place = tile.place(key);
      char* const row = cache_address(this->kv.cache, place, kv_head, lane % 4 * 16);
      JITKV_UNROLL
      for (uint32_t v = 0; v < kLaneVectors; ++v) {
        const bool exists = tile.has(key) && (4 * v + 4 <= kVectors || 4 * v + lane % 4 < kVectors);
        cp_async_16(reinterpret_cast<char*>(&codes.vectors[j][v][lane]), row + axis_offset(this->kv.cache.dim, 64 * v),
                    exists);
      }
      if constexpr (Operand::has_token_scales)
        cp_async_4(&codes.scales[j][lane], scale_address(this->kv.scale, place, kv_head), tile.has(key));
    }
  }

  // `index` counts the warp's tiles in the step.
  JITKV_DEVICE void widen(const Codes& codes, uint32_t index) {
    constexpr Format kCodes = kFormatOf<Operand>;
    const uint32_t lane = this->lane;
    if (index == 0) this->ring.acquire(this->at);
    Tile& stage = this->stages[this->at.stage];
    JITKV_UNROLL
    for (uint32_t i = 0; i < 2 * kLaneVectors; ++i) {
      const uint32_t j = i / kLaneVectors, v = i % kLaneVectors;
      const AlignedWords<4> sixteen = codes.vectors[j][v][lane];
      JITKV_UNROLL
      for (uint32_t half = 0; half < 2; ++half) {
        const uint2 low = cvt_f16x4<kCodes>(sixteen.words[2 * half]),
                    high = cvt_f16x4<kCodes>(sixteen.words[2 * half + 1]);
        const Pack<Format::kFloat16, 8> exact = {{low.x, low.y, high.x, high.y}};
        char* const target = stage.vector(lane / 4, lane % 4 * 2 + half) +
                             (2 * (2 * index + this->warp) + j) * Tile::kGroupBytes + v * 1024;
        const auto address = [&](int) { return target; };
        if constexpr (Operand::has_token_scales)
          to_pack<T::kFormat>(multiply(to_floats(exact), codes.scales[j][lane])).template store<8>(address);
        else if constexpr (T::kFormat != Format::kFloat16)
          to_pack<T::kFormat>(to_floats(exact)).template store<8>(address);
        else exact.template store<8>(address);
      }
    }
    if (index < kWarpTiles - 1) return;
    fence_proxy_async(), sync_warp();
    if (lane == 0) mbarrier_arrive(this->ring.full + this->at.stage);
    this->at.advance();
  }
};

template <class T, class Operand, class Tile, bool kIsValue>
using LoaderFor = std::conditional_t<
    T::kIsQuantized, WideningLoader<T, Operand, Tile>,
    std::conditional_t<T::Config::uses_tma, TmaLoader<T, Operand, Tile, kIsValue>, CopyLoader<T, Operand, Tile>>>;

}  // namespace jitkv

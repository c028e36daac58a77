// How K or V reaches shared memory in the SM90 prefill kernel. Two warps run one of these loaders.
// Each has kArrivals, kNeedsFence (whether its consumers must fence the async proxy), and load(item, describe), which
// fills a stage for each of the item's steps. It calls describe(step, tile, present) for each tile, before it publishes
// the step.
#pragma once
#include "arch/cuda/tma.h"
#include "attention/prefill/sm90_pipeline.h"
#include "attention/sm80_tiles.h"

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
  JITKV_DEVICE void copy_tile(const auto& keys, uint32_t kv_head, uint32_t index) {
    copy_rows<Tile, 2 * Operand::head_dim, ceil_div<int>(Operand::head_dim, 16) * 32, L2::kWholeLine>(
        stages[at.stage].vector(index * kTileKeys, 0), kv, keys, kv_head, 0, lane);
  }
};

// For pages of whole tiles: one warp, one lane for each tile of a step.
template <class T, class Operand, class Tile, bool kIsValue>
struct TmaLoader : LoaderBase<T, Operand, Tile> {
  using P = typename T::Params;
  static constexpr uint32_t kArrivals = 1, kWarps = 1, kPageSize = P::page_size;
  static constexpr bool kNeedsFence = false;
  static_assert(kPageSize % kTileKeys == 0 && Operand::head_dim % 64 == 0, "a box is 16 keys of whole atoms");

  // The first axis spans the heads, as a box needs the other four.
  static Status make_map(Context& context, const P& p, const Operand& kv, TensorMap& map) {
    constexpr uint32_t kDims = Operand::head_dim, kHalves = kPageSize / 8;
    const uint64_t token = kv.cache.token.stride, dim = kv.cache.dim.stride;
    const auto make = [&](uint32_t run, uint32_t box, TensorAxis second, TensorAxis third, TensorAxis halves) {
      const TensorAxis first = {uint64_t((P::kv_heads - 1) * kv.cache.head_stride / 2 + run), 2, box};
      const TensorAxis pages = {uint64_t(p.pages), uint64_t(kv.cache.page_stride), 1};
      return make_tensor_map(context, map, kv.cache.address, {first, second, third, halves, pages}, Tile::kSwizzle);
    };
    constexpr TensorAxis kNone = {1, 16, 1};
    switch (Tile::kOrder) {
      case TileOrder::kPacked: return make(64, 64, {kDims / 8, dim, kDims / 8}, kNone, {kHalves, 128, 2});
      case TileOrder::kShuffled: return make(64, 64, {kDims / 8, 128, kDims / 8}, kNone, {kHalves, token, 2});
      case TileOrder::kColumns: return make(kPageSize, kTileKeys, {kDims, dim, kDims}, kNone, kNone);
      default: return make(64, 64, {8, token, 8}, {Tile::kAtoms, 128, Tile::kAtoms}, {kHalves, 8 * token, 2});
    }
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
    // Bytes that only one Q tile reads need not stay in L2. Nor do a group's, whose Q tiles run side by side.
    const uint64_t policy =
        l2_policy(kReadsPrefixes<P> || (T::kGroupTiles == 1 && split.all_queries.count <= T::kTileQueries));
    look_up(split.from);
    if (kReadsPrefixes<P>) wait_for_previous_kernel();  // only so as not to slow its last loads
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
        const uint32_t token = uint32_t(key) % kPageSize, in_run = Tile::kOrder == TileOrder::kColumns ? token : 0;
        cp_async_bulk_tensor_5d(this->stages[this->at.stage].vector(lane * kTileKeys, 0), this->map, full, policy,
                                kv_head * (this->kv.cache.head_stride / 2) + in_run, 0, 0, (token - in_run) / 8, page);
      }
      if (kIsValue && ragged) {
        for (uint32_t left = ragged; left; left &= left - 1) {
          const int index = lowest_lane(left);
          const typename PagedKvSource<P, 1>::Tile tile = {shuffle(uint32_t(key), index), shuffle(rows, index),
                                                           shuffle(uint32_t(page), index)};
          if constexpr (Tile::kIsTransposed) copy_columns(tile, kv_head, index);
          else this->copy_tile(tile, kv_head, index);
        }
        cp_async_commit_group(), cp_async_wait_group<0>(), fence_proxy_async();
      }
      describe(list.first_key(first_tile), lane, rows, lane < T::kStepTiles);
      sync_warp();
      if (lane == 0) mbarrier_arrive_expect_tx(full, (T::kStepTiles - count_bits(ragged)) * 2 * Tile::kGroupBytes);
      this->at.advance();
    }
  }

 private:
  // Each vector has 8 keys, so those that the tile lacks become zeros once it has arrived.
  JITKV_DEVICE void copy_columns(const auto& keys, uint32_t kv_head, uint32_t index) {
    const uint32_t half = this->lane / 16, mask = keys.mask >> 8 * half;
    char* const target = this->stages[this->at.stage].vector(index * kTileKeys, 0);
#pragma unroll 1
    for (uint32_t dim = this->lane % 16; dim < Operand::head_dim; dim += 16)
      cp_async_16(target + Tile::column_offset(half, dim),
                  cache_address(this->kv.cache, keys.place(8 * half), kv_head, dim), true);
    cp_async_commit_group(), cp_async_wait_group<0>();
#pragma unroll 1
    for (uint32_t dim = this->lane % 16; dim < Operand::head_dim; dim += 16) {
      AlignedWords<4> vector = jitkv::at<AlignedWords<4>>(target + Tile::column_offset(half, dim));
      JITKV_UNROLL
      for (int w = 0; w < 4; ++w) vector.words[w] &= pair_mask(mask >> 2 * w);
      jitkv::at<AlignedWords<4>>(target + Tile::column_offset(half, dim)) = vector;
    }
  }
};

// A split's keys in groups of 32, of which the two warps take every other one. Each lane finds the row of
// one run of keys, for a batch of groups, and looks up its page a batch ahead.
template <class T, class Operand>
class KeyGroups {
  using P = typename T::Params;
  static_assert(T::kStepKeys % (2 * kWarpSize) == 0, "two warps share a step's groups");
  static constexpr uint32_t kPageSize = P::page_size, kRunKeys = PagedKvSource<P, 1>::kRunKeys;
  static constexpr uint32_t kGroupRuns = kWarpSize / kRunKeys, kBatchGroups = kRunKeys;

 public:
  static constexpr uint32_t kStepGroups = T::kStepKeys / (2 * kWarpSize);  // of each warp

  // One of a group's two tiles, as a KV source has them.
  struct Tile {
    uint32_t mask, first_key, first_lane, page;
    char* run_row;  // the tile's if it is one run, else this lane's in the batch

    JITKV_DEVICE bool has(uint32_t key) const { return mask >> key & 1; }
    JITKV_DEVICE Place place(uint32_t key) const {
      return {shuffle(page, first_lane + key / kRunKeys), (first_key + key) % kPageSize};
    }
    JITKV_DEVICE char* row(const auto& cache, uint32_t head, uint32_t key, uint32_t further) const {
      constexpr uint32_t kInner = std::remove_cvref_t<decltype(cache.token)>::inner;
      if (kInner % kRunKeys && kRunKeys % kInner) return cache_address(cache, place(key + further), head);
      if (kRunKeys == kTileKeys && kInner == 1)
        return run_row + key * cache.token.stride + further * cache.token.stride;
      char* const run =
          kRunKeys == kTileKeys ? run_row : shuffle_address(run_row, first_lane + (key + further) / kRunKeys);
      return run + axis_offset(cache.token, (key + further) % kRunKeys);
    }
  };

  JITKV_DEVICE KeyGroups(const P& p, const KvSplit& split, uint32_t warp, uint32_t lane)
      : list_(Mask<P>{p, split.all_queries}.keys_for(split.queries)), lookup_(p, split.request), warp_(warp),
        lane_(lane), tile_(split.from + 2 * warp), end_(split.to) {
    look_up(tile_);
  }

  JITKV_DEVICE bool has_next() const { return tile_ < end_; }

  // Calls fetch(tile, 0 or 1) for the next group, which is the warp's `index`-th in its step.
  JITKV_DEVICE void next(const Operand& kv, uint32_t kv_head, FaultSink errors, uint32_t index, auto fetch,
                         auto describe) {
    if (first_lane_ == 0) {
      page_ = lookup_.page(errors);
      row_ = cache_address(kv.cache, {page_, own_key(tile_) % kPageSize}, kv_head);
      look_up(tile_ + 4 * kBatchGroups);
    }
    const uint32_t first_key = list_.first_key(tile_);
    const int page = kRunKeys == 1 ? page_ : shuffle(page_, first_lane_ + lane_ / kRunKeys);
    const uint32_t mask = ballot((page >= 0) & (kRunKeys == 1 || list_.keys.meets(first_key + lane_, 1)));
    JITKV_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t first_lane = first_lane_ + half * kGroupRuns / 2;
      char* const row = kRunKeys == kTileKeys ? shuffle_address(row_, first_lane) : row_;
      fetch(Tile{mask >> kTileKeys * half, first_key + kTileKeys * half, first_lane, page_, row}, half);
    }
    tile_ += 4, first_lane_ = (first_lane_ + kGroupRuns) % kWarpSize;
    if (lane_ / 2 == index) present_ = mask >> lane_ % 2 * kTileKeys & 0xffff;
    if (index == kStepGroups - 1)
      describe(first_key - first_tile(index) * kTileKeys, first_tile(lane_ / 2) + lane_ % 2, present_,
               lane_ / 2 < kStepGroups);
  }

  // Within its step.
  JITKV_DEVICE uint32_t first_tile(uint32_t index) const { return 4 * index + 2 * warp_; }

 private:
  static JITKV_DEVICE char* shuffle_address(char* address, uint32_t lane) {
    return reinterpret_cast<char*>(shuffle(reinterpret_cast<int64_t>(address), lane));
  }

  // Of this lane's run, in the batch that starts at `tile`.
  JITKV_DEVICE uint32_t own_key(int tile) const {
    return list_.first_key(tile + lane_ / kGroupRuns * 4) + lane_ % kGroupRuns * kRunKeys;
  }

  JITKV_DEVICE void look_up(int tile) {
    lookup_.request(own_key(tile),
                    (tile + int(lane_ / kGroupRuns * 4) < end_) & list_.keys.meets(own_key(tile), kRunKeys));
  }

  typename T::KeyTiles list_;
  PageLookup<P> lookup_;
  uint32_t warp_, lane_, present_ = 0, first_lane_ = 0, page_;
  char* row_;
  int tile_, end_;
};

// For 16-bit rows in pages of any size.
template <class T, class Operand, class Tile>
struct CopyLoader : LoaderBase<T, Operand, Tile> {
  static constexpr uint32_t kArrivals = 2 * (kWarpSize + 1), kWarps = 2;
  static constexpr bool kNeedsFence = true;
  static_assert(kBytes<kFormatOf<Operand>> == 2 && !Operand::is_transposed && !kIsPacked<Operand>,
                "any other cache needs room for staging");

  JITKV_DEVICE void load(const KvSplit& split, uint32_t kv_head, auto describe) {
    KeyGroups<T, Operand> groups(this->p, split, this->warp, this->lane);
#pragma unroll 1
    while (groups.has_next()) {
      this->ring.acquire(this->at);
#pragma unroll 1
      for (uint32_t i = 0; i < groups.kStepGroups; ++i) {
        const auto fetch = [&](const auto& keys, uint32_t half) {
          this->copy_tile(keys, kv_head, groups.first_tile(i) + half);
        };
        groups.next(this->kv, kv_head, this->errors, i, fetch, describe);
      }
      uint64_t* const full = this->ring.full + this->at.stage;
      cp_async_mbarrier_arrive_noinc(full);
      sync_warp();
      if (this->lane == 0) mbarrier_arrive(full);
      this->at.advance();
    }
  }
};

// For codes, and for x-packed and transposed layouts. A warp copies groups into a ring of its own, ahead of their use,
// and then converts them into the stage: once for all of the block's rows.
template <class T, class Operand, class Tile, int kStagingBytes>
struct ConvertingLoader : LoaderBase<T, Operand, Tile> {
  static constexpr uint32_t kArrivals = 2, kWarps = 2, kStepGroups = KeyGroups<T, Operand>::kStepGroups;
  static constexpr bool kNeedsFence = false, kScaled = Operand::has_token_scales;
  static constexpr Format kFormat = T::template kOperandFormat<Operand>;
  using Staged = CacheTile<Operand, Operand::head_dim>;
  struct alignas(128) Group {
    Staged tiles[2];
    typename Staged::Scales scales[2];
    uint32_t mask;
  };
  static constexpr uint32_t kLookahead = lesser<uint32_t>(kStagingBytes / sizeof(Group), 3 * kStepGroups);
  static_assert(kLookahead > 0, "the staging ring needs room for a group");

  JITKV_DEVICE void load(const KvSplit& split, uint32_t kv_head, auto describe) {
    KeyGroups<T, Operand> groups(this->p, split, this->warp, this->lane);
    const uint32_t count = (split.to - split.from) / 4, lane = this->lane;
#pragma unroll 1
    for (uint32_t next = 0, slot = 0; next < count + kLookahead; ++next, slot = slot + 1 == kLookahead ? 0 : slot + 1) {
      Group& group = reinterpret_cast<Group*>(this->staging)[slot];
      if (next >= kLookahead) {
        const uint32_t index = (next - kLookahead) % kStepGroups;
        cp_async_wait_group<kLookahead - 1>(), sync_warp();
        if (index == 0) this->ring.acquire(this->at);
        char* const rows = this->stages[this->at.stage].vector(groups.first_tile(index) * kTileKeys, 0);
        JITKV_UNROLL
        for (int half = 0; half < 2; ++half) convert(group, half, rows + Tile::offset(half * kTileKeys, 0));
        if (index == kStepGroups - 1) fence_proxy_async();
        sync_warp();
        if (index == kStepGroups - 1) {
          if (lane == 0) mbarrier_arrive(this->ring.full + this->at.stage);
          this->at.advance();
        }
      }
      const auto fetch = [&](const auto& keys, uint32_t half) {
        group.tiles[half].template fetch<L2::kWholeLine>(this->kv, keys, kv_head, 0, lane);
        group.scales[half].fetch(this->kv, keys, kv_head, 0, lane);
        if (Operand::is_transposed && half == 0 && lane == 0) group.mask = keys.mask;
      };
      if (next < count) groups.next(this->kv, kv_head, this->errors, next % kStepGroups, fetch, describe);
      cp_async_commit_group();
    }
  }

 private:
  JITKV_DEVICE void convert(Group& group, int half, char* rows) {
    const uint32_t lane = this->lane;
    const auto& scales = group.scales[half];
    if constexpr (Operand::is_transposed) {
      const auto scaled = [&](uint32_t pair, uint32_t key) {
        return kScaled ? scale_f16x2<kFormat>(pair, scales.of_key(key), scales.of_key(key + 1)) : pair;
      };
      group.tiles[half].for_each_column_step(
          group.mask >> half * kTileKeys, lane, [&](int step, uint2 first, uint2 second) {
            const uint32_t key = lane % 4 * 2;
            stmatrix_x4_trans(
                rows + Tile::offset(lane % 16, 32 * step + lane / 16 * 16),
                {scaled(first.x, key), scaled(first.y, key + 8), scaled(second.x, key), scaled(second.y, key + 8)});
          });
    } else {
      group.tiles[half].template for_each_row_run<kFormat, kScaled>(
          scales, lane, [&](int, uint32_t dim, const auto first, const auto second) {
            constexpr int kAccess = lesser(2 * first.kWords, 8);
            first.template store<kAccess>([&](int i) { return rows + Tile::offset(lane / 4, 2 * (dim + i)); });
            second.template store<kAccess>(
                [&](int i) { return rows + Tile::offset(lane / 4, 2 * (dim + i)) + Tile::kGroupBytes; });
          });
    }
  }
};

template <class T, class Operand, class Tile, bool kIsValue,
          int kStagingBytes = kIsValue ? T::Config::value_staging_bytes : T::Config::key_staging_bytes>
using LoaderFor = std::conditional_t<
    kStagingBytes != 0, ConvertingLoader<T, Operand, Tile, kStagingBytes>,
    std::conditional_t<T::Config::uses_tma, TmaLoader<T, Operand, Tile, kIsValue>, CopyLoader<T, Operand, Tile>>>;

template <class T>
using KeyLoader = LoaderFor<T, typename T::Key, typename T::KeyTile, false>;
template <class T>
using ValueLoader = LoaderFor<T, typename T::Value, typename T::ValueTile, true>;

}  // namespace jitkv

// Where a main loop's keys come from. A source gives one warp its tiles of 16 keys, in order.
#pragma once
#include "arch/registers.h"
#include "attention/mask.h"
#include "common/gpu.h"

namespace jitkv {

constexpr int kTileKeys = 16;

// The tiles that hold the keys of a range, in order. A main loop that takes kStepTiles at a time finds
// consecutive keys in each step.
template <uint32_t kStepTiles = 1>
struct TileList {
  KeyRange keys;
  int sink_tiles, skipped, count;

  JITKV_DEVICE explicit TileList(KeyRange range) : keys(range) {
    const uint32_t first = uint32_t(range.begin) / kTileKeys;
    sink_tiles = lesser(ceil_div<uint32_t>(range.sink_end, kStepTiles * kTileKeys) * kStepTiles, first);
    skipped = first - sink_tiles;
    count = ceil_div<uint32_t>(range.end, kTileKeys) - skipped;
  }

  JITKV_DEVICE int steps() const { return ceil_div<uint32_t>(count, kStepTiles); }
  JITKV_DEVICE int first_key(int tile) const { return uint32_t(tile < sink_tiles ? tile : tile + skipped) * kTileKeys; }
};

// Some queries of a request against the tiles [from, to) of their list.
struct KvSplit {
  int request;
  QueryTile all_queries, queries;
  int from, to;
  bool is_whole;  // or else the combine kernel joins it with the queries' other splits
};

// Marks a row of the results over own keys, which lie in the groups' order.
// Not INT32_MIN: nvcc 13.0 subtracts that with the wrong sign once the result is widened.
constexpr int kOwnPart = -(1 << 30);

// The row of the first query's result.
template <class P>
JITKV_DEVICE int first_result(const P& p, const KvSplit& split) {
  if constexpr (kLeavesPrefixes<P>) {
    const int query = split.queries.first_row - split.all_queries.first_row;
    if (split.queries.shared_keys) return kOwnPart + at<int>(p.prefixes.group_rows + 4 * split.request) + query;
  }
  return split.queries.first_row;
}

// The keys that one entry of the table stands for. In sparse attention the table is lists of slots.
template <class P>
constexpr uint32_t kEntryKeys = P::is_sparse ? 1 : P::page_size;

// One lane's look-up of a page or a slot, asked for ahead of its use.
template <class P>
class PageLookup {
 public:
  JITKV_DEVICE PageLookup(const P& p, int request)
      : p_(p), row_(p.table.address + table_row(p, request) * p.table.row_stride) {}

  // The two halves stay apart until they are used: joining them would wait for the load.
  JITKV_DEVICE void request(uint32_t key, bool is_wanted) {
    if ((is_wanted_ = is_wanted)) {
      char* const entry = row_ + key / kEntryKeys<P> * p_.table.column_stride;
      low_ = at<uint32_t>(entry), high_ = at<int32_t>(entry + p_.table.bytes - 4);
    }
  }

  // -1 if none was wanted, or if the entry is bad.
  JITKV_DEVICE int page(FaultSink errors) const {
    const int64_t entry = p_.table.bytes == 8 ? int64_t(high_) << 32 | low_ : high_;
    const auto note = [&](Fault fault, int64_t value) { report(errors, fault, value); };
    return !is_wanted_    ? -1
           : P::is_sparse ? checked_slot(reloaded(p_), entry, note)
                          : checked_page(reloaded(p_), entry, note);
  }

 private:
  const P& p_;
  char* row_;
  uint32_t low_ = 0;
  int32_t high_ = 0;
  bool is_wanted_;
};

// Follows the page table. Each lane looks up one entry, a batch ahead of its use, so the main loop
// never waits for the table. The source gives every kStride-th tile of a split.
template <class P, uint32_t kStride, uint32_t kStepTiles = 1>
class PagedKvSource {
 public:
  static constexpr uint32_t kPageSize = P::page_size;
  // An aligned run of this many keys lies within one page and one tile.
  static constexpr uint32_t kRunKeys = (kEntryKeys<P> | kTileKeys) & -(kEntryKeys<P> | kTileKeys);
  static constexpr uint32_t kTileRuns = kTileKeys / kRunKeys, kBatchTiles = kWarpSize / kTileRuns;

  struct Tile {
    static constexpr bool kIsInOnePage = kTileRuns == 1;
    uint32_t first_key;
    uint32_t mask;  // a bit for each key that is visible and has a page
    uint32_t page;  // the tile's if it has only one, else this lane's entry in the batch
    uint32_t first_lane;

    JITKV_DEVICE bool has(uint32_t key) const { return mask >> key & 1; }

    // Every lane must call this. The place means nothing unless has(key).
    JITKV_DEVICE Place place(uint32_t key) const {
      if (kIsInOnePage) return {page, first_key % kPageSize + key};
      const uint32_t entry = shuffle(page, first_lane + key / kRunKeys);
      if (P::is_sparse) return {entry / kPageSize, entry % kPageSize};
      return {entry, (first_key + key) % kPageSize};
    }

    // The same for the row of `key + further`, where `further` is a constant.
    JITKV_DEVICE char* row(const auto& cache, uint32_t head, uint32_t key, uint32_t further) const {
      // Within a page the rows lie a constant apart, which saves most of the address arithmetic.
      if (kIsInOnePage && cache.token.inner == 1)
        return cache_address(cache, place(key), head) + further * cache.token.stride;
      return cache_address(cache, place(key + further), head);
    }
  };

  JITKV_DEVICE PagedKvSource(const P& p, uint32_t lane, FaultSink errors, const KvSplit& split, uint32_t first_tile)
      : errors_(errors), lane_(lane), list_(Mask<P>{p, split.all_queries}.keys_for(split.queries)),
        lookup_(p, split.request), from_(split.from + first_tile) {
    count_ = ceil_div<uint32_t>(greater(lesser(split.to, list_.count) - from_, 0), kStride);
    request_entry(0);
    count_ = shuffle(uint32_t(count_), 0);  // or the compiler would work it out again at every step
  }

  JITKV_DEVICE int num_tiles() const { return count_; }
  JITKV_DEVICE int first_key(int step) const { return list_.first_key(from_ + step * int(kStride)); }

  // Steps must come in order from 0.
  JITKV_DEVICE Tile tile(uint32_t step) {
    if (step % kBatchTiles == 0) {
      page_ = lookup_.page(errors_);
      request_entry(step + kBatchTiles);
    }
    const uint32_t first = first_key(step), first_lane = step % kBatchTiles * kTileRuns;
    const uint32_t key = lane_ % kTileKeys, page = shuffle(page_, first_lane + key / kRunKeys);
    const uint32_t mask = ballot(int(page) >= 0) & ballot(list_.keys.meets(first + key, 1));
    return {first, mask & 0xffff, kTileRuns == 1 ? page : page_, first_lane};
  }

 private:
  JITKV_DEVICE void request_entry(int first_step) {
    const int step = first_step + lane_ / kTileRuns;
    const uint32_t key = first_key(step) + lane_ % kTileRuns * kRunKeys;
    lookup_.request(key, (step < count_) & list_.keys.meets(key, kRunKeys));
  }

  FaultSink errors_;
  uint32_t lane_;
  TileList<kStepTiles> list_;
  PageLookup<P> lookup_;
  int from_, count_;
  uint32_t page_ = 0;
};

}  // namespace jitkv

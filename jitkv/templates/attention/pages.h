// Follows the page table for one wave. Each lane looks up one entry, a batch ahead of its use, so
// the tile loop never waits for the table.
#pragma once
#include "attention/schedule.h"

namespace jitkv {

constexpr uint32_t kPageSize = Params::page_size;
// An aligned run of this many tokens lies within one page and one tile.
constexpr uint32_t kRunTokens = (kPageSize | kTileTokens) & -(kPageSize | kTileTokens);
constexpr uint32_t kTileRuns = kTileTokens / kRunTokens;
constexpr uint32_t kBatchTiles = kWaveSize / kTileRuns;

struct Tile {
  uint32_t first_token;
  uint32_t mask;  // a bit for each token that is visible and has a page
  uint32_t page;  // the tile's if it has only one, else this lane's entry in the batch
  uint32_t first_lane;

  JITKV_DEVICE bool has(uint32_t token) const { return mask >> token & 1; }

  // Every lane must call this. The place means nothing unless has(token).
  JITKV_DEVICE Place place(uint32_t token) const {
    if (kTileRuns == 1) return {page, first_token % kPageSize + token};
    return {shuffle(page, first_lane + token / kRunTokens), (first_token + token) % kPageSize};
  }
};

class TileCursor {
 public:
  JITKV_DEVICE TileCursor(const Params& p, const Role& role, FaultSink sink, const Piece& piece)
      : p_(p),
        sink_(sink),
        lane_(role.lane),
        list_(Visible::to(p, piece.pass)),
        table_row_(p.table.address + piece.request * p.table.row_stride),
        from_(piece.from + role.way) {
    count_ = ceil_div<uint32_t>(greater(lesser(piece.to, list_.count) - from_, 0), kWays);
    request_entry(0);
  }

  // How many tiles this wave has.
  JITKV_DEVICE int count() const { return count_; }
  JITKV_DEVICE int first_token(int step) const { return list_.first_token(from_ + step * kWays); }

  // Steps must come in order from 0.
  JITKV_DEVICE Tile tile(uint32_t step) {
    if (step % kBatchTiles == 0) {
      const auto note = [&](Fault fault, int64_t value) { report(sink_, fault, value); };
      const int64_t entry = p_.table.bytes == 8 ? int64_t(high_) << 32 | low_ : high_;
      page_ = is_wanted_ ? checked_page(p_, entry, note) : -1;
      request_entry(step + kBatchTiles);
    }
    const uint32_t first = first_token(step), first_lane = step % kBatchTiles * kTileRuns;
    const uint32_t token = lane_ % kTileTokens,
                   page = shuffle(page_, first_lane + token / kRunTokens);
    const uint32_t mask = ballot(int(page) >= 0) & ballot(list_.visible.meets(first + token, 1));
    return {first, mask & 0xffff, kTileRuns == 1 ? page : page_, first_lane};
  }

 private:
  // The two halves stay apart until they are used: joining them would wait for the load.
  JITKV_DEVICE void request_entry(int first_step) {
    const int step = first_step + lane_ / kTileRuns;
    const uint32_t token = first_token(step) + lane_ % kTileRuns * kRunTokens;
    is_wanted_ = (step < count_) & list_.visible.meets(token, kRunTokens);
    if (is_wanted_) {
      char* const entry = table_row_ + token / kPageSize * p_.table.column_stride;
      low_ = at<uint32_t>(entry), high_ = at<int32_t>(entry + p_.table.bytes - 4);
    }
  }

  const Params& p_;
  FaultSink sink_;
  uint32_t lane_;
  TileList list_;
  char* table_row_;
  int from_, count_;
  uint32_t page_ = 0, low_ = 0;
  int32_t high_ = 0;
  bool is_wanted_;
};

}  // namespace jitkv

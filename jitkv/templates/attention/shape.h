// How a block's waves share the work. ops/attention/tiling.py chooses; the terms are:
//   tile    16 consecutive keys
//   row     one query head of one query token
//   unit    query heads of one KV head that are served together
//   slice   a share of the head dimension; each slice of a unit has its own wave
//   team    the waves of all slices of a unit
//   way     one of several teams that take turns over a unit's tiles
//   pass    as many of a request's queries as a unit's rows hold
//   chunk   an equal share of all passes' tiles; see schedule.h
#pragma once
#include "attention/requests.h"
#include "common/gpu.h"
#include "platform/approximate.h"

namespace jitkv {

using Tiling = decltype(Params::tiling);
using Query = decltype(Params::query);
using Key = decltype(Params::key);
using Tail = decltype(Params::tail);  // what follows the latent in an MLA row
using Value = decltype(Params::value);

template <class Side>
constexpr Format kFormatOf = decltype(Side::cache)::format;

constexpr int kTileTokens = 16;
constexpr int kRows = Tiling::rows;
constexpr int kUnitHeads = Tiling::unit_heads;
constexpr int kPassQueries = Tiling::pass_queries;
constexpr int kUsedRows = kUnitHeads * kPassQueries;
constexpr int kUnits = Tiling::units;
constexpr int kWays = Tiling::ways;
constexpr int kSlices = Tiling::slices;
constexpr int kWaves = kUnits * kWays * kSlices;
constexpr int kThreads = kWaves * kWaveSize;

constexpr int kGroupHeads = Params::query_heads / Params::kv_heads;
constexpr int kHeadUnits = (kGroupHeads + kUnitHeads - 1) / kUnitHeads;
constexpr int kChunkBlocks = Params::kv_heads * kHeadUnits / kUnits;

constexpr int kSliceKeys = Key::width / kSlices;
constexpr int kSliceTail = Tail::width / kSlices;
constexpr int kSliceValues = Value::width / kSlices;
// Results move four values at a time.
constexpr int kSliceQuads = (kSliceValues + 3) / 4;
constexpr int kRowQuads = kSliceQuads * kSlices;

struct Unit {
  int index;

  JITKV_DEVICE int kv_head() const { return uint32_t(index) / kHeadUnits; }
  JITKV_DEVICE int head_in_group(uint32_t row) const {
    return uint32_t(index) % kHeadUnits * kUnitHeads + row % kUnitHeads;
  }
  JITKV_DEVICE int head(int row) const { return kv_head() * kGroupHeads + head_in_group(row); }
  JITKV_DEVICE bool has(int row, Queries pass) const {
    return row < (kPassQueries == 1 ? 1 : pass.count) * kUnitHeads &&
           (kGroupHeads % kUnitHeads == 0 || head_in_group(row) < kGroupHeads);
  }
};

JITKV_DEVICE int query_of(uint32_t row) { return kPassQueries == 1 ? 0 : row / kUnitHeads; }

// This thread's part in the launch.
struct Role {
  uint32_t lane = threadIdx.x % kWaveSize;
  uint32_t wave = shuffle(uint32_t(threadIdx.x / kWaveSize), 0);  // known to be uniform this way
  uint32_t slice = wave % kSlices;
  uint32_t team = wave / kSlices;
  uint32_t way = kWays == 1 ? 0 : team / kUnits;
  Unit unit{int(blockIdx.x % kChunkBlocks * kUnits + team % kUnits)};

  // The wave that has this unit and slice in another way.
  JITKV_DEVICE uint32_t peer(uint32_t other) const {
    return wave + (other - way) * kUnits * kSlices;
  }
};

// The address of a side's scale for one token of this wave's slice.
template <class Side>
JITKV_DEVICE char* token_scale_address(const Side& side, Place place, const Role& role) {
  const uint32_t head = role.unit.kv_head();
  if (Side::has_tile_scales)
    return tile_scale_address(side.cache, place, head, role.slice * kSliceKeys);
  return scale_address(side.scale, place, head);
}

// A scale that holds for a whole head; the tile loops apply the other kinds.
template <class Side>
JITKV_DEVICE float head_scale(const Side& side, const Role& role) {
  return Side::has_token_scales ? 1.f : load_scale(side.scale, {}, role.unit.kv_head());
}

}  // namespace jitkv

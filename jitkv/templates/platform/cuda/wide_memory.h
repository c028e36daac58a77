// The shared memory of attention_wide.h: how keys come in, and how results go out.
#pragma once
#include "attention/pages.h"
#include "attention/results.h"
#include "common/scaling.h"
#include "platform/warpgroup.h"

namespace jitkv {

static_assert(kRows == 64 && kWays == 4 && kSlices == 2 && kUnits == 1 && kSliceValues == 256);
constexpr Format kFormat = Query::format;
constexpr int kRowBlocks = (Key::width + Tail::width) / 64, kStepTokens = kWays * kTileTokens;

struct BlockMemory {
  SwizzledBlock query[kRowBlocks];
  union {
    SwizzledBlock keys[2][kRowBlocks];
    Quad results[kWaves][16][kSliceQuads + 2];  // padded, to spread rows over the banks
  };
  // From each thread of the first warpgroup to its twin in the second.
  uint4 weights[kWays][kGroupThreads];
  float2 factors[kGroupThreads], normalisers[kGroupThreads];
  alignas(8) uint16_t masks[2][kWays];
  ScanMemory scan;
};

// A lane holds two rows; element i of any of its arrays of sums belongs to this one of them.
JITKV_DEVICE int half_of(int i) { return i / 2 % 2; }
JITKV_DEVICE int lane_row(const Role& role, int half) {
  return role.way * 16 + half * 8 + role.lane / 4;
}

// Each wave copies 16 rows. find_row(i, exists) gives the address of its i-th.
template <int kBlocks, class FindRow>
JITKV_DEVICE void copy_rows(const Role& role, SwizzledBlock* blocks, FindRow find_row) {
  JITKV_UNROLL
  for (int first = 0; first < 16; first += 4) {
    const uint32_t row = first + role.lane / 8;
    bool exists;
    char* const source = find_row(row, exists) + role.lane % 8 * 16;
    char* const target = blocks->vector(role.way * 16 + row, role.lane % 8);
    JITKV_UNROLL
    for (int b = 0; b < kBlocks; ++b)
      copy_16_async(target + b * sizeof(SwizzledBlock), source + b * 128, exists);
  }
}

// The same for 8-bit values, which become the query's type: exactly, as tile scales are powers of
// two.
template <int kBlocks>
JITKV_DEVICE void widen_rows(const Params& p, const Role& role, const Tile& tile,
                             SwizzledBlock* blocks) {
  using Eight = Pack<kFormatOf<Key>, 8>;
  Eight loaded[4][kBlocks];
  float scales[4] = {};  // of tile (lane % 4)
  JITKV_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t token = 4 * i + role.lane / 8;
    char* const row = cache_address(p.key.cache, tile.place(token), role.unit.kv_head());
    if (!tile.has(token)) continue;
    if (Key::has_tile_scales) scales[i] = at<float>(row + kTiledRowWidth + role.lane % 4 * 4);
    JITKV_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      loaded[i][b] = Eight::template load<8>([&](int) { return row + b * 64 + role.lane % 8 * 8; });
    }
  }
  JITKV_UNROLL
  for (int i = 0; i < 4; ++i) {
    char* const target = blocks->vector(role.way * 16 + 4 * i + role.lane / 8, role.lane % 8);
    JITKV_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      Floats<8> values = to_floats(loaded[i][b]);
      if constexpr (Key::has_tile_scales)
        values = multiply(values, shuffle(scales[i], role.lane / 4 * 4 + b / 2));
      to_pack<kFormat>(values).template store<8>(
          [&](int) { return target + b * sizeof(SwizzledBlock); });
    }
  }
}

JITKV_DEVICE void fetch_keys(const Params& p, const Role& role, TileCursor& cursor, int step,
                             BlockMemory& memory) {
  constexpr int kWidened =
      ((kFormatOf<Key> != kFormat) * Key::width + (kFormatOf<Tail> != kFormat) * Tail::width) / 64;
  const Tile tile = cursor.tile(step);
  copy_rows<kRowBlocks - kWidened>(
      role, memory.keys[step % 2] + kWidened, [&](uint32_t token, bool& exists) {
        exists = tile.has(token);
        const Place place = tile.place(token);
        return kWidened ? cache_address(p.tail.cache, place, role.unit.kv_head())
                        : cache_address(p.key.cache, place, role.unit.kv_head());
      });
  if constexpr (kWidened > 0) widen_rows<kWidened>(p, role, tile, memory.keys[step % 2]);
  if (role.lane == 0) memory.masks[step % 2][role.way] = tile.mask;
  commit_copies();
}

// A lane's sums lie in pairs along two rows. Through shared memory they become whole lines.
JITKV_DEVICE void store_sums(const Params& p, const Role& role, const Piece& piece,
                             const float (&sums)[128], BlockMemory& memory, Partial& partial) {
  auto& rows = memory.results[role.wave];
  JITKV_UNROLL
  for (int i = 0; i < 128; i += 2) {
    float2* const row = reinterpret_cast<float2*>(rows[half_of(i) * 8 + role.lane / 4]);
    row[i / 4 * 4 + role.lane % 4] = {sums[i], sums[i + 1]};
  }
  sync_wave();
#pragma unroll 4
  for (int i = 0; i < 16; ++i) {
    const int row = role.way * 16 + i, token = piece.pass.first_row + query_of(row);
    JITKV_UNROLL
    for (int first = 0; first < kSliceQuads; first += kWaveSize) {
      const Quad quad = rows[i][first + role.lane];
      const int column = role.slice * kSliceQuads + first + role.lane;
      if (!role.unit.has(row, piece.pass)) continue;
      if (piece.is_whole) store_output(p, token, role.unit.head(row), 4 * column, quad);
      else partial.store(row * kRowQuads + column, quad);
    }
  }
}

// Stores the rows' scales, `factors` included. The new factors bring each row's largest sum near
// the top of fp16's range.
JITKV_DEVICE void store_scales(const Role& role, const Piece& piece, const float (&sums)[128],
                               float (&factors)[2], Partial& partial) {
  constexpr uint32_t kTopExponent = 14, kOne = 127 << 23;
  float peaks[2] = {0x1p-100f, 0x1p-100f};
  JITKV_UNROLL
  for (int i = 0; i < 128; ++i) peaks[half_of(i)] = fmaxf(peaks[half_of(i)], fabsf(sums[i]));
  JITKV_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row(role, half);
    const uint32_t power =
        (float_bits(max_over_lanes<4>(peaks[half])) & kInfinityBits) - (kTopExponent << 23);
    if (role.lane % 4 == 0 && role.unit.has(row, piece.pass))
      partial.scales[row * kSlices + role.slice] = bits_float(power) * factors[half];
    factors[half] = bits_float(2 * kOne - power);
  }
}

}  // namespace jitkv

// The attention kernel around a tile loop. A header that defines `Tiles` comes before this one.
#pragma once
#include "attention/merge.h"
#include "attention/softmax.h"

namespace jitkv {

struct BlockMemory {
  union alignas(128) {
    Tiles::Memory tiles;
    Quad result[kUsedRows][kSliceQuads + 1];  // padded, to spread rows over the banks
  } waves[kWaves];
  Tiles::Common common;
  // Two sets, so that a wave may write the next tile's while others still read the last.
  alignas(16) float products[kSlices > 1 ? 2 : 1][kSlices > 1 ? kWaves : 1]
                            [kSlices > 1 ? kLaneRows : 1][kWaveSize][kLaneTokens];
  struct {
    float base, total;
  } softmax[kWaves][kRows];
  ScanMemory scan;
};

static_assert(sizeof(BlockMemory) <= Tiling::shared_kib * 1024, "the tiling does not fit the chip");

// The barrier of the waves that join their results.
JITKV_DEVICE void sync_ways() {
  if (kWays > 1) __syncthreads();
  else sync_wave();
}

// Each slice has a part of every product. All add them in one order, and so get the same bits.
JITKV_DEVICE void add_slices(const Role& role, BlockMemory& memory, uint32_t set,
                             Scores& products) {
  using Run = AlignedWords<kLaneTokens>;
  const auto run = [&](uint32_t slice, int j) -> Run& {
    return *reinterpret_cast<Run*>(memory.products[set][role.team * kSlices + slice][j][role.lane]);
  };
  JITKV_UNROLL
  for (int j = 0; j < kLaneRows; ++j) {
    Run own;
    JITKV_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) own.words[i] = float_bits(products[j][i]);
    run(role.slice, j) = own;
  }
  sync_team<kUnits * kWays, kSlices * kWaveSize>(role.team);
  JITKV_UNROLL
  for (int j = 0; j < kLaneRows; ++j) {
    JITKV_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const Run part = run(slice, j);
      JITKV_UNROLL
      for (int i = 0; i < kLaneTokens; ++i) {
        products[j][i] =
            slice ? products[j][i] + bits_float(part.words[i]) : bits_float(part.words[i]);
      }
    }
  }
}

// Joins the ways, normalises, and stores: to `partial`, or to the output if the piece is whole.
JITKV_DEVICE void finish_piece(const Params& p, const Role& role, const Piece& piece,
                               const Tiles& tiles, Softmax& softmax, float value_scale,
                               BlockMemory& memory, Partial& partial) {
  const bool speaks_for_row =
      tiles.token(0) == 0 && role.lane < Tiles::kTokenLanes * Tiles::kTokenLaneStride;
  const auto line = [&](int row) { return row * kUnits + role.team % kUnits; };
  JITKV_UNROLL
  for (int j = 0; j < kLaneRows; ++j) {
    JITKV_UNROLL
    for (int mask = 1; mask < Tiles::kTokenLanes; mask *= 2) {
      softmax.total[j] += shuffle_xor(softmax.total[j], mask * Tiles::kTokenLaneStride);
    }
    if (kWays > 1 && speaks_for_row)
      memory.softmax[role.wave][tiles.row(j)] = {softmax.base[j], softmax.total[j]};
  }
  sync_ways();

  JITKV_UNROLL
  for (int j = 0; j < kLaneRows; ++j) {
    const int row = tiles.row(j), query = query_of(row), head = role.unit.head(row);
    if (!role.unit.has(row, piece.pass)) continue;
    const bool has_sink = p.sinks.address && piece.from == 0 && piece.pass.position(query) >= 0;
    const float sink = has_sink ? at<float>(p.sinks.address + head * p.sinks.stride) * kLog2E
                                : -bits_float(kInfinityBits);
    float base = fmaxf(softmax.base[j], sink);
    JITKV_UNROLL
    for (int way = 0; way < kWays && kWays > 1; ++way)
      base = fmaxf(base, memory.softmax[role.peer(way)][row].base);
    const float shrink = fast_exp2(softmax.base[j] - base);
    float total =
        fast_exp2(sink - base + Softmax::kLift) + (kWays > 1 ? 0 : softmax.total[j] * shrink);
    JITKV_UNROLL
    for (int way = 0; way < kWays && kWays > 1; ++way) {
      const auto other = memory.softmax[role.peer(way)][row];
      total += other.total * fast_exp2(other.base - base);
    }
    const float factor = total == 0 ? 0 : shrink * fast_reciprocal(total) * value_scale;
    float* const result = &memory.waves[role.wave].result[row][0].x;
    JITKV_UNROLL
    for (int k = 0; k < kLaneDims; ++k) {
      if (kSliceValues % kWaveSize && tiles.dim(k) >= kSliceValues) continue;
      result[tiles.dim(k)] = softmax.sums[j][k] * factor;
    }
    if (speaks_for_row && role.way == 0 && role.slice == 0) {
      const float lse = base + (fast_log2(total) - Softmax::kLift);
      if (piece.is_whole) store_lse(p, piece.pass.first_row + query, head, lse);
      else partial.lse[line(row)] = lse;
    }
  }
  sync_ways();

  const uint32_t quads = (kPassQueries == 1 ? 1 : piece.pass.count) * kUnitHeads * kSliceQuads;
#pragma unroll 4
  for (uint32_t i = role.way * kWaveSize + role.lane; i < quads; i += kWays * kWaveSize) {
    const uint32_t row = i / kSliceQuads, quad = i % kSliceQuads,
                   column = role.slice * kSliceQuads + quad;
    if (kGroupHeads % kUnitHeads && !role.unit.has(row, piece.pass)) continue;
    Quad sum = memory.waves[role.peer(0)].result[row][quad];
    JITKV_UNROLL
    for (int way = 1; way < kWays; ++way)
      sum = sum + memory.waves[role.peer(way)].result[row][quad];
    if (piece.is_whole)
      store_output(p, piece.pass.first_row + query_of(row), role.unit.head(row), 4 * column, sum);
    else partial.quads[line(row) * kRowQuads + column] = sum;
  }
  sync_ways();
}

JITKV_RESIDENT_KERNEL(kThreads)
void attend_chunks(JITKV_IN_PLACE Params p, FaultSink sink, BlockResults* results, Cut cut) {
  BlockMemory& memory = block_memory<BlockMemory>();
  const Role role;
  wait_for_previous_kernel(results, p);
  release_next_kernel();
  const float key_scale = head_scale(p.key, role), value_scale = head_scale(p.value, role);
  BlockResults& own = results[blockIdx.x];
  uint32_t tiles_done = 0;

  const Chunk chunk = find_chunk(p, role, sink, cut, memory.scan);
  for_each_piece(p, cut, chunk, own.handover, [&](const Piece& piece, auto hand_over) {
    TileCursor cursor(p, role, sink, piece);
    Tiles tiles(p, role, piece.pass, memory.waves[role.wave].tiles, memory.common);
#pragma unroll 1
    for (int step = 0; step < Tiles::kLookahead; ++step) tiles.fetch(cursor, step);
    tiles.prepare_query();
    hand_over();
    Softmax softmax;
#pragma unroll 1
    for (int step = 0; step < cursor.count(); ++step) {
      tiles.fetch(cursor, step + Tiles::kLookahead);
      const uint32_t mask = tiles.await();
      Scores scores;
      tiles.multiply_keys(scores);
      if (kSlices > 1) add_slices(role, memory, tiles_done++ % 2, scores);
      to_masked_logits(p, tiles, piece.pass, cursor.first_token(step), mask, key_scale, scores);
      softmax.add(tiles, scores);
    }
    finish_piece(p, role, piece, tiles, softmax, value_scale, memory,
                 piece.from ? own.continued : own.begun);
  });
  if (Params::is_ragged) clear_unowned_rows(p);
}

inline Status run(const Params& p, Context& context) {
  return launch_and_merge<BlockMemory>(context, attend_chunks, p);
}

}  // namespace jitkv

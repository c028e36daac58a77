// decode_mla with many query heads on SM90, where the products cost more than the loads. A block
// takes 64 rows and 64 keys a step. Its first warpgroup finds the weights while the second fetches
// the next step; then each adds up half of the values' dims.
#pragma once
#include "attention/merge.h"
#include "attention/pages.h"
#include "common/scaling.h"
#include "platform/warpgroup.h"

namespace jitkv {

static_assert(kRows == 64 && kWays == 4 && kSlices == 2 && kUnits == 1 && kSliceValues == 256);
constexpr Format kFormat = Query::format;
constexpr int kRowBlocks = (Key::width + Tail::width) / 64, kStepTokens = kWays * kTileTokens;

struct BlockMemory {
  SwizzledBlock query[kRowBlocks], keys[2][kRowBlocks];
  // From each thread of the first warpgroup to its twin in the second.
  uint4 weights[kWays][kGroupThreads];
  float2 factors[kGroupThreads];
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

// The first warpgroup's running softmax.
struct Weigher {
  static constexpr float kSlack = 4.f;  // how far a logit may pass the base before the base follows
  float key_scale, base[2] = {kLowestScore, kLowestScore}, total[2] = {};

  // Makes a step's weights, and the factors by which the sums so far must shrink.
  JITKV_DEVICE void weigh(const Params& p, const Role& role, const Piece& piece, int step,
                          BlockMemory& memory, uint4 (&weights)[kWays], float (&factors)[2]) {
    float logits[32];
    run_products(logits, [&] {
      JITKV_UNROLL
      for (int k = 0; k < 4 * kRowBlocks; ++k) {
        const uint32_t offset = k / 4 * sizeof(SwizzledBlock) + k % 4 * 32;
        multiply_transposed<kFormat>(logits, describe(memory.query, offset),
                                     describe(memory.keys[step % 2], offset), k);
      }
    });
    JITKV_UNROLL
    for (float& logit : logits) logit *= key_scale * p.softmax_scale * kLog2E;
    hide_unseen(role, piece, step, *reinterpret_cast<uint64_t*>(memory.masks[step % 2]), logits);

    float peaks[2] = {kLowestScore, kLowestScore};
    JITKV_UNROLL
    for (int i = 0; i < 32; ++i) peaks[half_of(i)] = fmaxf(peaks[half_of(i)], logits[i]);
    JITKV_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float peak = max_over_lanes<4>(peaks[half]), before = base[half];
      if (peak > before + kSlack) base[half] = peak;
      factors[half] = fast_exp2(before - base[half]);
      total[half] *= factors[half];
    }
    uint32_t pairs[16];
    JITKV_UNROLL
    for (int i = 0; i < 32; i += 2) {
      float low = fast_exp2(logits[i] - base[half_of(i)]),
            high = fast_exp2(logits[i + 1] - base[half_of(i)]);
      pairs[i / 2] = Hardware<kFormat>::encode(low, high);
      Hardware<kFormat>::decode(pairs[i / 2], low, high);
      total[half_of(i)] += low + high;
    }
    JITKV_UNROLL
    for (int k = 0; k < kWays; ++k)
      weights[k] = {pairs[4 * k], pairs[4 * k + 1], pairs[4 * k + 2], pairs[4 * k + 3]};
  }

  // Stores the log-sum-exp, and makes the factors that normalise the sums.
  JITKV_DEVICE void finish(const Params& p, const Role& role, const Piece& piece, Partial& partial,
                           float (&factors)[2]) {
    JITKV_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(role, half);
      const float sum = sum_over_lanes<4>(total[half]), lse = base[half] + fast_log2(sum);
      factors[half] = sum == 0 ? 0 : fast_reciprocal(sum) * key_scale;
      if (role.lane % 4 || !role.unit.has(row, piece.pass)) continue;
      if (piece.is_whole)
        store_lse(p, piece.pass.first_row + query_of(row), role.unit.head(row), lse);
      else partial.lse[row] = lse;
    }
  }

 private:
  static JITKV_DEVICE void hide_unseen(const Role& role, const Piece& piece, int step,
                                       uint64_t mask, float (&logits)[32]) {
    const int first_token = piece.from * kTileTokens + step * kStepTokens;
    if (mask == ~uint64_t(0) && first_token + kStepTokens - 1 <= piece.pass.position(0)) return;
    JITKV_UNROLL
    for (int i = 0; i < 32; ++i) {
      const int token = i / 4 * 8 + role.lane % 4 * 2 + i % 2;
      const int position = piece.pass.position(query_of(lane_row(role, half_of(i))));
      if (!(mask >> token & 1) || first_token + token > position)
        logits[i] = -bits_float(kInfinityBits);
    }
  }
};

JITKV_DEVICE void store_sums(const Params& p, const Role& role, const Piece& piece,
                             const float (&sums)[128], Partial& partial) {
  // Neighbouring lanes trade pairs, so that each has four adjacent dims of one row.
  const bool is_odd = role.lane % 2;
  const int row = lane_row(role, is_odd);
  const int first = role.slice * kSliceQuads + role.lane / 2 % 2;
  const auto for_each_quad = [&](auto store) {
    JITKV_UNROLL
    for (int i = 0; i < 128; i += 4) {
      const float x = shuffle_xor(is_odd ? sums[i] : sums[i + 2], 1),
                  y = shuffle_xor(is_odd ? sums[i + 1] : sums[i + 3], 1);
      const Quad quad =
          is_odd ? Quad{x, y, sums[i + 2], sums[i + 3]} : Quad{sums[i], sums[i + 1], x, y};
      if (role.unit.has(row, piece.pass)) store(i / 2, quad);
    }
  };
  if (piece.is_whole) {
    char* const start =
        row_address(p.out, piece.pass.first_row + query_of(row), role.unit.head(row), 4 * first);
    for_each_quad(
        [&](int column, Quad quad) { store_quad(p, start + 4 * column * p.out.dim_stride, quad); });
  } else {
    Quad* const start = partial.quads + row * kRowQuads + first;
    for_each_quad([&](int column, Quad quad) { start[column] = quad; });
  }
}

JITKV_RESIDENT_KERNEL(kThreads)
void attend_chunks(Params p, FaultSink sink, BlockResults* results, Cut cut) {
  BlockMemory& memory = block_memory<BlockMemory>();
  Role role;
  role.slice = role.wave / kWays,
  role.way = role.wave % kWays;  // a warpgroup's waves are consecutive
  const bool fetches = role.slice;
  const uint32_t twin = threadIdx.x % kGroupThreads;
  wait_for_previous_kernel();
  release_next_kernel();
  const float scale = head_scale(p.key, role);
  BlockResults& own = results[blockIdx.x];

  const Chunk chunk = find_chunk(p, role, sink, cut, memory.scan);
  for_each_piece(p, cut, chunk, own.handover, [&](const Piece& piece, auto hand_over) {
    TileCursor cursor(p, role, sink, piece);
    const int steps = ceil_div(
        greater(lesser(piece.to * kTileTokens, piece.pass.length) - piece.from * kTileTokens, 0),
        kStepTokens);
    if (fetches && steps) {
      copy_rows<kRowBlocks>(role, memory.query, [&](uint32_t i, bool& exists) {
        const int row = role.way * 16 + i;
        exists = role.unit.has(row, piece.pass);
        return row_address(p.query, piece.pass.first_row + query_of(row), role.unit.head(row));
      });
      fetch_keys(p, role, cursor, 0, memory);
    }
    hand_over();
    Weigher weigher{scale};
    float sums[128] = {}, factors[2];
    const auto share_and_apply_factors = [&] {
      if (!fetches) memory.factors[twin] = {factors[0], factors[1]};
      __syncthreads();
      if (fetches) factors[0] = memory.factors[twin].x, factors[1] = memory.factors[twin].y;
      if (!ballot(factors[0] != 1 || factors[1] != 1)) return;
      JITKV_UNROLL
      for (int i = 0; i < 128; ++i) sums[i] *= factors[half_of(i)];
    };

#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (fetches) await_copies<0>(), publish_to_products();
      __syncthreads();  // this step's keys are in, and the last step's are done with
      uint4 weights[kWays];
      if (!fetches) {
        weigher.weigh(p, role, piece, step, memory, weights, factors);
        JITKV_UNROLL
        for (int k = 0; k < kWays; ++k) memory.weights[k][twin] = weights[k];
      } else if (step + 1 < steps) {
        fetch_keys(p, role, cursor, step + 1, memory);
      }
      share_and_apply_factors();
      JITKV_UNROLL
      for (int k = 0; k < kWays; ++k) weights[k] = memory.weights[k][twin];
      run_products(sums, [&] {
        const SwizzledBlock* const values =
            memory.keys[step % 2] + role.slice * (kSliceValues / 64);
        JITKV_UNROLL
        for (int k = 0; k < kWays; ++k)
          multiply_add<kFormat>(sums, weights[k], describe(values, k * kTileTokens * 128));
      });
    }

    Partial& partial = piece.from ? own.continued : own.begun;
    if (!fetches) weigher.finish(p, role, piece, partial, factors);
    __syncthreads();
    share_and_apply_factors();
    store_sums(p, role, piece, sums, partial);
  });
  if (Params::is_ragged) clear_unowned_rows(p);
}

inline Status run(const Params& p, Context& context) {
  return launch_and_merge<BlockMemory>(context, attend_chunks, p);
}

}  // namespace jitkv

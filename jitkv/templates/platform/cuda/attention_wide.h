// decode_mla with many query heads on SM90, where the products cost more than the loads. A block
// takes 64 rows and 64 keys a step. Its first warpgroup finds the weights while the second fetches
// the next step; then each adds up half of the values' dims, at its own pace.
#pragma once
#include "attention/merge.h"
#include "platform/wide_memory.h"

namespace jitkv {

// What the warpgroups tell each other. There is one kKeysRead for each set of keys, as the first
// warpgroup may send the next before the second has taken the last.
enum Signal { kKeysIn = 1, kWeightsIn, kKeysRead };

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
    }, [] {});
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

JITKV_DEVICE void rescale(float (&sums)[128], const float (&factors)[2]) {
  if (!ballot(factors[0] != 1 || factors[1] != 1)) return;
  JITKV_UNROLL
  for (int i = 0; i < 128; ++i) sums[i] *= factors[half_of(i)];
}

template <class Meanwhile>
JITKV_DEVICE void add_values(const Role& role, const SwizzledBlock* keys,
                             const uint4 (&weights)[kWays], float (&sums)[128],
                             Meanwhile meanwhile) {
  const SwizzledBlock* const values = keys + role.slice * (kSliceValues / 64);
  const auto issue = [&] {
    JITKV_UNROLL
    for (int k = 0; k < kWays; ++k)
      multiply_add<kFormat>(sums, weights[k], describe(values, k * kTileTokens * 128));
  };
  run_products(sums, issue, meanwhile);
}

// The first warpgroup's part of a piece.
JITKV_DEVICE void weigh_and_add(const Params& p, const Role& role, const Piece& piece, int steps,
                                Weigher& weigher, BlockMemory& memory, float (&sums)[128]) {
  const uint32_t twin = threadIdx.x % kGroupThreads;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    uint4 weights[kWays];
    float factors[2];
    await_signal(kKeysIn);
    weigher.weigh(p, role, piece, step, memory, weights, factors);
    JITKV_UNROLL
    for (int k = 0; k < kWays; ++k) memory.weights[k][twin] = weights[k];
    memory.factors[twin] = {factors[0], factors[1]};
    signal(kWeightsIn);
    rescale(sums, factors);
    add_values(role, memory.keys[step % 2], weights, sums, [] {});
    if (step + 2 < steps) signal(kKeysRead + step % 2);
  }
}

// The second warpgroup's part, with the query and the first step's keys on their way.
JITKV_DEVICE void fetch_and_add(const Params& p, const Role& role, TileCursor& cursor, int steps,
                                BlockMemory& memory, float (&sums)[128]) {
  const uint32_t twin = threadIdx.x % kGroupThreads;
  const auto pass_keys_on = [] { await_copies<0>(), publish_to_products(), signal(kKeysIn); };
  if (steps) pass_keys_on();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const bool has_next = step + 1 < steps;
    if (has_next) {
      if (step) await_signal(kKeysRead + (step - 1) % 2);
      fetch_keys(p, role, cursor, step + 1, memory);
    }
    await_signal(kWeightsIn);
    uint4 weights[kWays];
    JITKV_UNROLL
    for (int k = 0; k < kWays; ++k) weights[k] = memory.weights[k][twin];
    rescale(sums, {memory.factors[twin].x, memory.factors[twin].y});
    add_values(role, memory.keys[step % 2], weights, sums, [&] {
      if (has_next) pass_keys_on();
    });
  }
}

JITKV_RESIDENT_KERNEL(kThreads)
void attend_chunks(JITKV_IN_PLACE Params p, FaultSink sink, BlockResults* results, Cut cut) {
  BlockMemory& memory = block_memory<BlockMemory>();
  Role role;
  role.slice = role.wave / kWays,
  role.way = role.wave % kWays;  // a warpgroup's waves are consecutive
  const bool fetches = role.slice;
  const uint32_t twin = threadIdx.x % kGroupThreads;
  wait_for_previous_kernel(results, p);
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
    if (fetches) fetch_and_add(p, role, cursor, steps, memory, sums);
    else weigh_and_add(p, role, piece, steps, weigher, memory, sums);

    Partial& partial = piece.from ? own.continued : own.begun;
    if (!fetches) {
      weigher.finish(p, role, piece, partial, factors);
      memory.normalisers[twin] = {factors[0], factors[1]};
    }
    __syncthreads();  // the results take the keys' place
    factors[0] = memory.normalisers[twin].x, factors[1] = memory.normalisers[twin].y;
    if (!piece.is_whole) store_scales(role, piece, sums, factors, partial);
    rescale(sums, factors);
    store_sums(p, role, piece, sums, memory, partial);
    __syncthreads();  // and the next piece's keys take theirs
  });
  if (Params::is_ragged) clear_unowned_rows(p);
}

inline Status run(const Params& p, Context& context) {
  return launch_and_merge<BlockMemory>(context, attend_chunks, p);
}

}  // namespace jitkv

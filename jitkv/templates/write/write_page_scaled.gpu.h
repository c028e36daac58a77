// write_quantized with a scale per page. A run is the new tokens of one page. A warp takes one head
// of K or V, and writes the runs that begin in its `chunk` tokens.
#pragma once
#include "write/page_scale.h"
#include "common/kv_operand.gpu.h"

namespace jitkv {

constexpr int kBlockThreads = 128;
template <class Params>
constexpr int kOperands = 1 + decltype(Params::value)::present;
constexpr int kLoadsInFlight = 256 / kWarpSize;  // holds 16 tokens of 128 in registers

// The page that a token goes to, or -1.
JITKV_DEVICE int64_t page_of_token(const auto& p, int64_t token) {
  if (!in_range(token, p.tokens)) return -1;
  const int64_t slot = load_index(p.slots, token);
  return is_writable(p.slots, slot) ? place_of(slot, p.page_size).page : -1;
}

template <class Params>
JITKV_DEVICE uint32_t run_length(const Params& p, int64_t begin, int64_t page, int lane) {
  for (uint32_t length = 0; length < p.page_size; length += kWarpSize) {
    const uint64_t others = ballot(page_of_token(p, begin + length + lane) != page);
    if (others) return lesser(length + lowest_lane(others), p.page_size);
  }
  return p.page_size;
}

// The vectors of `tokens` rows, numbered so that neighbours lie side by side in the cache: along
// the row, or across a group of up to 16 tokens. The last group may have places with no token.
template <class Params, class Operand>
struct Vectors {
  uint32_t tokens, per_row, group_bits;
  JITKV_DEVICE Vectors(const Operand& kv, uint32_t tokens)
      : tokens(tokens), per_row(kv.head_dim / Operand::vector),
        group_bits(Params::tokens_are_inner * ((tokens > 1) + (tokens > 2) + (tokens > 4) + (tokens > 8))) {}
  JITKV_DEVICE uint32_t count() const { return ((tokens + group_mask()) & ~group_mask()) * per_row; }
  JITKV_DEVICE bool exists(uint32_t i) const { return token(i) < tokens; }
  JITKV_DEVICE uint32_t token(uint32_t i) const {
    return (i >> group_bits) / per_row << group_bits | (i & group_mask());
  }
  JITKV_DEVICE uint32_t dim(uint32_t i) const { return (i >> group_bits) % per_row * Operand::vector; }
  JITKV_DEVICE uint32_t group_mask() const { return (1 << group_bits) - 1; }
};

template <class Params, class Operand>
JITKV_DEVICE void requantize(const Operand& kv, Place end, uint32_t head, int lane, float old_scale, float scale) {
  constexpr Format kFormat = decltype(Operand::cache)::format;
  const Vectors<Params, Operand> earlier(kv, end.token);
  for (uint32_t i = lane; i < earlier.count(); i += kWarpSize) {
    if (!earlier.exists(i)) continue;
    const Place place{end.page, earlier.token(i)};
    const auto old = to_floats(load_cached<Operand::vector>(kv.cache, place, head, earlier.dim(i)));
    store_cached(kv.cache, place, head, earlier.dim(i),
                 to_pack<kFormat>(divide(multiply(old, old_scale), Divisor(scale))));
  }
}

template <class Params, class Operand>
JITKV_DEVICE void write_run(const Params& p, const Operand& kv, int64_t begin, uint32_t length, uint32_t head,
                            int lane) {
  constexpr uint32_t kBatch = kLoadsInFlight * kWarpSize;
  const Vectors<Params, Operand> fresh(kv, length);
  const Place first = place_of(load_index(p.slots, begin), p.page_size);
  const float old_scale = at<float>(scale_address(kv.scale, first, head));
  RowPack<Operand> packs[kLoadsInFlight];
  auto load_batch = [&](uint32_t base) {
    JITKV_UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const uint32_t i = base + k * kWarpSize + lane;
      const int64_t token = begin + fresh.token(i);
      packs[k] = {};
      if (fresh.exists(i)) {
        packs[k] = load_row<Operand::vector>(rows_holding(kv, token), token, head, fresh.dim(i));
      }
    }
  };

  // 1. The largest new value.
  const uint32_t last_base = (fresh.count() - 1) / kBatch * kBatch;
  float amax = 0;
  for (uint32_t base = 0; base <= last_base; base += kBatch) {
    load_batch(base);
    JITKV_UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) amax = finite_max(amax, to_floats(packs[k]));
  }
  const float needed = computed_scale(max_over_lanes<kWarpSize>(amax), BoundedDivisor(kv.scale_max));

  // 2. The scale, and the page's earlier tokens if it rose.
  const bool replaces = replaces_scale(first, old_scale, needed);
  sync_warp();  // every lane has read the old scale
  if (replaces) {
    if (lane == 0) at<float>(scale_address(kv.scale, first, head)) = needed;
    requantize<Params>(kv, first, head, lane, old_scale, needed);
  }
  const BoundedDivisor scale(replaces ? needed : old_scale);

  // 3. The new tokens, backwards: the last batch is still in registers.
  for (uint32_t base = last_base;; load_batch(base -= kBatch)) {
    JITKV_UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const uint32_t i = base + k * kWarpSize + lane;
      if (!fresh.exists(i)) continue;
      const uint32_t offset = load_index(p.slots, begin + fresh.token(i)) - first.page * p.page_size;
      store_cached(kv.cache, {first.page, offset}, head, fresh.dim(i), to_cache<Operand>(packs[k], scale));
    }
    if (base == 0) break;
  }
}

template <class Params>
JITKV_KERNEL(kBlockThreads)
void write_page_scaled_kernel(Params p, FaultSink errors, int64_t first_chunk) {
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t warp = (blockIdx.x * kBlockThreads + threadIdx.x) / kWarpSize;
  const uint32_t heads = p.heads, task = warp % (kOperands<Params> * heads);
  const int64_t first_token = (first_chunk + warp / (kOperands<Params> * heads)) * p.chunk;

  // In a prefill the rows can be on their way while the runs are found.
  if (p.chunk > 1 && lane / 2 < p.chunk && first_token + lane / 2 < p.tokens) {
    const auto prefetch_half = [&](const auto& kv, uint32_t head) {
      const int64_t token = first_token + lane / 2;
      prefetch(row_address(rows_holding(kv, token), token, head, lane % 2 * (kv.head_dim / 2)));
    };
    if (task < heads) prefetch_half(p.key, task);
    else if constexpr (kOperands<Params> == 2) prefetch_half(p.value, task - heads);
  }
  // It rewrites old tokens, which the next kernel may read early, so it never releases that one.
  wait_for_previous_kernel();
  const int64_t token = lane < p.chunk ? first_token + lane : -1;
  const int64_t page = page_of_token(p, token);
  const int64_t previous = page_of_token(p, token - 1);
  for (uint64_t starts = ballot(page >= 0 && page != previous); starts; starts &= starts - 1) {
    const int starter = lowest_lane(starts);
    const int64_t begin = first_token + starter;
    const uint32_t length = run_length(p, begin, shuffle(page, starter), lane);
    if (task < heads) write_run(p, p.key, begin, length, task, lane);
    else if constexpr (kOperands<Params> == 2) write_run(p, p.value, begin, length, task - heads, lane);
  }
  if (task == 0 && in_range(token, p.tokens)) report_if_past_end(p.slots, load_index(p.slots, token), errors);
}

template <class Params>
Status run_write_page_scaled(const Params& p, Context& context) {
  return launch_over_tokens(context, write_page_scaled_kernel<Params>, p, ceil_div(p.tokens, p.chunk),
                            kOperands<Params> * p.heads * kWarpSize, kBlockThreads);
}

}  // namespace jitkv

// write_quantized with a scale per page. A run is the new tokens of one page. A wave takes one head
// of K or V, and writes the runs that begin in its `chunk` tokens.
#include "common/page_scale.h"
#include "common/side.gpu.h"

namespace jitkv {

JITKV_PARAMS;

constexpr int kBlockThreads = 128;
constexpr int kSides = 1 + Params::ValueParams::present;
constexpr int kLoadsInFlight = 256 / kWaveSize;  // holds 16 tokens of 128 in registers

// The page that a token goes to, or -1.
JITKV_DEVICE int64_t page_of_token(const Params& p, int64_t token) {
  if (!in_range(token, p.tokens)) return -1;
  const int64_t slot = load_index(p.slots, token);
  return is_writable(p.slots, slot) ? place_of(slot, p.page_size).page : -1;
}

JITKV_DEVICE uint32_t run_length(const Params& p, int64_t begin, int64_t page, int lane) {
  for (uint32_t length = 0; length < p.page_size; length += kWaveSize) {
    const uint64_t others = ballot(page_of_token(p, begin + length + lane) != page);
    if (others) return lesser(length + lowest_lane(others), p.page_size);
  }
  return p.page_size;
}

// The vectors of `tokens` rows, numbered so that neighbours lie side by side in the cache: along
// the row, or across a group of up to 16 tokens. The last group may have places with no token.
template <class Side>
struct Vectors {
  uint32_t tokens, per_row, group_bits;
  JITKV_DEVICE Vectors(const Side& side, uint32_t tokens)
      : tokens(tokens),
        per_row(side.width / Side::vector),
        group_bits(Params::tokens_are_inner *
                   ((tokens > 1) + (tokens > 2) + (tokens > 4) + (tokens > 8))) {}
  JITKV_DEVICE uint32_t count() const { return ((tokens + group_mask()) & ~group_mask()) * per_row; }
  JITKV_DEVICE bool exists(uint32_t i) const { return token(i) < tokens; }
  JITKV_DEVICE uint32_t token(uint32_t i) const {
    return (i >> group_bits) / per_row << group_bits | (i & group_mask());
  }
  JITKV_DEVICE uint32_t dim(uint32_t i) const { return (i >> group_bits) % per_row * Side::vector; }
  JITKV_DEVICE uint32_t group_mask() const { return (1 << group_bits) - 1; }
};

template <class Side>
JITKV_DEVICE void requantize(const Side& side, Place end, uint32_t head, int lane, float old_scale,
                             float scale) {
  constexpr Format kFormat = decltype(Side::cache)::format;
  const Vectors<Side> earlier(side, end.token);
  for (uint32_t i = lane; i < earlier.count(); i += kWaveSize) {
    if (!earlier.exists(i)) continue;
    const Place place{end.page, earlier.token(i)};
    const auto old = to_floats(load_cached<Side::vector>(side.cache, place, head, earlier.dim(i)));
    store_cached(side.cache, place, head, earlier.dim(i),
                 to_pack<kFormat>(divide(multiply(old, old_scale), Divisor(scale))));
  }
}

template <class Side>
JITKV_DEVICE void write_run(const Params& p, const Side& side, int64_t begin, uint32_t length,
                            uint32_t head, int lane) {
  constexpr uint32_t kBatch = kLoadsInFlight * kWaveSize;
  const Vectors<Side> fresh(side, length);
  const Place first = place_of(load_index(p.slots, begin), p.page_size);
  const float old_scale = at<float>(scale_address(side.scale, first, head));
  RowPack<Side> packs[kLoadsInFlight];
  auto load_batch = [&](uint32_t base) {
    JITKV_UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const uint32_t i = base + k * kWaveSize + lane;
      const int64_t token = begin + fresh.token(i);
      packs[k] = {};
      if (fresh.exists(i)) {
        packs[k] = load_row<Side::vector>(rows_holding(side, token), token, head, fresh.dim(i));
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
  const float needed = computed_scale(max_over_lanes<kWaveSize>(amax), BoundedDivisor(side.scale_max));

  // 2. The scale, and the page's earlier tokens if it rose.
  const bool replaces = replaces_scale(first, old_scale, needed);
  sync_wave();  // every lane has read the old scale
  if (replaces) {
    if (lane == 0) at<float>(scale_address(side.scale, first, head)) = needed;
    requantize(side, first, head, lane, old_scale, needed);
  }
  const BoundedDivisor scale(replaces ? needed : old_scale);

  // 3. The new tokens, backwards: the last batch is still in registers.
  for (uint32_t base = last_base;; load_batch(base -= kBatch)) {
    JITKV_UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const uint32_t i = base + k * kWaveSize + lane;
      if (!fresh.exists(i)) continue;
      const uint32_t offset = load_index(p.slots, begin + fresh.token(i)) - first.page * p.page_size;
      store_cached(side.cache, {first.page, offset}, head, fresh.dim(i), to_cache<Side>(packs[k], scale));
    }
    if (base == 0) break;
  }
}

JITKV_KERNEL(kBlockThreads) void write_page_scaled_kernel(Params p, FaultSink sink, int64_t first_chunk) {
  const int lane = threadIdx.x % kWaveSize;
  const uint32_t wave = (blockIdx.x * kBlockThreads + threadIdx.x) / kWaveSize;
  const uint32_t heads = p.heads, task = wave % (kSides * heads);
  const int64_t first_token = (first_chunk + wave / (kSides * heads)) * p.chunk;

  // In a prefill the rows can be on their way while the runs are found.
  if (p.chunk > 1 && lane / 2 < p.chunk && first_token + lane / 2 < p.tokens) {
    const auto prefetch_half = [&](const auto& side, uint32_t head) {
      const int64_t token = first_token + lane / 2;
      prefetch(row_address(rows_holding(side, token), token, head, lane % 2 * (side.width / 2)));
    };
    if (task < heads) prefetch_half(p.key, task);
    else if constexpr (kSides == 2) prefetch_half(p.value, task - heads);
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
    else if constexpr (kSides == 2) write_run(p, p.value, begin, length, task - heads, lane);
  }
  if (task == 0 && in_range(token, p.tokens))
    report_if_past_end(p.slots, load_index(p.slots, token), sink);
}

inline Status run(const Params& p, Context& context) {
  return launch_over_tokens(context, write_page_scaled_kernel, p, ceil_div(p.tokens, p.chunk),
                            kSides * p.heads * kWaveSize, kBlockThreads);
}

}  // namespace jitkv

// write, and write_quantized with scales per token. A thread moves a part of K and of V.
#pragma once
#include "write/operand_writer.gpu.h"

namespace jitkv {

// Where a warp spans many rows, each row's prefetch is a request of its own: one a line is enough.
constexpr int kLineLanes = 8;
// Shorter writes are decoding, or bound by latency: they would only pay for the later loads.
constexpr int kRealignedTokens = 512, kRealignedThreads = 1 << 17;

template <class Params>
using KeyWriter = WriterOf<Params, decltype(Params::key)>;
template <class Params>
using ValueWriter = WriterOf<Params, decltype(Params::value)>;

// Threads without a token of their own read another's, so that whole warps reach the shuffles.
template <class Params>
JITKV_DEVICE void write_token(const Params& p, FaultSink errors, RowThread me, uint32_t token, bool is_own) {
  // 1. Issue every load before the slot is known.
  KeyWriter<Params> key;
  ValueWriter<Params> value;
  const int64_t slot = load_index(p.slots, token);
  key.load(p, p.key, me, token);
  value.load(p, p.value, me, token);
  issue_loads();
  if (p.releases_early) release_next_kernel();  // again, only because no load sinks past it to behind the slot's test

  // 2. Scales.
  key.prepare_scale(p, p.key, me, slot);
  value.prepare_scale(p, p.value, me, slot);
  key.compute_scale(p.key);
  value.compute_scale(p.value);

  // 3. Convert and store.
  const bool is_written = is_own & is_writable(p.slots, slot);
  if (p.key.transposes || p.value.transposes || is_written) {
    key.store(p, p.key, me, slot, is_written);
    value.store(p, p.value, me, slot, is_written);
  }
  if (me.head + me.lane == 0) report_if_past_end(p.slots, slot, errors);
}

// The first blocks may start while the previous kernel still runs, and spend the wait on their
// addresses and on cold inputs.
template <class Params>
JITKV_DEVICE void wait_for_inputs(const Params& p, RowThread me, uint32_t token) {
  char* const inputs[] = {p.slots.address + token * p.slots.stride, KeyWriter<Params>::source(p, p.key, me, token),
                          ValueWriter<Params>::source(p, p.value, me, token)};
  const bool is_early = blockIdx.x < kEarlyBlocks || gridDim.x <= 2 * kEarlyBlocks;
  if (is_early && (Params::token_lanes == 1 || me.lane % kLineLanes == 0)) {
    for (char* input : inputs) prefetch(input);
  }
  // load_index also needs the slot's end.
  wait_for_previous_kernel(uintptr_t(inputs[0] + p.slots.bytes) | uintptr_t(inputs[0]) | uintptr_t(inputs[1]) |
                           uintptr_t(inputs[2]));
  if (p.releases_early) release_next_kernel();
}

template <class Params>
JITKV_KERNEL(kBlockThreads)
void write_kernel(Params p, FaultSink errors) {
  const RowThread me = row_thread(p, 0);
  const uint32_t token = lesser<uint32_t>(me.token, p.tokens - 1);
  wait_for_inputs(p, me, token);
  write_token(p, errors, me, token, me.token == token);
}

// Moves a group's first row back to where its page would begin, if its slots run on.
template <class Params>
JITKV_DEVICE uint32_t group_start(const Params& p, uint32_t row) {
  const int64_t slot = greater<int64_t>(load_index(p.slots, lesser(row, p.tokens - 1)), 0);
  const uint32_t shift = place_of(slot, p.page_size).token % int(Params::token_lanes);
  return row < p.tokens ? row - lesser(shift, row) : p.tokens;
}

// For long writes where tokens lie innermost. A prefill starts at any row and offset, and a group
// of tokens that straddles two pages fills no sector. A block must lie within one group.
template <class Params>
JITKV_KERNEL(kBlockThreads)
void write_realigned_kernel(Params p, FaultSink errors) {
  constexpr int kTokenLanes = Params::token_lanes;
  const RowThread me = row_thread(p, 0);
  wait_for_inputs(p, me, lesser<uint32_t>(me.token, p.tokens - 1));
  const uint32_t member = me.token % kTokenLanes, row = me.token - member;
  const uint32_t begin = group_start(p, row), end = group_start(p, row + kTokenLanes);
#pragma unroll 1
  for (uint32_t first = begin; first < end; first += kTokenLanes) {
    if (first > begin) __syncthreads();  // the last round's maxima have been read
    write_token(p, errors, me, lesser(first + member, end - 1), first + member < end);
  }
}

template <class Params>
Status run_write(const Params& p, Context& context) {
  constexpr int kTokenLanes = Params::token_lanes;
  const int64_t threads_per_token = p.heads * p.lanes, threads = p.tokens * threads_per_token;
  // Narrow stores are bound by each multiprocessor, so they are spread as far as they go. Wide rows
  // do best in full blocks.
  const int smallest = kTokenLanes > 1 ? greater<int>(p.key.scale_lanes * kTokenLanes, kWarpSize)
                       : p.lanes < 64  ? 128
                                       : kBlockThreads;
  int block = spread_block(threads, kBlockThreads, smallest);
  auto* kernel = write_kernel<Params>;
  if constexpr (kTokenLanes > 1) {
    const int64_t group = threads_per_token * kTokenLanes, divisor = lesser(group & -group, block);
    if (p.tokens >= kRealignedTokens && threads >= kRealignedThreads && divisor >= smallest)
      kernel = write_realigned_kernel<Params>, block = divisor;
  }
  // Each part is a call of its own, so that the kernel counts tokens in 32 bits.
  return for_each_launch(p.tokens, threads_per_token, block, kTokenLanes,
                         [&](int64_t first, int64_t tokens, int64_t blocks) {
                           Params part = p;
                           part.tokens = tokens;
                           part.slots.address += first * p.slots.stride;
                           part.key.rows.address += first * p.key.rows.token_stride;
                           part.value.rows.address += first * p.value.rows.token_stride;
                           return launch(context, kernel, blocks, block, part, fault_sink(context));
                         });
}

}  // namespace jitkv

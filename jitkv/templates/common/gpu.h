// What GPU kernels of both vendors share.
#pragma once
#include "arch/launch.h"
#include "common/address.h"
#include "common/pack.h"

namespace jitkv {

inline FaultSink fault_sink(Context& context) { return context.fault_sink(allocate_fault_note); }

JITKV_DEVICE void report(FaultSink errors, Fault fault, int64_t value) {
  at<AlignedWords<4>>(reinterpret_cast<char*>(errors.note)) = {
      {uint32_t(value), uint32_t(value >> 32), uint32_t(errors.op), uint32_t(fault)}};
}

JITKV_DEVICE int64_t shuffle(int64_t x, int lane) {
  return int64_t(uint64_t(shuffle(uint32_t(x >> 32), lane)) << 32 | shuffle(uint32_t(x), lane));
}

// Over the kLanes lanes that lie kStride apart.
template <int kLanes, int kStride = 1>
JITKV_DEVICE float max_over_lanes(float x) {
  static_assert(kLanes * kStride <= kWarpSize, "the lanes must lie in one warp");
  JITKV_UNROLL
  for (int mask = kStride; mask < kLanes * kStride; mask *= 2) x = fmaxf(x, shuffle_xor(x, mask));
  return x;
}

template <int kLanes, int kStride = 1>
JITKV_DEVICE float sum_over_lanes(float x) {
  static_assert(kLanes * kStride <= kWarpSize, "the lanes must lie in one warp");
  JITKV_UNROLL
  for (int mask = kStride; mask < kLanes * kStride; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

// The sum over this lane and those below it.
template <class Integer>
JITKV_DEVICE Integer sum_through_lane(Integer x, uint32_t lane) {
  JITKV_UNROLL
  for (uint32_t step = 1; step < kWarpSize; step *= 2) {
    const Integer below = shuffle(x, (lane - step) % kWarpSize);
    if (lane >= step) x += below;
  }
  return x;
}

// Calls launch_part(first_token, tokens, blocks) for parts whose thread indices fit 32 bits, which
// is also some chips' limit on a grid. A part is whole groups of `group` tokens, and the last block
// is padded: the kernel must expect tokens past the end.
Status for_each_launch(int64_t tokens, int64_t threads_per_token, int block_threads, int64_t group, auto launch_part) {
  constexpr int64_t kPartThreads = int64_t(1) << 30;
  // A part ends on a block's edge, so that no padding thread reaches the next part's tokens.
  const int64_t unit = group * block_threads;
  const int64_t part = greater(kPartThreads / (threads_per_token * unit), 1) * unit;
  for (int64_t first = 0; first < tokens; first += part) {
    const int64_t count = lesser(part, tokens - first);
    const int64_t blocks = ceil_div(ceil_div(count, group) * group * threads_per_token, block_threads);
    JITKV_TRY(launch_part(first, count, blocks));
  }
  return Status::kOk;
}

// Launches kernel(params, errors, first_token) for each part.
template <class Params>
Status launch_over_tokens(Context& context, void (*kernel)(Params, FaultSink, int64_t), const Params& params,
                          int64_t tokens, int64_t threads_per_token, int block_threads, int64_t group = 1) {
  return for_each_launch(tokens, threads_per_token, block_threads, group, [&](int64_t first, int64_t, int64_t blocks) {
    return launch(context, kernel, blocks, block_threads, params, fault_sink(context), first);
  });
}

}  // namespace jitkv

// What GPU kernels of both vendors share.
#pragma once
#include "common/address.h"
#include "common/pack.h"

namespace jitkv {

inline FaultSink fault_sink(Context& context) { return context.fault_sink(allocate_fault_note); }

JITKV_DEVICE void report(FaultSink sink, Fault fault, int64_t value) {
  at<AlignedWords<4>>(reinterpret_cast<char*>(sink.note)) = {
      {uint32_t(value), uint32_t(value >> 32), uint32_t(sink.op), uint32_t(fault)}};
}

JITKV_DEVICE int64_t shuffle(int64_t x, int lane) {
  return int64_t(uint64_t(shuffle(uint32_t(x >> 32), lane)) << 32 | shuffle(uint32_t(x), lane));
}

// Over the kLanes lanes that lie kStride apart.
template <int kLanes, int kStride = 1>
JITKV_DEVICE float max_over_lanes(float x) {
  static_assert(kLanes * kStride <= kWaveSize);
  JITKV_UNROLL
  for (int mask = kStride; mask < kLanes * kStride; mask *= 2) x = fmaxf(x, shuffle_xor(x, mask));
  return x;
}

template <int kLanes>
JITKV_DEVICE float sum_over_lanes(float x) {
  static_assert(kLanes <= kWaveSize);
  JITKV_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

// Calls launch_piece(first_token, tokens, blocks) for pieces whose thread indices fit 32 bits, which
// is also some chips' limit on a grid. A piece is whole groups of `group` tokens, and the last block
// is padded: the kernel must expect tokens past the end.
template <class LaunchPiece>
Status for_each_launch(int64_t tokens, int64_t threads_per_token, int block_threads, int64_t group,
                       LaunchPiece launch_piece) {
  constexpr int64_t kPieceThreads = int64_t(1) << 30;
  // A piece ends on a block's edge, so that no padding thread reaches the next piece's tokens.
  const int64_t unit = group * block_threads;
  const int64_t piece = greater(kPieceThreads / (threads_per_token * unit), 1) * unit;
  for (int64_t first = 0; first < tokens; first += piece) {
    const int64_t count = lesser(piece, tokens - first);
    const int64_t blocks = ceil_div(ceil_div(count, group) * group * threads_per_token, block_threads);
    if (Status status = launch_piece(first, count, blocks); status != Status::kOk) return status;
  }
  return Status::kOk;
}

// Launches kernel(params, sink, first_token) for each piece.
template <class Params>
Status launch_over_tokens(Context& context, void (*kernel)(Params, FaultSink, int64_t),
                          const Params& params, int64_t tokens, int64_t threads_per_token,
                          int block_threads, int64_t group = 1) {
  return for_each_launch(tokens, threads_per_token, block_threads, group,
                         [&](int64_t first, int64_t, int64_t blocks) {
    return launch(context, kernel, blocks, block_threads, params, fault_sink(context), first);
  });
}

}  // namespace jitkv

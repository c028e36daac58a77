// write, and write_quantized with a scale per token. A thread moves `steps` vectors of K and of V.
#include "common/transpose.gpu.h"

namespace jitkv {

JITKV_PARAMS;

constexpr int kBlockThreads = 256, kEarlyBlocks = 256, kTokenLanes = Params::token_lanes;
// Where a wave spans many rows, each row's prefetch is a request of its own: one a line is enough.
constexpr int kLineLanes = 8;
// Shorter writes are decoding, or bound by latency: they would only pay for the later loads.
constexpr int kRealignedTokens = 512, kRealignedThreads = 1 << 17;

// Over the kLanes threads that share a row, kTokenLanes apart. They may lie in several waves.
template <class Side>
JITKV_DEVICE float max_over_row(float x) {
  constexpr int kSpan = Side::scale_lanes * kTokenLanes;
  x = max_over_lanes<lesser(kSpan, kWaveSize) / kTokenLanes, kTokenLanes>(x);
  if constexpr (kSpan > kWaveSize) {
    __shared__ float maxima[kBlockThreads];
    maxima[threadIdx.x] = x;
    __syncthreads();
    const int first = threadIdx.x / kSpan * kSpan + threadIdx.x % kWaveSize;
    JITKV_UNROLL
    for (int wave = 0; wave < kSpan; wave += kWaveSize) x = fmaxf(x, maxima[first + wave]);
  }
  return x;
}

template <class Side>
struct SideWriter {
  static constexpr int kVector = Side::vector, kSteps = Side::steps;
  RowPack<Side> packs[kSteps];
  float scale = 1.f;

  // Where the thread's first vector lies, or else the row's.
  static JITKV_DEVICE char* source(const Params& p, const Side& side, RowThread me, uint32_t token) {
    const uint32_t dim = me.dim(p, 0, kVector);
    return row_address(side.rows, token, me.head, dim < side.width ? dim : 0);
  }

  JITKV_DEVICE void load(const Params& p, const Side& side, RowThread me, uint32_t token) {
    if constexpr (Side::present) {
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        // A thread with no vector reads the row's first, which needs no branch and changes no maximum.
        const uint32_t dim = me.dim(p, step, kVector);
        packs[step] = load_row<kVector>(side.rows, token, me.head, dim < side.width ? dim : 0);
      }
      // A scale that does not depend on the slot need not wait for it.
      if (Side::scaling == Scaling::kGiven && side.scale.kind < kPageScale) {
        scale = load_scale(side.scale, Place{}, me.head);
      }
    }
  }

  // A scale inside the page fills only part of a sector, whose rest the cache must then fetch.
  static JITKV_DEVICE void prepare_scale(const Params& p, const Side& side, RowThread me,
                                         int64_t slot) {
    if constexpr (Side::present && Side::scaling == Scaling::kPerToken) {
      constexpr int kSectorBytes = 32;
      const bool is_alone = lesser(side.scale.head_stride, side.scale.token_stride) >= kSectorBytes;
      if (me.lane == 0 && is_alone && is_writable(p.slots, slot))
        prefetch(scale_address(side.scale, place_of(slot, p.page_size), me.head));
    }
  }

  JITKV_DEVICE void compute_scale(const Side& side) {
    if constexpr (Side::present && Side::scale_lanes > 0) {
      const BoundedDivisor scale_max(side.scale_max);
      float amax = 0;
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) amax = finite_max(amax, to_floats(packs[step]));
      amax = max_over_row<Side>(amax);
      scale = Side::scaling == Scaling::kPerTile ? tile_scale(amax, scale_max)
                                                 : computed_scale(amax, scale_max);
    }
  }

  JITKV_DEVICE void store(const Params& p, const Side& side, RowThread me, int64_t slot,
                          bool is_written) {
    if constexpr (Side::present) {
      const Place place = place_of(slot, p.page_size);
      if (is_written) exchange_scale(p, side, me, place);
      const int64_t shared_slot = is_written ? slot : -1;
      SlotPattern pattern{};
      if constexpr (Side::transposes) pattern = slot_pattern<kVector>(shared_slot);
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t dim = me.dim(p, step, kVector);
        const bool has_dim = dim < side.width;
        if constexpr (Side::transposes) {
          store_transposed(side.cache, pattern, shared_slot, p.page_size, me.head, dim, has_dim,
                           to_cache<Side>(packs[step], scale));
        } else if (is_written && has_dim) {
          store_cached(side.cache, place, me.head, dim, to_cache<Side>(packs[step], scale));
        }
      }
    }
  }

  // Stores a computed scale, or loads a given one that depends on the slot.
  JITKV_DEVICE void exchange_scale(const Params& p, const Side& side, RowThread me, Place place) {
    if constexpr (Side::scaling == Scaling::kPerToken) {
      if (me.lane == 0) at<float>(scale_address(side.scale, place, me.head)) = scale;
    } else if constexpr (Side::scaling == Scaling::kPerTile) {
      const uint32_t dim = me.dim(p, 0, kVector);
      if (dim % kTileWidth == 0) at<float>(tile_scale_address(side.cache, place, me.head, dim)) = scale;
    } else if constexpr (Side::scaling == Scaling::kGiven) {
      if (side.scale.kind >= kPageScale) scale = load_scale(side.scale, place, me.head);
    }
  }
};

using KeyWriter = SideWriter<Params::KeyParams>;
using ValueWriter = SideWriter<Params::ValueParams>;

// Threads without a token of their own read another's, so that whole waves reach the shuffles.
JITKV_DEVICE void write_token(const Params& p, FaultSink sink, RowThread me, uint32_t token,
                              bool is_own) {
  // 1. Issue every load before the slot is known.
  KeyWriter key;
  ValueWriter value;
  const int64_t slot = load_index(p.slots, token);
  key.load(p, p.key, me, token);
  value.load(p, p.value, me, token);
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
  if (me.head + me.lane == 0) report_if_past_end(p.slots, slot, sink);
}

// The first blocks may start while the previous kernel still runs, and spend the wait on their
// addresses and on cold inputs.
JITKV_DEVICE void await_inputs(const Params& p, RowThread me, uint32_t token) {
  char* const inputs[] = {p.slots.address + token * p.slots.stride,
                          KeyWriter::source(p, p.key, me, token),
                          ValueWriter::source(p, p.value, me, token)};
  const bool is_early = blockIdx.x < kEarlyBlocks || gridDim.x <= 2 * kEarlyBlocks;
  if (is_early && (kTokenLanes == 1 || me.lane % kLineLanes == 0)) {
    for (char* input : inputs) prefetch(input);
  }
  // load_index also needs the slot's end.
  wait_for_previous_kernel(uintptr_t(inputs[0] + p.slots.bytes) | uintptr_t(inputs[0]) |
                           uintptr_t(inputs[1]) | uintptr_t(inputs[2]));
  if (p.releases_early) release_next_kernel();
}

JITKV_KERNEL(kBlockThreads) void write_kernel(Params p, FaultSink sink) {
  const RowThread me = row_thread(p, 0);
  const uint32_t token = lesser<uint32_t>(me.token, p.tokens - 1);
  await_inputs(p, me, token);
  write_token(p, sink, me, token, me.token == token);
}

// Moves a group's first row back to where its page would begin, if its slots run on.
JITKV_DEVICE uint32_t group_start(const Params& p, uint32_t row) {
  const int64_t slot = greater<int64_t>(load_index(p.slots, lesser(row, p.tokens - 1)), 0);
  const uint32_t shift = place_of(slot, p.page_size).token % kTokenLanes;
  return row < p.tokens ? row - lesser(shift, row) : p.tokens;
}

// For long writes where tokens lie innermost. A prefill starts at any row and offset, and a group
// of tokens that straddles two pages fills no sector. A block must lie within one group.
template <class P>
JITKV_KERNEL(kBlockThreads) void write_realigned_kernel(P p, FaultSink sink) {
  const RowThread me = row_thread(p, 0);
  await_inputs(p, me, lesser<uint32_t>(me.token, p.tokens - 1));
  const uint32_t member = me.token % kTokenLanes, row = me.token - member;
  const uint32_t begin = group_start(p, row), end = group_start(p, row + kTokenLanes);
#pragma unroll 1
  for (uint32_t first = begin; first < end; first += kTokenLanes) {
    if (first > begin) __syncthreads();  // the last round's maxima have been read
    write_token(p, sink, me, lesser(first + member, end - 1), first + member < end);
  }
}

template <class P>
Status launch_writes(const P& p, Context& context) {
  const int64_t threads_per_token = p.heads * p.lanes, threads = p.tokens * threads_per_token;
  // Narrow stores are bound by each multiprocessor, so they are spread as far as they go. Wide rows
  // do best in full blocks.
  const int smallest = kTokenLanes > 1 ? greater<int>(p.key.scale_lanes * kTokenLanes, kWaveSize)
                       : p.lanes < 64  ? 128
                                       : kBlockThreads;
  int block = spread_block(threads, kBlockThreads, smallest);
  auto* kernel = write_kernel;
  if constexpr (P::token_lanes > 1) {
    const int64_t group = threads_per_token * kTokenLanes, divisor = lesser(group & -group, block);
    if (p.tokens >= kRealignedTokens && threads >= kRealignedThreads && divisor >= smallest)
      kernel = write_realigned_kernel<P>, block = divisor;
  }
  // Each piece is a call of its own, so that the kernel counts tokens in 32 bits.
  return for_each_launch(p.tokens, threads_per_token, block, kTokenLanes,
                         [&](int64_t first, int64_t tokens, int64_t blocks) {
    Params piece = p;
    piece.tokens = tokens;
    piece.slots.address += first * p.slots.stride;
    piece.key.rows.address += first * p.key.rows.token_stride;
    piece.value.rows.address += first * p.value.rows.token_stride;
    return launch(context, kernel, blocks, block, piece, fault_sink(context));
  });
}

inline Status run(const Params& p, Context& context) { return launch_writes(p, context); }

}  // namespace jitkv

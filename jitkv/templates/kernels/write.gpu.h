// write, and write_quantized with a scale per token. A thread moves `steps` vectors of K and of V.
#include "common/transpose.gpu.h"

namespace jitkv {

JITKV_PARAMS;

constexpr int kBlockThreads = 256, kEarlyBlocks = 256, kTokenLanes = Params::token_lanes;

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

JITKV_KERNEL(kBlockThreads) void write_kernel(Params p, FaultSink sink) {
  const RowThread me = row_thread(p, 0);
  // Threads past the end read the last token, so that whole waves reach the shuffles.
  const uint32_t token = lesser<uint32_t>(me.token, p.tokens - 1);
  SideWriter<Params::KeyParams> key;
  SideWriter<Params::ValueParams> value;

  // 1. Issue every load before the slot is known. The first blocks may start while the previous
  // kernel still runs, and spend the wait on their addresses and on cold inputs.
  char* const inputs[] = {p.slots.address + token * p.slots.stride, key.source(p, p.key, me, token),
                          value.source(p, p.value, me, token)};
  if (blockIdx.x < kEarlyBlocks) {
    for (char* input : inputs) prefetch(input);
  }
  wait_for_previous_kernel(uintptr_t(inputs[0]) | uintptr_t(inputs[1]) | uintptr_t(inputs[2]));
  release_next_kernel();
  const int64_t slot = load_index(p.slots, token);
  key.load(p, p.key, me, token);
  value.load(p, p.value, me, token);
  release_next_kernel();  // again, only because no load sinks past it to behind the slot's test

  // 2. Scales.
  key.compute_scale(p.key);
  value.compute_scale(p.value);

  // 3. Convert and store.
  const bool is_written = (me.token == token) & is_writable(p.slots, slot);
  if (p.key.transposes || p.value.transposes || is_written) {
    key.store(p, p.key, me, slot, is_written);
    value.store(p, p.value, me, slot, is_written);
  }
  if (me.head + me.lane == 0) report_if_past_end(p.slots, slot, sink);
}

inline Status run(const Params& p, Context& context) {
  const int64_t threads_per_token = p.heads * p.lanes;
  // Narrow stores are bound by each multiprocessor, so they are spread as far as they go.
  const int smallest = kTokenLanes > 1 ? greater<int>(p.key.scale_lanes * kTokenLanes, kWaveSize) : 128;
  const int block = spread_block(p.tokens * threads_per_token, kBlockThreads, smallest);
  // Each piece is a call of its own, so that the kernel counts tokens in 32 bits.
  return for_each_piece(p.tokens, threads_per_token, block, kTokenLanes,
                        [&](int64_t first, int64_t tokens, int64_t blocks) {
    Params piece = p;
    piece.tokens = tokens;
    piece.slots.address += first * p.slots.stride;
    piece.key.rows.address += first * p.key.rows.token_stride;
    piece.value.rows.address += first * p.value.rows.token_stride;
    return launch(context, write_kernel, blocks, block, piece, fault_sink(context));
  });
}

}  // namespace jitkv

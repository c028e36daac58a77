// write, and write_quantized with a scale per token. A thread moves `steps` vectors of K and of V.
#include "common/transpose.gpu.h"

namespace jitkv {

JITKV_PARAMS;

constexpr int kBlockThreads = 256, kTokenLanes = Params::token_lanes;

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

  static JITKV_DEVICE uintptr_t source(const Params& p, const Side& side, RowThread me, int64_t token) {
    return uintptr_t(row_address(side.rows, token, me.head, me.dim(p, 0, kVector)));
  }

  JITKV_DEVICE void load(const Params& p, const Side& side, RowThread me, int64_t token) {
    if constexpr (Side::present) {
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t dim = me.dim(p, step, kVector);
        if (dim < side.width) packs[step] = load_row<kVector>(side.rows, token, me.head, dim);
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

JITKV_KERNEL(kBlockThreads) void write_kernel(Params p, FaultSink sink, int64_t first_token) {
  const RowThread me = row_thread(p, first_token);
  // Threads past the end read the last token, so that whole waves reach the shuffles.
  const int64_t token = lesser(me.token, p.tokens - 1);
  SideWriter<Params::KeyParams> key;
  SideWriter<Params::ValueParams> value;

  // 1. Issue every load before the slot is known. A small launch is bound by the next one's start,
  // and releases it first; a large one would only lose multiprocessors to it.
  wait_for_previous_kernel(uintptr_t(p.slots.address + token * p.slots.stride) |
                           key.source(p, p.key, me, token) | value.source(p, p.value, me, token));
  if (blockDim.x < kBlockThreads) release_next_kernel();
  const int64_t slot = load_index(p.slots, token);
  key.load(p, p.key, me, token);
  value.load(p, p.value, me, token);
  release_next_kernel();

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
  const int whole_rows = greater<int>(p.key.scale_lanes * kTokenLanes, kWaveSize);
  const int block = spread_block(p.tokens * threads_per_token, kBlockThreads, whole_rows);
  return launch_over_tokens(context, write_kernel, p, p.tokens, threads_per_token, block, kTokenLanes);
}

}  // namespace jitkv

// write, and write_quantized with a scale per token. A thread moves `steps` vectors of K and of V.
#include "common/transpose.gpu.h"

namespace jitkv {

JITKV_PARAMS;

constexpr int kBlockThreads = Params::block_threads;

template <class Side>
struct SideWriter {
  static constexpr int kVector = Side::vector, kSteps = Side::steps;
  RowPack<Side> packs[kSteps];
  float scale = 1.f;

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
      float amax = 0;
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) amax = finite_max(amax, to_floats(packs[step]));
      amax = max_over_lanes<Side::scale_lanes, Params::token_lanes>(amax);
      scale = Side::scaling == Scaling::kPerTile ? tile_scale(amax)
                                                 : computed_scale(amax, side.scale_max);
    }
  }

  JITKV_DEVICE void store(const Params& p, const Side& side, RowThread me, int64_t slot) {
    if constexpr (Side::present) {
      const Place place = place_of(slot, p.page_size);
      if (slot >= 0) exchange_scale(p, side, me, place);
      SlotPattern pattern{};
      if constexpr (Side::transposes) pattern = slot_pattern<kVector>(slot);
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t dim = me.dim(p, step, kVector);
        const bool has_dim = dim < side.width;
        if constexpr (Side::transposes) {
          store_transposed(side.cache, pattern, slot, p.page_size, me.head, dim, has_dim,
                           to_cache<Side>(packs[step], scale));
        } else if (slot >= 0 && has_dim) {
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
  const RowThread me = row_thread(p, kBlockThreads, first_token);
  // Threads past the end read the last token, so that whole waves reach the shuffles.
  const int64_t token = lesser(me.token, p.tokens - 1);
  SideWriter<Params::KeyParams> key;
  SideWriter<Params::ValueParams> value;

  // 1. Issue every load before the slot is known.
  wait_for_previous_kernel();
  const int64_t listed = load_index(p.slots, token);
  key.load(p, p.key, me, token);
  value.load(p, p.value, me, token);
  release_next_kernel();

  // 2. Scales.
  key.compute_scale(p.key);
  value.compute_scale(p.value);

  // 3. Convert and store.
  const int64_t slot =
      writable_slot(p.slots, me.token == token ? listed : -1, sink, me.head + me.lane == 0);
  key.store(p, p.key, me, slot);
  value.store(p, p.value, me, slot);
}

inline Status run(const Params& p, Context& context) {
  return launch_over_tokens(context, write_kernel, p, p.tokens, p.heads * p.lanes, kBlockThreads,
                            p.token_lanes);
}

}  // namespace jitkv

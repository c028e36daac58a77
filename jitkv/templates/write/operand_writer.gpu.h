// A thread's share of one row of K or V, from its loads to its stores: `steps` vectors.
#pragma once
#include "common/four_bit.h"
#include "common/hadamard.h"
#include "write/transpose.gpu.h"

namespace jitkv {

constexpr int kBlockThreads = 256;
constexpr int kEarlyBlocks = 256;  // that may start while the previous kernel still runs

// Over the kLanes threads that share a row, kTokenLanes apart. They may lie in several warps.
template <class Operand, int kTokenLanes>
JITKV_DEVICE float max_over_row(float x) {
  constexpr int kSpan = Operand::scale_lanes * kTokenLanes;
  x = max_over_lanes<lesser(kSpan, kWarpSize) / kTokenLanes, kTokenLanes>(x);
  if constexpr (kSpan > kWarpSize) {
    __shared__ float maxima[kBlockThreads];
    maxima[threadIdx.x] = x;
    __syncthreads();
    const int first = threadIdx.x / kSpan * kSpan + threadIdx.x % kWarpSize;
    JITKV_UNROLL
    for (int warp = 0; warp < kSpan; warp += kWarpSize) x = fmaxf(x, maxima[first + warp]);
  }
  return x;
}

template <class Params, class Operand>
struct OperandWriter {
  using RowCodec = Codec<decltype(Operand::cache)>;
  static constexpr int kVector = Operand::vector, kSteps = Operand::steps;
  RowPack<Operand> packs[kSteps];
  float scale = 1.f;

  // Where the thread's first vector lies, or else the row's.
  static JITKV_DEVICE char* source(const Params& p, const Operand& kv, RowThread me, uint32_t token) {
    const uint32_t dim = me.dim(p, 0, kVector);
    return row_address(kv.rows, token, me.head, dim < kv.head_dim ? dim : 0);
  }

  JITKV_DEVICE void load(const Params& p, const Operand& kv, RowThread me, uint32_t token) {
    if constexpr (Operand::present) {
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        // A thread with no vector reads the row's first, which needs no branch and changes no
        // maximum.
        const uint32_t dim = me.dim(p, step, kVector);
        packs[step] = load_row<kVector>(kv.rows, token, me.head, dim < kv.head_dim ? dim : 0);
      }
      // A scale that does not depend on the slot need not wait for it.
      if (Operand::scaling == Scaling::kGiven && kv.scale.kind < kPageScale) {
        scale = load_scale(kv.scale, Place{}, me.head);
      }
    }
  }

  // A scale inside the page fills only part of a sector, whose rest the cache must then fetch.
  static JITKV_DEVICE void prepare_scale(const Params& p, const Operand& kv, RowThread me, int64_t slot) {
    if constexpr (Operand::present && Operand::scaling == Scaling::kPerToken) {
      constexpr int kSectorBytes = 32;
      const bool is_alone = lesser(kv.scale.head_stride, kv.scale.token_stride) >= kSectorBytes;
      if (me.lane == 0 && is_alone && is_writable(p.slots, slot))
        prefetch(scale_address(kv.scale, place_of(slot, p.page_size), me.head));
    }
  }

  JITKV_DEVICE void compute_scale(const Operand& kv) {
    if constexpr (Operand::present && Operand::scale_lanes > 0) {
      const BoundedDivisor scale_max(kv.scale_max);
      float amax = 0;
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) amax = finite_max(amax, to_floats(packs[step]));
      amax = max_over_row<Operand, Params::token_lanes>(amax);
      scale = RowCodec::template scale_for<Operand::rule>(amax, scale_max);
    }
  }

  JITKV_DEVICE void store(const Params& p, const Operand& kv, RowThread me, int64_t slot, bool is_written) {
    if constexpr (Operand::present) {
      const Place place = place_of(slot, p.page_size);
      if (is_written) exchange_scale(p, kv, me, place);
      const int64_t shared_slot = is_written ? slot : -1;
      SlotPattern pattern{};
      if constexpr (Operand::transposes) pattern = slot_pattern<kVector>(shared_slot);
      JITKV_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t dim = me.dim(p, step, kVector);
        const bool has_dim = dim < kv.head_dim;
        if constexpr (Operand::transposes) {
          store_transposed(kv.cache, pattern, shared_slot, p.page_size, me.head, dim, has_dim,
                           to_cache<Operand>(packs[step], scale));
        } else if (is_written && has_dim) {
          store_cached(kv.cache, place, me.head, dim, to_cache<Operand>(packs[step], scale));
        }
      }
    }
  }

  // Stores a computed scale, or loads a given one that depends on the slot.
  JITKV_DEVICE void exchange_scale(const Params& p, const Operand& kv, RowThread me, Place place) {
    if constexpr (Operand::scaling == Scaling::kPerToken) {
      if (me.lane == 0) at<float>(scale_address(kv.scale, place, me.head)) = as_stored<Operand::rule>(scale);
    } else if constexpr (Operand::scaling == Scaling::kPerBlock) {
      const uint32_t dim = me.dim(p, 0, kVector);
      if (dim % RowCodec::kScaleBlock == 0) at<float>(RowCodec::scale_address(kv.cache, place, me.head, dim)) = scale;
    } else if constexpr (Operand::scaling == Scaling::kGiven) {
      if (kv.scale.kind >= kPageScale) scale = load_scale(kv.scale, place, me.head);
    }
  }
};

// An int4 row lies within a warp, and all of the warp's lanes must come to compute_scale().
template <class Params, class Operand>
struct Int4Writer : OperandWriter<Params, Operand> {
  static constexpr int kVector = Operand::vector, kSteps = Operand::steps, kLanes = Operand::scale_lanes;
  static constexpr int kOrder = hadamard_order(Operand::head_dim);
  CachePack<Operand> codes[kSteps];
  Int4Scale word;

  JITKV_DEVICE void compute_scale(const Operand&) {
    float y[kSteps * kVector];
    JITKV_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const auto x = to_floats(this->packs[step]);
      // Not a product, which could be fused with the first butterfly and then not underflow.
      JITKV_UNROLL
      for (int i = 0; i < kVector; ++i) y[step * kVector + i] = fmaf(x[i], 1.f / kOrder, 0.f);
    }
    hadamard<kOrder, kVector, kLanes>(y);

    const float infinity = bits_float(kInfinityBits);
    float negated_low = -infinity, high = -infinity;
    JITKV_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const float* const vector = y + step * kVector;
      if ((step * kLanes + threadIdx.x % kLanes) * kVector >= Operand::head_dim) continue;
      // A NaN fills its block, but fmaxf would prefer the values of the other blocks.
      if (kOrder < Operand::head_dim && vector[0] != vector[0]) high = infinity;
      JITKV_UNROLL
      for (int i = 0; i < kVector; ++i) negated_low = fmaxf(negated_low, -vector[i]), high = fmaxf(high, vector[i]);
    }
    const Int4Encoder encoder(-max_over_lanes<kLanes>(negated_low), max_over_lanes<kLanes>(high));
    word = encoder.scale();
    JITKV_UNROLL
    for (int step = 0; step < kSteps; ++step) codes[step] = encoder.template codes<kVector>(y + step * kVector);
  }

  JITKV_DEVICE void store(const Params& p, const Operand& kv, RowThread me, int64_t slot, bool is_written) {
    if (!is_written) return;
    const Place place = place_of(slot, p.page_size);
    if (me.lane == 0) at<Int4Scale>(scale_address(kv.scale, place, me.head)) = word;
    JITKV_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t dim = me.dim(p, step, kVector);
      if (dim < kv.head_dim) store_cached(kv.cache, place, me.head, dim, codes[step]);
    }
  }
};

// A vector is a block, so a thread needs no other.
template <class Params, class Operand>
struct Nvfp4Writer : OperandWriter<Params, Operand> {
  JITKV_DEVICE void compute_scale(const Operand& kv) { this->scale = load_scale(kv.scale, Place{}, 0); }

  JITKV_DEVICE void store(const Params& p, const Operand& kv, RowThread me, int64_t slot, bool is_written) {
    const Place place = place_of(slot, p.page_size);
    JITKV_UNROLL
    for (int step = 0; step < Operand::steps; ++step) {
      const uint32_t dim = me.dim(p, step, kNvfp4Block);
      if (!is_written || dim >= kv.head_dim) continue;
      const auto x = to_floats(this->packs[step]);
      float amax = 0;
      JITKV_UNROLL
      for (int i = 0; i < kNvfp4Block; ++i) amax = fmaxf(amax, fabsf(x[i]));
      const Nvfp4Encoder encoder(amax, this->scale);
      *Codec<decltype(kv.cache)>::nvfp4_scale_address(kv.scale, place, me.head, dim) = encoder.scale();
      store_cached(kv.cache, place, me.head, dim, encoder.template codes<Operand::vector>(x.values));
    }
  }
};

template <class Params, class Operand, class RowCodec = Codec<decltype(Operand::cache)>>
using WriterOf = std::conditional_t<Operand::present && RowCodec::kIsInt4, Int4Writer<Params, Operand>,
                                    std::conditional_t<Operand::present && RowCodec::kIsNvfp4,
                                                       Nvfp4Writer<Params, Operand>, OperandWriter<Params, Operand>>>;

}  // namespace jitkv

// Where results go: to the output, or to the workspace if they are one of several KV splits.
#pragma once
#include "arch/math.h"
#include "attention/kv_source.h"
#include "attention/traits.h"
#include "common/gpu.h"

namespace jitkv {

struct alignas(16) Quad {
  float x, y, z, w;

  JITKV_DEVICE Quad operator*(float a) const { return {x * a, y * a, z * a, w * a}; }
  JITKV_DEVICE Quad operator+(Quad q) const { return {x + q.x, y + q.y, z + q.z, w + q.w}; }
  static JITKV_DEVICE Quad of(const Floats<4>& x) { return {x[0], x[1], x[2], x[3]}; }
  JITKV_DEVICE Floats<4> floats() const { return {{x, y, z, w}}; }
};

// A row's softmax denominator, sum * 2^max. As one logarithm, a huge `max` would swallow the sum.
struct alignas(8) Denominator {
  float max, sum;

  JITKV_DEVICE float log2() const { return max + fast_log2(sum); }
};

// A split's normalised O, and its denominators. A line is a row of one of the block's
// head tiles.
template <class T, int kLines = T::kUsedRows * T::kBlockTiles>
struct alignas(64) Fp32Partial {
  static constexpr int kQuads = kLines * T::kRowQuads;
  Quad quads[kQuads];
  Denominator denominators[kLines];

  JITKV_DEVICE Quad load(uint32_t line, uint32_t column) const { return quads[line * T::kRowQuads + column]; }
};

// The same in half the bytes, with a scale for each warp's share of a line.
template <class T, int kLines = T::kUsedRows * T::kBlockTiles>
struct alignas(64) Fp16Partial {
  using Halves = Pack<Format::kFloat16, 4>;
  static constexpr int kQuads = kLines * T::kRowQuads;
  AlignedWords<2> quads[kQuads];
  Denominator denominators[kLines];
  float scales[kLines * T::kDimWarps];

  // For a row whose `values` lie in kLanes lanes, kStride apart, and are yet to be multiplied by
  // `normaliser`. Stores its scale, and returns what brings the values near the top of fp16's
  // range.
  template <int kLanes, int kStride = 1, int kCount>
  JITKV_DEVICE float fit(const float (&values)[kCount], float normaliser, int index, bool stores) {
    constexpr uint32_t kTopExponent = 14, kOne = 127 << 23;
    float largest = 0x1p-100f;
    JITKV_UNROLL
    for (int i = 0; i < kCount; ++i) largest = fmaxf(largest, fabsf(values[i]));
    const uint32_t power =
        (float_bits(max_over_lanes<kLanes, kStride>(largest)) & kInfinityBits) - (kTopExponent << 23);
    if (stores) scales[index] = bits_float(power) * normaliser;
    return bits_float(2 * kOne - power);
  }

  JITKV_DEVICE void store(uint32_t quad, Quad scaled) {
    const Halves halves = to_pack<Format::kFloat16>(scaled.floats());
    quads[quad] = {{halves.words[0], halves.words[1]}};
  }

  JITKV_DEVICE Quad load(uint32_t line, uint32_t column) const {
    const AlignedWords<2> stored = quads[line * T::kRowQuads + column];
    return Quad::of(to_floats(Halves{{stored.words[0], stored.words[1]}})) *
           scales[line * T::kDimWarps + (T::kDimWarps > 1 ? column / T::kWarpQuads : 0)];
  }
};

// With shared prefixes, the first launch leaves each member's result over its own keys in `own_results`, because
// `out` may be the query. The second joins it to the result over the shared keys.
template <class P>
JITKV_DEVICE Denominator& own_denominator(const P& p, int row, int head) {
  return reinterpret_cast<Denominator*>(p.prefixes.own_denominators)[int64_t(row) * P::query_heads + head];
}

template <int kCount, class P>
JITKV_DEVICE Floats<kCount> own_values(const P& p, int row, int head, int dim) {
  char* const start = row_address(p.prefixes.own_results, row, head, dim);
  return to_floats(Pack<decltype(P::out)::format, kCount>::template load<kCount>([&](int) { return start; }));
}

// Adds the own keys to a row's denominator, and scales its `factor` to match. Returns the weight of own_values().
JITKV_DEVICE float join_own_keys(const auto& p, int row, int head, Denominator& denominator, float& factor) {
  const Denominator own = own_denominator(p, row, head);
  const float max = fmaxf(own.max, denominator.max), own_sum = own.sum * fast_exp2(own.max - max);
  const float shared_sum = denominator.sum * fast_exp2(denominator.max - max), sum = own_sum + shared_sum;
  const float normaliser = sum == 0 ? 0 : fast_reciprocal(sum);
  denominator = {max, sum}, factor *= shared_sum * normaliser;
  return own_sum * normaliser;
}

// Gives a function from a dim to its address. `row` counts from first_result().
template <class P>
JITKV_DEVICE auto result_addresses(const P& p, int row, int head, int first_dim = 0) {
  char* start = row_address(p.out, query_row(p, row), head, first_dim);
  int64_t stride = p.out.dim_stride;
  if constexpr (kLeavesPrefixes<P>) {
    const auto& own = p.prefixes.own_results;
    if (row < 0) start = row_address(own, row - kOwnPart, head, first_dim), stride = own.dim_stride;
  }
  return [=](int dim) { return start + dim * stride; };
}

// Only an odd head size leaves a row's last quad short.
template <class P>
JITKV_DEVICE void store_output(const P& p, int row, int head, int dim, Quad quad) {
  using Out = decltype(P::out);
  constexpr int kHeadDim = decltype(P::value)::head_dim;
  const auto address = result_addresses(p, row, head, dim);
  Floats<4> values = quad.floats();
  JITKV_UNROLL
  for (int i = 0; i < 4; ++i) values[i] = CodecOf<decltype(P::value)>::template fit<Out::format>(values[i]);
  if constexpr (kHeadDim % 4 == 0) {
    to_pack<Out::format>(values).template store<lesser<int>(Out::access, 4)>(address);
  } else {
    JITKV_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i < kHeadDim - dim) store_float<Out::format>(address(i), values[i]);
    }
  }
}

template <class P>
JITKV_DEVICE void store_lse(const P& p, int row, int head, Denominator denominator) {
  if constexpr (kLeavesPrefixes<P>) {
    if (row < 0) return void(own_denominator(p, row - kOwnPart, head) = denominator);
  }
  if (p.lse.address) at<float>(row_address(p.lse, query_row(p, row), head)) = denominator.log2() * kLn2;
}

// Rows that belong to no request, as in a padded graph, read as an empty request does.
template <class T, int kThreads, class P>
JITKV_DEVICE void clear_unowned_rows(const P& p, uint32_t thread) {
  constexpr int kRowQuads = T::kRowQuads;
  if (kReadsPrefixes<P>) return;
  const int64_t first = lesser(greater<int64_t>(load_index(p.starts, 0), 0), p.tokens);
  const int64_t owned = lesser(greater(load_index(p.starts, p.requests), first), p.tokens) - first;
  for (int64_t i = blockIdx.x; i < p.tokens - owned; i += gridDim.x) {
    const int token = i < first ? i : i + owned;
    for (uint32_t quad = thread; quad < P::query_heads * kRowQuads; quad += kThreads) {
      store_output(p, token, quad / kRowQuads, quad % kRowQuads * 4, {});
      if (quad % kRowQuads == 0) store_lse(p, token, quad / kRowQuads, {});
    }
  }
}

}  // namespace jitkv

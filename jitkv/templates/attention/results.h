// Where results go: to the output, or to the workspace if they are only a piece of a pass.
#pragma once
#include "attention/schedule.h"

namespace jitkv {

struct alignas(16) Quad {
  float x, y, z, w;

  JITKV_DEVICE Quad operator*(float a) const { return {x * a, y * a, z * a, w * a}; }
  JITKV_DEVICE Quad operator+(Quad q) const { return {x + q.x, y + q.y, z + q.z, w + q.w}; }
  JITKV_DEVICE Floats<4> floats() const { return {{x, y, z, w}}; }
};

constexpr int kLines = kUsedRows * kUnits;

// A piece's normalised result, and its log-sum-exp in base 2.
struct alignas(64) FullPartial {
  Quad quads[kLines * kRowQuads];
  float lse[kLines];

  JITKV_DEVICE Quad load(uint32_t quad) const { return quads[quad]; }
};

// The same in fp16, with a scale for each slice of a line.
struct alignas(64) HalfPartial {
  using Halves = Pack<Format::kFloat16, 4>;
  AlignedWords<2> quads[kLines * kRowQuads];
  float lse[kLines], scales[kLines * kSlices];

  JITKV_DEVICE void store(uint32_t quad, Quad scaled) {
    const Halves halves = to_pack<Format::kFloat16>(scaled.floats());
    quads[quad] = {{halves.words[0], halves.words[1]}};
  }

  JITKV_DEVICE Quad load(uint32_t quad) const {
    const AlignedWords<2> stored = quads[quad];
    const Floats<4> values = to_floats(Halves{{stored.words[0], stored.words[1]}});
    return Quad{values[0], values[1], values[2], values[3]} * scales[quad / kSliceQuads];
  }
};

// 64 rows of MLA in fp32 are as many bytes as a hundred keys.
using Partial = std::conditional_t<kRows == 64, HalfPartial, FullPartial>;

// A block's share of the workspace. Only its first and last piece can be less than a whole pass.
struct BlockResults {
  Handover handover;
  Partial continued, begun;  // the merge counts on this order
};

// Stores the first `count` values, which only an odd width makes fewer than four.
JITKV_DEVICE void store_quad(const Params& p, char* start, Quad quad, int count = 4) {
  using Out = decltype(Params::out);
  const auto address = [&](int i) { return start + i * p.out.dim_stride; };
  const Floats<4> values = quad.floats();
  if constexpr (Value::width % 4 == 0) {
    to_pack<Out::format>(values).template store<Out::access>(address);
  } else {
    JITKV_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i < count) store_float<Out::format>(address(i), values[i]);
    }
  }
}

JITKV_DEVICE void store_output(const Params& p, int token, int head, int dim, Quad quad) {
  store_quad(p, row_address(p.out, token, head, dim), quad, Value::width - dim);
}

JITKV_DEVICE void store_lse(const Params& p, int token, int head, float base_2) {
  if (p.lse.address) at<float>(row_address(p.lse, token, head)) = base_2 * kLn2;
}

// Rows that belong to no request, as in a padded graph, read as an empty request does.
JITKV_DEVICE void clear_unowned_rows(const Params& p) {
  const int64_t first = lesser(greater<int64_t>(load_index(p.starts, 0), 0), p.tokens);
  const int64_t owned = lesser(greater(load_index(p.starts, p.requests), first), p.tokens) - first;
  for (int64_t i = blockIdx.x; i < p.tokens - owned; i += gridDim.x) {
    const int token = i < first ? i : i + owned;
    for (uint32_t quad = threadIdx.x; quad < Params::query_heads * kRowQuads; quad += kThreads) {
      store_output(p, token, quad / kRowQuads, quad % kRowQuads * 4, {});
      if (quad % kRowQuads == 0) store_lse(p, token, quad / kRowQuads, -bits_float(kInfinityBits));
    }
  }
}

}  // namespace jitkv

// FlashAttention's loop for one Q tile, in fp32. A row is one query head of one query token.
//
// Blocks of keys start at multiples of kBlockKeys and are folded in order, and a row goes through
// the same operations whichever rows are beside it. So its bits depend only on what it sees.
#pragma once
#include <vector>

#include "attention/cpu/kv_block.h"
#include "attention/mask.h"

namespace jitkv {

// The rows that go through S, P and O together: few enough that S stays in the L1 cache.
constexpr int kStepRows = 48;
static_assert(kStepRows % kMostLanes == 0, "their factors are computed as whole vectors");
// S is summed over this many dims at a time, since one long sum would lose precision.
constexpr int kStepDims = 128;

// Consecutive rows of one request and KV head. The heads of a query are neighbours.
struct RowTile {
  QueryTile request;
  uint32_t kv_head;
  int64_t first;
  int rows;
};

// A thread has one, which serves tile after tile.
template <class P>
class Mainloop {
 public:
  Mainloop(const P& p, int most_rows)
      : p_(p), group_heads_(p.query_heads / p.kv_heads), key_dim_(p.key.head_dim + p.rope.head_dim), kv_(p),
        q_(most_rows, key_dim_), s_(lesser(most_rows, kStepRows), kBlockKeys), o_(most_rows, p.value.head_dim),
        rows_(most_rows) {}

  // Reads the tile's queries before it writes their results, so `out` may be `query`.
  void run(const auto& source, RowTile tile) {
    const Mask<P> mask{p_, tile.request};
    const int first_query = tile.first / group_heads_, last_query = (tile.first + tile.rows - 1) / group_heads_;
    const QueryTile queries = tile.request.part(first_query, last_query + 1 - first_query);
    const KeyRange any = mask.keys_for(queries), common = mask.common_keys(queries);
    start_rows(mask, tile);
    for (int first = 0; first < any.end; first += kBlockKeys) {
      // Jumps over what a window or a chunk hides.
      if (first >= any.sink_end) first = greater(first, any.begin / kBlockKeys * kBlockKeys);
      const bool needs_masking = !common.holds(first, kBlockKeys);
      KeyBits wanted = 0;
      for (int r = 0; r < tile.rows; ++r) {
        rows_[r].keys = needs_masking ? rows_[r].keys_from(first) : kAllKeys;
        wanted |= rows_[r].keys;
      }
      kv_.load(source, tile.kv_head, first, wanted);
      // Neighbours that see the same keys take a step together.
      for (int begin = 0, end = 0; begin < tile.rows; begin = end) {
        while (end < lesser(tile.rows, begin + kStepRows) && rows_[end].keys == rows_[begin].keys) ++end;
        if (rows_[begin].keys) step(begin, end - begin, rows_[begin].keys);
      }
    }
    for (int r = 0; r < tile.rows; ++r) finish_row(rows_[r], o_[r]);
  }

 private:
  struct Row {
    alignas(kMostLanes * sizeof(float)) float row_sum[kMostLanes] = {};  // in parts, one for each lane
    float row_max = kLowestScore;
    int token, head;
    bool has_sink;
    VisibleKeys visible;
    KeyBits keys;  // of the current block

    KeyBits keys_from(int first) const { return visible.bits(first) | KeyBits(visible.bits(first + 32)) << 32; }
  };

  void start_rows(const Mask<P>& mask, RowTile tile) {
    for (int r = 0; r < tile.rows; ++r) {
      const int query = (tile.first + r) / group_heads_;
      Row& row = rows_[r] = {};
      row.token = tile.request.first_row + query;
      row.head = tile.kv_head * group_heads_ + (tile.first + r) % group_heads_;
      row.has_sink = p_.sinks.address && tile.request.position(query) >= 0;
      row.visible = mask.visible(tile.request, query);
      const auto queries = p_.query;  // a copy, which the stores cannot change
      float* const q = q_[r];
      char* const source = row_address(queries, row.token, row.head);
      for (int64_t dim = 0, dims = key_dim_; dim < dims; ++dim)
        q[dim] = load_float<queries.format>(source + dim * queries.dim_stride);
      if constexpr (CodecOf<decltype(P::key)>::kIsInt4) hadamard(q, key_dim_);
    }
    memset(o_[0], 0, tile.rows * o_.stride * sizeof(float));
  }

  void step(int first_row, int rows, KeyBits keys) {
    // S = Q @ K^T, up to the last visible key
    const int columns = kBlockKeys - __builtin_clzll(keys);
    for (int dim = 0; dim < key_dim_; dim += kStepDims) {
      const int dims = lesser(key_dim_ - dim, kStepDims);
      Matmul{s_, q_.from(first_row, dim), kv_.k_transposed().from(dim), rows, columns, dims, dim > 0}.run();
    }
    // P = softmax(S), in its place
    alignas(kMostLanes * sizeof(float)) float rescale[kStepRows] = {};
    online_softmax(&rows_[first_row], rows, keys, rescale);
    // O = O * rescale + P @ V. Hidden keys are left out, since a P of 0 would not stop their NaN.
    const float* scales = rescale;
    for_each_run(keys, [&](int begin, int end) {
      const int dims = p_.value.head_dim;
      Matmul{o_.from(first_row), s_.from(0, begin), kv_.v().from(begin), rows, dims, end - begin, true, scales}.run();
      scales = nullptr;
    });
  }

  // Turns S into P, in base 2, and gives the factors for O. The logits are those of to_logits() in softmax.h.
  void online_softmax(Row* rows, int count, KeyBits keys, float* rescale) {
    const float scale = p_.softmax_scale, cap = p_.softcap;
    vectorised([=, s = Matrix(s_)]<int kLanes>() JITKV_INLINE {
      using V = Vector<kLanes>;
      for (int r = 0; r < count; ++r) {
        V peak = broadcast<V>(rows[r].row_max);
        for (int key = 0; key < kBlockKeys; key += kLanes) {
          V& score = vector_at<kLanes>(s[r] + key);
          V logit = cap > 0 ? cap * kLog2E * vector_tanh(score * (scale / cap)) : score * (scale * kLog2E);
          if (keys != kAllKeys) logit = select(keys >> key, logit, broadcast<V>(-INFINITY), kEachLane<V>);
          score = logit, peak = maximum(logit, peak);
        }
        const float row_max = max_over_lanes(peak)[0];
        rescale[r] = rows[r].row_max - row_max;
        rows[r].row_max = row_max;
      }
      for (int r = 0; r < count; r += kLanes)
        vector_at<kLanes>(rescale + r) = vector_exp2(vector_at<kLanes>(rescale + r));
      for (int r = 0; r < count; ++r) {
        const float row_max = rows[r].row_max;
        V sum = {};
        for (int key = 0; key < kBlockKeys; key += kLanes) {
          V& logit = vector_at<kLanes>(s[r] + key);
          logit = vector_exp2(logit - row_max);
          sum += logit;
        }
        V& row_sum = vector_at<kLanes>(rows[r].row_sum);
        row_sum = multiply_add(row_sum, broadcast<V>(rescale[r]), sum);
      }
    });
  }

  void finish_row(const Row& row, float* o) const {
    float row_max = row.row_max, rescale = 1;
    double row_sum = 0;
    for (float part : row.row_sum) row_sum += part;
    if (row.has_sink) {
      const float sink = sink_logit(p_, row.head);
      row_max = greater(row_max, sink), rescale = exp2f(row.row_max - row_max);
      row_sum = row_sum * rescale + exp2f(sink - row_max);
    }
    float divisor = row_sum == 0 ? 1 : row_sum;
    const auto out = p_.out;
    char* const target = row_address(out, row.token, row.head);
    using ValueCodec = CodecOf<decltype(P::value)>;
    if constexpr (ValueCodec::kIsInt4) {
      // Shrunk first, so that no sum overflows.
      const float order = hadamard_order(p_.value.head_dim);
      for (int dim = 0; dim < p_.value.head_dim; ++dim) o[dim] *= 1 / order;
      hadamard(o, p_.value.head_dim);
      divisor /= order;
    }
    for (int64_t dim = 0, dims = p_.value.head_dim; dim < dims; ++dim) {
      const float value = ValueCodec::template fit<out.format>(o[dim] * rescale / divisor);
      store_float<out.format>(target + dim * out.dim_stride, value);
    }
    if (p_.lse.address) at<float>(row_address(p_.lse, row.token, row.head)) = (row_max + log2(row_sum)) * kLn2;
  }

  const P& p_;
  const int group_heads_, key_dim_;
  KvBlock<P> kv_;
  MatrixBuffer q_, s_, o_;
  std::vector<Row> rows_;
};

}  // namespace jitkv

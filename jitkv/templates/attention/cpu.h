// decode and decode_mla: one task for each query token and KV head, in fp32.
#pragma once
#include <vector>

#include "attention/mask.h"
#include "attention/params.h"
#include "common/kv_operand.cpu.h"

namespace jitkv {

// Keys are taken this many at a time: one rescaling for all, and shorter sums.
constexpr int kBatchKeys = 64;

template <class Operand>
void read_row(const Operand& kv, Place place, uint32_t head, float* row) {
  for_each_scale(kv, place, head, [&](int64_t begin, int64_t end, float scale) {
    for_each_cached(kv.cache, place, head, begin, end,
                    [=](int64_t dim, char* source) { row[dim] = load_float<kFormatOf<Operand>>(source) * scale; });
  });
}

inline float dot(const float* a, const float* b, int64_t size) {
  constexpr int kLanes = 16;  // separate sums, which the compiler may keep in vectors
  float lanes[kLanes] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < size; ++i) sum += a[i] * b[i];
  for (float lane : lanes) sum += lane;
  return sum;
}

// The running softmax of the query heads that share one KV head, for one token.
template <class Params>
class Group {
 public:
  Group(const Params& p, int token, uint32_t kv_head)
      : p_(p), token_(token), kv_head_(kv_head), heads_(p.query_heads / p.kv_heads),
        key_size_(p.key.head_dim + p.rope.head_dim), value_size_(p.value.head_dim), query_(heads_ * key_size_),
        key_(key_size_), values_(kBatchKeys * value_size_), logits_(heads_ * kBatchKeys), batch_sum_(value_size_),
        sums_(heads_ * value_size_), row_max_(heads_, kLowestScore), row_sum_(heads_) {
    for (int64_t h = 0; h < heads_; ++h) {
      for (int64_t dim = 0; dim < key_size_; ++dim) {
        query_[h * key_size_ + dim] = load_float<decltype(p.query)::format>(row_address(p.query, token, head(h), dim));
      }
    }
  }

  void add_keys(int request, int begin, int end) {
    for (int first = begin; first < end; first += kBatchKeys)
      add_batch(request, first, lesser(end - first, kBatchKeys));
  }

  void add_sinks() {
    for (int64_t h = 0; h < heads_; ++h) {
      const float sink = sink_logit(p_, head(h));
      raise_max(h, sink);
      row_sum_[h] += exp2f(sink - row_max_[h]);
    }
  }

  void store() const {
    for (int64_t h = 0; h < heads_; ++h) {
      for (int64_t dim = 0; dim < value_size_; ++dim) {
        const float mean = row_sum_[h] == 0 ? 0 : sums_[h * value_size_ + dim] / row_sum_[h];
        store_float<decltype(p_.out)::format>(row_address(p_.out, token_, head(h), dim), mean);
      }
      if (p_.lse.address) at<float>(row_address(p_.lse, token_, head(h))) = (row_max_[h] + log2(row_sum_[h])) * kLn2;
    }
  }

 private:
  uint32_t head(int64_t h) const { return kv_head_ * heads_ + h; }

  void raise_max(int64_t h, float peak) {
    if (!(peak > row_max_[h])) return;
    const float rescale = exp2f(row_max_[h] - peak);
    row_max_[h] = peak, row_sum_[h] *= rescale;
    for (int64_t dim = 0; dim < value_size_; ++dim) sums_[h * value_size_ + dim] *= rescale;
  }

  void add_batch(int request, int first, int count) {
    for (int i = 0; i < count; ++i) {
      const Place column = place_of(first + i, p_.page_size);
      const Place place = {page_of(p_.table, table_entry(p_.table, request, column.page)), column.token};
      read_row(p_.key, place, kv_head_, key_.data());
      read_row(p_.rope, place, kv_head_, key_.data() + p_.key.head_dim);
      if (p_.is_latent) memcpy(&values_[i * value_size_], key_.data(), value_size_ * sizeof(float));
      else read_row(p_.value, place, kv_head_, &values_[i * value_size_]);
      for (int64_t h = 0; h < heads_; ++h) {
        logits_[h * kBatchKeys + i] = to_logit(p_, dot(&query_[h * key_size_], key_.data(), key_size_));
      }
    }
    for (int64_t h = 0; h < heads_; ++h) {
      const float* const logits = &logits_[h * kBatchKeys];
      float peak = kLowestScore;
      for (int i = 0; i < count; ++i) peak = greater(peak, logits[i]);
      raise_max(h, peak);
      // Locals, or each store might change the vectors' own members and nothing would vectorise.
      const int64_t size = value_size_;
      float *const batch_sum = batch_sum_.data(), *const sum = &sums_[h * size];
      memset(batch_sum, 0, size * sizeof(float));
      for (int i = 0; i < count; ++i) {
        const float weight = exp2f(logits[i] - row_max_[h]), *const value = &values_[i * size];
        row_sum_[h] += weight;
        for (int64_t dim = 0; dim < size; ++dim) batch_sum[dim] += weight * value[dim];
      }
      for (int64_t dim = 0; dim < size; ++dim) sum[dim] += batch_sum[dim];
    }
  }

  const Params& p_;
  const int token_;
  const uint32_t kv_head_;
  const int64_t heads_, key_size_, value_size_;
  std::vector<float> query_, key_, values_, logits_, batch_sum_, sums_, row_max_;
  std::vector<double> row_sum_;
};

template <class Params>
Status run_decode(const Params& p, Context& context) {
  // All that can fail comes before any write.
  Status status = Status::kOk;
  const auto fail = [&](Fault fault, int64_t value) {
    if (status == Status::kOk) status = context.fail(fault, value);
  };
  std::vector<int> owners(p.tokens, -1);
  int64_t keys = 1;
  for (int request = 0; request < p.requests && status == Status::kOk; ++request) {
    const QueryTile queries = read_request(p, request, fail);
    if (queries.count == 0) continue;
    const KeyRange visible = Mask<Params>{p, queries}.keys_for(queries);
    for (int64_t column = 0; column * p.page_size < visible.end; ++column) {
      if (visible.meets(column * p.page_size, p.page_size))
        checked_page(p, table_entry(p.table, request, column), fail);
    }
    for (int i = 0; i < queries.count; ++i) owners[queries.first_row + i] = request;
    keys = greater<int64_t>(keys, visible.end - visible.begin);
  }
  if (status != Status::kOk) return status;

  const int64_t grain = kElementsPerThread / (keys * (p.key.head_dim + p.value.head_dim));
  context.parallel_for(p.tokens * p.kv_heads, grain, [&](int64_t task) {
    // Tokens vary fastest, so that each thread gets its share of a long request.
    const int token = task % p.tokens, request = owners[token];
    Group<Params> group(p, token, task / p.tokens);
    if (request >= 0) {
      const QueryTile queries = read_request(p, request);
      const int query = token - queries.first_row;
      const VisibleKeys keys = Mask<Params>{p, queries}.visible(queries, query);
      const KeyRange visible = keys.range;
      group.add_keys(request, 0, visible.sink_end);
      group.add_keys(request, visible.begin, visible.end);
      for (int draft = 0; draft < 64; ++draft) {
        if (keys.tree >> draft & 1) group.add_keys(request, keys.first_new + draft, keys.first_new + draft + 1);
      }
      if (p.sinks.address && queries.position(query) >= 0) group.add_sinks();
    }
    group.store();
  });
  return Status::kOk;
}

}  // namespace jitkv

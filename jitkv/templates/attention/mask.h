// Which keys a query sees. For the CPU and the GPU.
#pragma once
#include "attention/requests.h"

namespace jitkv {

// The keys [0, sink_end) and [begin, end).
struct KeyRange {
  int sink_end, begin, end;

  JITKV_DEVICE bool meets(int first, int count) const {
    return (first < sink_end) | ((first + count > begin) & (first < end));
  }
  JITKV_DEVICE bool holds(int first, int count) const { return (first >= begin) & (first + count <= end); }

  // A bit for each of the 32 keys from `first`.
  JITKV_DEVICE uint32_t bits(int first) const {
    return low_bits(sink_end - first) | (low_bits(end - first) & ~low_bits(begin - first));
  }
};

// What one query sees: a range and, in a draft tree, those of the new keys that `tree` has a bit for.
struct VisibleKeys {
  KeyRange range;
  int first_new = 0;
  uint64_t tree = 0;

  JITKV_DEVICE uint32_t bits(int first) const {
    const int shift = first - first_new;
    const uint64_t drafts = shift >= 64 || shift <= -32 ? 0 : shift < 0 ? tree << -shift : tree >> shift;
    return range.bits(first) | uint32_t(drafts);
  }
};

// For one request. A query sees the last `window` keys up to its own, the later ones too unless
// `is_causal`, and the first `sink_tokens`. A `chunk` other than 0 hides the keys of other chunks.
template <class P>
struct Mask {
  static constexpr int kMostDrafts = 64;
  const P& p;
  QueryTile request;

  // The keys that any of the queries sees.
  JITKV_DEVICE KeyRange keys_for(QueryTile queries) const {
    if (is_tree()) queries = request;
    return between(queries.position(0), queries.length - 1);
  }

  // A bound on the keys that `count` consecutive queries see together.
  JITKV_DEVICE uint32_t most_keys(int count) const {
    const uint32_t in_window = p.is_causal ? p.sink_tokens + p.window : INT32_MAX;
    return (p.chunk ? lesser<uint32_t>(in_window, 2 * p.chunk) : in_window) + (is_tree() ? kMostDrafts : count);
  }

  // Keys that all of the queries see. A tile that this range holds needs no masking.
  JITKV_DEVICE KeyRange common_keys(QueryTile queries) const {
    if (is_tree()) return between(request.length - 1, request.position(0) - 1);
    return between(queries.length - 1, queries.position(0));
  }

  // A query past the tile's last sees what that one does.
  JITKV_DEVICE VisibleKeys visible(QueryTile queries, int query) const {
    query = lesser(query, queries.count - 1);
    if (!is_tree()) return {between(queries.position(query), queries.position(query))};
    const int first_new = request.position(0);
    uint64_t tree = ancestors(queries.first_row + query);
    const KeyRange range = between(position_of(tree), request.length - 1, position_of(tree));
    // Rarely, a window or a chunk ends among the drafts, each of which has a position of its own.
    if (!range.holds(first_new, request.count)) {
#pragma unroll 1
      for (int draft = 0; draft < request.count; ++draft) {
        if (!range.meets(position_of(ancestors(request.first_row + draft)), 1)) tree &= ~(uint64_t(1) << draft);
      }
    }
    return {{lesser(range.sink_end, first_new), range.begin, first_new}, first_new, tree};
  }

 private:
  JITKV_DEVICE bool is_tree() const { return p.has_tree && request.count <= lesser(request.length, kMostDrafts); }

  JITKV_DEVICE uint64_t ancestors(int row) const {
    return at<uint64_t>(p.tree + row * p.tree_stride) & ~uint64_t(0) >> (kMostDrafts - request.count);
  }

  JITKV_DEVICE int position_of(uint64_t ancestors) const {
    return request.position(0) + greater(count_bits(ancestors), 1) - 1;
  }

  // From the first key that position `first` sees to the last that `last` sees.
  JITKV_DEVICE KeyRange between(int first, int last) const { return between(first, last, last); }

  JITKV_DEVICE KeyRange between(int first, int last, int in_last_chunk) const {
    int end = p.is_causal || last < 0 ? greater(last + 1, 0) : request.length;
    int begin = greater(greater(first, 0) + 1 - int(p.window), 0), sink_end = p.sink_tokens;
    if (p.chunk) {
      const auto chunk_start = [&](int position) {
        return int(greater(position, 0) / greater<uint32_t>(p.chunk, 1) * p.chunk);
      };
      if (chunk_start(first) > 0) sink_end = 0;
      begin = greater(begin, chunk_start(first)), end = lesser(end, chunk_start(in_last_chunk) + int(p.chunk));
    }
    return {lesser(sink_end, begin), kHasPrefixes<P> ? greater(begin, request.shared_keys) : begin, end};
  }
};

}  // namespace jitkv

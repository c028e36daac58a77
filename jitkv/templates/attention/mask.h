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
};

// A query sees the last `window` keys up to its own, and the first `sink_tokens`.
template <class P>
struct Mask {
  const P& p;

  // The keys that any of the queries sees.
  JITKV_DEVICE KeyRange keys_for(QueryTile queries) const {
    const int end = greater(queries.length, 0);
    const int begin = greater(greater(queries.position(0), 0) + 1 - int(p.window), 0);
    return {lesser(int(p.sink_tokens), begin), begin, end};
  }

  // A bound on the keys that `count` consecutive queries see together.
  JITKV_DEVICE uint32_t most_keys(int count) const { return p.sink_tokens + p.window + count; }

  // False only if each of the queries sees each of the `count` keys.
  JITKV_DEVICE bool needs_masking(QueryTile queries, int first_key, int count) const {
    return (first_key + count - 1 > queries.position(0)) | (first_key < queries.length - int(p.window));
  }

  JITKV_DEVICE bool visible(QueryTile queries, int query, int key) const {
    const uint32_t reach = key < int(p.sink_tokens) ? INT32_MAX : p.window;
    return uint32_t(queries.position(query)) - key < reach;
  }
};

}  // namespace jitkv

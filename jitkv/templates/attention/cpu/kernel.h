// attend, decode and decode_mla: checks the indices, then shares the Q tiles among the threads.
#pragma once
#include "attention/cpu/mainloop.h"

namespace jitkv {

// Each tile loads the keys anew, so a tile has as many rows as keep its Q and O in the L2 cache.
int tile_rows(const auto& p) {
  constexpr int kTileFloats = 112 << 10, kMostSteps = 8;
  const int steps = kTileFloats / (kStepRows * (p.key.head_dim + p.rope.head_dim + p.value.head_dim));
  return lesser(greater(steps, 1), kMostSteps) * kStepRows;
}

int64_t rows_of(const auto& p, QueryTile queries) { return queries.count * (p.query_heads / p.kv_heads); }

struct Workload {
  int64_t tiles = 0;
  int64_t most_rows = 0;  // of a tile
  double elements = 0;    // of K and V, once for each query
};

// Comes before any write, so that a bad call changes nothing.
template <class Params>
Status check_requests(const Params& p, Context& context, Workload& workload) {
  Status status = Status::kOk;
  const auto fail = [&](Fault fault, int64_t value) {
    if (status == Status::kOk) status = context.fail(fault, value);
  };
  for (int request = 0; request < p.requests && status == Status::kOk; ++request) {
    const QueryTile queries = read_request(p, request, fail);
    if (queries.count == 0) continue;
    const KeyRange visible = Mask<Params>{p, queries}.keys_for(queries);
    for (int64_t column = 0; p.is_sparse && column < visible.end; ++column)
      checked_slot(p, table_entry(p.table, request, column), fail);
    for (int64_t column = 0; !p.is_sparse && column * p.page_size < visible.end; ++column) {
      if (visible.meets(column * p.page_size, p.page_size))
        checked_page(p, table_entry(p.table, request, column), fail);
    }
    const double keys = visible.sink_end + visible.end - visible.begin + kBlockKeys / 2;
    workload.tiles += ceil_div(rows_of(p, queries), tile_rows(p)) * p.kv_heads;
    workload.most_rows = greater(workload.most_rows, lesser(rows_of(p, queries), tile_rows(p)));
    workload.elements += keys * queries.count * p.kv_heads * (p.key.head_dim + p.value.head_dim);
  }
  return status;
}

// Tokens of no request get what a query with no keys does.
void clear_tokens(const auto& p, int64_t begin, int64_t end) {
  for (int64_t token = begin; token < end; ++token) {
    for (uint32_t head = 0; head < p.query_heads; ++head) {
      for (int dim = 0; dim < p.value.head_dim; ++dim)
        store_float<decltype(p.out)::format>(row_address(p.out, token, head, dim), 0);
      if (p.lse.address) at<float>(row_address(p.lse, token, head)) = -INFINITY;
    }
  }
}

template <class Params>
Status run_decode(const Params& p, Context& context) {
  Workload workload;
  JITKV_TRY(check_requests(p, context, workload));
  if (p.is_ragged) {
    clear_tokens(p, 0, p.requests ? load_index(p.starts, 0) : p.tokens);
    if (p.requests) clear_tokens(p, load_index(p.starts, p.requests), p.tokens);
  }

  const int64_t most_rows = workload.most_rows;
  // Tiles differ in cost, so each thread takes the next one until none is left.
  int64_t next_tile = 0;
  const auto take_tile = [&] { return __atomic_fetch_add(&next_tile, 1, __ATOMIC_RELAXED); };
  const int64_t most_threads = lesser<double>(workload.tiles, 1 + workload.elements / (2 * kElementsPerThread));
  context.parallel_for(most_threads, 1, [&](int64_t) {
    int64_t tile = take_tile(), end = 0;
    if (tile >= workload.tiles) return;
    Mainloop<Params> mainloop(p, most_rows);
    for (int request = 0; request < p.requests; ++request) {
      QueryTile queries = read_request(p, request);
      const int64_t rows = rows_of(p, queries), tiles_per_head = ceil_div(rows, most_rows);
      for (end += tiles_per_head * p.kv_heads; tile < end; tile = take_tile()) {
        const std::conditional_t<Params::is_sparse, ListedKeys<Params>, PagedKeys<Params>> source{p, request};
        queries.length = source.length();
        // Backwards, since the last rows see the most keys.
        const int64_t index = end - 1 - tile, first = index % tiles_per_head * most_rows;
        mainloop.run(source, {queries, uint32_t(index / tiles_per_head), first, int(lesser(rows - first, most_rows))});
      }
    }
  });
  return Status::kOk;
}

}  // namespace jitkv

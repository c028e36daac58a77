// Reads a request's queries, length and pages, and refuses bad ones. For the CPU and the GPU.
#pragma once
#include "common/address.h"

namespace jitkv {

// Consecutive queries of one request, perhaps all. The last of them is at position `length - 1`.
struct QueryTile {
  int first_row, count, length;
  int shared_keys;  // the first ones, which are left to the launch for the shared prefixes

  // Negative for a query that comes before the first key, and so sees none.
  JITKV_DEVICE int position(int query) const { return length - count + query; }
  JITKV_DEVICE QueryTile part(int first, int most) const {
    const int taken = lesser(count - first, most);
    return {first_row + first, taken, position(first) + taken, shared_keys};
  }
};

// Whether a launch is one of the two that attend with shared prefixes, and whether it is the one for those.
template <class P>
constexpr bool kHasPrefixes = requires { P::prefixes; };
template <class P>
constexpr bool kReadsPrefixes = requires { requires bool(decltype(P::prefixes)::is_shared); };
template <class P>
constexpr bool kLeavesPrefixes = kHasPrefixes<P> && !kReadsPrefixes<P>;

// The rows of the table and of the query. Stale prefixes may name any, so they are clamped.
template <class P>
JITKV_DEVICE int table_row(const P& p, int request) {
  if constexpr (kReadsPrefixes<P>)
    return lesser<uint32_t>(at<int>(p.prefixes.table_rows + 4 * request), p.requests - 1);
  else return request;
}

template <class P>
JITKV_DEVICE int query_row(const P& p, int row) {
  if constexpr (kReadsPrefixes<P>) {
    const int token = at<int>(p.prefixes.query_rows + 4 * lesser<int64_t>(row, p.prefixes.rows - 1));
    return lesser<uint32_t>(token, p.tokens - 1);
  } else {
    return row;
  }
}

template <class P>
JITKV_DEVICE int64_t listed_rows(const P& p) {
  if constexpr (kReadsPrefixes<P>) return p.prefixes.rows;
  else return p.tokens;
}

struct IgnoreFault {
  JITKV_DEVICE void operator()(Fault, int64_t) const {}
};

// Calls on_fault(fault, value) for a bad start or length, and then gives a harmless request.
template <class P, class OnFault = IgnoreFault>
JITKV_DEVICE QueryTile read_request(const P& p, int request, OnFault on_fault = {}) {
  int64_t first = request, end = request + 1, length = p.has_lengths ? load_index(p.lengths, request) : p.longest;
  if (P::is_sparse) length = lesser(length, p.longest);
  int shared_keys = 0, group_row = 0;
  if constexpr (kLeavesPrefixes<P>)
    shared_keys = at<int>(p.prefixes.shared_keys + 4 * request),
    group_row = at<int>(p.prefixes.group_rows + 4 * request);
  if (p.is_ragged) {
    first = load_index(p.starts, request), end = load_index(p.starts, request + 1);
    if (first < 0 || end < first || end > listed_rows(p)) {
      on_fault(Fault::kRow, first < 0 ? first : end);
      first = end = 0;
    }
  }
  if (length < 0 || length > p.longest) {
    if (end > first) on_fault(Fault::kLength, length);
    length = length < 0 ? 0 : p.longest;
  }
  if (p.is_ragged && (end - first < p.least_queries || end - first > p.most_queries)) end = first;
  const int count = end - first;
  if constexpr (kLeavesPrefixes<P>) {
    const bool is_listed = group_row >= 0 && group_row <= p.prefixes.rows - count;
    shared_keys = is_listed ? greater<int>(lesser<int64_t>(shared_keys, length - count), 0) : 0;
  }
  return {int(first), count, int(length), shared_keys};
}

// The page of a table entry, or -1 after on_fault(fault, value).
JITKV_DEVICE int64_t checked_page(const auto& p, int64_t entry, auto on_fault) {
  const int64_t page = entry < 0 ? entry : page_of(p.table, entry);
  if (in_range(page, p.pages)) return page;
  on_fault(entry < 0 ? Fault::kMissingPage : Fault::kPage, page == INT64_MAX ? entry : page);
  return -1;
}

// The same for an entry in a list of slots, where a negative one is only skipped.
JITKV_DEVICE int64_t checked_slot(const auto& p, int64_t slot, auto on_fault) {
  if (in_range(slot, p.pages * p.page_size)) return slot;
  if (slot >= 0) on_fault(Fault::kSlot, slot);
  return -1;
}

}  // namespace jitkv

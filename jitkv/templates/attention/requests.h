// Reads a request's queries, length and pages, and refuses bad ones. For the CPU and the GPU.
#pragma once
#include "common/address.h"

namespace jitkv {

// Consecutive queries of one request, perhaps all. The last of them is at position `length - 1`.
struct QueryTile {
  int first_row, count, length;

  // Negative for a query that comes before the first key, and so sees none.
  JITKV_DEVICE int position(int query) const { return length - count + query; }
  JITKV_DEVICE QueryTile part(int first, int most) const {
    const int taken = lesser(count - first, most);
    return {first_row + first, taken, position(first) + taken};
  }
};

struct IgnoreFault {
  JITKV_DEVICE void operator()(Fault, int64_t) const {}
};

// Calls on_fault(fault, value) for a bad start or length, and then gives a harmless request.
template <class P, class OnFault = IgnoreFault>
JITKV_DEVICE QueryTile read_request(const P& p, int request, OnFault on_fault = {}) {
  int64_t first = request, end = request + 1, length = load_index(p.lengths, request);
  if (p.is_ragged) {
    first = load_index(p.starts, request), end = load_index(p.starts, request + 1);
    if (first < 0 || end < first || end > p.tokens) {
      on_fault(Fault::kRow, first < 0 ? first : end);
      first = end = 0;
    }
  }
  if (length < 0 || length > p.longest) {
    if (end > first) on_fault(Fault::kLength, length);
    length = length < 0 ? 0 : p.longest;
  }
  return {int(first), int(end - first), int(length)};
}

// The page of a table entry, or -1 after on_fault(fault, value).
JITKV_DEVICE int64_t checked_page(const auto& p, int64_t entry, auto on_fault) {
  const int64_t page = entry < 0 ? entry : page_of(p.table, entry);
  if (in_range(page, p.pages)) return page;
  on_fault(entry < 0 ? Fault::kMissingPage : Fault::kPage, page == INT64_MAX ? entry : page);
  return -1;
}

}  // namespace jitkv

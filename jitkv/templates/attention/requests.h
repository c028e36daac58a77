// Which queries a request has and which keys they see. Shared by the CPU and GPU kernels.
#pragma once
#include "common/address.h"

namespace jitkv {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
// A running maximum starts here, not at -inf, so that no difference of two is NaN.
constexpr float kLowestScore = -3.4028234e38f;

// Some queries of one request, the last of them at position `length - 1`.
struct Queries {
  int first_row, count, length;

  // Negative for a query that comes before the first key, and so sees none.
  JITKV_DEVICE int position(int query) const { return length - count + query; }
  JITKV_DEVICE Queries part(int first, int most) const {
    const int taken = lesser(count - first, most);
    return {first_row + first, taken, position(first) + taken};
  }
};

struct IgnoreFault {
  JITKV_DEVICE void operator()(Fault, int64_t) const {}
};

// Calls on_fault(fault, value) for a bad start or length, and then gives a harmless request.
template <class P, class OnFault = IgnoreFault>
JITKV_DEVICE Queries read_request(const P& p, int request, OnFault on_fault = {}) {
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

// The keys [0, sink_end) and [begin, end): all that any of some queries sees.
struct Visible {
  int sink_end, begin, end;

  template <class P>
  static JITKV_DEVICE Visible to(const P& p, Queries queries) {
    const int end = greater(queries.length, 0);
    const int begin = greater(greater(queries.position(0), 0) + 1 - int(p.window), 0);
    return {lesser(int(p.sink_tokens), begin), begin, end};
  }

  JITKV_DEVICE bool meets(int first, int count) const {
    return (first < sink_end) | ((first + count > begin) & (first < end));
  }
};

// The page of a table entry, or -1 after on_fault(fault, value).
template <class P, class OnFault>
JITKV_DEVICE int64_t checked_page(const P& p, int64_t entry, OnFault on_fault) {
  const int64_t page = entry < 0 ? entry : page_of(p.table, entry);
  if (in_range(page, p.pages)) return page;
  on_fault(entry < 0 ? Fault::kMissingPage : Fault::kPage, page == INT64_MAX ? entry : page);
  return -1;
}

// A product of query and key as a logit, in base 2.
template <class P>
JITKV_DEVICE float to_logit(const P& p, float product) {
  if (p.softcap > 0) return p.softcap * kLog2E * tanhf(product * (p.softmax_scale / p.softcap));
  return product * (p.softmax_scale * kLog2E);
}

}  // namespace jitkv

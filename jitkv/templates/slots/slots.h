// compute_slots for one row. Shared by the CPU and GPU kernels.
#pragma once
#include "attention/requests.h"

namespace jitkv {

struct Appended {
  int64_t slot = -1, position = 0;
};

JITKV_DEVICE void check_starts(const auto& p, int64_t request, auto on_fault) {
  const int64_t first = load_index(p.starts, request), end = load_index(p.starts, request + 1);
  if (first < 0 || end < first || end > p.rows) on_fault(Fault::kRow, first < 0 ? first : end);
}

// A row that belongs to no request, or that calls on_fault(fault, value), is padding.
JITKV_DEVICE Appended find_slot(const auto& p, int64_t row, auto on_fault) {
  if (p.requests == 0) return {};
  const int64_t request = request_of(p.starts, p.requests, row);
  const int64_t first = load_index(p.starts, request), end = load_index(p.starts, request + 1);
  const int64_t length = load_index(p.lengths, request);
  if (row < first || row >= end) return {};
  if (length < 0 || length > p.longest) return on_fault(Fault::kLength, length), Appended{};
  const int64_t position = length - (end - row);
  if (position < 0) return on_fault(Fault::kPosition, position), Appended{};
  const Place column = place_of(position, p.page_size);
  const int64_t page = checked_page(p, table_entry(p.table, request, column.page), on_fault);
  return page < 0 ? Appended{} : Appended{page * p.page_size + column.token, position};
}

JITKV_DEVICE void store_index(const auto& indices, int64_t i, int64_t value) {
  char* const address = indices.address + i * indices.stride;
  if (indices.bytes == 8) at<int64_t>(address) = value;
  else at<int32_t>(address) = value;
}

JITKV_DEVICE void store_slot(const auto& p, int64_t row, Appended appended) {
  store_index(p.slots, row, appended.slot);
  if (p.positions.address) store_index(p.positions, row, appended.position);
}

}  // namespace jitkv

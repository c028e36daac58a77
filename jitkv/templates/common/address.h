// Where things lie. The structs are those of ops/arguments/views.py; strides are in bytes, offsets
// 64-bit.
#pragma once
#include "common/math.h"

namespace jitkv {

// The order of ScaleKind in ops/arguments/scales.py.
enum ScaleKind : int64_t { kNoScale, kTensorScale, kHeadScale, kPageScale, kTokenScale };

struct Place {
  int64_t page;
  uint32_t token;  // in the page
};

JITKV_DEVICE Place place_of(uint64_t slot, uint32_t page_size) {
  return {static_cast<int64_t>(slot / page_size), static_cast<uint32_t>(slot % page_size)};
}

// An axis that a layout may split into an outer and an inner part.
JITKV_DEVICE int64_t axis_offset(const auto& axis, uint32_t index) {
  const uint32_t inner = axis.inner;
  return int64_t(index / inner) * axis.stride + int64_t(index % inner) * axis.inner_stride;
}

// Of a dim within its row. The axis of a 4-bit row counts bytes.
template <class Cache>
JITKV_DEVICE int64_t dim_offset(const Cache& cache, uint32_t dim) {
  return axis_offset(cache.dim, kIsFourBit<Cache::format> ? dim / 2 : dim);
}

JITKV_DEVICE char* cache_address(const auto& cache, Place place, uint32_t head, uint32_t dim = 0) {
  return cache.address + place.page * cache.page_stride + axis_offset(cache.token, place.token) +
         int64_t(head) * cache.head_stride + dim_offset(cache, dim);
}

// A [tokens, heads, width] tensor.
JITKV_DEVICE char* row_address(const auto& rows, int64_t token, uint32_t head, uint32_t dim = 0) {
  return rows.address + token * rows.token_stride + int64_t(head) * rows.head_stride + int64_t(dim) * rows.dim_stride;
}

JITKV_DEVICE char* scale_address(const auto& scale, Place place, uint32_t head) {
  return scale.address + place.page * scale.page_stride + int64_t(place.token) * scale.token_stride +
         int64_t(head) * scale.head_stride;
}

JITKV_DEVICE float load_scale(const auto& scale, Place place, uint32_t head) {
  return scale.kind == kNoScale ? 1.f : at<float>(scale_address(scale, place, head));
}

// An int32 or int64 element. Two loads and no branch serve both, so they share a binary.
JITKV_DEVICE int64_t load_integer(char* address, int64_t bytes) {
  const uint32_t low = at<uint32_t>(address);
  const int32_t high = at<int32_t>(address + bytes - 4);
  return int64_t(uint64_t(bytes == 8 ? high : high >> 31) << 32 | low);
}

JITKV_DEVICE int64_t load_index(const auto& indices, int64_t i) {
  return load_integer(indices.address + i * indices.stride, indices.bytes);
}

JITKV_DEVICE int64_t table_entry(const auto& table, int64_t request, int64_t column) {
  return load_integer(table.address + request * table.row_stride + column * table.column_stride, table.bytes);
}

// The page that an entry >= 0 means. It saturates, so that a huge entry cannot wrap into range.
JITKV_DEVICE int64_t page_of(const auto& table, int64_t entry) {
  return entry > table.largest_entry ? INT64_MAX : entry * table.page_scale + table.page_offset;
}

JITKV_DEVICE bool in_range(int64_t index, int64_t count) { return uint64_t(index) < uint64_t(count); }

// The last request whose start is at most `row`, or 0.
JITKV_DEVICE int64_t request_of(const auto& starts, int64_t requests, int64_t row) {
  int64_t low = 0, high = requests;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    if (load_index(starts, middle) <= row) low = middle;
    else high = middle;
  }
  return low;
}

}  // namespace jitkv

// gather.
#pragma once
#include "common/four_bit.cpu.h"

namespace jitkv {

template <class Operand>
void read_elements(const Operand& kv, char* row, Place place, uint32_t head, int64_t begin, int64_t end, float scale) {
  constexpr Format kFrom = decltype(Operand::cache)::format, kTo = decltype(Operand::rows)::format;
  const int64_t stride = kv.rows.dim_stride;
  for_each_cached(kv.cache, place, head, begin, end, [=](int64_t dim, char* source) {
    char* const target = row + dim * stride;
    if constexpr (kFrom == kTo) at<Bits<kTo>>(target) = at<Bits<kFrom>>(source);
    else if constexpr (Operand::scaling == Scaling::kNone) store_float<kTo>(target, load_float<kFrom>(source));
    else store_float<kTo>(target, load_float<kFrom>(source) * scale);
  });
}

template <class Operand>
void read_four_bit_row(const Operand& kv, char* row, Place place, uint32_t head) {
  using RowCodec = Codec<decltype(Operand::cache)>;
  constexpr Format kTo = decltype(Operand::rows)::format;
  float x[kMostFourBitDims];
  read_four_bit(kv, place, head, 1.f, x);
  // The step comes last, so that no sum of the rotation overflows.
  if (RowCodec::kIsInt4) hadamard(x, kv.head_dim);
  const float scale = RowCodec::row_scale(kv.scale, place, head);
  for (int64_t dim = 0, dims = kv.head_dim, stride = kv.rows.dim_stride; dim < dims; ++dim)
    store_float<kTo>(row + dim * stride, RowCodec::template fit<kTo>(x[dim] * scale));
}

// A negative page reads as zeros.
template <class Params, class Operand>
void read_token(const Params& p, const Operand& kv, int64_t token, Place place) {
  for (uint32_t head = 0; Operand::present && head < p.heads; ++head) {
    char* const row = row_address(kv.rows, token, head);
    if (place.page < 0) {
      for (int64_t dim = 0; dim < kv.head_dim; ++dim) {
        at<Bits<decltype(Operand::rows)::format>>(row + dim * kv.rows.dim_stride) = 0;
      }
    } else if constexpr (kIsFourBit<decltype(Operand::cache)::format>) {
      read_four_bit_row(kv, row, place, head);
    } else if (is_plain_copy(kv)) {
      memmove(row, cache_address(kv.cache, place, head), kv.head_dim * kv.rows.dim_stride);
    } else {
      for_each_scale(kv, place, head, [&](int64_t begin, int64_t end, float scale) {
        read_elements(kv, row, place, head, begin, end, scale);
      });
    }
  }
}

int64_t first_position(const auto& p, int64_t request) { return p.has_first ? load_index(p.first, request) : 0; }

Place place_at(const auto& p, int64_t request, int64_t position) {
  const Place column = place_of(position, p.page_size);
  const int64_t entry = table_entry(p.table, request, column.page);
  return {entry < 0 ? -1 : page_of(p.table, entry), column.token};
}

Status check_request(const auto& p, int64_t request, Context& context) {
  const int64_t start = load_index(p.starts, request), end = load_index(p.starts, request + 1);
  if (start < 0) return context.fail(Fault::kRow, start);
  if (end < start || end > p.rows) return context.fail(Fault::kRow, end);
  for (int64_t i = 0; i < end - start; ++i) {
    const int64_t position = first_position(p, request) + i;
    if (!in_range(position, p.table.columns * p.page_size)) return context.fail(Fault::kPosition, position);
    const int64_t page = place_at(p, request, position).page;
    if (page >= p.pages) return context.fail(Fault::kPage, page);
  }
  return Status::kOk;
}

template <class Params>
Status run_gather(const Params& p, Context& context) {
  for (int64_t request = 0; request < p.requests; ++request) {
    JITKV_TRY(check_request(p, request, context));
  }
  const int64_t begin = load_index(p.starts, 0), end = load_index(p.starts, p.requests);
  context.parallel_for(end - begin, kElementsPerThread / (p.heads * p.key.head_dim), [&](int64_t i) {
    const int64_t row = begin + i, request = request_of(p.starts, p.requests, row);
    const int64_t position = first_position(p, request) + row - load_index(p.starts, request);
    const Place place = place_at(p, request, position);
    read_token(p, p.key, row, place);
    read_token(p, p.value, row, place);
  });
  return Status::kOk;
}

}  // namespace jitkv

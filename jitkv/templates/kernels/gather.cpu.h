// gather.
#include "common/side.cpu.h"

namespace jitkv {

JITKV_PARAMS;

template <class Side>
void read_elements(const Side& side, char* row, Place place, uint32_t head, int64_t begin,
                   int64_t end, float scale) {
  constexpr Format kFrom = decltype(Side::cache)::format, kTo = decltype(Side::rows)::format;
  const int64_t stride = side.rows.dim_stride;
  for_each_cached(side.cache, place, head, begin, end, [=](int64_t dim, char* source) {
    char* const target = row + dim * stride;
    if constexpr (kFrom == kTo) at<Bits<kTo>>(target) = at<Bits<kFrom>>(source);
    else if constexpr (Side::scaling == Scaling::kNone)
      store_float<kTo>(target, load_float<kFrom>(source));
    else store_float<kTo>(target, load_float<kFrom>(source) * scale);
  });
}

// A negative page reads as zeros.
template <class Side>
void read_token(const Params& p, const Side& side, int64_t token, Place place) {
  for (uint32_t head = 0; Side::present && head < p.heads; ++head) {
    char* const row = row_address(side.rows, token, head);
    if (place.page < 0) {
      for (int64_t dim = 0; dim < side.width; ++dim) {
        at<Bits<decltype(Side::rows)::format>>(row + dim * side.rows.dim_stride) = 0;
      }
    } else if (is_plain_copy(side)) {
      memmove(row, cache_address(side.cache, place, head), side.width * side.rows.dim_stride);
    } else if (Side::scaling == Scaling::kPerTile) {
      for (int64_t dim = 0; dim < side.width; dim += kTileWidth) {
        const float scale = at<float>(tile_scale_address(side.cache, place, head, dim));
        read_elements(side, row, place, head, dim, dim + kTileWidth, scale);
      }
    } else {
      read_elements(side, row, place, head, 0, side.width, load_scale(side.scale, place, head));
    }
  }
}

inline int64_t first_position(const Params& p, int64_t request) {
  return p.has_first ? load_index(p.first, request) : 0;
}

inline Place place_at(const Params& p, int64_t request, int64_t position) {
  const Place column = place_of(position, p.page_size);
  const int64_t entry = table_entry(p.table, request, column.page);
  return {entry < 0 ? -1 : page_of(p.table, entry), column.token};
}

inline Status check_request(const Params& p, int64_t request, Context& context) {
  const int64_t start = load_index(p.starts, request), end = load_index(p.starts, request + 1);
  if (start < 0) return context.fail(Fault::kRow, start);
  if (end < start || end > p.rows) return context.fail(Fault::kRow, end);
  for (int64_t i = 0; i < end - start; ++i) {
    const int64_t position = first_position(p, request) + i;
    if (!in_range(position, p.table.columns * p.page_size))
      return context.fail(Fault::kPosition, position);
    const int64_t page = place_at(p, request, position).page;
    if (page >= p.pages) return context.fail(Fault::kPage, page);
  }
  return Status::kOk;
}

inline Status run(const Params& p, Context& context) {
  for (int64_t request = 0; request < p.requests; ++request) {
    if (Status status = check_request(p, request, context); status != Status::kOk) return status;
  }
  const int64_t begin = load_index(p.starts, 0), end = load_index(p.starts, p.requests);
  context.parallel_for(end - begin, kElementsPerThread / (p.heads * p.key.width), [&](int64_t i) {
    const int64_t row = begin + i, request = request_of(p.starts, p.requests, row);
    const int64_t position = first_position(p, request) + row - load_index(p.starts, request);
    const Place place = place_at(p, request, position);
    read_token(p, p.key, row, place);
    read_token(p, p.value, row, place);
  });
  return Status::kOk;
}

}  // namespace jitkv

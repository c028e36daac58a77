// write_quantized with a scale per page.
#include "common/page_scale.h"
#include "common/side.cpu.h"

namespace jitkv {

JITKV_PARAMS;

// Tokens [begin, end) go to one page.
template <class Side>
void write_run(const Params& p, const Side& side, uint32_t head, int64_t begin, int64_t end) {
  constexpr Format kFormat = decltype(Side::cache)::format;
  float amax = 0;
  for (int64_t token = begin; token < end; ++token) {
    amax = greater(amax, row_amax(rows_holding(side, token), token, head, 0, side.width));
  }
  const Place first = place_of(load_index(p.slots, begin), p.page_size);
  float& scale = at<float>(scale_address(side.scale, first, head));
  const float old_scale = scale, needed = computed_scale(amax, PlainDivisor{side.scale_max});
  if (replaces_scale(first, old_scale, needed)) {
    scale = needed;
    for (uint32_t earlier = 0; earlier < first.token; ++earlier) {
      for_each_cached(side.cache, {first.page, earlier}, head, 0, side.width, [=](int64_t, char* q) {
        store_float<kFormat>(q, load_float<kFormat>(q) * old_scale / needed);
      });
    }
  }
  for (int64_t token = begin; token < end; ++token) {
    write_elements(side, row_address(rows_holding(side, token), token, head), side.rows.dim_stride,
                   place_of(load_index(p.slots, token), p.page_size), head, 0, side.width, scale);
  }
}

template <class Side>
void write_head(const Params& p, const Side& side, uint32_t head) {
  auto page_of_token = [&](int64_t token) {
    const int64_t slot = load_index(p.slots, token);
    return is_skipped(p.slots, slot) ? -1 : slot / p.page_size;
  };
  for (int64_t begin = 0, end = 0; begin < p.tokens; begin = end) {
    const int64_t page = page_of_token(begin);
    while (end < p.tokens && page_of_token(end) == page) ++end;
    if (page >= 0) write_run(p, side, head, begin, end);
  }
}

inline Status run(const Params& p, Context& context) {
  if (Status status = check_slots(p.slots, p.tokens, context); status != Status::kOk) return status;
  const int64_t grain = kElementsPerThread / (p.tokens * p.key.width);
  context.parallel_for(p.heads * (1 + p.value.present), grain, [&](int64_t task) {
    if (task < p.heads) write_head(p, p.key, task);
    else write_head(p, p.value, task - p.heads);
  });
  return Status::kOk;
}

}  // namespace jitkv

// write_quantized with a scale per page.
#pragma once
#include "write/page_scale.h"
#include "common/kv_operand.cpu.h"

namespace jitkv {

// Tokens [begin, end) go to one page.
template <class Params, class Operand>
void write_run(const Params& p, const Operand& kv, uint32_t head, int64_t begin, int64_t end) {
  constexpr Format kFormat = decltype(Operand::cache)::format;
  float amax = 0;
  for (int64_t token = begin; token < end; ++token) {
    amax = greater(amax, row_amax(rows_holding(kv, token), token, head, 0, kv.head_dim));
  }
  const Place first = place_of(load_index(p.slots, begin), p.page_size);
  float& scale = at<float>(scale_address(kv.scale, first, head));
  const float old_scale = scale, needed = computed_scale(amax, PlainDivisor{kv.scale_max});
  if (replaces_scale(first, old_scale, needed)) {
    scale = needed;
    for (uint32_t earlier = 0; earlier < first.token; ++earlier) {
      for_each_cached(kv.cache, {first.page, earlier}, head, 0, kv.head_dim,
                      [=](int64_t, char* q) { store_float<kFormat>(q, load_float<kFormat>(q) * old_scale / needed); });
    }
  }
  for (int64_t token = begin; token < end; ++token) {
    write_elements(kv, row_address(rows_holding(kv, token), token, head), kv.rows.dim_stride,
                   place_of(load_index(p.slots, token), p.page_size), head, 0, kv.head_dim, scale);
  }
}

void write_head(const auto& p, const auto& kv, uint32_t head) {
  auto page_of_token = [&](int64_t token) {
    const int64_t slot = load_index(p.slots, token);
    return is_skipped(p.slots, slot) ? -1 : slot / p.page_size;
  };
  for (int64_t begin = 0, end = 0; begin < p.tokens; begin = end) {
    const int64_t page = page_of_token(begin);
    while (end < p.tokens && page_of_token(end) == page) ++end;
    if (page >= 0) write_run(p, kv, head, begin, end);
  }
}

template <class Params>
Status run_write_page_scaled(const Params& p, Context& context) {
  JITKV_TRY(check_slots(p.slots, p.tokens, context));
  const int64_t grain = kElementsPerThread / (p.tokens * p.key.head_dim);
  context.parallel_for(p.heads * (1 + p.value.present), grain, [&](int64_t task) {
    if (task < p.heads) write_head(p, p.key, task);
    else write_head(p, p.value, task - p.heads);
  });
  return Status::kOk;
}

}  // namespace jitkv

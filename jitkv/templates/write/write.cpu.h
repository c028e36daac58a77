// write, and write_quantized with a scale per token.
#pragma once
#include "write/row.cpu.h"

namespace jitkv {

template <class Params, class Operand>
void write_token(const Params& p, const Operand& kv, int64_t token, Place place) {
  if constexpr (Operand::present) {
    const int64_t row_bytes = kv.head_dim * kv.rows.dim_stride;
    if (is_plain_copy(kv) && kv.rows.head_stride == row_bytes && kv.cache.head_stride == row_bytes) {
      memmove(cache_address(kv.cache, place, 0), row_address(kv.rows, token, 0), p.heads * row_bytes);
      return;
    }
    for (uint32_t head = 0; head < p.heads; ++head) write_row(kv, token, head, place);
  }
}

template <class Params>
Status run_write(const Params& p, Context& context) {
  JITKV_TRY(check_slots(p.slots, p.tokens, context));
  // Element by element, a token takes several times as long, so fewer are worth a thread.
  const int64_t token_cost = p.heads * p.key.head_dim * (is_plain_copy(p.key) ? 1 : 8);
  context.parallel_for(p.tokens, kElementsPerThread / token_cost, [&](int64_t token) {
    const int64_t slot = load_index(p.slots, token);
    if (is_skipped(p.slots, slot)) return;
    write_token(p, p.key, token, place_of(slot, p.page_size));
    write_token(p, p.value, token, place_of(slot, p.page_size));
  });
  return Status::kOk;
}

}  // namespace jitkv

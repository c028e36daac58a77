// write, and write_quantized with a scale per token.
#pragma once
#include "common/four_bit.cpu.h"

namespace jitkv {

template <class Params, class Operand>
void write_token(const Params& p, const Operand& kv, int64_t token, Place place) {
  if constexpr (Operand::present) {
    const int64_t stride = kv.rows.dim_stride, row_bytes = kv.head_dim * stride;
    if (is_plain_copy(kv) && kv.rows.head_stride == row_bytes && kv.cache.head_stride == row_bytes) {
      memmove(cache_address(kv.cache, place, 0), row_address(kv.rows, token, 0), p.heads * row_bytes);
      return;
    }
    for (uint32_t head = 0; head < p.heads; ++head) {
      char* const source = row_address(kv.rows, token, head);
      using RowCodec = Codec<decltype(Operand::cache)>;
      if constexpr (kIsFourBit<RowCodec::kElement>) {
        write_four_bit(kv, source, stride, place, head);
      } else if constexpr (RowCodec::kHasBlockScales) {
        for (int64_t dim = 0; dim < kv.head_dim; dim += RowCodec::kScaleBlock) {
          const int64_t end = dim + RowCodec::kScaleBlock;
          const float amax = row_amax(kv.rows, token, head, dim, end);
          const float scale = RowCodec::scale_for(amax, PlainDivisor{kv.scale_max});
          at<float>(RowCodec::scale_address(kv.cache, place, head, dim)) = scale;
          write_elements(kv, source, stride, place, head, dim, end, scale);
        }
      } else if constexpr (Operand::scaling == Scaling::kPerToken) {
        const float amax = row_amax(kv.rows, token, head, 0, kv.head_dim);
        const float scale = computed_scale(amax, PlainDivisor{kv.scale_max});
        at<float>(scale_address(kv.scale, place, head)) = scale;
        write_elements(kv, source, stride, place, head, 0, kv.head_dim, scale);
      } else if (is_plain_copy(kv)) {
        memmove(cache_address(kv.cache, place, head), source, row_bytes);
      } else {
        const float scale = load_scale(kv.scale, place, head);
        write_elements(kv, source, stride, place, head, 0, kv.head_dim, scale);
      }
    }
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

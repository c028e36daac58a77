// Writes one row of K or V, with the scales that it needs.
#pragma once
#include "common/four_bit.cpu.h"

namespace jitkv {

template <class Operand>
void write_row(const Operand& kv, int64_t token, uint32_t head, Place place) {
  using RowCodec = Codec<decltype(Operand::cache)>;
  char* const source = row_address(kv.rows, token, head);
  const int64_t stride = kv.rows.dim_stride;
  if constexpr (kIsFourBit<RowCodec::kElement>) {
    write_four_bit(kv, source, stride, place, head);
  } else if constexpr (RowCodec::kHasBlockScales) {
    for (int64_t dim = 0; dim < kv.head_dim; dim += RowCodec::kScaleBlock) {
      const int64_t end = dim + RowCodec::kScaleBlock;
      const float scale = RowCodec::scale_for(row_amax(kv.rows, token, head, dim, end), PlainDivisor{kv.scale_max});
      at<float>(RowCodec::scale_address(kv.cache, place, head, dim)) = scale;
      write_elements(kv, source, stride, place, head, dim, end, scale);
    }
  } else if constexpr (Operand::scaling == Scaling::kPerToken) {
    const float amax = row_amax(kv.rows, token, head, 0, kv.head_dim);
    const float scale = computed_scale<Operand::rule>(amax, PlainDivisor{kv.scale_max});
    at<float>(scale_address(kv.scale, place, head)) = as_stored<Operand::rule>(scale);
    write_elements(kv, source, stride, place, head, 0, kv.head_dim, scale);
  } else if (is_plain_copy(kv)) {
    memmove(cache_address(kv.cache, place, head), source, kv.head_dim * stride);
  } else {
    write_elements(kv, source, stride, place, head, 0, kv.head_dim, load_scale(kv.scale, place, head));
  }
}

}  // namespace jitkv

// rotary_write.
#pragma once
#include "write/row.cpu.h"

namespace jitkv {

// Normalises and rotates one head into `out`, whose elements lie `stride` bytes apart.
template <class Params, class Rows, class Norm>
void rotate_head(const Params& p, const Rows& rows, const Norm& norm, int64_t token, uint32_t head, char* out,
                 int64_t stride) {
  constexpr Format kFormat = Rows::format, kAngles = decltype(p.angles)::format;
  const int64_t width = p.key.head_dim, position = load_index(p.positions, token);
  float x[Params::max_width];
  for (int64_t i = 0; i < width; ++i) x[i] = load_float<kFormat>(row_address(rows, token, head, i));
  if (norm.present) {
    float squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += x[i] * x[i];
    const float inverse_rms = 1.f / sqrtf(squares / width + p.eps);
    for (int64_t i = 0; i < width; ++i) {
      x[i] = x[i] * inverse_rms * load_float<Norm::format>(row_address(norm, 0, 0, i));
    }
  }
  for (int64_t i = 0; i < p.pairs; ++i) {
    const float cosine = load_float<kAngles>(row_address(p.angles, position, 0, i));
    const float sine = load_float<kAngles>(row_address(p.angles, position, 1, i));
    float &a = x[p.neox ? i : 2 * i], &b = x[p.neox ? p.pairs + i : 2 * i + 1];
    const float rotated = a * cosine - b * sine;
    b = b * cosine + a * sine;
    a = rotated;
  }
  for (int64_t i = 0; i < width; ++i) store_float<kFormat>(out + i * stride, x[i]);
}

template <class Params>
void rotate_and_write(const Params& p, int64_t token) {
  constexpr Format kFormat = decltype(p.query)::format;
  for (uint32_t head = 0; head < p.query_heads; ++head) {
    char* const query = row_address(p.query, token, head);
    rotate_head(p, p.query, p.query_norm, token, head, query, p.query.dim_stride);
  }
  const int64_t slot = load_index(p.slots, token);
  const Place place = place_of(slot, p.page_size);
  for (uint32_t head = 0; head < p.heads; ++head) {
    Bits<kFormat> scratch[Params::max_width];
    char* const key = p.key_out.present ? row_address(p.key_out, token, head) : reinterpret_cast<char*>(scratch);
    const int64_t stride = p.key_out.present ? p.key_out.dim_stride : kBytes<kFormat>;
    rotate_head(p, p.key.rows, p.key_norm, token, head, key, stride);
    if (is_skipped(p.slots, slot)) continue;
    auto rotated = p.key;
    rotated.rows.address = key, rotated.rows.head_stride = 0, rotated.rows.dim_stride = stride;
    write_row(rotated, 0, head, place);
    if (p.value.present) write_row(p.value, token, head, place);
  }
}

template <class Params>
Status run_rotary_write(const Params& p, Context& context) {
  JITKV_TRY(check_slots(p.slots, p.tokens, context));
  for (int64_t token = 0; token < p.tokens; ++token) {
    const int64_t position = load_index(p.positions, token);
    if (!in_range(position, p.position_limit)) return context.fail(Fault::kPosition, position);
  }
  const int64_t grain = kElementsPerThread / ((p.query_heads + p.heads) * p.key.head_dim);
  context.parallel_for(p.tokens, grain, [&](int64_t token) { rotate_and_write(p, token); });
  return Status::kOk;
}

}  // namespace jitkv

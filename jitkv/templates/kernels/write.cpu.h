// write, and write_quantized with a scale per token.
#include "common/side.cpu.h"

namespace jitkv {

JITKV_PARAMS;

template <class Side>
void write_token(const Params& p, const Side& side, int64_t token, Place place) {
  if constexpr (Side::present) {
    const int64_t stride = side.rows.dim_stride, row_bytes = side.width * stride;
    if (is_plain_copy(side) && side.rows.head_stride == row_bytes &&
        side.cache.head_stride == row_bytes) {
      memmove(cache_address(side.cache, place, 0), row_address(side.rows, token, 0),
              p.heads * row_bytes);
      return;
    }
    for (uint32_t head = 0; head < p.heads; ++head) {
      char* const source = row_address(side.rows, token, head);
      if constexpr (Side::scaling == Scaling::kPerTile) {
        for (int64_t dim = 0; dim < side.width; dim += kTileWidth) {
          const float amax = row_amax(side.rows, token, head, dim, dim + kTileWidth);
          const float scale = tile_scale(amax, PlainDivisor{side.scale_max});
          at<float>(tile_scale_address(side.cache, place, head, dim)) = scale;
          write_elements(side, source, stride, place, head, dim, dim + kTileWidth, scale);
        }
      } else if constexpr (Side::scaling == Scaling::kPerToken) {
        const float amax = row_amax(side.rows, token, head, 0, side.width);
        const float scale = computed_scale(amax, PlainDivisor{side.scale_max});
        at<float>(scale_address(side.scale, place, head)) = scale;
        write_elements(side, source, stride, place, head, 0, side.width, scale);
      } else if (is_plain_copy(side)) {
        memmove(cache_address(side.cache, place, head), source, row_bytes);
      } else {
        const float scale = load_scale(side.scale, place, head);
        write_elements(side, source, stride, place, head, 0, side.width, scale);
      }
    }
  }
}

inline Status run(const Params& p, Context& context) {
  if (Status status = check_slots(p.slots, p.tokens, context); status != Status::kOk) return status;
  // Element by element, a token takes several times as long, so fewer are worth a thread.
  const int64_t token_cost = p.heads * p.key.width * (is_plain_copy(p.key) ? 1 : 8);
  context.parallel_for(p.tokens, kElementsPerThread / token_cost, [&](int64_t token) {
    const int64_t slot = load_index(p.slots, token);
    if (is_skipped(p.slots, slot)) return;
    write_token(p, p.key, token, place_of(slot, p.page_size));
    write_token(p, p.value, token, place_of(slot, p.page_size));
  });
  return Status::kOk;
}

}  // namespace jitkv

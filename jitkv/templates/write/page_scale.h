// The rule for a page's scale, and the rows of a [batch, sequence] source.
#pragma once
#include "common/address.h"
#include "common/scaling.h"

namespace jitkv {

// A write at offset 0 starts the scale afresh; a later one can only raise it.
JITKV_DEVICE bool replaces_scale(Place first, float old_scale, float needed) {
  return first.token == 0 || !(needed <= old_scale);
}

// The operand's rows, shifted to where `token` lies if the source's tokens are not evenly spaced.
template <class Operand>
JITKV_DEVICE auto rows_holding(const Operand& kv, int64_t token) {
  auto rows = kv.rows;
  if constexpr (Operand::is_batched) rows.address += token / kv.batch_tokens * kv.batch_gap;
  return rows;
}

}  // namespace jitkv

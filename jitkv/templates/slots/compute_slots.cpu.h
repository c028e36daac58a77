// compute_slots: checks every row, then writes.
#pragma once
#include "slots/slots.h"

namespace jitkv {

template <class Params>
Status run_compute_slots(const Params& p, Context& context) {
  Status status = Status::kOk;
  const auto fail = [&](Fault fault, int64_t value) {
    if (status == Status::kOk) status = context.fail(fault, value);
  };
  for (int64_t request = 0; request < p.requests; ++request) check_starts(p, request, fail);
  for (int64_t row = 0; row < p.rows; ++row) find_slot(p, row, fail);
  if (status != Status::kOk) return status;
  for (int64_t row = 0; row < p.rows; ++row) store_slot(p, row, find_slot(p, row, IgnoreFault{}));
  return Status::kOk;
}

}  // namespace jitkv

// compute_slots: a thread for each row. It never releases the next kernel early, which might read
// the slots before its own wait.
#pragma once
#include "slots/slots.h"
#include "common/gpu.h"

namespace jitkv {

constexpr int kThreads = 128;

template <class Params>
JITKV_KERNEL(kThreads)
void compute_slots(Params p, FaultSink errors, int64_t first) {
  const auto note = [&](Fault fault, int64_t value) { report(errors, fault, value); };
  const int64_t index = first + blockIdx.x * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (index < p.rows) store_slot(p, index, find_slot(p, index, note));
  if (index < p.requests) check_starts(p, index, note);
}

template <class Params>
Status run_compute_slots(const Params& p, Context& context) {
  return launch_over_tokens(context, compute_slots<Params>, p, greater(p.rows, p.requests), 1, kThreads);
}

}  // namespace jitkv

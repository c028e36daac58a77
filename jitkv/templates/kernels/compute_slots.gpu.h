// compute_slots: a thread for each row. It never releases the next kernel early, which might read
// the slots before its own wait.
#include "attention/slots.h"
#include "common/gpu.h"

namespace jitkv {

JITKV_PARAMS;

constexpr int kThreads = 128;

JITKV_KERNEL(kThreads) void compute_slots(Params p, FaultSink sink, int64_t first) {
  const auto note = [&](Fault fault, int64_t value) { report(sink, fault, value); };
  const int64_t index = first + blockIdx.x * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (index < p.rows) store_slot(p, index, find_slot(p, index, note));
  if (index < p.requests) check_starts(p, index, note);
}

inline Status run(const Params& p, Context& context) {
  return launch_over_tokens(context, compute_slots, p, greater(p.rows, p.requests), 1, kThreads);
}

}  // namespace jitkv

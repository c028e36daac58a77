// Shared by the runtime's own files.
#pragma once
#include "../include/simulator.h"

namespace simulator {
// Kernels are checked against the allocations that are live between these two calls.
void begin_checking();
void end_checking();
}  // namespace simulator

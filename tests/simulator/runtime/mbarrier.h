// An mbarrier, and the copies on their way to it.
#pragma once
#include <deque>
#include <functional>

#include "runtime.h"

namespace simulator {

struct Mbarrier final : Obstacle {
  uint32_t address, arrivals, pending, phase = 0;
  int expected_bytes = 0, bytes_in_flight = 0;
  // Each lands a copy and tells the barrier. They run only for a thread that waits.
  std::deque<std::function<void()>> landings;

  static Mbarrier& at(uint32_t address);
  // These return whether the phase ended.
  bool arrive(uint32_t count);
  bool expect(int bytes);

  bool gives_way() const override { return !landings.empty(); }
  std::string describe() const override;

 private:
  bool end_phase();
};

}  // namespace simulator

// HIP's wave operations.
#pragma once
#include "../device.h"

namespace simulator {
constexpr int kLanes = 64;

template <class T>
SIMULATED T lane_value(const Exchange& all, int lane) {
  T value;
  __builtin_memcpy(&value, all.lanes[lane], sizeof value);
  return value;
}
template <class T>
SIMULATED T read_lane(T value, int lane) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
  return lane_value<T>(exchange(&value, sizeof value, lane), lane);
}
}  // namespace simulator

inline unsigned __lane_id() { return simulator::position().lane; }
template <class T>
SIMULATED T __shfl(T value, int lane, int width = simulator::kLanes) {
  return simulator::read_lane(value, (__lane_id() & ~(width - 1)) + (lane & (width - 1)));
}
template <class T>
SIMULATED T __shfl_xor(T value, int mask, int width = simulator::kLanes) {
  const int self = __lane_id(), lane = self ^ mask;
  return simulator::read_lane(value, lane >= ((self + width) & ~(width - 1)) ? self : lane);
}
template <class T>
SIMULATED T __shfl_up(T value, unsigned delta, int width = simulator::kLanes) {
  const int self = __lane_id(), lane = self - int(delta);
  return simulator::read_lane(value, lane < (self & ~(width - 1)) ? self : lane);
}
template <class T>
SIMULATED T __shfl_down(T value, unsigned delta, int width = simulator::kLanes) {
  const int self = __lane_id(), lane = self + int(delta);
  return simulator::read_lane(value, (self & (width - 1)) + int(delta) >= width ? self : lane);
}
SIMULATED unsigned long long __ballot(int predicate) {
  const bool vote = predicate;
  const auto& all = simulator::exchange(&vote, 1, simulator::kEveryLane);
  unsigned long long mask = 0;
#pragma nounroll
  for (int lane = 0; lane < simulator::kLanes; ++lane) mask |= (unsigned long long)all.lanes[lane][0] << lane;
  return mask;
}
SIMULATED int __any(int predicate) { return __ballot(predicate) != 0; }
SIMULATED int __all(int predicate) { return __ballot(!predicate) == 0; }

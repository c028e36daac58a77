// What the lanes of an AMD wave do together.
#include <string.h>

#include "runtime.h"

namespace simulator {

const Exchange& exchange(const void* value, size_t bytes, int source_lane) {
  static Exchange exchanged;
  struct Brought {
    const void* value;
    size_t bytes;
  } own{value, bytes};
  const uint64_t needed = source_lane == kEveryLane ? ~0ull : 1ull << source_lane;
  meet({"a wave operation", needed, &own, __builtin_return_address(0)}, [](const Meeting& meeting) {
    exchanged = {meeting.lanes};
    for (int lane = 0; lane < kMaxLanes; ++lane)
      if (meeting.has(lane))
        memcpy(exchanged.lanes[lane], meeting.of<Brought>(lane).value, meeting.of<Brought>(lane).bytes);
  });
  return exchanged;
}

void multiply_tile(const Fragments& mine, int depth, float* c) {
  const Exchange& all = exchange(&mine, sizeof mine, kEveryLane);
  if (~all.active) fail(kLaunchFailure, "a matrix instruction ran without all 64 lanes");
  const int lane = position().lane;
  for (int i = 0; i < 4; ++i)
    for (int group = 0; group < 4; ++group) {
      const auto* row = (const Fragments*)all.lanes[16 * group + 4 * (lane / 16) + i];
      const auto* column = (const Fragments*)all.lanes[16 * group + lane % 16];
      for (int k = 0; k < depth; ++k) c[i] += row->a[k] * column->b[k];
    }
}

}  // namespace simulator

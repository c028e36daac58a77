// A few aligned segments of one size within the device. Such a copy lasts a microsecond or two,
// much of it spent fetching arguments, so this kernel gets finished addresses and nothing else.
#pragma once
#include "copy/launch.gpu.h"

namespace jitkv {

constexpr int kSegmentSteps = 2, kSegmentBlockBytes = kSegmentSteps * kSmallBlockThreads * kVectorBytes;
constexpr int kFewSegments = 16, kMostSegments = lesser(256, kMostArgumentWords / 2);

struct alignas(16) Segment {
  char *src, *dst;
};

template <int kSegments>
struct Segments {
  Divider blocks_per_segment;
  uint32_t bytes;
  Segment segments[kSegments];
};

template <int kSegments>
JITKV_KERNEL(kSmallBlockThreads)
void segments_kernel(JITKV_GRID_CONSTANT Segments<kSegments> arguments) {
  uint32_t index = blockIdx.x;
  const uint32_t block = arguments.blocks_per_segment.split(index);
  const uint32_t offset = block * kSegmentBlockBytes + threadIdx.x * kVectorBytes;
  const Segment segment = arguments.segments[index];
  wait_for_previous_kernel();
  copy_vectors<kSegmentSteps, kSmallBlockThreads>(segment.src + offset, segment.dst + offset,
                                                  int(arguments.bytes - offset));
}

inline bool suits_segments_kernel(int64_t count, int64_t bytes) {
  return count <= kMostSegments && bytes % kVectorBytes == 0 && bytes <= 1 << 26;
}

template <int kSegments = kFewSegments, class SegmentOf>
Status copy_segments(Context& context, int64_t count, int64_t bytes, SegmentOf segment_of) {
  if constexpr (kSegments < kMostSegments) {
    if (count > kSegments) return copy_segments<kMostSegments>(context, count, bytes, segment_of);
  }
  const int64_t blocks_per_segment = ceil_div(bytes, kSegmentBlockBytes);
  Segments<kSegments> arguments;
  arguments.blocks_per_segment = Divider::by(blocks_per_segment);
  arguments.bytes = bytes;
  for (int64_t i = 0; i < count; ++i) arguments.segments[i] = segment_of(i);
  return launch(context, segments_kernel<kSegments>, count * blocks_per_segment, kSmallBlockThreads, arguments);
}

}  // namespace jitkv

// Whether two strided views share a byte. Host code, for the dispatcher and the copies.
#pragma once
#include <stdint.h>

namespace jitkv {

// Two views share a byte if some index into the first, plus some index counted back from the end of
// the second, spans the distance from the first's first byte to the second's last.
class OverlapSearch {
 public:
  OverlapSearch(int64_t first_item_bytes, int64_t second_item_bytes)
      : slack_(first_item_bytes + second_item_bytes - 2) {}

  // Takes the axes of both views, in any order. Strides are in bytes, and not negative.
  void add_axis(int64_t size, int64_t stride) {
    if (size < 2 || stride == 0) return;
    int at = 0;
    while (at < count_ && axes_[at].stride > stride) ++at;
    if (at < count_ && axes_[at].stride == stride) {
      axes_[at].last += size - 1;
    } else if (count_ == kMaxAxes) {
      slack_ += (size - 1) * stride;
    } else {
      for (int i = count_++; i > at; --i) axes_[i] = axes_[i - 1];
      axes_[at] = {size - 1, stride, 0};
    }
  }

  // Exact for views whose strides nest, as slices and permutations do. The general problem is
  // NP-hard, so a search that runs long ends in a yes.
  bool spans(int64_t distance) {
    for (; count_ && axes_[count_ - 1].stride <= slack_ + 1; --count_) {
      slack_ += axes_[count_ - 1].last * axes_[count_ - 1].stride;
    }
    int64_t reach = slack_;
    for (int i = count_ - 1; i >= 0; --i) {
      axes_[i].inner_reach = reach;
      reach += axes_[i].last * axes_[i].stride;
    }
    return distance >= 0 && distance <= reach && search(0, distance);
  }

 private:
  static constexpr int kMaxAxes = 24;

  struct Axis {
    int64_t last, stride, inner_reach;
  };

  bool search(int level, int64_t distance) {
    if (level == count_) return true;
    const auto [last, stride, inner_reach] = axes_[level];
    int64_t index = distance / stride < last ? distance / stride : last;
    for (; index >= 0 && distance - index * stride <= inner_reach; --index) {
      if (--steps_left_ < 0 || search(level + 1, distance - index * stride)) return true;
    }
    return false;
  }

  Axis axes_[kMaxAxes];  // by falling stride
  int count_ = 0;
  int64_t slack_, steps_left_ = 1 << 22;
};

// The arrangements lately found free of overlap. Engines pass the same views at
// every step, and a hash is quicker than the search.
class KnownApart {
 public:
  static uint64_t mix(uint64_t hash, int64_t word) { return (hash + word) * 0x9e3779b97f4a7c15; }

  bool has(uint64_t hash) const { return __atomic_load_n(&hashes_[hash >> 56], __ATOMIC_RELAXED) == (hash | 1); }
  void add(uint64_t hash) { __atomic_store_n(&hashes_[hash >> 56], hash | 1, __ATOMIC_RELAXED); }

 private:
  uint64_t hashes_[256] = {};
};

}  // namespace jitkv

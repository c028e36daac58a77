// Finds the pools of one call whose listed pages may start at the same addresses.
#pragma once
#include <algorithm>

#include "copy/pages.h"

namespace jitkv {

struct PageRange {
  int64_t first, last;
};

// One endpoint of a pair.
struct Pool {
  const Group* group;
  const Pair* pair;
  Endpoint endpoint;
  uintptr_t first, last;  // where its lowest and its highest listed page start
  uint64_t phase;         // `first`, modulo a number that divides its neighbours' page strides
};

inline uint64_t common_divisor(uint64_t a, uint64_t b) { return a == 0 || a == b ? b : common_divisor(b % a, a); }

// Pools that lie among each other, as a page-first pool's layers do, mostly differ in phase.
Status visit_pools_in_phase(Pool* begin, Pool* end, auto visit) {
  uint64_t period = 0;
  for (Pool* pool = begin; pool != end; ++pool) {
    period = common_divisor(period, pool->pair->page_stride[pool->endpoint]);
  }
  for (Pool* pool = begin; period && pool != end; ++pool) pool->phase = pool->first % period;
  std::sort(begin, end,
            [](const Pool& a, const Pool& b) { return a.phase != b.phase ? a.phase < b.phase : a.first < b.first; });
  for (Pool* a = begin; a != end; ++a) {
    for (Pool* b = a + 1; b != end && b->phase == a->phase && b->first <= a->last; ++b) {
      if (b->endpoint == kDst) JITKV_TRY(visit(*a, *b));
      else if (a->endpoint == kDst) JITKV_TRY(visit(*b, *a));
    }
  }
  return Status::kOk;
}

// All pools of a call, by the address of their lowest page in `ranges`.
struct Pools {
  Scratch<Pool> all;
  Pool *begin, *end;

  Pools(Groups groups, const PageRange* ranges) {
    int64_t count = 0;
    for (Group* group = groups.first; group != groups.end; group = group->next()) {
      count += 2 * group->pair_count;
    }
    all.allocate(count);
    begin = end = all;
    for (Group* group = groups.first; group != groups.end; group = group->next()) {
      for (Pair* pair = group->pairs(); pair != group->pairs() + group->pair_count; ++pair) {
        for (Endpoint endpoint : {kSrc, kDst}) {
          *end++ = {group,
                    pair,
                    endpoint,
                    uintptr_t(pair->page(endpoint, ranges[endpoint].first)),
                    uintptr_t(pair->page(endpoint, ranges[endpoint].last)),
                    0};
        }
      }
    }
    std::sort(begin, end, [](const Pool& a, const Pool& b) { return a.first < b.first; });
  }
};

// Calls visit(other, target) for each two such pools of which at least one is a target.
Status for_each_neighbour(Groups groups, const PageRange* ranges, auto visit) {
  const Pools pools(groups, ranges);
  Pool *begin = pools.begin, *const end = pools.end;
  for (Pool* next = begin; begin != end; begin = next) {
    for (uintptr_t last = begin->last; next != end && next->first <= last; ++next) {
      last = greater(last, next->last);
    }
    if (next - begin > 1) JITKV_TRY(visit_pools_in_phase(begin, next, visit));
  }
  return Status::kOk;
}

}  // namespace jitkv

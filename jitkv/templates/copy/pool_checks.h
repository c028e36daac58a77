// Checks the pools of a copy against each other, wherever its lists lie.
#pragma once
#include "common/overlap.h"
#include "copy/neighbours.h"

namespace jitkv {

// Whether two pools share bytes although no page of one starts where a page of the other does.
inline bool overlap_in_part(const Pool& a, const Pool& b, const int64_t* pool_pages) {
  const uint64_t period = common_divisor(a.pair->page_stride[a.endpoint], b.pair->page_stride[b.endpoint]);
  const uint64_t distance = greater(a.first, b.first) - lesser(a.first, b.first);
  if ((period ? distance % period : distance) == 0) return false;
  OverlapSearch search(a.group->nest.width, b.group->nest.width);
  for (const Pool* pool : {&a, &b}) {
    const Nest& nest = pool->group->nest;
    search.add_axis(pool_pages[pool->endpoint], pool->pair->page_stride[pool->endpoint]);
    search.add_axis(nest.tile.size, nest.tile.stride[pool->endpoint]);
    for (int level = 0; level < nest.rank; ++level) {
      search.add_axis(nest.loops[level].size, nest.loops[level].stride[pool->endpoint]);
    }
  }
  return search.spans(b.last + b.group->nest.reach(b.endpoint) - a.first);
}

// A target may share memory with another pool only page for page: the lists then say which pages
// are touched.
inline Status check_pages_coincide(Context& context, Groups groups, const int64_t* pool_pages) {
  static KnownApart known;
  uint64_t hash = KnownApart::mix(KnownApart::mix(0, pool_pages[kSrc]), pool_pages[kDst]);
  for (int64_t i = 0; i < context.table_size; ++i) hash = KnownApart::mix(hash, context.table[i]);
  if (known.has(hash) || pool_pages[kSrc] == 0 || pool_pages[kDst] == 0) return Status::kOk;

  const PageRange whole[] = {{0, pool_pages[kSrc] - 1}, {0, pool_pages[kDst] - 1}};
  const Pools pools(groups, whole);
  for (const Pool* a = pools.begin; a != pools.end; ++a) {
    const uintptr_t last_byte = a->last + a->group->nest.reach(a->endpoint);
    for (const Pool* b = a + 1; b != pools.end && b->first <= last_byte; ++b) {
      if ((a->endpoint == kDst || b->endpoint == kDst) && overlap_in_part(*a, *b, pool_pages)) {
        return context.fail(Status::kValueError,
                            "expected a target to share only whole pages with another tensor, "
                            "got pages that overlap in part");
      }
    }
  }
  known.add(hash);
  return Status::kOk;
}

}  // namespace jitkv

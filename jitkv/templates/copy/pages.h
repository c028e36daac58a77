// The pools of a page copy, as ops/copies/pages.py lays them out, and the copy that the host does.
#pragma once
#include "copy/lists.h"

namespace jitkv {

constexpr int kMaxLoops = 8;
// Less than this is not worth waking another thread for.
constexpr int64_t kCopyBytesPerThread = 128 << 10;

// Arrays of two are indexed by Endpoint. Strides are in bytes.
struct Loop {
  int64_t size, stride[2];
};

// How to walk one page: see Nest in ops/copies/nest.py.
struct Nest {
  int64_t width, rank;
  Loop tile, loops[kMaxLoops];

  int64_t units() const {
    int64_t product = 1;
    for (int level = 0; level < rank; ++level) product *= loops[level].size;
    return product;
  }

  int64_t page_bytes() const { return units() * tile.size * width; }

  // From a page's first byte to its last.
  int64_t reach(int endpoint) const {
    int64_t last = width - 1 + (tile.size - 1) * tile.stride[endpoint];
    for (int level = 0; level < rank; ++level) {
      last += (loops[level].size - 1) * loops[level].stride[endpoint];
    }
    return last;
  }
};

// A source pool and its target.
struct Pair {
  char* address[2];
  int64_t page_stride[2];

  JITKV_HOST_DEVICE char* page(Endpoint endpoint, int64_t index) const {
    return address[endpoint] + index * page_stride[endpoint];
  }
};

// The pairs that share a nest. They follow it in the table.
struct Group {
  Nest nest;
  int64_t on_host[2], pair_count;

  Pair* pairs() { return reinterpret_cast<Pair*>(this + 1); }
  Group* next() { return reinterpret_cast<Group*>(pairs() + pair_count); }
};

struct Groups {
  Group *first, *end;
};

inline Groups groups_of(Context& context) {
  return {reinterpret_cast<Group*>(context.table), reinterpret_cast<Group*>(context.table + context.table_size)};
}

template <int kWidth>
void move_strided(const Loop& loop, const char* src, char* dst) {
  const auto [size, stride] = loop;
  for (int64_t i = 0; i < size; ++i) memmove(dst + i * stride[kDst], src + i * stride[kSrc], kWidth);
}

// The nest has no tile.
inline void move_page_on_host(const Nest& nest, int level, const char* src, char* dst) {
  const Loop& loop = nest.loops[level];
  if (level > 0) {
    for (int64_t i = 0; i < loop.size; ++i) {
      move_page_on_host(nest, level - 1, src + i * loop.stride[kSrc], dst + i * loop.stride[kDst]);
    }
  } else if (loop.stride[kSrc] == nest.width && loop.stride[kDst] == nest.width) {
    memmove(dst, src, loop.size * nest.width);
  } else {
    switch (nest.width) {
      case 1: return move_strided<1>(loop, src, dst);
      case 2: return move_strided<2>(loop, src, dst);
      case 4: return move_strided<4>(loop, src, dst);
      case 8: return move_strided<8>(loop, src, dst);
      default: return move_strided<16>(loop, src, dst);
    }
  }
}

inline void copy_pages_on_host(Context& context, const Nest& nest, const Pair* pairs, int64_t pair_count,
                               const List* pages, int64_t count) {
  context.parallel_for(count * pair_count, kCopyBytesPerThread / nest.page_bytes(), [&](int64_t i) {
    const Pair& pair = pairs[i % pair_count];
    const int64_t from = pages[kSrc][i / pair_count], to = pages[kDst][i / pair_count];
    move_page_on_host(nest, nest.rank - 1, pair.page(kSrc, from), pair.page(kDst, to));
  });
}

}  // namespace jitkv

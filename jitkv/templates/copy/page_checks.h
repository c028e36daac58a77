// Checks page lists on the host, before anything is copied.
#pragma once
#include "copy/neighbours.h"

namespace jitkv {

// The entries of two page lists that are neither negative nor past the end of a pool.
class CheckedPages {
 public:
  int64_t count;
  int64_t outside = -1;  // a page past the end, if there was one
  List lists[2];

  // Host code follows the lists unchecked while it writes, and they may lie in a target: it must
  // ask for lists of its own.
  CheckedPages(const List* given, int64_t length, const int64_t* pool_pages, bool own_lists)
      : count(length), lists{given[kSrc], given[kDst]} {
    find_ranges();
    auto is_inside = [&](Endpoint endpoint) {
      return ranges_[endpoint].first >= 0 && ranges_[endpoint].last < pool_pages[endpoint];
    };
    if (!own_lists && is_inside(kSrc) && is_inside(kDst)) return;
    kept_.allocate(2 * length);
    count = 0;
    for (int64_t i = 0; i < length; ++i) {
      const int64_t src = given[kSrc][i], dst = given[kDst][i];
      if (src < 0 || dst < 0) continue;
      if (src < pool_pages[kSrc] && dst < pool_pages[kDst]) {
        kept_[count] = src;
        kept_[length + count++] = dst;
      } else if (outside < 0) {
        outside = src >= pool_pages[kSrc] ? src : dst;
      }
    }
    lists[kSrc] = dense_list(kept_);
    lists[kDst] = dense_list(kept_ + length);
    find_ranges();
  }

  // Pages are copied in no order, so none may be written twice, or both written and read.
  Status check_independent(Context& context, Groups groups) const {
    if (count == 0) return Status::kOk;
    PageSet targets(ranges_[kDst]);
    if (const int64_t page = targets.insert_all(lists[kDst], count); page >= 0) {
      return context.fail(Status::kValueError, "expected each target page once, got page %lld more than once",
                          static_cast<long long>(page));
    }
    Overlap checked{};
    return for_each_neighbour(groups, ranges_, [&](const Pool& other, const Pool& target) {
      if (other.endpoint == kDst && are_one_copy(other, target)) return Status::kOk;
      const Overlap overlap{other.endpoint, offset_of(*other.pair, other.endpoint, *target.pair),
                            offset_of(*target.pair, kSrc, *target.pair), walks_alike(target.group->nest)};
      if (overlap == checked) return Status::kOk;  // as for every layer after the first
      checked = overlap;
      const int64_t page = clashing_page(overlap, targets);
      if (page < 0) return Status::kOk;
      return context.fail(
          Status::kValueError, "expected %s, got page %lld",
          other.endpoint == kSrc ? "no page to be both a source and a target" : "no page to be a target of two tensors",
          static_cast<long long>(page));
    });
  }

 private:
  struct PageSet {
    PageRange range;
    Scratch<uint64_t> bits;

    explicit PageSet(PageRange range) : range(range), bits((range.last - range.first) / 64 + 1) {}
    bool contains(int64_t page) const {
      const uint64_t bit = page - range.first;
      return bit <= uint64_t(range.last - range.first) && (bits[bit / 64] >> bit % 64 & 1);
    }
    void toggle(int64_t page) {
      const uint64_t bit = page - range.first;
      bits[bit / 64] ^= uint64_t(1) << bit % 64;
    }
    // Returns a page that comes twice, or -1.
    int64_t insert_all(List pages, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t page = pages[i];
        if (contains(page)) return page;
        toggle(page);
      }
      return -1;
    }
  };

  // Page i of some pool starts where page (distance + i * stride) / target_stride of a target does.
  struct Offset {
    int64_t distance, stride, target_stride;
    int64_t start_of(int64_t page) const { return distance + page * stride; }
    bool operator==(const Offset&) const = default;
  };

  // How another pool, and a target's own source, lie relative to that target.
  struct Overlap {
    Endpoint endpoint;
    Offset other, own_source;
    bool may_copy_to_itself;
    bool operator==(const Overlap&) const = default;
  };

  void find_ranges() {
    PageRange src{INT64_MAX, 0}, dst = src;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t from = lists[kSrc][i], to = lists[kDst][i];
      src = {lesser(src.first, from), greater(src.last, from)};
      dst = {lesser(dst.first, to), greater(dst.last, to)};
    }
    ranges_[kSrc] = src;
    ranges_[kDst] = dst;
  }

  static bool walks_alike(const Nest& nest) {
    for (int level = 0; level < nest.rank; ++level) {
      if (nest.loops[level].stride[kSrc] != nest.loops[level].stride[kDst]) return false;
    }
    return nest.tile.size == 1;
  }

  static Offset offset_of(const Pair& pair, Endpoint endpoint, const Pair& target) {
    const int64_t distance = pair.address[endpoint] - target.address[kDst];
    const int64_t stride = pair.page_stride[endpoint], target_stride = target.page_stride[kDst];
    if (distance == 0 && stride == target_stride) return {0, 1, 1};  // alike for any page size
    return {distance, stride, greater(target_stride, 1)};
  }

  // Layers that share a cache name it twice, and write the same bytes twice.
  static bool are_one_copy(const Pool& a, const Pool& b) {
    return a.group == b.group && memcmp(a.pair, b.pair, sizeof(Pair)) == 0;
  }

  // A listed page of the other pool that starts where a changed target page does, or -1.
  int64_t clashing_page(const Overlap& overlap, PageSet& targets) const {
    const auto [endpoint, other, own_source, may_copy_to_itself] = overlap;
    const List src = lists[kSrc], dst = lists[kDst], pages = lists[endpoint];
    auto toggle_unchanged_pages = [&](Offset source) {
      for (int64_t i = 0; i < count; ++i) {
        if (source.start_of(src[i]) == dst[i] * source.target_stride) targets.toggle(dst[i]);
      }
    };
    if (may_copy_to_itself) toggle_unchanged_pages(own_source);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t start = other.start_of(pages[i]), stride = other.target_stride;
      if (start % stride == 0 && targets.contains(start / stride)) return pages[i];
    }
    if (may_copy_to_itself) toggle_unchanged_pages(own_source);
    return -1;
  }

  PageRange ranges_[2];
  Scratch<int64_t> kept_;
};

}  // namespace jitkv

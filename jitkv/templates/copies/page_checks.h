// Checks page lists on the host, before anything is copied.
#pragma once
#include "copies/pages.h"

namespace jitkv {

// The entries of two page lists that are neither negative nor past the end of a pool.
class CheckedPages {
 public:
  int64_t count;
  int64_t outside = -1;  // a page past the end, if there was one
  List lists[2];

  CheckedPages(const List* given, int64_t length, const int64_t* pool_pages)
      : count(length), lists{given[kSrc], given[kDst]} {
    find_ranges();
    auto is_inside = [&](Side side) {
      return ranges_[side].first >= 0 && ranges_[side].last < pool_pages[side];
    };
    if (is_inside(kSrc) && is_inside(kDst)) return;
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
      return context.fail(Status::kValueError,
                          "expected each target page once, got page %lld more than once",
                          static_cast<long long>(page));
    }
    Overlap checked{};
    for (Group* group = groups.first; group != groups.end; group = group->next()) {
      for (Pair* reader = group->pairs(); reader != group->pairs() + group->pair_count; ++reader) {
        const Pair* const writer = writer_of(reader, groups);
        const Overlap overlap{reader->address[kSrc] - writer->address[kDst],
                              {reader->page_stride[kSrc], writer->page_stride[kDst]},
                              writer == reader && walks_alike(group->nest)};
        if (overlap == checked) continue;  // as for every layer after the first
        checked = overlap;
        if (const int64_t page = clashing_source(overlap, targets); page >= 0) {
          return context.fail(Status::kValueError,
                              "expected no page to be both a source and a target, got page %lld",
                              static_cast<long long>(page));
        }
      }
    }
    return Status::kOk;
  }

 private:
  struct PageRange {
    int64_t first, last;
  };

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

  // How a source pool lies relative to a target pool.
  struct Overlap {
    int64_t distance, page_stride[2];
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

  // The pair whose target is this pair's source, or else the pair itself.
  static const Pair* writer_of(const Pair* reader, Groups groups) {
    if (reader->address[kSrc] == reader->address[kDst]) return reader;
    for (Group* group = groups.first; group != groups.end; group = group->next()) {
      for (Pair* pair = group->pairs(); pair != group->pairs() + group->pair_count; ++pair) {
        if (pair->address[kDst] == reader->address[kSrc]) return pair;
      }
    }
    return reader;
  }

  // A source page that starts where a target page does, or -1.
  int64_t clashing_source(const Overlap& overlap, PageSet& targets) const {
    const PageRange sources = ranges_[kSrc];
    const List src = lists[kSrc], dst = lists[kDst];
    const int64_t stride = greater(overlap.page_stride[kDst], 1);
    auto start_of = [&](int64_t page) {
      return overlap.distance + page * overlap.page_stride[kSrc];
    };
    if (start_of(sources.last) < targets.range.first * stride ||
        start_of(sources.first) > targets.range.last * stride) {
      return -1;
    }
    auto toggle_unchanged_pages = [&] {
      for (int64_t i = 0; overlap.may_copy_to_itself && i < count; ++i) {
        if (start_of(src[i]) == dst[i] * stride) targets.toggle(dst[i]);
      }
    };
    toggle_unchanged_pages();
    for (int64_t i = 0; i < count; ++i) {
      const int64_t start = start_of(src[i]);
      if (start % stride == 0 && targets.contains(start / stride)) return src[i];
    }
    toggle_unchanged_pages();
    return -1;
  }

  PageRange ranges_[2];
  Scratch<int64_t> kept_;
};

}  // namespace jitkv

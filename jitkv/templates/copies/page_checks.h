// Checks page lists on the host, before anything is copied.
#pragma once
#include "copies/pages.h"

namespace jitkv {

// The entries of two page lists that are neither negative nor past the end of a pool.
class CheckedPages {
 public:
  int64_t count = 0;
  int64_t outside = -1;  // a page past the end, if there was one
  List lists[2];

  CheckedPages(const List* given, int64_t length, const int64_t* pool_pages)
      : entries_(2 * length), src_(entries_), dst_(entries_ + length) {
    lists[kSrc] = dense_list(src_);
    lists[kDst] = dense_list(dst_);
    const List src_list = given[kSrc], dst_list = given[kDst];
    const int64_t src_pool = pool_pages[kSrc], dst_pool = pool_pages[kDst];
    int64_t kept = 0;
    for (int64_t i = 0; i < length; ++i) {
      const int64_t src = src_list[i], dst = dst_list[i];
      if (src < 0 || dst < 0) continue;
      if (src < src_pool && dst < dst_pool) {
        src_[kept] = src;
        dst_[kept++] = dst;
      } else if (outside < 0) {
        outside = src >= src_pool ? src : dst;
      }
    }
    count = kept;
  }

  // Pages are copied in no order, so none may be written twice, or both written and read.
  Status check_independent(Context& context, Groups groups) const {
    if (count == 0) return Status::kOk;
    const PageRange sources = range_of(src_);
    PageSet targets(range_of(dst_));
    for (int64_t i = 0; i < count; ++i) {
      if (targets.contains(dst_[i])) {
        return context.fail(Status::kValueError,
                            "expected each target page once, got page %lld more than once",
                            static_cast<long long>(dst_[i]));
      }
      targets.toggle(dst_[i]);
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
        if (const int64_t page = clashing_source(overlap, sources, targets); page >= 0) {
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
  };

  // How a source pool lies relative to a target pool.
  struct Overlap {
    int64_t distance, page_stride[2];
    bool may_copy_to_itself;
    bool operator==(const Overlap&) const = default;
  };

  PageRange range_of(const int64_t* pages) const {
    PageRange range{pages[0], pages[0]};
    for (int64_t i = 1; i < count; ++i) {
      range = {lesser(range.first, pages[i]), greater(range.last, pages[i])};
    }
    return range;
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
  int64_t clashing_source(const Overlap& overlap, PageRange sources, PageSet& targets) const {
    const int64_t stride = greater(overlap.page_stride[kDst], 1);
    auto start_of = [&](int64_t src) { return overlap.distance + src * overlap.page_stride[kSrc]; };
    if (start_of(sources.last) < targets.range.first * stride ||
        start_of(sources.first) > targets.range.last * stride) {
      return -1;
    }
    auto toggle_unchanged_pages = [&] {
      for (int64_t i = 0; overlap.may_copy_to_itself && i < count; ++i) {
        if (start_of(src_[i]) == dst_[i] * stride) targets.toggle(dst_[i]);
      }
    };
    toggle_unchanged_pages();
    for (int64_t i = 0; i < count; ++i) {
      const int64_t start = start_of(src_[i]);
      if (start % stride == 0 && targets.contains(start / stride)) return src_[i];
    }
    toggle_unchanged_pages();
    return -1;
  }

  Scratch<int64_t> entries_;
  int64_t *src_, *dst_;
};

}  // namespace jitkv

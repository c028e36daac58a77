// The device endpoint of copy_pages. An item is one chunk of one page of one pair of pools.
#pragma once
#include "copy/segments.gpu.h"
#include "copy/pages.h"

namespace jitkv {

constexpr int kPairWords = sizeof(Pair) / 8;
// Half of the arguments are for pools, and half for page lists.
constexpr int kPairsPerLaunch = kMostArgumentWords / 2 / kPairWords;
constexpr int kPageListWords = kMostArgumentWords - kPairsPerLaunch * kPairWords;

struct PageJob {
  List lists[2];
  int64_t pool_pages[2];
  Divider chunks, pairs;
  uint32_t units, chunk_units, is_dense, width, tile_size, rank;
  FaultSink errors;
  int64_t tile_stride[2];
  struct {
    Divider size;
    int64_t stride[2];
  } loops[kMaxLoops];

  JITKV_DEVICE int64_t offset_of(uint32_t unit, Endpoint endpoint) const {
    int64_t offset = 0;
    _Pragma("unroll 1") for (uint32_t level = 0; level + 1 < rank; ++level) {
      offset += loops[level].size.split(unit) * loops[level].stride[endpoint];
    }
    return offset + unit * loops[rank - 1].stride[endpoint];
  }

  JITKV_DEVICE void load(char* address, Vector& unit) const { unit = load_vector(address); }
  JITKV_DEVICE void store(char* address, const Vector& unit) const { store_vector(address, unit); }

  // The narrow widths share their code, to save compile time.
  JITKV_DEVICE void load(char* address, uint64_t& unit) const {
    if (width == 8) unit = at<uint64_t>(address);
    else if (width == 4) unit = at<uint32_t>(address);
    else if (width == 2) unit = at<uint16_t>(address);
    else unit = at<uint8_t>(address);
  }

  JITKV_DEVICE void store(char* address, uint64_t unit) const {
    if (width == 8) at<uint64_t>(address) = unit;
    else if (width == 4) at<uint32_t>(address) = unit;
    else if (width == 2) at<uint16_t>(address) = unit;
    else at<uint8_t>(address) = unit;
  }

  template <class Unit>
  JITKV_DEVICE void move(char* src, char* dst, uint32_t first, uint32_t end) const {
    Unit values[kLoadsInFlight] = {};  // or they would stay live from item to item, and spill
    JITKV_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t unit = first + i * kTeamThreads;
      if (unit < end) load(src + offset_of(unit, kSrc), values[i]);
    }
    JITKV_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t unit = first + i * kTeamThreads;
      if (unit < end) store(dst + offset_of(unit, kDst), values[i]);
    }
  }

  template <Format F, int kEdge>
  JITKV_DEVICE void transpose(char* src, char* dst, uint32_t unit) const {
    src += offset_of(unit, kSrc);
    dst += offset_of(unit, kDst);
    Pack<F, kEdge> rows[kEdge];
    JITKV_UNROLL
    for (int row = 0; row < kEdge; ++row) {
      rows[row] = Pack<F, kEdge>::template load<kEdge>([&](int) { return src + row * tile_stride[kSrc]; });
    }
    JITKV_UNROLL
    for (int column = 0; column < kEdge; ++column) {
      Pack<F, kEdge> turned;
      JITKV_UNROLL
      for (int row = 0; row < kEdge; ++row) turned.fill(row, rows[row].get(column));
      turned.template store<kEdge>([&](int) { return dst + column * tile_stride[kDst]; });
    }
  }

  JITKV_DEVICE void copy(const int64_t* words, uint32_t item, uint32_t lane) const {
    const uint32_t start = chunks.split(item) * chunk_units;
    const Pair& pair = reinterpret_cast<const Pair*>(words)[pairs.split(item)];
    const int64_t from = entry_of(lists[kSrc], words, item), to = entry_of(lists[kDst], words, item);
    if (from < 0 || to < 0) return;
    if (from >= pool_pages[kSrc] || to >= pool_pages[kDst]) {
      if (start + lane == 0) report(errors, Fault::kPage, from >= pool_pages[kSrc] ? from : to);
      return;
    }
    char *const src = pair.page(kSrc, from), *const dst = pair.page(kDst, to);
    const uint32_t first = start + lane, end = lesser(start + chunk_units, units);
    if (is_dense) {
      const int64_t offset = int64_t(first) * kVectorBytes;
      copy_vectors(src + offset, dst + offset, int(end - first) * kVectorBytes);
    } else if (tile_size == 1) {
      if (width == kVectorBytes) move<Vector>(src, dst, first, end);
      else move<uint64_t>(src, dst, first, end);
    } else if (first < end) {
      if (tile_size == 4) transpose<Format::kBits32, 4>(src, dst, first);
      else if (width == 16) transpose<Format::kBits16, 8>(src, dst, first);
      else transpose<Format::kBits8, 8>(src, dst, first);
    }
  }
};

// What the launches of one call share. If both lists are on the host, they have been checked.
struct PageLists {
  List lists[2];
  int64_t count, pool_pages[2];
};

inline bool has_dense_pages(const Nest& nest) {
  const Loop& inner = nest.loops[0];
  return nest.rank == 1 && nest.tile.size == 1 && nest.width == kVectorBytes && inner.stride[kSrc] == kVectorBytes &&
         inner.stride[kDst] == kVectorBytes;
}

inline Status copy_pages_on_device(Context& context, const Nest& nest, const Pair* pairs, int64_t pair_count,
                                   const PageLists& pages, Share share) {
  const bool is_dense = has_dense_pages(nest);
  if (is_dense && !share.blocks && pages.lists[kSrc].on_host && pages.lists[kDst].on_host &&
      suits_segments_kernel(pages.count * pair_count, nest.page_bytes())) {
    return copy_segments(context, pages.count * pair_count, nest.page_bytes(), [&](uint32_t i) {
      const uint32_t entry = i / uint32_t(pair_count);
      const Pair& pair = pairs[i - entry * pair_count];
      return Segment{pair.page(kSrc, pages.lists[kSrc][entry]), pair.page(kDst, pages.lists[kDst][entry])};
    });
  }

  PageJob job{};
  job.is_dense = is_dense;
  for (int endpoint : {kSrc, kDst}) {
    job.lists[endpoint] = pages.lists[endpoint];
    job.pool_pages[endpoint] = pages.pool_pages[endpoint];
    job.tile_stride[endpoint] = nest.tile.stride[endpoint];
  }
  for (int level = 0; level < nest.rank; ++level) {
    const auto& [size, stride] = nest.loops[level];
    job.loops[level] = {Divider::by(size), {stride[kSrc], stride[kDst]}};
  }
  job.errors = fault_sink(context);
  job.width = nest.width;
  job.tile_size = nest.tile.size;
  job.rank = nest.rank;
  job.units = nest.units();

  // A small copy gives each thread fewer loads, and so has more teams.
  const int64_t teams = share.teams();
  const int64_t all_steps = ceil_div<int64_t>(job.units, kTeamThreads) * pair_count * pages.count;
  int64_t steps = 1;
  while (job.tile_size == 1 && steps < kLoadsInFlight && steps * teams < all_steps) steps *= 2;
  job.chunk_units = steps * kTeamThreads;
  const int64_t chunks = ceil_div(job.units, job.chunk_units);
  job.chunks = Divider::by(chunks);

  const int64_t batch = lesser(kMaxItems / chunks, kPairsPerLaunch);
  for (int64_t first = 0; first < pair_count; first += batch) {
    const int64_t count = lesser(batch, pair_count - first);
    job.pairs = Divider::by(count);
    const Launch how{pairs + first, count * kPairWords, count * chunks, share};
    JITKV_TRY(launch_job(context, job, how, pages.count));
  }
  return Status::kOk;
}

}  // namespace jitkv

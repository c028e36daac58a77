// The device side of copy_pages. An item is one chunk of one page of one pair of pools.
#pragma once
#include "copies/launch.gpu.h"
#include "copies/pages.h"

namespace jitkv {

constexpr int kPairWords = sizeof(Pair) / 8;
// Half of the arguments are for pools, and half for page lists.
constexpr int kPairsPerLaunch = kMostArgumentWords / 2 / kPairWords;
constexpr int kPageListWords = kMostArgumentWords - kPairsPerLaunch * kPairWords;
// A small copy gives each thread fewer loads, until it has this many teams.
constexpr int64_t kSpreadTeams = 1024;

struct PageJob {
  List lists[2];
  int64_t pool_pages[2], tile_stride[2];
  FaultSink sink;
  Divider chunks, pairs;
  uint32_t width, tile_size, units, chunk_units, rank;
  struct {
    Divider size;
    int64_t stride[2];
  } loops[kMaxLoops];

  JITKV_DEVICE int64_t offset_of(uint32_t unit, Side side) const {
    int64_t offset = 0;
    _Pragma("unroll 1")
    for (uint32_t level = 0; level + 1 < rank; ++level) {
      offset += loops[level].size.split(unit) * loops[level].stride[side];
    }
    return offset + unit * loops[rank - 1].stride[side];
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

  template <Format F, int kSide>
  JITKV_DEVICE void transpose(char* src, char* dst, uint32_t unit) const {
    src += offset_of(unit, kSrc);
    dst += offset_of(unit, kDst);
    Pack<F, kSide> rows[kSide];
    JITKV_UNROLL
    for (int row = 0; row < kSide; ++row) {
      rows[row] = Pack<F, kSide>::template load<kSide>([&](int) { return src + row * tile_stride[kSrc]; });
    }
    JITKV_UNROLL
    for (int column = 0; column < kSide; ++column) {
      Pack<F, kSide> turned;
      JITKV_UNROLL
      for (int row = 0; row < kSide; ++row) turned.fill(row, rows[row].get(column));
      turned.template store<kSide>([&](int) { return dst + column * tile_stride[kDst]; });
    }
  }

  JITKV_DEVICE void copy(const int64_t* words, uint32_t item, uint32_t lane) const {
    const uint32_t start = chunks.split(item) * chunk_units;
    const Pair& pair = reinterpret_cast<const Pair*>(words)[pairs.split(item)];
    const int64_t from = entry_of(lists[kSrc], words, item), to = entry_of(lists[kDst], words, item);
    if (from < 0 || to < 0) return;
    if (from >= pool_pages[kSrc] || to >= pool_pages[kDst]) {
      wait_for_previous_kernel();
      if (start + lane == 0) report(sink, Fault::kPage, from >= pool_pages[kSrc] ? from : to);
      return;
    }
    char* const src = pair.address[kSrc] + from * pair.page_stride[kSrc];
    char* const dst = pair.address[kDst] + to * pair.page_stride[kDst];
    const uint32_t first = start + lane, end = lesser(start + chunk_units, units);
    wait_for_previous_kernel();
    if (tile_size == 1) {
      if (width == sizeof(Vector)) move<Vector>(src, dst, first, end);
      else move<uint64_t>(src, dst, first, end);
    } else if (first < end) {
      if (tile_size == 4) transpose<Format::kBits32, 4>(src, dst, first);
      else if (width == 16) transpose<Format::kBits16, 8>(src, dst, first);
      else transpose<Format::kBits8, 8>(src, dst, first);
    }
  }
};

// What the launches of one call share.
struct PageLists {
  List lists[2];
  int64_t count, pool_pages[2];
};

inline Status copy_pages_on_device(Context& context, const Nest& nest, const Pair* pairs,
                                   int64_t pair_count, const PageLists& pages, int64_t max_blocks) {
  PageJob job{};
  for (int side : {kSrc, kDst}) {
    job.lists[side] = pages.lists[side];
    job.pool_pages[side] = pages.pool_pages[side];
    job.tile_stride[side] = nest.tile.stride[side];
  }
  for (int level = 0; level < nest.rank; ++level) {
    const auto& [size, stride] = nest.loops[level];
    job.loops[level] = {Divider::by(size), {stride[kSrc], stride[kDst]}};
  }
  job.sink = fault_sink(context);
  job.width = nest.width;
  job.tile_size = nest.tile.size;
  job.rank = nest.rank;
  job.units = nest.units();

  const int64_t teams = max_blocks ? lesser(max_blocks, kSpreadTeams / kTeamThreads) * kTeamThreads
                                   : kSpreadTeams;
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
    const Launch how{pairs + first, count * kPairWords, count * chunks, max_blocks};
    JITKV_TRY(launch_job(context, job, how, pages.count));
  }
  return Status::kOk;
}

}  // namespace jitkv

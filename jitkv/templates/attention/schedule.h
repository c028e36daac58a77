// Shares the work among blocks with no plan step. All passes' tiles, laid end to end, are cut into
// equal chunks, and every block works out from the lengths where its own begins. The blocks of one
// chunk take different units, so they read the same pages at about the same time.
#pragma once
#include "attention/shape.h"

namespace jitkv {

// The tiles that hold visible keys, in order.
struct TileList {
  Visible visible;
  int sink_tiles, skipped, count;

  JITKV_DEVICE explicit TileList(Visible keys) : visible(keys) {
    const uint32_t first = uint32_t(keys.begin) / kTileTokens;
    sink_tiles = lesser(ceil_div<uint32_t>(keys.sink_end, kTileTokens), first);
    skipped = first - sink_tiles;
    count = ceil_div<uint32_t>(keys.end, kTileTokens) - skipped;
  }

  JITKV_DEVICE int first_token(int tile) const {
    return uint32_t(tile < sink_tiles ? tile : tile + skipped) * kTileTokens;
  }
};

// A request's place on the line: each pass has `tiles`, and then room for what starting one costs.
struct Extent {
  int passes, tiles, stride;

  JITKV_DEVICE Extent(const Params& p, Queries request) {
    passes = Params::is_ragged ? ceil_div<uint32_t>(request.count, kPassQueries) : 1;
    tiles = greater(TileList(Visible::to(p, request)).count, 1);
    if (passes > 1) {  // the passes share one bound
      const int64_t seen = p.sink_tokens + p.window + kPassQueries;
      tiles = lesser<int64_t>(tiles, seen / kTileTokens + 4);
    }
    stride = tiles + p.tiling.pass_cost;
  }

  JITKV_DEVICE int64_t size() const { return int64_t(passes) * stride; }
};

// The tiles [from, to) of a pass. Its other pieces, if any, are in the chunks next to this one.
struct Piece {
  int request;
  Queries pass;
  int from, to;
  bool is_whole;
};

// Tells the merge kernel about the pass that a block took over from the chunk before.
struct alignas(16) Handover {
  int first_chunk, pieces, first_row, queries;
};

struct Chunk {
  int64_t begin, end, size;
  int64_t position;  // of `request`, the one that holds `begin`
  int request;
};

struct ScanMemory {
  int64_t wave_sums[kWaves], position;
  int request;
};

// Every thread of the block must call this.
JITKV_DEVICE Chunk find_chunk(const Params& p, const Role& role, FaultSink sink, int chunks,
                              ScanMemory& memory) {
  const auto note = [&](Fault fault, int64_t value) {
    if (blockIdx.x == 0) report(sink, fault, value);
  };
  const uint32_t span = ceil_div<uint32_t>(p.requests, kThreads);
  const uint32_t first = threadIdx.x * span, last = lesser<uint32_t>(first + span, p.requests);
  int64_t own = 0;
#pragma unroll 1
  for (uint32_t r = first; r < last; ++r) own += Extent(p, read_request(p, r, note)).size();

  int64_t through = own;
  JITKV_UNROLL
  for (uint32_t step = 1; step < kWaveSize; step *= 2) {
    const int64_t below = shuffle(through, (role.lane - step) % kWaveSize);
    if (role.lane >= step) through += below;
  }
  if (role.lane == kWaveSize - 1) memory.wave_sums[role.wave] = through;
  __syncthreads();
  int64_t total = 0;
  JITKV_UNROLL
  for (uint32_t wave = 0; wave < kWaves; ++wave) {
    if (wave == role.wave) through += total;
    total += memory.wave_sums[wave];
  }

  const int64_t size = greater<int64_t>(ceil_div<uint64_t>(total, uint32_t(chunks)), p.tiling.least_chunk);
  const int64_t begin = blockIdx.x / kChunkBlocks * size;
  if (begin >= total) return {};
  if (through - own <= begin && begin < through) {
    int64_t position = through - own;
    uint32_t request = first;
#pragma unroll 1
    for (; request + 1 < last; ++request) {
      const int64_t next = position + Extent(p, read_request(p, request)).size();
      if (next > begin) break;
      position = next;
    }
    memory.position = position, memory.request = request;
  }
  __syncthreads();
  return {begin, lesser(begin + size, total), size, memory.position, memory.request};
}

// Calls attend(piece) for each piece of the chunk, and fills in the block's handover.
template <class Attend>
JITKV_DEVICE void for_each_piece(const Params& p, Chunk chunk, Handover& handover, Attend attend) {
  if (threadIdx.x == 0) handover = {};
  for (; chunk.position < chunk.end && chunk.request < p.requests; ++chunk.request) {
    const Queries request = read_request(p, chunk.request);
    const Extent extent(p, request);
    int pass = extent.passes > 1 ? greater<int64_t>(chunk.begin - chunk.position, 0) / extent.stride : 0;
    for (; pass < extent.passes; ++pass) {
      const int64_t start = chunk.position + int64_t(pass) * extent.stride;
      if (start >= chunk.end) break;
      const int from = greater<int64_t>(chunk.begin - start, 0);
      const int to = lesser<int64_t>(chunk.end - start, extent.tiles);
      if (from >= to) continue;
      const Queries queries = request.part(pass * kPassQueries, kPassQueries);
      if (from > 0 && threadIdx.x == 0) {
        // A chunk that begins inside a pass is shorter than it, or holds the end of it.
        const uint32_t size = lesser<int64_t>(chunk.size, extent.tiles);
        const int before = ceil_div<uint32_t>(from, size);
        const int onwards = ceil_div<uint32_t>(extent.tiles - from, size);
        handover = {int(blockIdx.x / kChunkBlocks) - before, before + onwards, queries.first_row, queries.count};
      }
      attend(Piece{chunk.request, queries, from, to, from == 0 && to == extent.tiles});
    }
    chunk.position += extent.size();
  }
}

}  // namespace jitkv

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

// How the line is cut. It is measured in grains of 2^grain_bits tiles, so that it fits 31 bits.
struct Cut {
  uint32_t chunks, reciprocal, least_size, pass_cost, grain_bits;

  Cut(const Params& p, int64_t most_chunks) : grain_bits(p.tiling.grain_bits) {
    const int64_t longest = p.longest / kTileTokens;
    const auto most_work = [&] {
      return p.tokens * ((longest >> grain_bits) + 1 + (p.tiling.pass_cost >> grain_bits));
    };
    while (most_work() > INT32_MAX) ++grain_bits;
    least_size = p.tiling.least_chunk, pass_cost = p.tiling.pass_cost >> grain_bits;
    // With equal lengths, a count that suits the batch makes no block start a second request.
    const int64_t requests = greater(p.requests, 1);
    const int64_t even = requests <= most_chunks
                             ? most_chunks / requests * requests
                             : ceil_div(requests, ceil_div(requests, most_chunks));
    chunks = lesser(even * 16 >= most_chunks * 15 ? even : most_chunks,
                    ceil_div(most_work(), least_size));
    reciprocal = UINT32_MAX / chunks;
  }

  JITKV_DEVICE uint32_t chunk_size(uint32_t total) const {
    uint32_t size = uint64_t(total) * reciprocal >> 32;  // at most two too small
    size += size * chunks < total;
    size += size * chunks < total;
    return greater(size, least_size);
  }
};

// A request's place on the line: each pass has `grains`, and then room for what starting one costs.
struct Extent {
  uint32_t passes, grains, stride;

  JITKV_DEVICE Extent(const Params& p, const Cut& cut, Queries request) {
    passes = Params::is_ragged ? ceil_div<uint32_t>(request.count, kPassQueries) : 1;
    uint32_t tiles = greater(TileList(Visible::to(p, request)).count, 1);
    if (passes > 1) {  // the passes share one bound
      tiles = lesser(tiles, uint32_t(p.sink_tokens + p.window + kPassQueries) / kTileTokens + 4);
    }
    grains = ((tiles - 1) >> cut.grain_bits) + 1;
    stride = grains + cut.pass_cost;
  }

  JITKV_DEVICE uint32_t size() const { return passes * stride; }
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

struct alignas(16) Cursor {
  Queries queries;
  uint32_t request, position;
};

struct Chunk {
  uint32_t begin, end, size;
  Cursor at;  // the request that holds `begin`
};

struct ScanMemory {
  Cursor found;
  uint32_t wave_sums[kWaves];
};

// Every thread of the block must call this.
JITKV_DEVICE Chunk find_chunk(const Params& p, const Role& role, FaultSink sink, const Cut& cut,
                              ScanMemory& memory) {
  const auto note = [&](Fault fault, int64_t value) {
    if (blockIdx.x == 0) report(sink, fault, value);
  };
  const uint32_t span = ceil_div<uint32_t>(p.requests, kThreads);
  const uint32_t first = threadIdx.x * span, last = lesser<uint32_t>(first + span, p.requests);
  Cursor cursor = {};
  uint32_t own = 0, size = 0;
#pragma unroll 1
  for (uint32_t request = first; request < last; ++request) {
    cursor = {read_request(p, request, note), request};
    own += size = Extent(p, cut, cursor.queries).size();
  }

  uint32_t through = own, total = 0;
  JITKV_UNROLL
  for (uint32_t step = 1; step < kWaveSize; step *= 2) {
    const uint32_t below = shuffle(through, (role.lane - step) % kWaveSize);
    if (role.lane >= step) through += below;
  }
  if (role.lane == kWaveSize - 1) memory.wave_sums[role.wave] = through;
  if (threadIdx.x == 0)
    memory.found.request = p.requests;  // starts out of order may leave no finder
  __syncthreads();
  JITKV_UNROLL
  for (uint32_t wave = 0; wave < kWaves; ++wave) {
    if (wave == role.wave) through += total;
    total += memory.wave_sums[wave];
  }

  const uint32_t chunk_size = cut.chunk_size(total), begin = blockIdx.x / kChunkBlocks * chunk_size;
  if (begin >= total) return {};
  if (through - own <= begin && begin < through) {
    cursor.position = through - size;
#pragma unroll 1
    while (cursor.position > begin && cursor.request > first) {
      cursor.queries = read_request(p, --cursor.request);
      cursor.position -= Extent(p, cut, cursor.queries).size();
    }
    memory.found = cursor;
  }
  __syncthreads();
  return {begin, lesser(begin + chunk_size, total), chunk_size, memory.found};
}

// Calls attend(piece, hand_over) for each piece of the chunk. It must call hand_over(), which is
// slow, at a time when it would otherwise wait.
template <class Attend>
JITKV_DEVICE void for_each_piece(const Params& p, const Cut& cut, Chunk chunk, Handover& handover,
                                 Attend attend) {
  const bool hands_over = threadIdx.x == 0;
  if (hands_over) handover = {};
  Cursor& at = chunk.at;
  while (at.position < chunk.end && at.request < uint32_t(p.requests)) {
    const Extent extent(p, cut, at.queries);
    uint32_t pass = extent.passes > 1 && chunk.begin > at.position
                        ? (chunk.begin - at.position) / extent.stride
                        : 0;
    for (; pass < extent.passes; ++pass) {
      const uint32_t start = at.position + pass * extent.stride;
      if (start >= chunk.end) break;
      const uint32_t from = greater(chunk.begin, start) - start,
                     to = lesser(chunk.end - start, extent.grains);
      if (from >= to) continue;
      const Queries queries = at.queries.part(pass * kPassQueries, kPassQueries);
      const Piece piece = {int(at.request), queries, int(from << cut.grain_bits),
                           int(to << cut.grain_bits), from == 0 && to == extent.grains};
      attend(piece, [&] {
        if (from == 0 || !hands_over) return;
        const int before = ceil_div(from, chunk.size),
                  onwards = ceil_div(extent.grains - from, chunk.size);
        handover = {int(blockIdx.x / kChunkBlocks) - before, before + onwards, queries.first_row,
                    queries.count};
      });
    }
    at.position += extent.size();
    if (++at.request < uint32_t(p.requests) && at.position < chunk.end)
      at.queries = read_request(p, at.request);
  }
}

}  // namespace jitkv

// Turns a batch into a queue of work items, on the device. An item is one Q tile of one head tile,
// against all of its keys or one split of them. Persistent blocks take items from the queue, the
// longest first. Only the tiles that would otherwise leave blocks idle at the end are split.
//
// A request with so few rows that memory bounds it is "light". Light items have a queue and blocks of
// their own, so they read memory all the while that the other blocks multiply.
#pragma once
#include "attention/combine.h"
#include "attention/kv_source.h"

namespace jitkv {

template <class P>
struct PrefillTraits : Traits<P> {
  using T = Traits<P>;
  static_assert(P::is_ragged && !P::is_latent, "the prefill kernels take query_starts, and no latent rows");
  static constexpr int kStepKeys = T::Config::step_keys, kStepTiles = kStepKeys / kTileKeys;
  static_assert(kStepTiles * kTileKeys == kStepKeys, "a step is whole tiles of keys");
  using KeyTiles = TileList<kStepTiles>;
  using Partial = Fp16Partial<T>;
};

// Some tiles of one request, each in the same number of splits.
struct alignas(16) TileRun {
  uint32_t first_item;
  int request;
  QueryTile queries;
  uint32_t first_tile, splits, first_slot;
};

// Arrays of two are for the heavy items and the light ones.
struct alignas(32) WorkQueue {
  uint32_t next[2], end[2], runs, slots, light_blocks;
};

// What a slot of the workspace holds, besides its partial result.
struct SlotInfo {
  SplitInfo split;
  int head_tile;
};

template <class T>
struct PrefillWorkspace {
  WorkQueue* queue;
  TileRun* runs;
  SlotInfo* infos;
  typename T::Partial* partials;
  uint32_t blocks, slots;

  PrefillWorkspace(Context& context, int64_t requests, int block_count)
      : blocks(block_count), slots(2 * block_count + 8) {
    const int64_t partial_bytes = slots * sizeof(*partials), info_bytes = slots * sizeof(*infos);
    char* const memory = static_cast<char*>(
        context.workspace(partial_bytes + info_bytes + sizeof(*queue) + 2 * requests * sizeof(*runs)));
    partials = reinterpret_cast<typename T::Partial*>(memory);
    infos = reinterpret_cast<SlotInfo*>(memory + partial_bytes);
    queue = reinterpret_cast<WorkQueue*>(infos + slots);
    runs = reinterpret_cast<TileRun*>(queue + 1);
  }
};

struct WorkItem {
  KvSplit split;  // its request is negative once the queue is empty
  int head_tile, slot;

  JITKV_DEVICE bool exists() const { return split.request >= 0; }
};

// What a request's tiles cost, in steps of a full Q tile.
template <class T>
struct RequestCost {
  uint32_t tiles;
  bool is_light;
  float mean = 0, least = 3e38f, most = 0, step;

  JITKV_DEVICE RequestCost(const typename T::Params& p, QueryTile request) {
    const uint32_t q_tiles = ceil_div<uint32_t>(request.count, T::kTileQueries);
    tiles = q_tiles * T::kHeadTiles;
    is_light = request.count <= T::Config::light_rows / T::kTileHeads;
    step = is_light ? p.config.light_cost : 1.f;
#pragma unroll 1
    for (uint32_t sample = 0; sample < 3; ++sample) {  // the first tile, the middle one and the last
      const QueryTile tile = request.part(sample * (greater(q_tiles, 1) - 1) / 2 * T::kTileQueries, T::kTileQueries);
      const typename T::KeyTiles keys(Mask<typename T::Params>{p, request}.keys_for(tile));
      const float cost = (keys.steps() + p.config.tile_cost) * step;
      mean += cost * (sample == 1 ? 0.5f : 0.25f), least = fminf(least, cost), most = fmaxf(most, cost);
    }
  }
};

// How many of a request's tiles to split, and into how many. `share` is each block's share of all work.
struct SplitChoice {
  uint32_t tiles = 0, splits = 1;

  // Rounded down, the splits of all requests take at most two slots for each block.
  template <class T>
  JITKV_DEVICE SplitChoice(const typename T::Params& p, const RequestCost<T>& cost, float share, bool rounds_up) {
    // A prompt's short first tiles come last, and fill the gaps without any split.
    if (cost.most <= share && 2 * cost.least < cost.mean) return;
    const float rest = share - floorf(share * fast_reciprocal(cost.mean)) * cost.mean;
    const float most_splits = cost.most * fast_reciprocal(p.config.least_split * cost.step);
    float best = cost.most - 0.02f * share;  // a smaller gain is not worth the combine
    JITKV_UNROLL
    for (int rounds = 1; rounds <= 2; ++rounds) {
      const float count = floorf(fminf(rounds * cost.mean * fast_reciprocal(fmaxf(rest, 0x1p-20f)), most_splits));
      const float time = rounds * (cost.most * fast_reciprocal(count) + p.config.split_cost);
      if (count >= 2 && time < best) best = time, splits = fminf(count, 1 << 16);
    }
    const float part = cost.tiles * fmaxf(rest, 0.f) * fast_reciprocal(share);
    if (splits > 1) tiles = lesser(uint32_t(part + (rounds_up ? 0.9f : 0.001f)), cost.tiles);
  }
};

constexpr int kScheduleThreads = 256;

// One block sorts the requests' runs of tiles into buckets by cost. The order within a bucket varies
// between calls, but which tiles are split does not, and so neither does any result.
template <class T>
JITKV_KERNEL(kScheduleThreads)
void schedule_prefill(JITKV_GRID_CONSTANT typename T::Params p, FaultSink errors, PrefillWorkspace<T> workspace) {
  constexpr int kBuckets = 32, kWarps = kScheduleThreads / kWarpSize;  // half for the heavy, half for the light
  constexpr unsigned long long kOneRun = 1ull << 32;
  enum Pass { kWeigh, kCountSlots, kCountItems, kPlace };
  __shared__ unsigned long long buckets[kBuckets];  // runs in the upper half, items in the lower
  __shared__ float sums[2][kWarps][2];
  __shared__ uint32_t slots;
  const uint32_t lane = threadIdx.x % kWarpSize;
  if (threadIdx.x < kBuckets) buckets[threadIdx.x] = 0, slots = 0;
  // The attention kernel waits for this one before it reads anything.
  release_next_kernel();
  wait_for_previous_kernel(workspace.queue, p);

  float share = 0, light_share = 0;
  bool rounds_up = true;
#pragma unroll 1
  for (int pass = kWeigh; pass <= kPlace; ++pass) {
    float own[2] = {};
#pragma unroll 1
    for (uint32_t request = threadIdx.x; request < p.requests; request += kScheduleThreads) {
      const QueryTile queries = read_request(p, request, [&](Fault fault, int64_t value) {
        if (pass == kWeigh) report(errors, fault, value);
      });
      const RequestCost<T> cost(p, queries);
      if (pass == kWeigh) {
        own[0] += cost.tiles * cost.mean, own[1] += cost.is_light ? cost.tiles * cost.mean : 0;
        continue;
      }
      const SplitChoice choice(p, cost, share, rounds_up);
      own[0] += float(choice.tiles) * choice.splits;
#pragma unroll 1
      for (uint32_t is_split = 0; is_split < 2 && pass > kCountSlots; ++is_split) {
        const uint32_t whole = cost.tiles - choice.tiles, splits = is_split ? choice.splits : 1;
        const uint32_t items = is_split ? choice.tiles * splits : whole;
        if (items == 0) continue;
        // Two buckets to an octave, from a block's whole share down.
        const int octaves = int(float_bits(share * splits * fast_reciprocal(cost.most)) >> 22) - 2 * 127;
        const int bucket = cost.is_light * kBuckets / 2 + lesser(greater(octaves + 1, 0), kBuckets / 2 - 1);
        const unsigned long long before = atomicAdd(&buckets[bucket], kOneRun + items);
        if (pass == kCountItems) continue;
        workspace.runs[before >> 32] = {uint32_t(before), int(request), queries,
                                        is_split * whole, splits,       is_split ? atomicAdd(&slots, items) : 0};
      }
    }

    if (pass <= kCountSlots) {
      const float first = sum_over_lanes<kWarpSize>(own[0]), second = sum_over_lanes<kWarpSize>(own[1]);
      if (lane == 0) sums[pass][threadIdx.x / kWarpSize][0] = first, sums[pass][threadIdx.x / kWarpSize][1] = second;
    }
    __syncthreads();
    if (pass <= kCountSlots) {
      float totals[2] = {};
      for (const auto& sum : sums[pass]) totals[0] += sum[0], totals[1] += sum[1];
      if (pass == kCountSlots) rounds_up = totals[0] <= workspace.slots;
      else share = fmaxf(totals[0] * fast_reciprocal(workspace.blocks), 0x1p-10f), light_share = totals[1];
    } else if (pass == kCountItems) {
      if (threadIdx.x < kWarpSize) {
        const int64_t size = lane < kBuckets ? buckets[lane] : 0, through = sum_through_lane(size, lane);
        const uint32_t heavy = shuffle(uint32_t(through), kBuckets / 2 - 1);
        const uint32_t light_blocks =
            lesser(uint32_t(light_share * p.config.light_blocks * fast_reciprocal(share) + 0.9f), workspace.blocks);
        if (lane < kBuckets) buckets[lane] = through - size;
        // Each block's first item is its own, with no need to ask.
        if (lane == kBuckets - 1) {
          *workspace.queue = {{workspace.blocks - light_blocks, heavy + light_blocks},
                              {heavy, uint32_t(through)},
                              uint32_t(through >> 32),
                              0,
                              light_blocks};
        }
      }
      __syncthreads();
    }
  }
  if (threadIdx.x == 0) workspace.queue->slots = slots;
}

// Takes a block's items from the queue. One whole warp uses it.
template <class T>
class WorkFetcher {
  using P = typename T::Params;

 public:
  JITKV_DEVICE WorkItem next(const P& p, const PrefillWorkspace<T>& workspace, uint32_t lane) {
    WorkQueue& queue = *workspace.queue;
    const uint32_t light_blocks = queue.light_blocks, is_light = blockIdx.x < light_blocks;
    uint32_t item = is_light ? queue.end[0] + blockIdx.x : blockIdx.x - light_blocks;
    // A block whose own queue has run out helps with the other.
    for (bool asks = !is_first_;; asks = true) {
      const uint32_t kind = is_light ^ emptied_;
      if (asks) item = shuffle(lane == 0 ? atomicAdd(&queue.next[kind], 1u) : 0u, 0);
      if (item < queue.end[kind]) break;
      if (++emptied_ == 2) return {{-1}};
    }
    is_first_ = false;

    uint32_t first = 0;
    for (uint32_t count = queue.runs; count > 1;) {
      const uint32_t stride = ceil_div<uint32_t>(count, kWarpSize), index = lane * stride;
      const uint32_t skipped =
          count_bits(ballot(lane > 0 && index < count && workspace.runs[first + index].first_item <= item)) * stride;
      first += skipped, count = lesser(stride, count - skipped);
    }
    return item_of(p, workspace, workspace.runs[first], item, lane);
  }

 private:
  static JITKV_DEVICE WorkItem item_of(const P& p, const PrefillWorkspace<T>& workspace, const TileRun run,
                                       uint32_t item, uint32_t lane) {
    const uint32_t index = item - run.first_item, tile = run.first_tile + index / run.splits, part = index % run.splits;
    // Head tiles go in sections whose keys fit L2 together. Within one, the last Q tile comes first.
    uint32_t section = T::kHeadTiles;
    while (section % 2 == 0 && uint32_t(run.queries.length) > uint32_t(p.config.cached_keys) / section) section /= 2;
    const uint32_t q_tiles = ceil_div<uint32_t>(run.queries.count, T::kTileQueries), rank = tile / section;
    const uint32_t head_tile = rank / q_tiles * section + tile % section;
    const QueryTile queries = run.queries.part((q_tiles - 1 - rank % q_tiles) * T::kTileQueries, T::kTileQueries);

    const uint32_t steps = typename T::KeyTiles(Mask<P>{p, run.queries}.keys_for(queries)).steps();
    const uint32_t each = steps / run.splits, more = steps % run.splits;
    const int from = part * each + lesser(part, more), to = from + each + (part < more);
    const int slot = run.first_slot + index;
    // Only starts that are out of order, and were reported, can make the counts wrap around.
    if (head_tile >= T::kHeadTiles || (run.splits > 1 && uint32_t(slot) >= workspace.slots)) return {{-1}};
    if (run.splits > 1 && lane == 0)
      workspace.infos[slot] = {{slot - int(part), int(run.splits), queries.first_row, queries.count}, int(head_tile)};
    const KvSplit split = {run.request,          run.queries,        queries,
                           from * T::kStepTiles, to * T::kStepTiles, run.splits == 1};
    return {split, int(head_tile), slot};
  }

  bool is_first_ = true;
  uint32_t emptied_ = 0;
};

}  // namespace jitkv

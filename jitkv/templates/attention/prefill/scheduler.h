// Turns a batch into a queue of work items, at the start of the launch. An item is one Q tile of one head tile,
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

  // A request's Q tiles are about equal, in whole shares of the warps that multiply together.
  static JITKV_DEVICE uint32_t tile_queries(uint32_t queries, uint32_t q_tiles) {
    constexpr uint32_t kShare = greater<int>(T::Config::light_rows / T::kTileHeads, 1);
    uint32_t size = T::kTileQueries;
    while (size > kShare && (size - kShare) * q_tiles >= queries) size -= kShare;
    return size;
  }
};

constexpr uint32_t kBlockSlots = 4;  // for partial results

// A request's two runs of items: its whole tiles, and the splits of its other tiles.
struct alignas(16) RequestPlan {
  QueryTile queries;
  uint32_t splits, first_slot;
  struct {
    uint32_t bucket, first, items;  // `first` counts within the bucket
  } runs[2];
};

// Items are numbered bucket by bucket. Half of the buckets are for the heavy items, and half for the light.
struct WorkQueue {
  static constexpr uint32_t kBuckets = 32, kCounters = 2;  // of the items taken from either half
  PendingTiles pending;
  uint32_t ends[kBuckets], light_blocks;
};

template <class T>
struct PrefillWorkspace {
  typename T::Partial* partials;
  RequestPlan* plans;
  CounterSets* state = nullptr;
  uint32_t blocks, slots;

  PrefillWorkspace(Context& context, int64_t requests, int block_count)
      : blocks(block_count), slots(T::Params::is_invariant ? 0 : kBlockSlots * block_count) {
    partials = static_cast<typename T::Partial*>(
        context.workspace(slots * sizeof(*partials) + (requests + 1) * sizeof(*plans)));
    plans = reinterpret_cast<RequestPlan*>(partials + slots);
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
  using P = typename T::Params;
  QueryTile queries = {};
  uint32_t tiles = 0;
  bool is_light = false;
  float mean = 0, least = 3e38f, most = 0, step = 1;

  RequestCost() = default;
  JITKV_DEVICE RequestCost(const P& p, QueryTile request) : queries(request) {
    const uint32_t q_tiles = ceil_div<uint32_t>(request.count, T::kTileQueries);
    tiles = q_tiles * T::kHeadTiles;
    is_light = request.count <= T::Config::light_rows / T::kTileHeads;
    const uint32_t size = T::tile_queries(request.count, greater(q_tiles, 1));
    step = is_light ? p.config.light_cost
                    : 1.f - (1.f - p.config.light_cost) * (T::kTileQueries - size) *
                                (float(T::kTileHeads) / greater<int>(T::kRows - T::Config::light_rows, 1));
#pragma unroll 1
    for (uint32_t sample = 0; sample < 3; ++sample) {  // the first tile, the middle one and the last
      const QueryTile tile = request.part(sample * (greater(q_tiles, 1) - 1) / 2 * size, size);
      const typename T::KeyTiles keys(Mask<P>{p, request}.keys_for(tile));
      const float cost = (keys.steps() + p.config.tile_cost) * step;
      mean += cost * (q_tiles <= 1  ? 1.f
                      : sample == 1 ? 0.5f
                                    : 0.25f),
          least = fminf(least, cost), most = fmaxf(most, cost);
      if (q_tiles <= 1) break;
    }
  }

  // How many tiles to split, and into how many. `share` is each block's share of all work.
  JITKV_DEVICE uint32_t choose_splits(const P& p, float share, uint32_t& splits) const {
    splits = 1;
    // A prompt's short first tiles come last, and fill the gaps without any split.
    if (P::is_invariant || tiles == 0 || (most <= share && 2 * least < mean)) return 0;
    const float rest = fmaxf(share - floorf(share * fast_reciprocal(mean)) * mean, 0x1p-20f);
    const float most_splits = most * fast_reciprocal(p.config.least_split * step);
    float best = most - 0.02f * share;  // a smaller gain is not worth the combine
    JITKV_UNROLL
    for (int rounds = 1; rounds <= 2; ++rounds) {
      const float count = floorf(fminf(rounds * mean * fast_reciprocal(rest), most_splits));
      const float time = rounds * (most * fast_reciprocal(count) + p.config.split_cost);
      if (count >= 2 && time < best) best = time, splits = fminf(count, 1 << 15);
    }
    // A request has slots in proportion to its work.
    const float wanted = rest + 0.9f * share * fast_reciprocal(tiles),
                affordable = kBlockSlots * mean * fast_reciprocal(splits);
    return splits > 1 ? lesser(uint32_t(fminf(wanted, affordable) * tiles * fast_reciprocal(share)), tiles) : 0;
  }

  // Two buckets to an octave, from a block's whole share down. The last bucket of all counts slots.
  JITKV_DEVICE uint32_t bucket(float share, uint32_t splits) const {
    const int octaves = int(float_bits(share * splits * fast_reciprocal(most)) >> 22) - 2 * 127;
    return is_light * WorkQueue::kBuckets / 2 + lesser<int>(greater(octaves + 1, 0), WorkQueue::kBuckets / 2 - 2);
  }
};

// Every block works out the same queue, and stores the same plans: asking one block would take longer.
template <class T, int kThreads>
class PrefillScheduler {
  using P = typename T::Params;
  static constexpr uint32_t kBuckets = WorkQueue::kBuckets, kSlots = kBuckets - 1, kWarps = kThreads / kWarpSize;

 public:
  struct Scratch {
    float work[kWarps][2];
    uint32_t counts[kWarps][kBuckets];
  };

  // All of the block's threads call this. It ends in a barrier. `warp` must be known to be uniform.
  static JITKV_DEVICE void run(const P& p, FaultSink errors, const PrefillWorkspace<T>& workspace, RequestPlan* plans,
                               Scratch& scratch, WorkQueue& queue, uint32_t warp) {
    const Counters counters = Counters::enter(workspace.state);
    const uint32_t lane = threadIdx.x % kWarpSize, bucket = lane % kBuckets;
    const int rounds = ceil_div<int>(greater<int>(p.requests, 1), kThreads);
    float work = 0, light_work = 0, share = 0;
    uint32_t total = 0;  // in this lane's bucket
    RequestCost<T> cost;
    // The rounds go down to weigh the requests and up to place them, so the first round's are read once.
#pragma unroll 1
    for (int round = 1 - rounds; round < rounds; ++round) {
      const uint32_t request = greater(round, -round) * kThreads + threadIdx.x;
      const auto note = [&](Fault fault, int64_t value) {
        if (blockIdx.x == 0) report(errors, fault, value);
      };
      cost = request < p.requests ? RequestCost<T>(p, read_request(p, request, note)) : RequestCost<T>();
      if (round <= 0) work += cost.tiles * cost.mean, light_work += cost.is_light * cost.tiles * cost.mean;
      if (round < 0) continue;
      if (round == 0) {
        work = sum_over_lanes<kWarpSize>(work), light_work = sum_over_lanes<kWarpSize>(light_work);
        if (lane == 0) scratch.work[warp][0] = work, scratch.work[warp][1] = light_work;
      }
      __syncthreads();
      if (round == 0) {
        work = light_work = 0;
        JITKV_UNROLL
        for (const auto& own : scratch.work) work += own[0], light_work += own[1];
        share = fmaxf(work * fast_reciprocal(workspace.blocks), 0x1p-10f);
      }
      const RequestPlan plan = place(p, cost, share, scratch, warp, total);
      if (request < p.requests) plans[request] = plan;
    }
    if (warp == 0) {
      const uint32_t end = sum_through_lane(lane < kSlots ? total : 0, lane);
      const float light_blocks = light_work * p.config.light_blocks * fast_reciprocal(share) + 0.9f;
      if (lane < kBuckets) queue.ends[bucket] = end;
      if (lane == 0)
        queue.pending.counters = counters, queue.pending.count = 0,
        queue.light_blocks = fminf(light_blocks, workspace.blocks);
    }
    __syncthreads();
    if (warp == 0) counters.clear_other_set();
  }

 private:
  // Puts each thread's request after all earlier ones in its buckets.
  static JITKV_DEVICE RequestPlan place(const P& p, const RequestCost<T>& cost, float share, Scratch& scratch,
                                        uint32_t warp, uint32_t& total) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    uint32_t splits, in_warp = 0, before = total;
    const uint32_t split_tiles = cost.choose_splits(p, share, splits);
    const auto take = [&](uint32_t bucket, uint32_t items) {
      uint32_t first = 0;
#pragma unroll 1
      for (uint64_t left = ballot(items); left;) {
        const uint32_t next = shuffle(bucket, lowest_lane(left)), own = bucket == next ? items : 0;
        const uint32_t through = sum_through_lane(own, lane) + shuffle(in_warp, next),
                       end = shuffle(through, kWarpSize - 1);
        if (own) first = through - own;
        if (lane == next) in_warp = end;
        left &= ~ballot(own);
      }
      return first;
    };
    RequestPlan plan = {
        cost.queries,
        splits,
        0,
        {{cost.bucket(share, 1), 0, cost.tiles - split_tiles}, {cost.bucket(share, splits), 0, split_tiles * splits}}};
    JITKV_UNROLL
    for (auto& run : plan.runs) run.first = take(run.bucket, run.items);
    plan.first_slot = take(kSlots, plan.runs[1].items);
    if (lane < kBuckets) scratch.counts[warp][lane] = in_warp;
    __syncthreads();
    JITKV_UNROLL
    for (uint32_t other = 0; other < kWarps; ++other) {
      if (other == warp) before = total;
      total += scratch.counts[other][lane % kBuckets];
    }
    JITKV_UNROLL
    for (auto& run : plan.runs) run.first += shuffle(before, run.bucket);
    plan.first_slot += shuffle(before, kSlots);
    return plan;
  }
};

// Takes a block's items from the queue. One whole warp uses it.
template <class T>
class WorkFetcher {
  using P = typename T::Params;
  static constexpr uint32_t kBuckets = WorkQueue::kBuckets;

 public:
  JITKV_DEVICE WorkItem next(const P& p, const PrefillWorkspace<T>& workspace, const RequestPlan* plans,
                             WorkQueue& queue, uint32_t lane) {
    static_assert(PendingTiles::kMost > kBlockSlots, "some block must be left to empty the queue");
    if (ballot(queue.pending.count == PendingTiles::kMost)) return {{-1}};
    const uint32_t light_blocks = queue.light_blocks, is_light = blockIdx.x < light_blocks;
    const uint32_t heavy_items = queue.ends[kBuckets / 2 - 1];
    // A block's first item is its own. One whose queue has run out helps with the other.
    uint32_t item = is_light ? heavy_items + blockIdx.x : blockIdx.x - light_blocks;
    for (bool asks = !is_first_;; asks = true) {
      const uint32_t kind = is_light ^ emptied_, unasked = kind ? heavy_items + light_blocks : gridDim.x - light_blocks;
      const uint32_t end = kind ? queue.ends[kBuckets - 1] : heavy_items;
      if (asks)
        item = unasked + (unasked < end ? shuffle(lane == 0 ? atomicAdd(queue.pending.counters[kind], 1u) : 0u, 0) : 0);
      if (item < end) break;
      if (++emptied_ == 2) return {{-1}};
    }
    is_first_ = false;
    const uint32_t bucket = count_bits(ballot(lane < kBuckets - 1 && queue.ends[lane % kBuckets] <= item));
    item -= bucket ? queue.ends[bucket - 1] : 0;

    // Within a bucket the items follow the requests' order, so the search goes on from where it ended.
#pragma unroll 1
    for (uint32_t tried = 0; tried < p.requests; tried += kWarpSize) {
      const RequestPlan& plan = plans[lesser<uint32_t>(first_request_ + lane, p.requests - 1)];
      const auto holds = [&](const auto run) {
        return ballot((run.bucket == bucket) & (item - run.first < run.items));
      };
      const uint64_t whole = holds(plan.runs[0]), split = holds(plan.runs[1]);
      if (whole | split)
        return item_of(p, workspace, plans, queue.pending, first_request_ + lowest_lane(whole | split), !whole, item);
      first_request_ = first_request_ + kWarpSize < p.requests ? first_request_ + kWarpSize : 0;
    }
    return {{-1}};
  }

 private:
  static JITKV_DEVICE WorkItem item_of(const P& p, const PrefillWorkspace<T>& workspace, const RequestPlan* plans,
                                       PendingTiles& pending, int request, bool is_split, uint32_t item) {
    const RequestPlan& plan = plans[request];
    const QueryTile all = plan.queries;
    const uint32_t splits = is_split ? plan.splits : 1, index = item - plan.runs[is_split].first;
    const uint32_t tile = is_split ? plan.runs[0].items + index / splits : index, part = is_split ? index % splits : 0;
    // Head tiles go in sections whose keys fit L2 together. Within one, the last Q tile comes first.
    uint32_t section = T::kHeadTiles;
    while (section % 2 == 0 && uint64_t(all.length) * section > uint64_t(p.config.cached_keys)) section /= 2;
    const uint32_t q_tiles = ceil_div<uint32_t>(all.count, T::kTileQueries), rank = tile / section;
    const uint32_t head_tile = rank / q_tiles * section + tile % section;
    const uint32_t size = T::tile_queries(all.count, q_tiles);
    const QueryTile queries = all.part((q_tiles - 1 - rank % q_tiles) * size, size);

    const uint32_t steps = typename T::KeyTiles(Mask<P>{p, all}.keys_for(queries)).steps();
    const uint32_t each = is_split ? steps / splits : steps, more = steps - each * splits;
    const int from = part * each + lesser(part, more), to = from + each + (part < more);
    const uint32_t slot = plan.first_slot + index;
    // Only starts that are out of order, and were reported, can make the counts wrap around.
    if (head_tile >= T::kHeadTiles || (is_split && uint64_t(slot - part) + splits > workspace.slots)) return {{-1}};
    const KvSplit split = {request, all, queries, from * T::kStepTiles, to * T::kStepTiles, !is_split};
    if (is_split && threadIdx.x % kWarpSize == 0) {
      pending.add({slot - part, splits, part, part + 1, first_result(p, split), queries.count, head_tile,
                   WorkQueue::kCounters + slot - part});
    }
    return {split, int(head_tile), int(slot)};
  }

  bool is_first_ = true;
  uint32_t emptied_ = 0, first_request_ = 0;
};

}  // namespace jitkv

// A decode block in which each warp runs a main loop over its own tiles of 16 keys.
//
// A main loop has a ScoreLayout `Layout`, and says which row(j), key(i) and dim(k) a lane holds. It
// loads a tile with fetch(source, step), kLookahead steps before wait() makes it the current one,
// and has the two products: multiply_keys(S) and multiply_values(P, O).
#pragma once
#include "arch/barrier.h"
#include "attention/decode/kernel.h"
#include "attention/softmax.h"
#include "common/hadamard.h"

namespace jitkv {

// A main loop whose ring of tiles lies in registers needs each stage's step spelled out.
template <class Mainloop>
constexpr int kUnrolledSteps = 1;

// Whether no warp shares a row's keys, and dim(4 k) to dim(4 k + 3) are adjacent: O then skips shared memory.
template <class Mainloop>
constexpr bool kStoresDirectly = false;

// What a main loop's O must be multiplied by.
template <class Mainloop>
constexpr float kValueUnit = 1.f;

// A value's scale beyond about this power of two overflows P. bf16's largest values give int4 a step of 2^124.
constexpr int kLargestScaleExponent = 124;

template <class Mainloop>
class WarpBlock {
 public:
  using T = typename Mainloop::T;
  using Partial = Fp32Partial<T>;

 private:
  using P = typename T::Params;
  using Coord = WarpCoord<T>;
  using Layout = typename Mainloop::Layout;
  using Scores = typename Layout::Scores;
  static constexpr int kLaneRows = Layout::kRows, kLaneKeys = Layout::kKeys;
  static constexpr int kLaneDims = Mainloop::kLaneDims;
  static constexpr int kKvWarps = T::kKvWarps, kDimWarps = T::kDimWarps;
  static constexpr bool kHasValueScales = T::Value::has_token_scales;
  // Quantised values are multiplied in fp16.
  using Softmax = OnlineSoftmax<Layout, CodecOf<typename T::Value>::kIsQuantized ? 10 : 0>;
  using Output = float[kLaneRows][kLaneDims];
  static constexpr bool kRotates = CodecOf<typename T::Value>::kIsInt4, kStreams = T::Config::streams_splits;
  static constexpr float kHeadroom = kRotates ? 256.f : 1.f;  // so that no sum of a rotation overflows
  static_assert(!kRotates || (kDimWarps == 1 && !kStoresDirectly<Mainloop>), "a rotation needs the whole row");
  static_assert(!kStreams || kUnrolledSteps<Mainloop> == 1, "a split may end at any stage of the ring");

  static constexpr int kRunScores = lesser(kLaneRows * kLaneKeys & -(kLaneRows * kLaneKeys), 4),
                       kScoreRuns = kLaneRows * kLaneKeys / kRunScores;
  using ScoreRun = AlignedWords<kRunScores>;
  using Ring = typename Mainloop::WarpStorage;
  // Padded, to spread rows over the banks.
  using Staged = Quad[kStoresDirectly<Mainloop> ? 1 : T::kUsedRows][T::kWarpQuads + 1];
  union alignas(128) RingOrOutput {
    Ring mainloop;
    Staged output;
  };
  struct alignas(128) RingAndOutput {
    Ring mainloop;
    Staged output;
  };

 public:
  struct SharedStorage {
    std::conditional_t<kStreams, RingAndOutput, RingOrOutput> warps[T::kWarps];
    typename Mainloop::BlockStorage mainloop;
    // Two sets, so that a warp may write the next tile's while others still read the last.
    ScoreRun scores[kDimWarps > 1 ? 2 : 1][kDimWarps > 1 ? T::kWarps : 1][kDimWarps > 1 ? kScoreRuns : 1][kWarpSize];
    struct {
      float row_max, row_sum;
    } softmax[T::kWarps][T::kRows];
    KernelStorage<T> kernel;
  };

  static JITKV_DEVICE Coord coord() { return {}; }

  JITKV_DEVICE WarpBlock(const P& p, const Coord& me)
      : key_scale_(me.head_scale(p.key)), value_scale_(me.head_scale(p.value)) {}

  // If it streams splits, `split` is several of `split_tiles` tiles each, and its loads run on from one to the next.
  JITKV_DEVICE void attend(const P& p, const Coord& me, FaultSink errors, KvSplit split, int split_tiles, auto publish,
                           SharedStorage& shared, Partial* partial) {
    typename T::KvSource source(p, me.lane, errors, split, me.kv_part);
    Mainloop loop(p, me, split.queries, shared.warps[me.warp].mainloop, shared.mainloop);
    constexpr int kUnrolled = kUnrolledSteps<Mainloop>;
#pragma unroll kUnrolled
    for (int step = 0; step < Mainloop::kLookahead; ++step) loop.fetch(source, step);
    loop.prepare_query();
    publish();
    int first = 0;
    do {
      const int end = kStreams ? lesser(first + split_tiles / kKvWarps, source.num_tiles()) : source.num_tiles();
      Output output = {};
      Softmax softmax;
      // Whole rounds: an exit from within one would make every round wait for its loads.
#pragma unroll 1
      for (; first < end; first += kUnrolled) {
        JITKV_UNROLL
        for (int i = 0; i < kUnrolled; ++i) {
          const int step = first + i;
          loop.fetch(source, step + Mainloop::kLookahead);
          if (kUnrolled > 1 && step >= end) continue;
          const uint32_t present = loop.wait();
          // S = Q @ K^T
          Scores scores;
          auto& all_scores = reinterpret_cast<float (&)[kLaneRows * kLaneKeys]>(scores);
          loop.multiply_keys(scores);
          if constexpr (kDimWarps > 1) sum_over_team(me, shared, tiles_done_++ % 2, all_scores);
          to_logits(p, key_scale_, all_scores);
          mask_scores(p, split, loop, source.first_key(step), present, scores);
          // O += softmax(S) @ V
          add_values(loop, scores, softmax, output);
        }
      }
      epilogue(reloaded(p), me, split, loop, softmax, output, shared, *partial++);
    } while (kStreams && (split.from += split_tiles) < split.to);
  }

 private:
  // Each warp of a team has a part of every score. All add them in one order, to get the same bits.
  static JITKV_DEVICE void sum_over_team(const Coord& me, SharedStorage& shared, uint32_t set,
                                         float (&scores)[kScoreRuns * kRunScores]) {
    const auto run = [&](uint32_t part, int j) -> ScoreRun& {
      return shared.scores[set][me.team * kDimWarps + part][j][me.lane];
    };
    JITKV_UNROLL
    for (int j = 0; j < kScoreRuns; ++j) {
      ScoreRun own;
      JITKV_UNROLL
      for (int i = 0; i < kRunScores; ++i) own.words[i] = float_bits(scores[j * kRunScores + i]);
      run(me.dim_part, j) = own;
    }
    sync_team<T::kBlockTiles * kKvWarps, kDimWarps * kWarpSize>(me.team);
    JITKV_UNROLL
    for (int j = 0; j < kScoreRuns; ++j) {
      JITKV_UNROLL
      for (int part = 0; part < kDimWarps; ++part) {
        const ScoreRun other = run(part, j);
        JITKV_UNROLL
        for (int i = 0; i < kRunScores; ++i) {
          float& score = scores[j * kRunScores + i];
          score = part ? score + bits_float(other.words[i]) : bits_float(other.words[i]);
        }
      }
    }
  }

  static JITKV_DEVICE void mask_scores(const P& p, const KvSplit& split, const Mainloop& loop, int first_key,
                                       uint32_t present, Scores& scores) {
    const Mask<P> mask{p, split.all_queries};
    // The source gives only keys that some query sees.
    const bool is_shared = T::kTileQueries == 1 && !p.has_tree;
    if (is_shared || mask.common_keys(split.queries).holds(first_key, kTileKeys)) {
      JITKV_UNROLL
      for (auto& row : scores) apply_mask(row, [&](int i) { return present >> loop.key(i) & 1; });
      return;
    }
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      const uint32_t visible = present & mask.visible(split.queries, T::query_of(loop.row(j))).bits(first_key);
      apply_mask(scores[j], [&](int i) { return visible >> loop.key(i) & 1; });
    }
  }

  static JITKV_DEVICE void add_values(Mainloop& loop, const Scores& logits, Softmax& softmax, Output& output) {
    // A value's own scale goes into the 16-bit P, so the maximum must allow for its exponent.
    float scales[kLaneKeys], exponents[kLaneKeys];
    JITKV_UNROLL
    for (int i = 0; i < kLaneKeys; ++i) {
      scales[i] = kHasValueScales ? loop.value_scale(i) : 1.f;
      exponents[i] = lesser(greater(int(float_bits(scales[i]) >> 23 & 0xff) - 127, -80), kLargestScaleExponent);
    }
    softmax.update_max(
        [&](int j) {
          return max_of<kLaneKeys>([&](int i) { return kHasValueScales ? logits[j][i] + exponents[i] : logits[j][i]; });
        },
        [&](int j, float factor) {
          JITKV_UNROLL
          for (int k = 0; k < kLaneDims; ++k) output[j][k] *= factor;
        });
    Scores probabilities;
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      JITKV_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        float& probability = probabilities[j][i] = softmax.probability(j, logits[j][i]);
        if (kHasValueScales) softmax.row_sum[j] += probability, probability *= scales[i];
      }
    }
    loop.multiply_values(probabilities, output);
    // Summed as the product rounded them, their errors cancel where one key dominates.
    if (!kHasValueScales) softmax.add_to_sums(probabilities);
  }

  static JITKV_DEVICE void sync_kv_warps() {
    if (kKvWarps > 1) __syncthreads();
    else sync_warp();
  }

  // Joins the warps along the keys, normalises, and stores.
  JITKV_DEVICE void epilogue(const P& p, const Coord& me, const KvSplit& split, const Mainloop& loop, Softmax& softmax,
                             const Output& output, SharedStorage& shared, Partial& partial) const {
    constexpr int kQuads = T::kWarpQuads;
    const QueryTile& queries = split.queries;
    const int first = first_result(p, split);
    const bool speaks_for_row = loop.key(0) == 0 && me.lane < Layout::kKeyLanes * Layout::kKeyLaneStride;
    const auto line = [&](int row) { return row * T::kBlockTiles + me.team % T::kBlockTiles; };
    const auto store = [&](uint32_t row, uint32_t column, const Quad& sum) {
      if (split.is_whole) store_output(p, first + T::query_of(row), me.heads.head(row), 4 * column, sum);
      else partial.quads[line(row) * T::kRowQuads + column] = sum;
    };
    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      softmax.reduce_sum(j);
      if (kKvWarps > 1 && speaks_for_row)
        shared.softmax[me.warp][loop.row(j)] = {softmax.row_max[j], softmax.row_sum[j]};
    }
    sync_kv_warps();

    JITKV_UNROLL
    for (int j = 0; j < kLaneRows; ++j) {
      const int row = loop.row(j), query = T::query_of(row), head = me.heads.head(row);
      if (!me.heads.has(row, queries)) continue;
      const bool has_sink = p.sinks.address && split.from == 0 && queries.position(query) >= 0;
      const float sink = has_sink ? sink_logit(p, head) : -bits_float(kInfinityBits);
      float max = fmaxf(softmax.row_max[j], sink);
      JITKV_UNROLL
      for (int part = 0; part < kKvWarps && kKvWarps > 1; ++part)
        max = fmaxf(max, shared.softmax[me.peer(part)][row].row_max);
      const float rescale = fast_exp2(softmax.row_max[j] - max);
      float sum = fast_exp2(sink - max + Softmax::kLift) + (kKvWarps > 1 ? 0 : softmax.row_sum[j] * rescale);
      JITKV_UNROLL
      for (int part = 0; part < kKvWarps && kKvWarps > 1; ++part) {
        const auto other = shared.softmax[me.peer(part)][row];
        sum += other.row_sum * fast_exp2(other.row_max - max);
      }
      const float factor =
          sum == 0 ? 0 : rescale * fast_reciprocal(sum) * value_scale_ * (kValueUnit<Mainloop> / kHeadroom);
      if constexpr (kStoresDirectly<Mainloop>) {
        JITKV_UNROLL
        for (int k = 0; k < kLaneDims; k += 4)
          store(row, me.dim_part * kQuads + loop.dim(k) / 4,
                Quad{output[j][k], output[j][k + 1], output[j][k + 2], output[j][k + 3]} * factor);
      } else {
        float* const staged = &shared.warps[me.warp].output[row][0].x;
        JITKV_UNROLL
        for (int k = 0; k < kLaneDims; ++k) {
          if (T::kValueDims % kWarpSize && loop.dim(k) >= T::kValueDims) continue;
          staged[loop.dim(k)] = output[j][k] * factor;
        }
      }
      if (speaks_for_row && me.kv_part == 0 && me.dim_part == 0) {
        const Denominator denominator = Softmax::denominator(max, sum);
        if (split.is_whole) store_lse(p, first + query, head, denominator);
        else partial.denominators[line(row)] = denominator;
      }
    }
    if (kStoresDirectly<Mainloop>) return;
    sync_kv_warps();

    const uint32_t quads = (T::kTileQueries == 1 ? 1 : queries.count) * T::kTileHeads * kQuads;
#pragma unroll 4
    for (uint32_t next = me.kv_part * kWarpSize; next < quads; next += kKvWarps * kWarpSize) {
      const uint32_t i = next + me.lane, row = lesser(i, quads - 1) / kQuads, quad = i % kQuads;
      const Quad sum = kRotates ? rotated_sum(me, shared, row, quad) : staged_sum(me, shared, row, quad);
      if (i < quads && (T::kGroupHeads % T::kTileHeads == 0 || me.heads.has(row, queries)))
        store(row, me.dim_part * kQuads + quad, sum);
    }
    sync_kv_warps();
  }

  static JITKV_DEVICE Quad staged_sum(const Coord& me, const SharedStorage& shared, uint32_t row, uint32_t quad) {
    Quad sum = shared.warps[me.peer(0)].output[row][quad];
    JITKV_UNROLL
    for (int part = 1; part < kKvWarps; ++part) sum = sum + shared.warps[me.peer(part)].output[row][quad];
    return sum;
  }

  // O = H (P @ Y). Neighbouring lanes have neighbouring quads, and each lane does the rounds that reach
  // beyond its warp by itself.
  static JITKV_DEVICE Quad rotated_sum(const Coord& me, const SharedStorage& shared, uint32_t row, uint32_t quad) {
    constexpr int kOrder = hadamard_order(T::kValueDims), kLanes = lesser(ceil_div(kOrder, 4), kWarpSize);
    Quad sum = staged_sum(me, shared, row, quad & ~(ceil_div(kOrder, 4) - kLanes));
    for (uint32_t far = kLanes; far < kOrder / 4; far += kLanes) {
      const Quad other = staged_sum(me, shared, row, quad & ~(kOrder / 4 - kLanes) | far);
      sum = sum + other * (count_bits(quad & far) % 2 ? -1.f : 1.f);
    }
    Floats<4> x = sum.floats();
    hadamard<lesser(kOrder, 4 * kLanes), 4, kLanes>(x.values);
    return Quad::of(x) * kHeadroom;
  }

  const float key_scale_, value_scale_;
  uint32_t tiles_done_ = 0;
};

}  // namespace jitkv

// The shared memory of the SM90 prefill kernel, and the barriers that pass it between the producer
// warps and the consumers.
#pragma once
#include "arch/cuda/mbarrier.h"
#include "attention/prefill/kernel.h"
#include "attention/prefill/sm90_tile.h"

namespace jitkv {

// The barriers of a ring of kStages buffers.
template <int kStages>
struct Pipeline {
  uint64_t full[kStages], empty[kStages];

  // Where one of its users has got to.
  struct Position {
    uint32_t stage = 0, phase = 0;

    JITKV_DEVICE void advance() {
      if (++stage == kStages) stage = 0, phase ^= 1;
    }
  };

  JITKV_DEVICE void init(uint32_t producers, uint32_t consumers) {
    for (int stage = 0; stage < kStages; ++stage)
      mbarrier_init(full + stage, producers), mbarrier_init(empty + stage, consumers);
  }
  JITKV_DEVICE void acquire(Position at) { mbarrier_wait(empty + at.stage, at.phase ^ 1); }
  JITKV_DEVICE void wait(Position at) { mbarrier_wait(full + at.stage, at.phase); }

  // For a whole warp, whose lanes have all finished with the stage.
  JITKV_DEVICE void release(Position& at) {
    if (threadIdx.x % kWarpSize == 0) mbarrier_arrive(empty + at.stage);
    at.advance();
  }
};

template <class P>
struct Sm90PrefillTraits : PrefillTraits<P> {
  using T = PrefillTraits<P>;
  using Config = typename T::Config;
  static_assert(T::kRows % 64 == 0, "a warpgroup has 64 rows");
  static constexpr int kConsumers = T::kRows / 64, kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kStages = Config::stages;

  // Codes become fp16 exactly, in an instruction or two. Multiplied by a token's scale, they need more range.
  template <class Operand>
  static constexpr Format kOperandFormat =
      CodecOf<Operand>::kIsInt4                                      ? Format::kBfloat16
      : CodecOf<Operand>::kIsQuantized && !Operand::has_token_scales ? Format::kFloat16
                                                                     : T::Query::format;

  using Scheduler = PrefillScheduler<Sm90PrefillTraits, kThreads>;
  using QueryRows = SmemTile<T::kRows, T::kKeyDims>;
  template <class Operand>
  using TileOf = SmemTile<T::kStepKeys, Operand::head_dim, Config::uses_tma ? kCacheOrder<Operand> : TileOrder::kRows>;
  using KeyTile = TileOf<typename T::Key>;
  using ValueTile = TileOf<typename T::Value>;

  // What the producers of K tell the consumers about a step. Its ring outlasts the stages of K.
  struct alignas(8) StepInfo {
    int first_key;
    uint16_t needs_mask[2];  // from each of the two warps
    uint16_t present[ceil_div(T::kStepTiles, 2) * 2];
  };
  static constexpr uint32_t kStepInfos = 8;

  struct SharedStorage {
    union {
      typename Scheduler::Scratch scheduler;
      QueryRows query;
    };
    KeyTile keys[kStages];
    ValueTile values[kStages];
    // For each producer warp, where the cache's bytes need more than a copy.
    alignas(128) char key_staging[2][greater<int>(Config::key_staging_bytes, 64)];
    char value_staging[2][greater<int>(Config::value_staging_bytes, 64)];
    Pipeline<kStages> key_pipeline, value_pipeline;
    Pipeline<1> query_pipeline;
    Pipeline<2> item_pipeline;
    WorkQueue queue;
    WorkItem items[2];
    StepInfo steps[kStepInfos];
    RequestPlan own_plans[greater<int>(Config::shared_plans, 1)];

    // Blocks that start at different times would each wait microseconds for plans that all store to one place.
    JITKV_DEVICE RequestPlan* plans(const P& p, const PrefillWorkspace<Sm90PrefillTraits>& workspace) {
      return Config::shared_plans && p.requests <= Config::shared_plans ? own_plans : workspace.plans;
    }
  };
};

}  // namespace jitkv

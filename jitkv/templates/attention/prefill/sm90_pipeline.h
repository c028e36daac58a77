// The shared memory of the SM90 prefill kernel, and the barriers that pass it between the producer
// warps and the consumers.
#pragma once
#include "arch/cuda/mbarrier.h"
#include "arch/cuda/wgmma.h"
#include "attention/prefill/kernel.h"

namespace jitkv {

// kRows rows of 16-bit values as wgmma reads them. The atoms of 8 rows lie side by side, so that any
// 16 rows are one piece of memory that one TMA box can fill.
template <int kRows, int kDims>
struct alignas(1024) SmemTile {
  static constexpr int kAtoms = ceil_div(kDims, 64), kVectors = 8 * kAtoms, kGroupBytes = kAtoms * 1024;
  char bytes[kRows / 8 * kGroupBytes];

  static JITKV_DEVICE uint32_t offset(uint32_t row, uint32_t byte) {
    return row / 8 * kGroupBytes + byte / 128 * 1024 + row % 8 * 128 + (byte % 128 ^ row % 8 * 16);
  }
  JITKV_DEVICE char* vector(uint32_t row, uint32_t index) { return bytes + offset(row, 16 * index); }
  // For Q and K: the dims from 16 k on, of the rows from `first_row` on.
  JITKV_DEVICE uint64_t dims_from(int k, uint32_t first_row = 0) const {
    return make_smem_desc<16, kGroupBytes>(bytes + first_row / 8 * kGroupBytes, k / 4 * 1024 + k % 4 * 32);
  }
  // For V: all dims of the rows from 16 k on.
  JITKV_DEVICE uint64_t rows_from(int k) const { return make_smem_desc<1024, kGroupBytes>(bytes, 2 * k * kGroupBytes); }
};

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
  using KeyTile = SmemTile<T::kStepKeys, T::kKeyDims>;
  using ValueTile = SmemTile<T::kStepKeys, T::kValueDims>;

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
  };
};

}  // namespace jitkv

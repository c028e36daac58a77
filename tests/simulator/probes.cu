// Kernels for test_sm90.py, written with jitkv's own instruction layer. They run on a real SM90 too.
#include "arch/barrier.h"
#include "arch/cuda/tma.h"
#include "arch/cuda/wgmma.h"
#include "arch/persistent.h"

namespace jitkv {

constexpr Format kFormat = Format::kBfloat16;
constexpr int kRows = 128, kDims = 128, kStepKeys = 64, kStages = 2, kThreads = 3 * kWarpgroupThreads;

// 64 rows of 128 dims, as two swizzled halves.
struct alignas(1024) Tile {
  char halves[2][64 * 128];
  JITKV_DEVICE uint64_t descriptor(uint32_t offset) const { return make_smem_desc<8192, 1024>(halves, offset); }
};

struct Storage {
  Tile query[2], keys[kStages], values[kStages];
  uint64_t query_full, query_empty, full[kStages], empty[kStages];
  int item;
};

struct Products {
  TensorMap keys, values;
  char* query;
  float* out;
  int* next_item;
  int items, steps;
};

JITKV_DEVICE void fence_before_products(auto& accumulators) {
  pin_registers(accumulators);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

JITKV_DEVICE void produce(const Products& p, Storage& shared) {
  setmaxnreg_dec<40>();
  for (uint32_t round = 0, turn = 0;; ++round) {
    mbarrier_wait(&shared.query_empty, ~round & 1);
    if (threadIdx.x == 0) shared.item = atomicAdd(p.next_item, 1), mbarrier_arrive(&shared.query_full);
    named_barrier_sync<kWarpgroupThreads>(1);
    const int item = shared.item, row = threadIdx.x;
    for (int v = 0; v < kDims / 8; ++v) {
      char* const target = shared.query[row / 64].halves[v / 8] + row % 64 * 128 + (v ^ row) % 8 * 16;
      cp_async_16(target, p.query + (item * kRows + row) * kDims * 2 + v * 16, item < p.items);
    }
    cp_async_mbarrier_arrive_noinc(&shared.query_full);
    if (item >= p.items) return cp_async_commit_group(), cp_async_wait_group<0>();
    for (int step = 0; step < p.steps && threadIdx.x == 0; ++step, ++turn) {
      const int stage = turn % kStages;
      uint64_t* const full = &shared.full[stage];
      mbarrier_wait(&shared.empty[stage], ~(turn / kStages) & 1);
      mbarrier_arrive_expect_tx(full, 2 * sizeof(Tile));
      cp_async_bulk_tensor_5d(shared.keys[stage].halves[0], p.keys, full, l2_policy(false), 0, step * kStepKeys, 0, 0,
                              item);
      cp_async_bulk_tensor_5d(shared.values[stage].halves[0], p.values, full, l2_policy(false), 0, step * kStepKeys, 0,
                              0, item);
    }
  }
}

JITKV_DEVICE void consume(const Products& p, Storage& shared) {
  setmaxnreg_inc<232>();
  const int thread = threadIdx.x - kWarpgroupThreads, lane = thread % kWarpSize;
  const Tile& query = shared.query[thread / kWarpgroupThreads];
  for (uint32_t round = 0, turn = 0;; ++round) {
    mbarrier_wait(&shared.query_full, round & 1);
    fence_proxy_async();
    const int item = shared.item;
    if (item >= p.items) return;
    float scores[2][kStepKeys / 4], output[2][kDims / 4] = {};
    for (int step = 0; step < p.steps; ++step, ++turn) {
      const int stage = turn % kStages;
      mbarrier_wait(&shared.full[stage], turn / kStages & 1);
      fence_before_products(scores);
      JITKV_UNROLL
      for (int k = 0; k < kDims / 16; ++k) {
        const uint32_t offset = k / 4 * 8192 + k % 4 * 32;
        wgmma_ss<kFormat>(scores, query.descriptor(offset), shared.keys[stage].descriptor(offset), k);
      }
      wgmma_commit_group();
      wgmma_wait_group<0>(scores);
      uint4 weights[kStepKeys / 16];
      const auto pair = [&](int j, int i) { return Hardware<kFormat>::encode(scores[j][i], scores[j][i + 1]); };
      JITKV_UNROLL
      for (int i = 0; i < kStepKeys / 4; i += 4)
        weights[i / 4] = {pair(0, i), pair(1, i), pair(0, i + 2), pair(1, i + 2)};
      fence_before_products(output);
      JITKV_UNROLL
      for (int k = 0; k < kStepKeys / 16; ++k)
        wgmma_rs<kFormat, true>(output, weights[k], shared.values[stage].descriptor(k * 16 * 128));
      wgmma_commit_group();
      wgmma_wait_group<0>(output);
      if (lane == 0) mbarrier_arrive(&shared.empty[stage]);
    }
    mbarrier_arrive(&shared.query_empty);
    JITKV_UNROLL
    for (int i = 0; i < kDims / 2; ++i) {
      const int row = thread / kWarpSize * 16 + i % 2 * 8 + lane / 4;
      p.out[(item * kRows + row) * kDims + wgmma_column(lane, i / 2)] = output[i % 2][i / 2];
    }
  }
}

// out = (query @ keys^T) @ values for each item of a queue: attention without its softmax.
JITKV_PERSISTENT_KERNEL(kThreads)
void two_products(JITKV_GRID_CONSTANT Products p) {
  Storage& shared = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    mbarrier_init(&shared.query_full, kWarpgroupThreads + 1);
    mbarrier_init(&shared.query_empty, 2 * kWarpgroupThreads);
    for (int i = 0; i < kStages; ++i) mbarrier_init(&shared.full[i], 1), mbarrier_init(&shared.empty[i], 8);
  }
  __syncthreads();
  if (threadIdx.x < kWarpgroupThreads) produce(p, shared);
  else consume(p, shared);
}

// Row i of `out` gets instruction i's results for the three rows of `in`.
__global__ void arithmetic(const uint32_t* in, uint32_t* out) {
  const uint32_t count = gridDim.x * blockDim.x, i = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t a = in[i], b = in[count + i], c = in[2 * count + i];
  uint32_t d, row = 0;
#define PROBE(instruction)                             \
  asm(instruction : "=r"(d) : "r"(a), "r"(b), "r"(c)); \
  out[row++ * count + i] = d;
#define PROBE_PAIRS(type)              \
  PROBE("add.rn." type " %0, %1, %2;") \
  PROBE("sub.rn." type " %0, %1, %2;") \
  PROBE("mul.rn." type " %0, %1, %2;") \
  PROBE("fma.rn." type " %0, %1, %2, %3;")
  PROBE_PAIRS("f16x2")
  PROBE_PAIRS("bf16x2")
  PROBE("lop3.b32 %0, %1, %2, %3, 0xea;")
  PROBE("prmt.b32 %0, %1, %2, 0xb705;")
}

struct ProbeContext final : Context {
  void* workspace(int64_t) override { return nullptr; }
  void* pinned(int64_t) override { return nullptr; }
  FaultSink fault_sink(FaultNote* (*)()) override { return {}; }
  Status fail(Fault, int64_t) override { return Status::kIndexError; }
  void split_range(int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*) override {}
};

// Runs launch(context), and gives its error's words, or null.
const char* error_of(auto launch) {
  static ProbeContext context;
  return launch(context) == Status::kOk ? nullptr : context.message;
}

#define EXPORTED extern "C" __attribute__((visibility("default")))

EXPORTED const char* run_two_products(char* query, char* keys, char* values, float* out, int* next_item, int64_t items,
                                      int64_t length, int64_t item_stride, int64_t key_stride) {
  return error_of([&](Context& context) {
    Products p{{}, {}, query, out, next_item, int(items), int(length + kStepKeys - 1) / kStepKeys};
    const TensorAxis axes[] = {{64, 2, 64},
                               {uint64_t(length), uint64_t(key_stride), kStepKeys},
                               {2, 128, 2},
                               {1, 16, 1},
                               {uint64_t(items), uint64_t(item_stride), 1}};
    JITKV_TRY(make_tensor_map(context, p.keys, keys, axes));
    JITKV_TRY(make_tensor_map(context, p.values, values, axes));
    int processors = 0;
    JITKV_TRY(prepare_persistent<Storage>(context, two_products, processors));
    return launch_persistent<Storage>(context, two_products, processors, kThreads, p);
  });
}

EXPORTED const char* run_arithmetic(const uint32_t* in, uint32_t* out, int64_t count) {
  return error_of([&](Context& context) { return launch(context, arithmetic, count / 256, 256, in, out); });
}

// What every kernel's shell calls. The probes have entries of their own.
Status run_probes(const auto&, Context&) { return Status::kOk; }

}  // namespace jitkv

// wgmma. A product is in flight from its issue to the wait that retires it. Its accumulators hold
// NaN for that long, and neither they nor its operands in shared memory may change.
#include <string.h>

#include <algorithm>
#include <deque>
#include <memory>

#include "fragments.h"

namespace simulator {
namespace {

constexpr int kMaxN = 256, kWarpRows = 16;
// A signalling NaN, which any arithmetic changes.
constexpr uint32_t kInFlight = 0x7fa0dead;

// One warp's, while products into them are in flight.
struct Accumulators {
  int n, products = 0;
  float* registers[kWarpLanes][kMaxN / 2];
  alignas(64) float values[kWarpRows][kMaxN];

  template <class Visit>
  void for_each(Visit visit) {
    for (int lane = 0; lane < kWarpLanes; ++lane)
      for (int i = 0; i < n / 2; ++i)
        visit(*(uint32_t*)registers[lane][i],
              *(uint32_t*)&values[accumulator_row(lane, i)][accumulator_column(lane, i)]);
  }
};

// Calls visit(address, row, k) for each 16 bytes of some rows of an operand. They hold 8 steps
// of k or, if it is transposed, 8 rows.
template <class Visit>
void for_each_vector(uint64_t descriptor, bool is_transposed, int first_row, int rows, Visit visit) {
  constexpr uint64_t kFields = 0xc000'3fff'3fff'3fff;
  const uint32_t row_bytes = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
  if (descriptor & ~kFields || (is_transposed && row_bytes != 128))
    fail(kLaunchFailure, "wgmma's descriptor %#lx has stray bits, or is transposed with another swizzle than 128",
         descriptor);
  const auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3fff) * 16; };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  for (int row = first_row; row < first_row + rows; row += is_transposed ? 8 : 1)
    for (int k = 0; k < kDepth; k += is_transposed ? 1 : 8) {
      const uint32_t offset = is_transposed
                                  ? row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
                                  : row / 8 * stride + row % 8 * row_bytes + k / 8 * (row_bytes == 16 ? leading : 16);
      visit(swizzled(start + offset, row_bytes), row, k);
    }
}

// An operand as it was at the issue. Row r and step k are at [r][k].
template <int kRows>
struct Operand {
  uint16_t elements[kRows][kDepth];

  void read(uint64_t descriptor, bool is_transposed, int first_row, int rows, char name) {
    for_each_vector(descriptor, is_transposed, first_row, rows, [&](uint32_t address, int row, int k) {
      const auto* const vector = (uint16_t*)shared_at(address, 16, 16, "wgmma operand");
      check_wgmma_may_read(address, name);
      if (!is_transposed) memcpy(&elements[row][k], vector, 16);
      else
        for (int i = 0; i < 8; ++i) elements[row + i][k] = vector[i];
    });
  }

  void check(uint64_t descriptor, bool is_transposed, int rows, char name) const {
    for_each_vector(descriptor, is_transposed, 0, rows, [&](uint32_t address, int row, int k) {
      const auto* const vector = (uint16_t*)shared_at(address, 16, 16, "wgmma operand");
      const uint16_t* const seen = &elements[row][k];
      bool differs = false;
      for (int i = 0; i < 8; ++i) differs |= vector[i] != seen[is_transposed ? i * kDepth : i];
      if (differs)
        fail(kLaunchFailure, "wgmma's %c changed while the product was in flight, at offset %u of shared memory", name,
             address - shared_address(dynamic_shared()));
    });
  }
};

struct Product {
  Wgmma instruction;
  Operand<kWarpgroupWarps * kWarpRows> a;
  Operand<kMaxN> b;
  Accumulators* d[kWarpgroupWarps];

  explicit Product(const Wgmma& instruction) : instruction(instruction) {}
};

#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void add_product(float* __restrict sums, const float* __restrict a, const float (*__restrict b)[kMaxN], int n) {
  for (int column = 0; column < n; ++column) {
    float sum = 0;
#pragma unroll
    for (int k = 0; k < kDepth; ++k) sum += a[k] * b[k][column];
    sums[column] += sum;
  }
}

void execute(const Product& product) {
  const Wgmma& op = product.instruction;
  if (!op.a_is_in_registers) product.a.check(op.a_descriptor, op.transposes_a, kWarpgroupWarps * kWarpRows, 'A');
  product.b.check(op.b_descriptor, op.transposes_b, op.n, 'B');
  const float* const values = values_of(op.type);
  alignas(64) float a[kDepth], b[kDepth][kMaxN];
  for (int column = 0; column < op.n; ++column)
    for (int k = 0; k < kDepth; ++k) b[k][column] = values[product.b.elements[column][k]];
  for (int row = 0; row < kWarpgroupWarps * kWarpRows; ++row) {
    float* const sums = product.d[row / kWarpRows]->values[row % kWarpRows];
    for (int k = 0; k < kDepth; ++k) a[k] = values[product.a.elements[row][k]];
    if (!op.accumulates) std::fill_n(sums, op.n, 0.f);
    add_product(sums, a, b, op.n);
  }
}

// A product runs for its four warps at once, so one warp's wait frees the operands for all.
struct Warpgroup {
  std::deque<Product> products;
  size_t executed = 0;
  struct {
    std::deque<std::shared_ptr<Accumulators>> in_flight;  // of each product
    std::deque<size_t> group_ends;
    size_t issued = 0;
    size_t retired() const { return issued - in_flight.size(); }
  } warps[kWarpgroupWarps];
};

struct Warpgroups : BlockState {
  Warpgroup all[kMaxWarps / kWarpgroupWarps];

  void check_at_exit() const override {
    for (const Warpgroup& group : all)
      for (const auto& warp : group.warps)
        if (!warp.in_flight.empty()) return fail(kLaunchFailure, "a block exited with a wgmma in flight");
  }
};

Warpgroup& own_warpgroup() { return block_state<Warpgroups>().all[warp_index() / kWarpgroupWarps]; }
int own_rank() { return warp_index() % kWarpgroupWarps; }

struct Operands {
  const Wgmma& instruction;
  float* const* d;
  const uint32_t* a;
};

std::shared_ptr<Accumulators> take_accumulators(const Meeting& warp, int n) {
  for (const auto& known : own_warpgroup().warps[own_rank()].in_flight)
    if (known->n == n && std::equal(known->registers[0], known->registers[0] + n / 2, warp.of<Operands>(0).d))
      return known;
  std::shared_ptr<Accumulators> taken(new Accumulators);
  taken->n = n;
  for (int lane = 0; lane < kWarpLanes; ++lane) std::copy_n(warp.of<Operands>(lane).d, n / 2, taken->registers[lane]);
  taken->for_each([](uint32_t& held, uint32_t& value) { value = held, held = kInFlight; });
  return taken;
}

struct Retirement final : Obstacle {
  const Warpgroup& group = own_warpgroup();
  size_t end;

  bool gives_way() const override {
    return std::ranges::all_of(group.warps, [&](const auto& warp) { return warp.issued >= end; });
  }
  std::string describe() const override { return "a wgmma that some warp of the warpgroup has not issued"; }
};

}  // namespace

void wgmma(const Wgmma& op, float* const* d, const uint32_t (&a)[4]) {
  Operands own{op, d, a};
  meet_whole_warp("wgmma", &own, [&](const Meeting& lanes) {
    Warpgroup& group = own_warpgroup();
    const int rank = own_rank();
    auto& warp = group.warps[rank];
    const size_t index = warp.issued++ - group.executed;
    if (index == group.products.size())
      group.products.emplace_back(op).b.read(op.b_descriptor, op.transposes_b, 0, op.n, 'B');
    Product& product = group.products[index];
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      if (lanes.of<Operands>(lane).instruction != product.instruction)
        fail(kLaunchFailure, "the threads of a warpgroup differ in a wgmma's shape, descriptors or scale");
      if (op.a_is_in_registers)
        place_a_fragment(product.a.elements + rank * kWarpRows, lane, lanes.of<Operands>(lane).a);
    }
    if (!op.a_is_in_registers) product.a.read(op.a_descriptor, op.transposes_a, rank * kWarpRows, kWarpRows, 'A');
    warp.in_flight.push_back(take_accumulators(lanes, op.n));
    ++(product.d[rank] = warp.in_flight.back().get())->products;
  });
}

void wgmma_fence() {
  meet_whole_warp("wgmma.fence", nullptr, [](const Meeting&) {});
}

void wgmma_commit_group() {
  meet_whole_warp("wgmma.commit_group", nullptr, [](const Meeting&) {
    auto& warp = own_warpgroup().warps[own_rank()];
    warp.group_ends.push_back(warp.issued);
  });
}

void wgmma_wait_group(size_t pending) {
  meet_whole_warp("wgmma.wait_group", nullptr, [&](const Meeting&) {
    Warpgroup& group = own_warpgroup();
    auto& warp = group.warps[own_rank()];
    Retirement retirement;
    retirement.end = warp.retired();
    for (; warp.group_ends.size() > pending; warp.group_ends.pop_front()) retirement.end = warp.group_ends.front();
    if (retirement.end > warp.retired()) wait_at(retirement);
    for (; group.executed < retirement.end; ++group.executed, group.products.pop_front())
      execute(group.products.front());
    for (; warp.retired() < retirement.end; warp.in_flight.pop_front()) {
      if (--warp.in_flight.front()->products) continue;
      warp.in_flight.front()->for_each([](uint32_t& held, uint32_t value) {
        if (held != kInFlight) fail(kLaunchFailure, "an accumulator was written while its wgmma was in flight");
        held = value;
      });
    }
  });
}

}  // namespace simulator

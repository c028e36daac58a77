// What SM90's warps wait for each other at: named barriers, mbarriers and the pool of registers.
#include <algorithm>

#include "mbarrier.h"

namespace simulator {
namespace {

int block_threads() { return running_launch().block.x * running_launch().block.y * running_launch().block.z; }

struct NamedBarrier final : Obstacle {
  uint32_t number, threads, arrived = 0, passing_warps = 0;
  std::string describe() const override { return text("barrier %u (%u of %u arrived)", number, arrived, threads); }
};

struct NamedBarriers : BlockState {
  NamedBarrier all[16];
};

struct Mbarriers : BlockState {
  // An mbarrier's word holds this plus its index here, so that a stray store shows.
  static constexpr uint64_t kMark = 0xffba'ffba'0000'0000;
  std::deque<Mbarrier> all;

  void check_at_exit() const override {
    for (const Mbarrier& barrier : all)
      if (barrier.bytes_in_flight)
        return fail(kLaunchFailure, "a block exited with TMA copies in flight to %s", barrier.describe().c_str());
  }
};

// A kernel that uses setmaxnreg starts with all the registers that one block can have.
struct Registers final : BlockState, Obstacle {
  int held[kMaxWarps], spare = 0;
  const int at_launch = std::min(65536 / block_threads() / 8 * 8, 256);

  Registers() { std::ranges::fill(held, at_launch); }
  std::string describe() const override {
    return text("registers in setmaxnreg (%d threads began with %d each)", block_threads(), at_launch);
  }
};

constexpr int kMostInMbarrier = (1 << 20) - 1;

}  // namespace

void named_barrier(uint32_t number, uint32_t threads, bool waits) {
  if (number > 15 || !threads || threads % kWarpLanes || threads > uint32_t(kMaxThreads))
    fail(kLaunchFailure, "there is no barrier %u of %u threads", number, threads);
  meet({waits ? "bar.sync" : "bar.arrive", ~0u, &number}, [&](const Meeting& warp) {
    for (int lane = 0; lane < kWarpLanes; ++lane)
      if (warp.has(lane) && warp.of<uint32_t>(lane) != number) fail(kLaunchFailure, "a warp's lanes name two barriers");
    NamedBarrier& barrier = block_state<NamedBarriers>().all[number];
    if (barrier.arrived && barrier.threads != threads)
      fail(kLaunchFailure, "an arrival for %u threads at %s", threads, barrier.describe().c_str());
    const uint32_t own = waits ? 0 : 1u << warp_index();
    if (barrier.passing_warps & own) fail(kLaunchFailure, "a warp arrived twice at %s", barrier.describe().c_str());
    barrier.number = number, barrier.threads = threads, barrier.passing_warps |= own;
    if ((barrier.arrived += kWarpLanes) == threads) {
      barrier.arrived = barrier.passing_warps = 0;
      wake(barrier), maybe_fall_behind();
    } else if (waits) {
      wait_at(barrier);
    }
  });
}

void setmaxnreg(int registers, bool rises) {
  meet_whole_warp("setmaxnreg", nullptr, [&](const Meeting&) {
    Registers& pool = block_state<Registers>();
    int& held = pool.held[warp_index()];
    if (block_threads() % (kWarpgroupWarps * kWarpLanes)) fail(kLaunchFailure, "setmaxnreg needs whole warpgroups");
    if (registers % 8 || registers < 24 || registers > 256 || (rises ? registers < held : registers > held))
      fail(kLaunchFailure, "setmaxnreg.%s cannot go from %d registers to %d", rises ? "inc" : "dec", held, registers);
    while (registers - held > pool.spare) wait_at(pool);
    pool.spare -= registers - held, held = registers;
    if (!rises) wake(pool);
  });
}

Mbarrier& Mbarrier::at(uint32_t address) {
  auto& all = block_state<Mbarriers>().all;
  const uint64_t index = *(uint64_t*)shared_at(address, 8, 8, "mbarrier") - Mbarriers::kMark;
  if (index >= all.size() || all[index].address != address)
    fail(kLaunchFailure, "the mbarrier at offset %u is not initialised, or was overwritten",
         address - shared_address(dynamic_shared()));
  return all[index];
}

std::string Mbarrier::describe() const {
  return text("the mbarrier at offset %u (phase %u lacks %u of %u arrivals and %d bytes)",
              address - shared_address(dynamic_shared()), phase, pending, arrivals, expected_bytes);
}

bool Mbarrier::arrive(uint32_t count) {
  if (count > pending) fail(kLaunchFailure, "an arrival too many at %s", describe().c_str());
  pending -= count;
  return end_phase();
}

bool Mbarrier::expect(int bytes) {
  expected_bytes += bytes;
  if (std::abs(expected_bytes) > kMostInMbarrier) fail(kLaunchFailure, "too many bytes for %s", describe().c_str());
  return end_phase();
}

bool Mbarrier::end_phase() {
  if (pending || expected_bytes) return false;
  if (bytes_in_flight)
    fail(kLaunchFailure, "a phase ended with %d unexpected bytes in flight to %s", bytes_in_flight, describe().c_str());
  ++phase, pending = arrivals;
  wake(*this);
  return true;
}

void mbarrier_init(uint32_t address, uint32_t arrivals) {
  if (!arrivals || arrivals > kMostInMbarrier) fail(kLaunchFailure, "an mbarrier cannot count %u arrivals", arrivals);
  auto& all = block_state<Mbarriers>().all;
  *(uint64_t*)shared_at(address, 8, 8, "mbarrier.init") = Mbarriers::kMark + all.size();
  Mbarrier& barrier = all.emplace_back();
  barrier.address = address, barrier.pending = barrier.arrivals = arrivals;
}

void mbarrier_arrive(uint32_t address, uint32_t arrivals) {
  if (Mbarrier::at(address).arrive(arrivals)) maybe_fall_behind();
}

void mbarrier_expect_tx(uint32_t address, uint32_t bytes) { Mbarrier::at(address).expect(bytes); }

// A thread that is slow to look can miss a phase, as on the chip.
void mbarrier_wait(uint32_t address, uint32_t parity) {
  if (parity > 1) fail(kLaunchFailure, "an mbarrier's parity is 0 or 1, not %u", parity);
  Mbarrier& barrier = Mbarrier::at(address);
  while (barrier.phase % 2 == parity) {
    if (!wait_at(barrier)) continue;
    while (barrier.phase % 2 == parity && !barrier.landings.empty()) {
      barrier.landings.front()();
      barrier.landings.pop_front();
    }
  }
}

}  // namespace simulator

// Runs a grid: one block at a time, one fibre per thread.
//
// A warp runs as far as it can before the next one starts, warps take turns in a seeded order, and
// blocks run last to first, so a missing barrier or a reliance on order gives wrong values rather
// than luck. Asynchronous work ends only when no thread can run without it.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <utility>
#include <vector>

#include "runtime.h"

namespace simulator {
namespace {

constexpr size_t kStackBytes = 512 << 10, kGuardBytes = 64 << 10;

struct Fibre {
  jmp_buf start, resume;
  bool is_new, is_chosen;  // chosen to lead a meeting, or to pass an obstacle
  Position position;
  const void *frame, *stack_end;
  const Obstacle* obstacle;
  const Attendance* attendance;
  Meeting* meeting;
  const Fibre* leader;  // of the meeting that holds it
};

// A bit for each lane. A live lane with no other bit is held by its meeting's leader.
struct Warp {
  Fibre* lanes;
  uint64_t live, runnable, attending, blocked;
};

pthread_mutex_t one_launch = PTHREAD_MUTEX_INITIALIZER;
Fibre fibres[kMaxThreads];
Warp warps[kMaxWarps];
int fibres_made, warp_count, live_threads, order[kMaxWarps];
[[gnu::tls_model("initial-exec")]] thread_local Fibre* current;
Warp* current_warp;
jmp_buf scheduler;
const Launch* running;
void* shared;
std::vector<BlockState**> block_states;
int seed;
uint64_t random_state;
bool abandoned;
thread_local int last_error;
thread_local char last_message[512];

#define FOR_EACH_LANE(lane, mask) \
  for (uint64_t left = (mask), lane; left && (lane = __builtin_ctzll(left), true); left &= left - 1)

uint32_t random_below(uint32_t bound) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * bound >> 32;
}

uint64_t own_bit() { return 1ull << current->position.lane; }

// Returns whether the scheduler chose this fibre for something.
[[gnu::noinline]] bool suspend() {
  current->frame = __builtin_frame_address(0);
  current->is_chosen = false;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
  return current->is_chosen;
}

void fibre_main() {
  if (_setjmp(current->start)) {
    running->thread(running->closure);
    current_warp->live &= ~own_bit(), --live_threads;
  }
  _longjmp(scheduler, 1);
}

// swapcontext makes a system call per switch, so a context only serves to enter a new stack once.
void make_fibre(Fibre& fibre) {
  char* stack =
      (char*)mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  mprotect(stack, kGuardBytes, PROT_NONE);
  ucontext_t context;
  getcontext(&context);
  // Staggered tops keep the stacks out of each other's cache sets.
  context.uc_stack = {stack, 0, kStackBytes - (&fibre - fibres) % kMaxLanes * 1088};
  context.uc_link = nullptr;
  fibre.stack_end = stack + context.uc_stack.ss_size;
  makecontext(&context, fibre_main, 0);
  current = &fibre;
  if (!_setjmp(scheduler)) setcontext(&context);
  current = nullptr;
}

void run_fibre(Fibre& fibre) {
  current = &fibre;
  if (!_setjmp(scheduler)) _longjmp(std::exchange(fibre.is_new, false) ? fibre.start : fibre.resume, 1);
  current = nullptr;
}

// The lanes that can meet now. Of lanes that diverged, those that only need each other go first,
// which lets them catch up with the rest.
uint64_t next_meeting(const Warp& warp) {
  for (uint64_t others = warp.attending; others;) {
    const Attendance& first = *warp.lanes[__builtin_ctzll(others)].attendance;
    uint64_t group = 0, needed = 0;
    FOR_EACH_LANE(lane, others) {
      const Attendance& own = *warp.lanes[lane].attendance;
      if (first.site ? own.site != first.site : own.instruction != first.instruction || own.needed != first.needed)
        continue;
      group |= 1ull << lane, needed |= own.needed;
    }
    if (!(needed & (first.site ? warp.attending : warp.live) & ~group)) return group;
    if (first.site && others == group) return warp.attending;
    others &= ~group;
  }
  return 0;
}

void run_warp(Warp& warp) {
  current_warp = &warp;
  while (!abandoned) {
    if (warp.runnable) {
      Fibre& fibre = warp.lanes[__builtin_ctzll(warp.runnable)];
      warp.runnable &= warp.runnable - 1;
      run_fibre(fibre);
      continue;
    }
    const uint64_t group = next_meeting(warp);
    if (!group) return;
    Fibre& leader = warp.lanes[__builtin_ctzll(group)];
    leader.is_chosen = true, leader.meeting->lanes = group;
    FOR_EACH_LANE(lane, group) {
      leader.meeting->operands[lane] = warp.lanes[lane].attendance->operands;
      warp.lanes[lane].leader = &leader;
    }
    warp.attending &= ~group, warp.runnable = group & -group;
  }
}

// A warpgroup's warps stay together, so that one role can run far ahead of another.
void shuffle_order() {
  const auto shuffle = [](int* items, int count) {
    for (int i = 1; i < count; ++i) std::swap(items[i], items[random_below(i + 1)]);
  };
  int groups[kMaxWarps], count = 0, filled = 0;
  for (int first = 0; first < warp_count; first += kWarpgroupWarps) groups[count++] = first;
  shuffle(groups, count);
  for (int i = 0; i < count; ++i) {
    const int begin = filled;
    for (int warp = groups[i]; warp < std::min(groups[i] + kWarpgroupWarps, warp_count); ++warp) order[filled++] = warp;
    shuffle(order + begin, filled - begin);
  }
}

Warp* runnable_warp() {
  for (int i = 0; i < warp_count; ++i)
    if (warps[order[i]].runnable) return &warps[order[i]];
  return nullptr;
}

// Lets time pass for the first thread that only needs that.
Warp* unblocked_warp() {
  if (random_below(32) == 0) shuffle_order();
  for (int i = 0; i < warp_count; ++i) {
    Warp& warp = warps[order[i]];
    FOR_EACH_LANE(lane, warp.blocked) {
      if (!warp.lanes[lane].obstacle->gives_way()) continue;
      warp.lanes[lane].is_chosen = true;
      warp.blocked &= ~(warp.runnable = 1ull << lane);
      return &warp;
    }
  }
  return nullptr;
}

void report_deadlock() {
  std::vector<std::pair<std::string, std::vector<int>>> waits;
  for (int thread = 0; thread < warp_count * running->lanes; ++thread) {
    const Warp& warp = warps[thread / running->lanes];
    const uint64_t bit = 1ull << thread % running->lanes;
    if (!(warp.live & bit)) continue;
    const Fibre& fibre = (warp.attending | warp.blocked) & bit ? fibres[thread] : *fibres[thread].leader;
    const std::string what = warp.attending & bit ? text("the rest of the warp at %s", fibre.attendance->instruction)
                                                  : fibre.obstacle->describe();
    const std::string wait = what + source_lines(fibre.frame, fibre.stack_end);
    auto known = waits.begin();
    while (known != waits.end() && known->first != wait) ++known;
    (known == waits.end() ? waits.emplace_back(wait, std::vector<int>()) : *known).second.push_back(thread);
  }
  const dim3 block = fibres[0].position.block;
  std::string report = text("deadlock in block (%u, %u, %u):", block.x, block.y, block.z);
  for (const auto& [wait, threads] : waits) {
    report += "\n  threads";
    for (size_t first = 0, last = 0; first < threads.size(); first = ++last) {
      while (last + 1 < threads.size() && threads[last + 1] == threads[last] + 1) ++last;
      report += last == first ? text(" %d", threads[first]) : text(" %d-%d", threads[first], threads[last]);
    }
    report += " wait for " + wait;
  }
  fail(kLaunchFailure, "%s", report.c_str());
}

struct BlockBarrier final : Obstacle {
  Votes votes, result;
  bool gives_way() const override { return votes.total == live_threads; }
  std::string describe() const override { return text("__syncthreads (%d of %d arrived)", votes.total, live_threads); }
} block_barrier;

dim3 unflatten(uint64_t index, dim3 size) {
  return dim3(index % size.x, index / size.x % size.y, index / size.x / size.y);
}

void run_block(const Launch& launch, dim3 block, int threads) {
  // Shared memory starts as NaN.
  // NaN, but for every other bf16, which is huge: a maximum would hide a NaN.
  std::fill_n((uint32_t*)shared, launch.dynamic_shared_bytes / 4, 0xffff'7eff);
  if (launch.static_shared_begin)
    memset(launch.static_shared_begin, 0xff, launch.static_shared_end - launch.static_shared_begin);
  for (int i = 0; i < threads; ++i) fibres[i].is_new = true, fibres[i].position.block = block;
  for (int i = 0; i < warp_count; ++i) {
    const uint64_t lanes = ~0ull >> (64 - std::min(threads - i * launch.lanes, launch.lanes));
    warps[i] = {fibres + i * launch.lanes, lanes, lanes};
  }
  live_threads = threads, block_barrier.votes = {};
  shuffle_order();
  while (live_threads && !abandoned) {
    Warp* warp = runnable_warp();
    if (warp || (warp = unblocked_warp())) run_warp(*warp);
    else report_deadlock();
  }
  for (BlockState** state : block_states) {
    if (!abandoned) (*state)->check_at_exit();
    delete std::exchange(*state, nullptr);
  }
  block_states.clear();
}

bool within_limits(const Launch& launch) {
  const dim3 grid = launch.grid, block = launch.block;
  const uint64_t threads = uint64_t(block.x) * block.y * block.z;
  const bool counts_threads = launch.lanes == kMaxLanes;  // as AMD's limit on a grid does
  if (!threads || threads > kMaxThreads || !grid.x || !grid.y || !grid.z || grid.x >> 31 ||
      (counts_threads && uint64_t(grid.x) * block.x >> 32) || grid.y > 65535 || grid.z > 65535) {
    fail(kInvalidConfiguration, "invalid configuration: grid (%u, %u, %u) of blocks (%u, %u, %u)", grid.x, grid.y,
         grid.z, block.x, block.y, block.z);
    return false;
  }
  if (launch.dynamic_shared_bytes > launch.shared_limit_bytes) {
    fail(kInvalidValue, "%zu bytes of shared memory; the kernel may have %zu", launch.dynamic_shared_bytes,
         launch.shared_limit_bytes);
    return false;
  }
  return true;
}

struct sigaction outer_handler;

void on_segfault(int, siginfo_t* info, void*) {
  if (current) fail(kLaunchFailure, "out-of-bounds access to unmapped address %p", info->si_addr);
  sigaction(SIGSEGV, &outer_handler, nullptr);  // not a kernel's: the fault repeats, for its owner
}

}  // namespace

void launch(const Launch& launch) {
  if (!within_limits(launch)) return;
  const dim3 grid = launch.grid, block = launch.block;
  const int threads = block.x * block.y * block.z;
  pthread_mutex_lock(&one_launch);
  while (fibres_made < threads) make_fibre(fibres[fibres_made++]);
  for (int i = 0; i < threads; ++i) fibres[i].position = {unflatten(i, block), {}, block, grid, i % launch.lanes};
  running = &launch;
  warp_count = (threads + launch.lanes - 1) / launch.lanes;
  random_state = seed;
  abandoned = false;
  shared = allocate(launch.dynamic_shared_bytes, 1024);
  struct sigaction handler = {};
  handler.sa_sigaction = on_segfault;
  handler.sa_flags = SA_SIGINFO | SA_NODEFER;
  sigaction(SIGSEGV, &handler, &outer_handler);
  begin_checking();
  for (uint64_t index = uint64_t(grid.x) * grid.y * grid.z; index-- && !abandoned;)
    run_block(launch, unflatten(index, grid), threads);
  end_checking();
  sigaction(SIGSEGV, &outer_handler, nullptr);
  release(shared);
  pthread_mutex_unlock(&one_launch);
}

void fail(Error error, const char* format, ...) {
  char what[8192];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(what, sizeof what, format, arguments);
  va_end(arguments);
  {
    std::string message = text("simulator: %s", what);
    if (current) {
      const dim3 block = current->position.block;
      message += text(", in thread %d of block (%u, %u, %u)%s", thread_index(), block.x, block.y, block.z,
                      source_lines(__builtin_frame_address(0), current->stack_end).c_str());
    }
    fprintf(stderr, "%s\n", message.c_str());  // in full: an op's error has room for a few lines
    snprintf(last_message, sizeof last_message, "%s", message.c_str());
  }
  last_error = error;
  if (error == kLaunchFailure) abandoned = true;
  if (current) _longjmp(scheduler, 1);
}

int take_error() { return std::exchange(last_error, kSuccess); }
const char* error_message() { return last_message; }
const Position& position() { return current->position; }
void* dynamic_shared() { return shared; }
const Launch& running_launch() { return *running; }
int thread_index() { return current - fibres; }
void keep_for_block(BlockState** owner) { block_states.push_back(owner); }

bool wait_at(const Obstacle& obstacle) {
  current->obstacle = &obstacle;
  current_warp->blocked |= own_bit();
  return suspend();
}

void wake(const Obstacle& obstacle) {
  for (Warp* warp = warps; warp < warps + warp_count; ++warp) {
    FOR_EACH_LANE(lane, warp->blocked) warp->runnable |= uint64_t(warp->lanes[lane].obstacle == &obstacle) << lane;
    warp->blocked &= ~warp->runnable;
  }
}

void maybe_fall_behind() {
  static const struct : Obstacle {
    bool gives_way() const override { return true; }
    std::string describe() const override { return "its turn"; }
  } pause;
  if (random_below(2)) wait_at(pause);
}

bool attend(const Attendance& attendance, Meeting& meeting) {
  current->attendance = &attendance, current->meeting = &meeting;
  current_warp->attending |= own_bit();
  return suspend();
}

void adjourn(const Meeting& meeting) { current_warp->runnable |= meeting.lanes & ~own_bit(); }

Votes barrier(bool vote) {
  block_barrier.votes.yes += vote, ++block_barrier.votes.total;
  if (wait_at(block_barrier)) block_barrier.result = std::exchange(block_barrier.votes, {}), wake(block_barrier);
  return block_barrier.result;
}

extern "C" [[gnu::visibility("default")]] int simulator_exchange_seed(int next) { return std::exchange(seed, next); }

}  // namespace simulator

// Runs a grid: one block at a time, one fibre per thread.
//
// A wave runs as far as it can before the next one starts, and blocks run last to first, so a
// missing barrier or a reliance on block order gives wrong values rather than luck.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "runtime.h"

namespace simulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 512 << 10, kGuardBytes = 64 << 10;

enum class State { kNew, kRunnable, kAtExchange, kAtBarrier, kDone };

struct Fibre {
  jmp_buf start, resume;
  State state;
  Position position;
  bool vote;
  // What the fibre brought to the exchange that it waits at.
  const void *site, *value;
  size_t bytes;
  int source_lane;
};

pthread_mutex_t one_launch = PTHREAD_MUTEX_INITIALIZER;
Fibre fibres[kMaxThreads];
int fibres_made;
[[gnu::tls_model("initial-exec")]] thread_local Fibre* current;
jmp_buf scheduler;
const Launch* running;
void* shared;
Exchange exchanged;
Votes votes;
bool abandoned;
thread_local int last_error;
thread_local char last_message[512];

[[noreturn]] void leave(State state) {
  current->state = state;
  _longjmp(scheduler, 1);
}

void wait(State state) {
  if (!_setjmp(current->resume)) leave(state);
}

void fibre_main() {
  if (!_setjmp(current->start)) leave(State::kNew);
  running->thread(running->closure);
  leave(State::kDone);
}

// swapcontext makes a system call per switch, so a context only serves to enter a new stack once.
void make_fibre(Fibre& fibre) {
  char* stack =
      (char*)mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  mprotect(stack, kGuardBytes, PROT_NONE);
  ucontext_t context;
  getcontext(&context);
  // Staggered tops keep the stacks out of each other's cache sets.
  context.uc_stack = {stack, 0, kStackBytes - (&fibre - fibres) % kLanes * 1088};
  context.uc_link = nullptr;
  makecontext(&context, fibre_main, 0);
  current = &fibre;
  if (!_setjmp(scheduler)) setcontext(&context);
  current = nullptr;
}

void run_fibre(Fibre& fibre) {
  current = &fibre;
  if (!_setjmp(scheduler)) _longjmp(fibre.state == State::kNew ? fibre.start : fibre.resume, 1);
  current = nullptr;
}

// Lanes that diverged wait at different sites. Those that only need each other go first, which
// lets them catch up with the rest.
uint64_t next_group(const Fibre* wave, uint64_t waiting) {
  for (uint64_t left = waiting; left;) {
    const void* site = wave[__builtin_ctzll(left)].site;
    uint64_t group = 0, needed = 0;
    for (uint64_t lanes = left; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctzll(lanes), source = wave[lane].source_lane;
      if (wave[lane].site != site) continue;
      group |= 1ull << lane;
      needed |= source == kEveryLane ? waiting : 1ull << source;
    }
    if (!(needed & waiting & ~group)) return group;
    left &= ~group;
  }
  return waiting;
}

// Runs a wave until each of its lanes has ended or reached a block barrier.
void run_wave(Fibre* wave, int lanes) {
  while (true) {
    uint64_t waiting = 0;
    for (int lane = 0; lane < lanes; ++lane) {
      if (wave[lane].state <= State::kRunnable) run_fibre(wave[lane]);
      if (abandoned) return;
      waiting |= uint64_t(wave[lane].state == State::kAtExchange) << lane;
    }
    if (!waiting) return;
    exchanged.active = next_group(wave, waiting);
    for (int lane = 0; lane < kLanes; ++lane) {
      memset(exchanged.lanes[lane], 0, sizeof exchanged.lanes[lane]);
      if (!(exchanged.active >> lane & 1)) continue;
      memcpy(exchanged.lanes[lane], wave[lane].value, wave[lane].bytes);
      wave[lane].state = State::kRunnable;
    }
  }
}

dim3 unflatten(uint64_t index, dim3 size) {
  return dim3(index % size.x, index / size.x % size.y, index / size.x / size.y);
}

void run_block(const Launch& launch, dim3 block, int threads) {
  // Shared memory starts as NaN.
  memset(shared, 0xff, launch.dynamic_shared_bytes);
  if (launch.static_shared_begin)
    memset(launch.static_shared_begin, 0xff, launch.static_shared_end - launch.static_shared_begin);
  for (int i = 0; i < threads; ++i) fibres[i].state = State::kNew, fibres[i].position.block = block;
  do {
    for (int first = 0; first < threads && !abandoned; first += kLanes)
      run_wave(fibres + first, threads - first < kLanes ? threads - first : kLanes);
    votes = {};
    for (int i = 0; i < threads; ++i) {
      if (fibres[i].state != State::kAtBarrier) continue;
      fibres[i].state = State::kRunnable;
      votes.yes += fibres[i].vote;
      ++votes.total;
    }
  } while (votes.total && !abandoned);
}

bool within_limits(const Launch& launch) {
  const dim3 grid = launch.grid, block = launch.block;
  const uint64_t threads = uint64_t(block.x) * block.y * block.z;
  if (!threads || threads > kMaxThreads || !grid.x || !grid.y || !grid.z || grid.x >> 31 ||
      uint64_t(grid.x) * block.x >> 32 || grid.y > 65535 || grid.z > 65535) {
    fail(kInvalidConfiguration, "invalid configuration: grid (%u, %u, %u) of blocks (%u, %u, %u)", grid.x, grid.y,
         grid.z, block.x, block.y, block.z);
    return false;
  }
  if (launch.dynamic_shared_bytes > launch.shared_limit_bytes) {
    fail(kInvalidValue, "%zu bytes of shared memory; the chip has %zu", launch.dynamic_shared_bytes,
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
  for (int i = 0; i < threads; ++i) fibres[i].position = {unflatten(i, block), {}, block, grid, i % kLanes};
  running = &launch;
  abandoned = false;
  shared = allocate(launch.dynamic_shared_bytes);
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
  last_error = error;
  char what[384];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(what, sizeof what, format, arguments);
  va_end(arguments);
  if (!current) return (void)snprintf(last_message, sizeof last_message, "simulator: %s", what);
  const dim3 block = current->position.block;
  snprintf(last_message, sizeof last_message, "simulator: %s, in thread %d of block (%u, %u, %u)", what,
           int(current - fibres), block.x, block.y, block.z);
  abandoned = true;
  leave(State::kDone);
}

int take_error() {
  const int error = last_error;
  last_error = kSuccess;
  return error;
}

const char* error_message() { return last_message; }
const Position& position() { return current->position; }
void* dynamic_shared() { return shared; }

Votes barrier(bool vote) {
  current->vote = vote;
  wait(State::kAtBarrier);
  return votes;
}

const Exchange& exchange(const void* value, size_t bytes, int source_lane) {
  current->site = __builtin_return_address(0);
  current->value = value;
  current->bytes = bytes;
  current->source_lane = source_lane;
  wait(State::kAtExchange);
  return exchanged;
}

void multiply_tile(const Fragments& mine, int depth, float* c) {
  const Exchange& all = exchange(&mine, sizeof mine, kEveryLane);
  if (~all.active) fail(kLaunchFailure, "a matrix instruction ran without all 64 lanes");
  const int lane = position().lane;
  for (int i = 0; i < 4; ++i)
    for (int group = 0; group < 4; ++group) {
      const auto* row = (const Fragments*)all.lanes[16 * group + 4 * (lane / 16) + i];
      const auto* column = (const Fragments*)all.lanes[16 * group + lane % 16];
      for (int k = 0; k < depth; ++k) c[i] += row->a[k] * column->b[k];
    }
}

}  // namespace simulator

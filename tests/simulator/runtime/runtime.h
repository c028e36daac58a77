// Shared by the runtime's own files.
#pragma once
#include <string>

#include "../include/cuda/sm90.h"

namespace simulator {

constexpr int kMaxThreads = 1024, kWarpLanes = 32, kMaxWarps = kMaxThreads / kWarpLanes, kWarpgroupWarps = 4;

// memory.cpp. Kernels are checked against the allocations that are live between the first two calls.
void begin_checking();
void end_checking();
void check_access(const void* at, size_t bytes, size_t alignment, const char* kind);

// formats.cpp. The value of each of the 65,536 codes.
const float* values_of(Half);

// report.cpp
[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);
// The source lines behind a stack's frames, such as " [loader.h:12 < kernel.h:80]"; empty if unknown.
std::string source_lines(const void* frame, const void* stack_end);

// shared.cpp. `instruction` is for the error if the bytes are not the block's, or are misaligned.
char* shared_at(uint32_t address, size_t bytes, size_t alignment, const char* instruction);
// A swizzle acts on the bits of a shared address. Rows of 16 bytes have none.
inline uint32_t swizzled(uint32_t address, uint32_t row_bytes) { return address ^ (address >> 3 & (row_bytes - 16)); }
// wgmma may read an ordinary store only after a fence.proxy.async, and a copy once it has landed.
void note_store(const void* at, size_t bytes);
void note_copy_issued(const void* at, size_t bytes);
void note_copy_landed(const void* at, size_t bytes);
// Fails unless this thread's warpgroup may read these 16 bytes as the operand A or B.
void check_wgmma_may_read(uint32_t address, char operand);

// fibres.cpp
const Launch& running_launch();
int thread_index();
inline int warp_index() { return thread_index() / kWarpLanes; }

// Something that threads wait at.
struct Obstacle {
  // Whether time alone would move it, as when a copy is on its way.
  virtual bool gives_way() const { return false; }
  virtual std::string describe() const = 0;
};
// Returns false after a wake(), and true if the obstacle gives way and no other thread can run.
bool wait_at(const Obstacle&);
void wake(const Obstacle&);
// Half of the time, lets all other threads run as far as they can.
void maybe_fall_behind();

// Lanes of one warp at one instruction.
struct Meeting {
  uint64_t lanes;
  void* operands[kMaxLanes];

  template <class Operands>
  Operands& of(int lane) const {
    return *static_cast<Operands*>(operands[lane]);
  }
  bool has(int lane) const { return lanes >> lane & 1; }
};
struct Attendance {
  const char* instruction;
  uint64_t needed;  // the lanes to wait for, unless they have exited
  void* operands = nullptr;
  // On AMD no lanes are named: those at one call site meet.
  const void* site = nullptr;
};
// Returns true for one of the lanes, which must act for them all and then call adjourn().
bool attend(const Attendance&, Meeting&);
void adjourn(const Meeting&);

template <class Act>
void meet(const Attendance& attendance, Act act) {
  Meeting meeting;
  if (!attend(attendance, meeting)) return;
  act(meeting);
  adjourn(meeting);
}

// For an instruction that all 32 lanes must execute.
template <class Act>
void meet_whole_warp(const char* instruction, void* operands, Act act) {
  meet({instruction, ~0u, operands}, [&](const Meeting& meeting) {
    if (meeting.lanes != ~0u) fail(kLaunchFailure, "%s ran without all 32 lanes", instruction);
    act(meeting);
  });
}

// What a unit of the chip holds for one block. It is made at its first use.
struct BlockState {
  virtual ~BlockState() = default;
  // Fails if the block's threads have left work unfinished.
  virtual void check_at_exit() const {}
};
void keep_for_block(BlockState** owner);

template <class State>
State& block_state() {
  static BlockState* state;
  if (!state) state = new State, keep_for_block(&state);
  return *static_cast<State*>(state);
}

}  // namespace simulator

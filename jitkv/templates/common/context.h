// What the dispatcher and the kernels share.
#pragma once
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define JITKV_TRY(call)                                                     \
  do {                                                                      \
    if (const Status status = (call); status != Status::kOk) return status; \
  } while (false)

namespace jitkv {

enum class Status : int32_t { kOk, kValueError, kIndexError, kRuntimeError };

// An index that was not followed. dispatcher/faults.h has the words for each.
enum class Fault : int32_t { kNone, kSlot, kPage, kMissingPage, kLength, kPosition, kRow };

// Written with one 16-byte store, so that a reader never mixes two faults.
struct alignas(16) FaultNote {
  int64_t value;
  int32_t op;
  Fault fault;
};

// A GPU kernel takes this by value and passes it to report().
struct FaultSink {
  FaultNote* note;
  int32_t op;
};

// The dispatcher's services, for the length of one call.
class Context {
 public:
  void* stream = nullptr;
  bool dependent_launch = false;
  int64_t* table = nullptr;  // a copy of the planner's list of words, where Params cannot hold them
  int64_t table_size = 0;
  bool uses_host_tensors = false;  // set this if queued work touches the call's host tensors
  char message[384];

  // Uninitialised memory on the call's device, ordered on its stream.
  virtual void* workspace(int64_t bytes) = 0;
  // Uninitialised host memory that the GPU can reach, kept until the call's work is done.
  virtual void* pinned(int64_t bytes) = 0;
  virtual FaultSink fault_sink(FaultNote* (*allocate_note)()) = 0;
  // For host code: raises the IndexError that a GPU would have noted.
  virtual Status fail(Fault fault, int64_t value) = 0;

  __attribute__((format(printf, 3, 4))) Status fail(Status status, const char* format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    return status;
  }

  // Calls body(i) for i in [0, count) on torch's threads, at least `grain` to a thread.
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, Body body) {
    auto run_range = [](int64_t begin, int64_t end, void* closure) {
      for (int64_t i = begin; i < end; ++i) (*static_cast<Body*>(closure))(i);
    };
    split_range(count, grain < 1 ? 1 : grain, run_range, &body);
  }

 protected:
  ~Context() = default;
  virtual void split_range(int64_t count, int64_t grain, void (*run)(int64_t, int64_t, void*), void* closure) = 0;
};

inline void from_word(int64_t word, int64_t& member) { member = word; }
inline void from_word(int64_t word, char*& member) { member = reinterpret_cast<char*>(word); }
inline void from_word(int64_t word, float& member) {
  double wide;
  memcpy(&wide, &word, sizeof wide);
  member = static_cast<float>(wide);
}

}  // namespace jitkv

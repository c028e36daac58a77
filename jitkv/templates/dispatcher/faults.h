// The process's fault note: host memory that any GPU may write to and the host reads with no sync.
#pragma once
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "common/context.h"

namespace jitkv {

inline void describe(Fault fault, int64_t value, char* message, size_t size) {
  const char* format = "";
  switch (fault) {
    case Fault::kNone: break;
    case Fault::kSlot: format = "slot %lld is past the end of the cache"; break;
    case Fault::kPage: format = "page %lld is outside the cache"; break;
    case Fault::kMissingPage: format = "a token's page is missing (table entry %lld)"; break;
    case Fault::kLength: format = "length %lld is outside the page table's width"; break;
    case Fault::kPosition: format = "position %lld is out of range"; break;
    case Fault::kRow: format = "start %lld is out of order or outside the rows given"; break;
  }
  snprintf(message, size, format, static_cast<long long>(value));
}

class FaultLog {
 public:
  int32_t add_op(std::string name) {
    std::lock_guard lock(mutex_);
    op_names_.push_back(std::move(name));
    return op_names_.size() - 1;
  }

  FaultNote* note(FaultNote* (*allocate)()) {
    if (!note_) {
      std::lock_guard lock(mutex_);
      if (!note_) note_ = allocate();
    }
    return note_;
  }

  bool has_new_fault() const {
    const volatile FaultNote* note = note_;
    return note && note->fault != Fault::kNone && !warned_;
  }

  // With `clear`, reads the note and empties it. Without, reads it only the first time.
  bool read(char* message, size_t size, bool clear) {
    std::lock_guard lock(mutex_);
    volatile FaultNote* note = note_;
    if (!note || note->fault == Fault::kNone || (warned_ && !clear)) return false;
    const int used = snprintf(message, size, "jitkv.%s: ", op_names_[note->op].c_str());
    describe(note->fault, note->value, message + used, size - used);
    if (clear) note->fault = Fault::kNone;
    warned_ = !clear;
    return true;
  }

 private:
  std::mutex mutex_;
  std::atomic<FaultNote*> note_ = nullptr;
  std::atomic<bool> warned_ = false;
  std::vector<std::string> op_names_;
};

inline FaultLog& fault_log = *new FaultLog;  // outlives calls made during exit

}  // namespace jitkv

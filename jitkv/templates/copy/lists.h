// Lists of pages, addresses or sizes, as host code sees them.
#pragma once
#include <stdlib.h>

#include <initializer_list>
#include <new>

#include "common/math.h"

namespace jitkv {

enum Endpoint { kSrc, kDst };

// Zeroed host memory for one call. <vector> is slow to compile.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t count) { allocate(count); }
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(items_); }
  operator T*() const { return items_; }

  void allocate(int64_t count) {
    free(items_);
    items_ = static_cast<T*>(calloc(count + 1, sizeof(T)));
    if (!items_) throw std::bad_alloc();
  }

 private:
  T* items_ = nullptr;
};

// int32 or int64 entries. A stride of 0 repeats one.
struct List {
  char* address;
  int64_t stride;
  int32_t bytes;
  bool on_host;

  JITKV_HOST_DEVICE int64_t operator[](int64_t i) const {
    char* const entry = address + i * stride;
    return bytes == 8 ? *reinterpret_cast<int64_t*>(entry) : *reinterpret_cast<int32_t*>(entry);
  }

  List from(int64_t first) const { return {address + first * stride, stride, bytes, on_host}; }
};

List list_of(const auto& list) { return {list.address, list.stride, int32_t(list.bytes), list.on_host != 0}; }

inline List dense_list(int64_t* entries, bool on_host = true) {
  return {reinterpret_cast<char*>(entries), sizeof(int64_t), sizeof(int64_t), on_host};
}

inline void read_list(List list, int64_t count, int64_t* entries) {
  if (list.bytes == 8 && list.stride == 8) return (void)memcpy(entries, list.address, count * 8);
  for (int64_t i = 0; i < count; ++i) entries[i] = list[i];
}

struct SizeSummary {
  int64_t total = 0, largest = 0;
};

inline Status summarise_sizes(Context& context, List sizes, int64_t count, SizeSummary& summary) {
  constexpr int64_t kMostBytes = int64_t(1) << 48;  // all of an address space
  const int64_t distinct = sizes.stride ? count : 1, repeats = count / distinct;
  const int64_t limit = kMostBytes / repeats;
  for (int64_t i = 0; i < distinct; ++i) {
    const int64_t size = sizes[i];
    if (size < 0 || size > limit - summary.total) {
      return context.fail(Status::kValueError, "sizes: expected byte counts of at least 0 and 2^48 in all, got %lld",
                          static_cast<long long>(size));
    }
    summary.total += size * repeats;
    summary.largest = greater(summary.largest, size);
  }
  return Status::kOk;
}

}  // namespace jitkv

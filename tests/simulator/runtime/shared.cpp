// SM90's multiprocessors: their count, shared addresses, and the fence between stores and wgmma.
#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "runtime.h"

namespace simulator {
namespace {

// The chip keeps the first kilobyte. Here the dynamic memory follows, and then the static.
constexpr uint32_t kDynamicBase = 1024, kVectorBytes = 16, kWindowBytes = 1 << 18;
int processor_count = 6;

uint32_t static_base() {
  const Launch& launch = running_launch();
  return kDynamicBase + (launch.dynamic_shared_bytes / 1024 + 2) * 1024 + uintptr_t(launch.static_shared_begin) % 1024;
}

bool is_static(const void* pointer) {
  return pointer >= running_launch().static_shared_begin && pointer < running_launch().static_shared_end;
}

struct Stores : BlockState {
  struct {
    uint32_t time, warp;
  } last[kWindowBytes / kVectorBytes] = {};
  uint32_t fence_times[kMaxWarps] = {}, now = 1;
};

}  // namespace

int processors() { return processor_count; }

extern "C" [[gnu::visibility("default")]] int simulator_exchange_processors(int count) {
  return std::exchange(processor_count, count);
}

size_t& shared_limit(const void* kernel) {
  static std::map<const void*, size_t> limits;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return limits.try_emplace(kernel, 48 << 10).first->second;
}

uint32_t shared_address(const void* pointer) {
  if (is_static(pointer)) return static_base() + ((char*)pointer - running_launch().static_shared_begin);
  return kDynamicBase + ((char*)pointer - (char*)dynamic_shared());
}

char* shared_at(uint32_t address, size_t bytes, size_t alignment, const char* instruction) {
  const Launch& launch = running_launch();
  if (address & (alignment - 1))
    fail(kLaunchFailure, "misaligned %s: shared address %#x is no multiple of %zu", instruction, address, alignment);
  if (address - kDynamicBase + bytes <= launch.dynamic_shared_bytes)
    return (char*)dynamic_shared() + (address - kDynamicBase);
  if (address - static_base() + bytes > size_t(launch.static_shared_end - launch.static_shared_begin))
    fail(kLaunchFailure, "out-of-bounds %s of %zu bytes at offset %d of %zu bytes of shared memory", instruction, bytes,
         int(address - kDynamicBase), launch.dynamic_shared_bytes);
  return launch.static_shared_begin + (address - static_base());
}

void note_store(const void* at, size_t bytes) {
  const Launch& launch = running_launch();
  const size_t offset = (char*)at - (char*)dynamic_shared();
  if (offset >= launch.dynamic_shared_bytes || launch.lanes != kWarpLanes) return;
  Stores& stores = block_state<Stores>();
  for (size_t i = (kDynamicBase + offset) / kVectorBytes; i * kVectorBytes < kDynamicBase + offset + bytes; ++i)
    stores.last[i] = {stores.now, uint32_t(warp_index())};
}

void note_async_store(uint32_t address, size_t bytes) {
  Stores& stores = block_state<Stores>();
  for (size_t i = 0; i < bytes; i += kVectorBytes) stores.last[(address + i) % kWindowBytes / kVectorBytes] = {};
}

void fence_proxy_async() {
  Stores& stores = block_state<Stores>();
  stores.fence_times[warp_index()] = stores.now++;
}

// The fence may stand on either side of the barrier between the writer and the reader.
int unfenced_writer(uint32_t address) {
  const Stores& stores = block_state<Stores>();
  const auto [time, writer] = stores.last[address % kWindowBytes / kVectorBytes];
  if (stores.fence_times[writer] >= time) return -1;
  const uint32_t* const readers = stores.fence_times + warp_index() / kWarpgroupWarps * kWarpgroupWarps;
  return *std::max_element(readers, readers + kWarpgroupWarps) >= time ? -1 : writer;
}

}  // namespace simulator

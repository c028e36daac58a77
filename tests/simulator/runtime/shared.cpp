// SM90's multiprocessors: their count, shared addresses, and which bytes wgmma may read.
#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "runtime.h"

namespace simulator {
namespace {

// The chip keeps the first kilobyte. Here the dynamic memory follows, and then the static.
constexpr uint32_t kDynamicBase = 1024, kVectorBytes = 16, kMostBytes = 1 << 18;
int processor_count = 6;

uint32_t static_base() {
  const Launch& launch = running_launch();
  return kDynamicBase + (launch.dynamic_shared_bytes / 1024 + 2) * 1024 + uintptr_t(launch.static_shared_begin) % 1024;
}

bool is_static(const void* pointer) {
  return pointer >= running_launch().static_shared_begin && pointer < running_launch().static_shared_end;
}

// The last write to each 16 bytes of dynamic shared memory.
struct Writes : BlockState {
  static constexpr uint32_t kLanded = 0, kInFlight = ~0u;
  struct {
    uint32_t time, warp;
  } last[kMostBytes / kVectorBytes] = {};
  uint32_t fence_times[kMaxWarps] = {}, now = 1;
};

bool is_dynamic(const void* pointer) {
  return size_t((char*)pointer - (char*)dynamic_shared()) < running_launch().dynamic_shared_bytes;
}

void note_write(const void* at, size_t bytes, uint32_t time) {
  if (!is_dynamic(at)) return;
  Writes& writes = block_state<Writes>();
  const size_t offset = (char*)at - (char*)dynamic_shared();
  for (size_t i = offset / kVectorBytes; i * kVectorBytes < offset + bytes; ++i)
    writes.last[i] = {time, uint32_t(warp_index())};
}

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
  if (is_dynamic(at) && running_launch().lanes == kWarpLanes) note_write(at, bytes, block_state<Writes>().now);
}

void note_copy_issued(const void* at, size_t bytes) { note_write(at, bytes, Writes::kInFlight); }
void note_copy_landed(const void* at, size_t bytes) { note_write(at, bytes, Writes::kLanded); }

void fence_proxy_async() {
  Writes& writes = block_state<Writes>();
  writes.fence_times[warp_index()] = writes.now++;
}

void check_wgmma_may_read(uint32_t address, char operand) {
  const uint32_t offset = address - kDynamicBase;
  if (offset >= running_launch().dynamic_shared_bytes) return;
  const Writes& writes = block_state<Writes>();
  const auto [time, writer] = writes.last[offset / kVectorBytes];
  if (writes.fence_times[writer] >= time) return;
  // The fence may stand on either side of the barrier between the writer and the reader.
  const uint32_t* const readers = writes.fence_times + warp_index() / kWarpgroupWarps * kWarpgroupWarps;
  if (*std::max_element(readers, readers + kWarpgroupWarps) >= time) return;
  const char* const what =
      time == Writes::kInFlight ? "copy that no thread has waited for" : "store with no fence.proxy.async after it";
  fail(kLaunchFailure, "wgmma's %c holds warp %u's %s, at offset %u of shared memory", operand, writer, what, offset);
}

}  // namespace simulator

// Catches bad accesses. Instrumented kernels call the functions here before each access,
// and tensors made during a simulation lie between red zones.
#include <c10/core/Allocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime.h"

namespace simulator {
namespace {

constexpr size_t kMaxAlignment = 1024, kMinRedZoneBytes = 4096, kMaxRedZoneBytes = 16 << 20;
constexpr size_t kMaxPoisonedBytes = 16 << 20;  // larger pools may be meant to stay untouched

struct Allocation {
  uintptr_t begin = 0, end = 0;
  size_t red_zone_bytes = 0;
  uintptr_t device_begin = 0;  // of registered memory, where kernels must reach it instead
};

// By the end of the upper red zone. Never destroyed: tensors may outlive this library's statics.
auto& allocations = *new std::map<uintptr_t, Allocation>;
auto& allocations_mutex = *new std::recursive_mutex;
[[gnu::tls_model("initial-exec")]] thread_local bool checking;
Allocation last_hits[4];  // a loop seldom goes between more
unsigned misses;
bool registering;

void check_slowly(uintptr_t address, size_t bytes, const char* kind) {
  const auto found = allocations.upper_bound(address);
  if (found == allocations.end()) return;
  const Allocation near = found->second;
  if (address < near.begin - near.red_zone_bytes) return;  // not the simulator's memory
  if (near.device_begin)
    return fail(kLaunchFailure, "%s at the host's address %p of registered memory", kind, (void*)address);
  if (address >= near.begin && address + bytes <= near.end)
    return (void)(last_hits[misses++ % std::size(last_hits)] = near);
  fail(kLaunchFailure, "out-of-bounds %s of %zu bytes at offset %td of an allocation of %zu bytes", kind, bytes,
       ptrdiff_t(address - near.begin), size_t(near.end - near.begin));
}

inline void check(uintptr_t address, size_t bytes, size_t alignment, const char* kind) {
  const bool on_this_stack = address - uintptr_t(__builtin_frame_address(0)) < (64 << 10);
  if (on_this_stack || !checking || !bytes) return;
  if (address & (alignment - 1))
    fail(kLaunchFailure, "misaligned %s: %p is no multiple of %zu", kind, (void*)address, alignment);
  for (const Allocation& hit : last_hits)
    if (address >= hit.begin && address + bytes <= hit.end) return;
  check_slowly(address, bytes, kind);
}

size_t red_zone_for(size_t bytes) {
  return std::clamp(bytes, kMinRedZoneBytes, kMaxRedZoneBytes) / kMaxAlignment * kMaxAlignment;
}

void* record(void* base, size_t bytes, void* device_begin = nullptr) {
  const size_t red_zone_bytes = red_zone_for(bytes);
  const auto begin = uintptr_t(base) + red_zone_bytes, end = begin + bytes;
  if (bytes <= kMaxPoisonedBytes) std::memset((void*)begin, 0xff, bytes);  // NaN until written
  const std::lock_guard lock(allocations_mutex);
  allocations[end + red_zone_bytes] = {begin, end, red_zone_bytes, uintptr_t(device_begin)};
  return (void*)begin;
}

// As after hipHostRegister: the same pages have one address for the host and another for kernels.
void* allocate_registered(size_t bytes) {
  const size_t total = bytes + 2 * red_zone_for(bytes);
  const int file = memfd_create("registered", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, total)) return nullptr;
  auto map = [&] { return mmap(nullptr, total, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0); };
  void *const host = map(), *const device = map();
  close(file);
  if (host == MAP_FAILED || device == MAP_FAILED) return nullptr;
  return record(host, bytes, record(device, bytes));
}

struct RedZoneAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = !bytes ? nullptr : registering ? allocate_registered(bytes) : simulator::allocate(bytes);
    if (bytes && !data) throw std::bad_alloc();
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

}  // namespace

void* allocate(size_t bytes, size_t alignment) {
  void* base;
  if (posix_memalign(&base, alignment, bytes + 2 * red_zone_for(bytes))) return nullptr;
  return record(base, bytes);
}

void release(void* pointer) {
  if (!pointer) return;
  const std::lock_guard lock(allocations_mutex);
  const auto [begin, end, red_zone_bytes, device_begin] =
      allocations.extract(allocations.upper_bound(uintptr_t(pointer))).mapped();
  if (!device_begin) return std::free((void*)(begin - red_zone_bytes));
  allocations.erase(allocations.upper_bound(device_begin));
  for (const uintptr_t view : {begin, device_begin})
    munmap((void*)(view - red_zone_bytes), end - begin + 2 * red_zone_bytes);
}

void* device_address(const void* pointer) {
  const std::lock_guard lock(allocations_mutex);
  const auto address = uintptr_t(pointer);
  const auto found = allocations.upper_bound(address);
  if (found == allocations.end()) return nullptr;
  const Allocation near = found->second;
  if (address < near.begin || address >= near.end) return nullptr;
  return (void*)(near.device_begin ? near.device_begin + (address - near.begin) : address);
}

void check_access(const void* at, size_t bytes, size_t alignment, const char* kind) {
  check(uintptr_t(at), bytes, alignment, kind);
}

void begin_checking() {
  allocations_mutex.lock();
  std::ranges::fill(last_hits, Allocation{});
  checking = true;
}

void end_checking() {
  checking = false;
  allocations_mutex.unlock();
}

struct SourceLocation {
  const char* file;
  uint32_t line, column;
};

#pragma GCC visibility push(default)
extern "C" {

void simulator_guard_tensors(bool on) {
  static auto* const plain = c10::GetAllocator(c10::DeviceType::CPU);
  static auto* const guarded = new RedZoneAllocator;
  c10::SetAllocator(c10::DeviceType::CPU, on ? guarded : plain, /*priority=*/255);
}

void simulator_register_tensors(bool on) { registering = on; }
void* simulator_device_address(void* pointer) { return device_address(pointer); }

void simulator_load(void* at, size_t bytes, size_t alignment) { check(uintptr_t(at), bytes, alignment, "load"); }
void simulator_store(void* at, size_t bytes, size_t alignment) {
  check(uintptr_t(at), bytes, alignment, "store");
  if (checking) note_store(at, bytes);
}

#define UNDEFINED(handler, what)                                \
  void __ubsan_handle_##handler(const SourceLocation* at) {     \
    fail(kLaunchFailure, what " at %s:%u", at->file, at->line); \
  }
UNDEFINED(out_of_bounds, "out-of-bounds array index")
UNDEFINED(shift_out_of_bounds, "shift past the width of its type")
UNDEFINED(divrem_overflow, "division by zero")

}  // extern "C"
#pragma GCC visibility pop
}  // namespace simulator

// cp.async and TMA. A copy's target turns to NaN at once, and its bytes land only for a thread that waits.
#include <stdio.h>
#include <string.h>

#include <algorithm>
#include <vector>

#include "mbarrier.h"

namespace simulator {
namespace {

void poison(char* target, size_t bytes) { memset(target, 0xff, bytes), note_copy_issued(target, bytes); }

// One thread's cp.async copies.
struct Queue {
  struct Copy {
    char* target;
    uint32_t size;
    char bytes[16];
  };
  std::deque<Copy> copies;
  size_t landed = 0;
  std::deque<size_t> group_ends;

  size_t issued() const { return landed + copies.size(); }

  void land(size_t end, void (*note)(const void*, size_t)) {
    for (; landed < end; ++landed, copies.pop_front()) {
      const Copy& copy = copies.front();
      memcpy(copy.target, copy.bytes, copy.size);
      note(copy.target, copy.size);
    }
  }
};

struct Queues : BlockState {
  std::deque<Queue> all;
};

Queue& own_queue() {
  auto& all = block_state<Queues>().all;
  if (size_t(thread_index()) >= all.size()) all.resize(thread_index() + 1);
  return all[thread_index()];
}

constexpr uint32_t kMapMark = 0x70616d54;

// The rules of cuTensorMapEncodeTiled's documentation. The driver does not hold strides to any order.
const char* broken_rule(const TensorMap* map, int element_bytes, uint32_t rank, const void* address,
                        const uint64_t* sizes, const uint64_t* strides, const uint32_t* box, const uint32_t* steps,
                        uint32_t swizzle_bytes) {
  if (uintptr_t(map) % 64) return "the map must be aligned to 64 bytes";
  if (rank < 1 || rank > 5) return "the rank must be 1 to 5";
  if (uintptr_t(address) % 16) return "the address must be aligned to 16 bytes";
  for (uint32_t i = 0; i < rank; ++i) {
    if (sizes[i] < 1 || sizes[i] > 1ull << 32) return "a size must be 1 to 2^32";
    if (i && (strides[i - 1] % 16 || strides[i - 1] >> 40)) return "a stride must be a multiple of 16 below 2^40";
    if (box[i] < 1 || box[i] > 256) return "a box's side must be 1 to 256";
    if (steps[i] != 1) return "only element strides of 1 are simulated";
  }
  const uint32_t row_bytes = box[0] * element_bytes;
  if (row_bytes % 16) return "a box's rows must be a multiple of 16 bytes";
  if (swizzle_bytes && row_bytes > swizzle_bytes) return "a box's rows must fit the swizzle";
  if (swizzle_bytes && row_bytes != swizzle_bytes) return "only rows that fill the swizzle are simulated";
  return nullptr;
}

// The box's bytes, densely, with zeros for what lies outside the tensor.
std::vector<char> read_box(const TensorMap& map, const int32_t* corner) {
  size_t rows = 1;
  for (int axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
  const int64_t element = map.element_bytes, row_bytes = map.box[0] * element;
  const int64_t first = std::max(corner[0], 0), end = std::min<int64_t>(int64_t(corner[0]) + map.box[0], map.sizes[0]);
  std::vector<char> bytes(rows * row_bytes);
  for (size_t row = 0; row < rows; ++row) {
    const char* source = map.address + first * element;
    bool is_inside = first < end;
    for (size_t axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const uint64_t index = corner[axis] + int64_t(rest % map.box[axis]);
      is_inside &= index < map.sizes[axis];
      source += index * map.strides[axis];
    }
    if (!is_inside) continue;
    check_access(source, (end - first) * element, 1, "TMA load");
    memcpy(&bytes[row * row_bytes + (first - corner[0]) * element], source, (end - first) * element);
  }
  return bytes;
}

}  // namespace

void cp_async(uint32_t target, const void* source, uint32_t bytes, uint32_t source_bytes) {
  if (source_bytes > bytes) fail(kLaunchFailure, "cp.async reads %u bytes for a copy of %u", source_bytes, bytes);
  Queue::Copy copy{shared_at(target, bytes, bytes, "cp.async"), bytes, {}};
  check_access(source, source_bytes, bytes, "cp.async");
  if (source_bytes) memcpy(copy.bytes, source, source_bytes);
  poison(copy.target, bytes);
  own_queue().copies.push_back(copy);
}

void cp_async_commit_group() { own_queue().group_ends.push_back(own_queue().issued()); }

void cp_async_wait_group(size_t pending) {
  Queue& queue = own_queue();
  for (; queue.group_ends.size() > pending; queue.group_ends.pop_front())
    queue.land(queue.group_ends.front(), note_store);
}

// No thread could fence these copies before the arrival, so none is asked to.
void cp_async_mbarrier_arrive_noinc(uint32_t address) {
  Mbarrier& barrier = Mbarrier::at(address);
  barrier.landings.push_back([&barrier, &queue = own_queue(), end = own_queue().issued()] {
    queue.land(end, note_copy_landed);
    barrier.arrive(1);
  });
}

bool encode_tensor_map(TensorMap* map, int element_bytes, uint32_t rank, const void* address, const uint64_t* sizes,
                       const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int swizzle_bytes) {
  if (const char* rule = broken_rule(map, element_bytes, rank, address, sizes, strides, box, steps, swizzle_bytes)) {
    fprintf(stderr, "simulator: cuTensorMapEncodeTiled: %s\n", rule);  // the driver has only a code
    return false;
  }
  *map = {kMapMark, uint16_t(rank), uint16_t(element_bytes), uint16_t(swizzle_bytes), {}, (const char*)address};
  for (uint32_t i = 0; i < rank; ++i)
    map->box[i] = box[i], map->sizes[i] = sizes[i], map->strides[i] = i ? strides[i - 1] : element_bytes;
  return true;
}

void tma_load(uint32_t target, const TensorMap* map, int rank, const int32_t* corner, uint32_t barrier_address) {
  if (uintptr_t(map) % 64 || map->mark != kMapMark) fail(kLaunchFailure, "a TMA load has no valid tensor map");
  if (map->rank != rank) fail(kLaunchFailure, "a TMA load of %d axes has a map of %d", rank, map->rank);
  if (int64_t(corner[0]) * map->element_bytes % 16)
    fail(kLaunchFailure, "misaligned TMA load: its rows start at element %d", corner[0]);
  Mbarrier& barrier = Mbarrier::at(barrier_address);
  std::vector<char> box = read_box(*map, corner);
  char* const bytes = shared_at(target, box.size(), 128, "TMA load");
  poison(bytes, box.size());
  barrier.bytes_in_flight += box.size();
  barrier.landings.push_back(
      [=, &barrier, box = std::move(box), row_bytes = std::max<uint32_t>(map->swizzle_bytes, 16)] {
        for (uint32_t i = 0; i < box.size(); i += 16)
          memcpy(bytes + (swizzled(target + i, row_bytes) - target), &box[i], 16);
        note_copy_landed(bytes, box.size());
        barrier.bytes_in_flight -= box.size();
        barrier.expect(-int(box.size()));
      });
}

}  // namespace simulator

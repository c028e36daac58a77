// Device memory through which the blocks of a launch agree. The AMD header of this name offers the same.
#pragma once
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "arch/launch.h"

namespace jitkv {

constexpr int kMostCounters = 1024;

// These order the block's earlier writes, and its later reads, for the whole device.
JITKV_DEVICE uint32_t atomic_add_acq_rel(uint32_t* word, uint32_t value) {
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;" : "+r"(value) : "l"(word) : "memory");
  return value;
}

JITKV_DEVICE uint32_t load_acquire(uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

// A State for each stream, and for each stream of each captured graph, so that no two launches use one
// at once. It is zeros at first, and then what the last launch left: clearing it would cost a launch.
template <class State>
class StatePool {
  using Owner = std::tuple<int, unsigned long long, cudaStream_t>;  // the device; a stream's id or a capture's
  static constexpr int kBatch = 32;

 public:
  cudaError_t find(cudaStream_t stream, State*& state) {
    int device = 0;
    unsigned long long id = 0;
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaGraph_t graph = nullptr;
    cudaError_t error = cudaGetDevice(&device);
    if (!error) error = cudaStreamGetCaptureInfo(stream, &status, &id, &graph);
    const bool is_captured = status != cudaStreamCaptureStatusNone;
    if (!error && !is_captured) error = cudaStreamGetId(stream, &id);
    if (error) return error;
    const Owner owner = {device, id, is_captured ? stream : nullptr};
    if ((state = take(owner, false))) return cudaSuccess;

    // No lock is held over a call to CUDA, which may be waiting for a graph's release to end.
    RelaxedCapture relaxed;
    while (!error && !(state = take(owner, true))) error = grow(device);
    if (error || !is_captured) return error;
    cudaUserObject_t lease;
    error = cudaUserObjectCreate(&lease, new Lease{this, owner}, release, 1, cudaUserObjectNoDestructorSync);
    return error ? error : cudaGraphRetainUserObject(graph, lease, 1, cudaGraphUserObjectMove);
  }

 private:
  struct Lease {
    StatePool* pool;
    Owner owner;
  };

  State* take(const Owner& owner, bool may_assign) {
    const std::lock_guard lock(mutex_);
    if (const auto found = owned_.find(owner); found != owned_.end()) return found->second;
    auto& unowned = unowned_[std::get<0>(owner)];
    if (!may_assign || unowned.empty()) return nullptr;
    State* const state = owned_[owner] = unowned.back();
    unowned.pop_back();
    return state;
  }

  // CUDA calls this once a graph is destroyed and its last replay has ended.
  static void release(void* lease) {
    const auto [pool, owner] = *static_cast<Lease*>(lease);
    delete static_cast<Lease*>(lease);
    const std::lock_guard lock(pool->mutex_);
    pool->unowned_[std::get<0>(owner)].push_back(pool->owned_.extract(owner).mapped());
  }

  cudaError_t grow(int device) {
    void* memory = nullptr;
    cudaStream_t stream = nullptr;
    cudaError_t error = cudaMalloc(&memory, kBatch * sizeof(State));
    if (!error) error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    if (!error) error = cudaMemsetAsync(memory, 0, kBatch * sizeof(State), stream);
    if (!error) error = cudaStreamSynchronize(stream);
    if (stream) cudaStreamDestroy(stream);
    const std::lock_guard lock(mutex_);
    for (int i = 0; i < kBatch && !error; ++i) unowned_[device].push_back(static_cast<State*>(memory) + i);
    return error;
  }

  std::mutex mutex_;
  std::map<Owner, State*> owned_;
  std::map<int, std::vector<State*>> unowned_;
};

template <class State>
Status find_shared_state(Context& context, State*& state) {
  static auto& pool = *new StatePool<State>;  // a graph may outlive static objects
  return status_of(context, pool.find(static_cast<cudaStream_t>(context.stream), state));
}

}  // namespace jitkv

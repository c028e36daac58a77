// The services that a kernel's host code gets from torch, without naming a GPU vendor.
#pragma once
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>

#include "dispatcher/faults.h"
#include "dispatcher/plan.h"

extern "C" int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void*),
                                      void* closure);

namespace jitkv {

inline void* current_stream(c10::DeviceIndex device) {
  using Getter = int32_t (*)(int32_t, void**);
  static const Getter getter = [] {
    for (const char* name : {"libtorch_cuda.so", "libtorch_hip.so"}) {
      void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
      void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
      if (symbol) return reinterpret_cast<Getter>(symbol);
    }
    return Getter{};
  }();
  void* stream = nullptr;
  TORCH_CHECK(getter && getter(device, &stream) == 0, "jitkv: torch gave no current stream");
  return stream;
}

class CallContext final : public Context {
 public:
  CallContext(const Plan& plan, int32_t op) : device_(plan.device), op_(op) {
    if (!device_.is_cpu()) stream = current_stream(device_.index());
    dependent_launch = plan.dependent_launch;
  }

  void* workspace(int64_t bytes) override {
    held_.push_back(at::empty({bytes}, at::TensorOptions(device_).dtype(at::kByte)));
    return held_.back().data_ptr();
  }

  void* pinned(int64_t bytes) override {
    const auto options = at::TensorOptions(at::kByte).pinned_memory(!device_.is_cpu());
    held_.push_back(at::empty({bytes}, options));
    keep_until_done(held_.back());
    return held_.back().data_ptr();
  }

  // Stops torch from reusing an argument's pinned memory before the stream has passed this call.
  void keep_until_done(const c10::IValue& argument) {
    if (device_.is_cpu()) return;
    if (argument.isList()) {
      for (const c10::IValue& item : argument.toListRef()) keep_until_done(item);
    } else if (argument.isTensor() && argument.toTensor().is_cpu()) {
      // The allocator searches a pool per captured graph, so ask it no more than needed.
      const c10::DataPtr& memory = argument.toTensor().storage().data_ptr();
      if (memory.get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter()) return;
      if (std::exchange(last_kept_, memory.get()) == memory.get()) return;
      const c10::Stream current = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
      at::getHostAllocator(device_.type())->record_event(memory.get(), memory.get_context(), current);
    }
  }

  FaultSink fault_sink(FaultNote* (*allocate_note)()) override {
    FaultNote* note = fault_log.note(allocate_note);
    TORCH_CHECK(note, "jitkv: could not allocate host-visible memory for the fault note");
    return {note, op_};
  }

  Status fail(Fault fault, int64_t value) override {
    describe(fault, value, message, sizeof message);
    return Status::kIndexError;
  }

 private:
  void split_range(int64_t count, int64_t grain, void (*run)(int64_t, int64_t, void*), void* closure) override {
    if (count <= grain) return run(0, count, closure);
    TORCH_CHECK(torch_parallel_for(0, count, grain, run, closure) == 0, "jitkv: a thread failed");
  }

  c10::Device device_;
  int32_t op_;
  void* last_kept_ = nullptr;
  c10::SmallVector<at::Tensor, 4> held_;
};

}  // namespace jitkv

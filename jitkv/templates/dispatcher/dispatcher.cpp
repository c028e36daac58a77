// The one boxed kernel behind every op: runs the plan that fits a call, or asks Python for one.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "dispatcher/call_context.h"

#define JITKV_EXPORT extern "C" __attribute__((visibility("default")))

namespace jitkv {
namespace {

constexpr size_t kMaxPlansPerOp = 512;
constexpr c10::DispatchKey kPlannerKey = c10::DispatchKey::CompositeExplicitAutograd;

using Plans = std::vector<std::shared_ptr<const Plan>>;

// Where the planner running on this thread leaves its plan.
thread_local std::shared_ptr<Plan>* awaited_plan = nullptr;
// Why Python is being called, if not for a plan.
thread_local std::optional<Overlap> found_overlap;

std::vector<size_t> written_arguments(const c10::FunctionSchema& schema) {
  std::vector<size_t> indices;
  for (size_t index = 0; index < schema.arguments().size(); ++index) {
    const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
    if (alias && alias->isWrite()) indices.push_back(index);
  }
  return indices;
}

// As after any in-place op, autograd then refuses a backward pass that saved the old values.
void note_change(const c10::IValue& argument) {
  if (argument.isList()) {
    for (const c10::IValue& item : argument.toListRef()) note_change(item);
  } else if (argument.isTensor()) {
    c10::TensorImpl* tensor = argument.unsafeToTensorImpl();
    if (argument.toTensor().defined() && !tensor->is_inference()) tensor->bump_version();
  }
}

class Op {
 public:
  Op(std::string name, std::vector<OverlapRule> rules)
      : name_(name), id_(fault_log.add_op(name)), overlap_rules_(std::move(rules)) {}

  void call(const c10::OperatorHandle& handle, torch::jit::Stack& stack) {
    const size_t count = handle.schema().arguments().size();
    const Arguments arguments = torch::jit::last(stack, count);
    Words signature, registers;
    for (const c10::IValue& argument : arguments) append_signature(argument, signature);

    at::Tensor output, scratch;
    const auto known = plans();
    const Plan* plan = nullptr;
    // A new fault takes the slow path once, because only Python can raise a Python warning.
    if (!fault_log.has_new_fault()) {
      for (const auto& candidate : *known) {
        if (c10::IntArrayRef(candidate->signature).equals(signature) &&
            candidate->evaluate(arguments, registers, output, scratch)) {
          plan = candidate.get();
          break;
        }
      }
    }
    std::shared_ptr<Plan> fresh;
    if (!plan) {
      fresh = ask_planner(handle, arguments);
      fresh->signature.assign(signature.begin(), signature.end());
      fresh->written = written_arguments(handle.schema());
      fresh->overlaps = OverlapCheck(overlap_rules_, arguments);
      TORCH_CHECK_VALUE(fresh->evaluate(arguments, registers, output, scratch), "jitkv.", name_,
                        ": a size, stride or integer argument overflows 64 bits");
      if (!fresh->debug) remember(fresh);
      plan = fresh.get();
    }
    if (const auto overlap = plan->overlaps.find(arguments)) {
      // Python refuses the call, or makes it again with a copy of the input.
      found_overlap = overlap;
      torch::jit::Stack copy(arguments.begin(), arguments.end());
      handle.callBoxedForDispatchKey(kPlannerKey, copy);
    } else {
      run(*plan, arguments, registers);
    }
    for (size_t index : plan->written) note_change(arguments[index]);
    torch::jit::drop(stack, count);
    if (output.defined()) stack.emplace_back(std::move(output));
  }

  void forget() {
    std::lock_guard lock(mutex_);
    plans_ = std::make_shared<Plans>();
  }

 private:
  std::shared_ptr<const Plans> plans() {
    std::lock_guard lock(mutex_);
    return plans_;
  }

  // The list is replaced, never changed, so that no lock is held while a plan runs.
  void remember(std::shared_ptr<const Plan> plan) {
    std::lock_guard lock(mutex_);
    auto next = std::make_shared<Plans>(*plans_);
    next->insert(next->begin(), std::move(plan));
    if (next->size() > kMaxPlansPerOp) next->pop_back();
    plans_ = std::move(next);
  }

  std::shared_ptr<Plan> ask_planner(const c10::OperatorHandle& handle, Arguments arguments) {
    std::shared_ptr<Plan> plan;
    struct Restore {
      std::shared_ptr<Plan>* outer;
      ~Restore() { awaited_plan = outer; }
    } restore{std::exchange(awaited_plan, &plan)};
    torch::jit::Stack copy(arguments.begin(), arguments.end());
    handle.callBoxedForDispatchKey(kPlannerKey, copy);
    TORCH_CHECK(plan, "jitkv.", name_, ": the planner gave no plan");
    return plan;
  }

  void run(const Plan& plan, Arguments arguments, const Words& registers) {
    if (plan.launches.empty()) return;
    c10::DeviceGuard guard(plan.device);
    CallContext context(plan, id_);
    Words words;
    for (const Launch& launch : plan.launches) {
      words.clear();
      for (int64_t index : launch.registers) words.push_back(registers[index]);
      context.table = words.end() - launch.table_size;
      context.table_size = launch.table_size;
      const Status status = launch.run(words.data(), &context);
      if (context.uses_host_tensors) {
        for (const c10::IValue& argument : arguments) context.keep_until_done(argument);
      }
      TORCH_CHECK_VALUE(status != Status::kValueError, "jitkv.", name_, ": ", context.message);
      TORCH_CHECK_INDEX(status != Status::kIndexError, "jitkv.", name_, ": ", context.message);
      TORCH_CHECK(status == Status::kOk, "jitkv.", name_, ": ", context.message);
    }
    if (plan.debug) {
      torch::jit::Stack none;
      c10::Dispatcher::singleton().findSchemaOrThrow("jitkv::_check", "").callBoxedForDispatchKey(kPlannerKey, none);
    }
  }

  const std::string name_;
  const int32_t id_;
  const std::vector<OverlapRule> overlap_rules_;
  std::mutex mutex_;
  std::shared_ptr<const Plans> plans_ = std::make_shared<Plans>();
};

struct BoxedKernel final : c10::OperatorKernel {
  Op* op;
  explicit BoxedKernel(Op* op) : op(op) {}
  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, torch::jit::Stack* stack) {
    op->call(handle, *stack);
  }
};

// Ops and their registrations are never destroyed: other threads may call during exit.
std::mutex ops_mutex;
std::vector<Op*>& ops = *new std::vector<Op*>;

}  // namespace

JITKV_EXPORT void jitkv_install(const char* name, const OverlapRule* rules, int count) {
  std::lock_guard lock(ops_mutex);
  ops.push_back(new Op(name, {rules, rules + count}));
  for (c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    auto* library = new torch::Library(torch::Library::IMPL, "jitkv", key, "jitkv", 0);
    library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(ops.back())));
  }
}

JITKV_EXPORT int jitkv_is_waiting() { return awaited_plan != nullptr; }

JITKV_EXPORT int jitkv_take_overlap(Overlap* overlap) {
  if (!found_overlap) return false;
  *overlap = *std::exchange(found_overlap, std::nullopt);
  return true;
}

JITKV_EXPORT void jitkv_submit(const int64_t* words) { *awaited_plan = std::make_shared<Plan>(words); }

JITKV_EXPORT void jitkv_forget_plans() {
  std::lock_guard lock(ops_mutex);
  for (Op* op : ops) op->forget();
}

JITKV_EXPORT int jitkv_read_fault(char* message, int size, int clear) { return fault_log.read(message, size, clear); }

}  // namespace jitkv

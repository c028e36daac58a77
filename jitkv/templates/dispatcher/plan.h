// A plan: a planner's recorded guards and arithmetic (build/program.py), and the kernels to run.
#pragma once
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/bit_cast.h>

#include "common/context.h"
#include "dispatcher/overlaps.h"

namespace jitkv {

using Words = c10::SmallVector<int64_t, 256>;

enum Opcode : int64_t {
  kConstant,
  kInteger,
  kFloat,
  kAddress,
  kSize,
  kStride,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kModulo,
  kAnd,
  kOr,
  kMin,
  kMax,
  kEqual,
  kLess,
  kFloatAtMost,
  kScratch,
  kOutputSize,
  kOutput,
};

constexpr at::ScalarType kOutputDtypes[] = {at::kFloat, at::kHalf, at::kBFloat16, at::kInt};

struct Instruction {
  int64_t opcode, a, b, c;
};

struct Launch {
  Status (*run)(const int64_t* words, Context*);
  int64_t table_size;
  std::vector<int64_t> registers;
};

// Appends all of an argument that a planner sees as something other than a Sym.
inline void append_signature(const c10::IValue& value, Words& words) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return words.push_back(0);
    const c10::Device device = tensor.device();
    words.push_back(1 | int64_t(tensor.scalar_type()) << 8 | int64_t(device.type()) << 16 |
                    int64_t(uint8_t(device.index())) << 24 | tensor.dim() << 32);
  } else if (value.isNone()) {
    words.push_back(0);
  } else if (value.isInt()) {
    words.push_back(2);
  } else if (value.isBool()) {
    words.push_back(3 | int64_t(value.toBool()) << 8);
  } else if (value.isDouble()) {
    words.push_back(4);
  } else if (value.isString()) {
    const std::string& text = value.toStringRef();
    words.push_back(5 | int64_t(text.size()) << 8);
    const size_t start = words.size();
    words.append(text.size() / 8 + 1, 0);
    memcpy(&words[start], text.data(), text.size());
  } else if (value.isDevice()) {
    c10::Device device = value.toDevice();
    if (device.is_cuda() && !device.has_index() && c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
      device = c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
    }
    words.push_back(6 | int64_t(device.type()) << 8 | int64_t(uint8_t(device.index())) << 16);
  } else {
    const auto items = value.toListRef();
    words.push_back(7 | int64_t(items.size()) << 8);
    for (const c10::IValue& item : items) append_signature(item, words);
  }
}

struct Plan {
  std::vector<int64_t> signature;
  std::vector<Instruction> program;
  c10::Device device{c10::kCPU};
  bool debug, dependent_launch;
  std::vector<Launch> launches;
  std::vector<size_t> written;  // the arguments that the op changes
  OverlapCheck overlaps;

  // The words are those of submit() in build/dispatcher.py.
  explicit Plan(const int64_t* words) {
    for (int64_t count = *words++; count > 0; --count, words += 4) {
      program.push_back({words[0], words[1], words[2], words[3]});
    }
    if (const int64_t index = *words++; index >= 0) {
      device = c10::Device(c10::kCUDA, c10::DeviceIndex(index));
    }
    debug = *words++;
    dependent_launch = *words++;
    for (int64_t count = *words++; count > 0; --count, words += 3 + words[2]) {
      launches.push_back(
          {reinterpret_cast<decltype(Launch::run)>(words[0]), words[1], {words + 3, words + 3 + words[2]}});
    }
  }

  // Fills the registers, or returns false at the first guard that fails.
  bool evaluate(Arguments arguments, Words& registers, at::Tensor& output, at::Tensor& scratch) const {
    registers.resize_for_overwrite(program.size());
    int64_t* const r = registers.data();
    int64_t* result = r;
    c10::SmallVector<int64_t, 4> output_shape;
    for (const auto& [opcode, a, b, c] : program) {
      auto argument = [&, a = a, b = b]() -> const c10::IValue& {
        return b < 0 ? arguments[a] : arguments[a].toListRef()[b];
      };
      int64_t x = 0;
      switch (opcode) {
        case kConstant: x = a; break;
        case kInteger: x = argument().toInt(); break;
        case kFloat: x = c10::bit_cast<int64_t>(argument().toDouble()); break;
        case kAddress: x = reinterpret_cast<int64_t>(argument().toTensor().const_data_ptr()); break;
        case kSize: x = argument().toTensor().sizes()[c]; break;
        case kStride: x = argument().toTensor().strides()[c]; break;
        case kAdd:
          if (__builtin_add_overflow(r[a], r[b], &x)) return false;
          break;
        case kSubtract:
          if (__builtin_sub_overflow(r[a], r[b], &x)) return false;
          break;
        case kMultiply:
          if (__builtin_mul_overflow(r[a], r[b], &x)) return false;
          break;
        case kDivide:
        case kModulo: {
          if (r[b] <= 0) return false;
          const int64_t quotient = r[a] / r[b] - (r[a] % r[b] < 0);  // floored, as in Python
          x = opcode == kDivide ? quotient : r[a] - quotient * r[b];
          break;
        }
        case kAnd: x = r[a] & r[b]; break;
        case kOr: x = r[a] | r[b]; break;
        case kMin: x = std::min(r[a], r[b]); break;
        case kMax: x = std::max(r[a], r[b]); break;
        case kEqual:
          if ((r[a] == r[b]) != bool(c)) return false;
          break;
        case kLess:
          if ((r[a] < r[b]) != bool(c)) return false;
          break;
        case kFloatAtMost:
          if ((c10::bit_cast<double>(r[a]) <= c10::bit_cast<double>(r[b])) != bool(c)) return false;
          break;
        case kScratch:
          scratch = at::empty({r[a]}, at::TensorOptions(device).dtype(at::kByte));
          x = reinterpret_cast<int64_t>(scratch.const_data_ptr());
          break;
        case kOutputSize: output_shape.push_back(r[a]); break;
        case kOutput:
          output = at::empty(output_shape, at::TensorOptions(device).dtype(kOutputDtypes[a]));
          x = reinterpret_cast<int64_t>(output.const_data_ptr());
          break;
      }
      *result++ = x;
    }
    return true;
  }
};

}  // namespace jitkv

// Finds the arguments of a call that share memory with one that it writes. ops/planning/overlaps.py
// says which to compare, and what becomes of an overlap.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <vector>

#include "common/overlap.h"

namespace jitkv {

using Arguments = c10::ArrayRef<c10::IValue>;

struct OverlapRule {
  int64_t written, other, may_be_in_place;
};

// A tensor among a call's arguments.
struct TensorIndex {
  int64_t argument, item;  // -1 outside a list

  const c10::TensorImpl& in(Arguments arguments) const {
    const c10::IValue& value = arguments[argument];
    return *(item < 0 ? value : value.toListRef()[item]).unsafeToTensorImpl();
  }
};

struct Overlap {
  TensorIndex written, other;
};

// Whether each element of `result` lies on the one of `source` that has the same index.
inline bool is_in_place(const c10::TensorImpl& result, const c10::TensorImpl& source) {
  bool is_alike = result.data() == source.data() && result.dim() == source.dim();
  for (int64_t axis = 0; is_alike && axis < result.dim(); ++axis) {
    is_alike = result.sizes()[axis] == 1 || result.strides()[axis] == source.strides()[axis];
  }
  return is_alike;
}

inline bool share_a_byte(const c10::TensorImpl& first, const c10::TensorImpl& second) {
  if (first.is_empty() || second.is_empty() || first.device() != second.device()) return false;
  OverlapSearch search(first.itemsize(), second.itemsize());
  int64_t distance = intptr_t(second.data()) + second.itemsize() - 1 - intptr_t(first.data());
  for (int64_t axis = 0; axis < first.dim(); ++axis) {
    search.add_axis(first.sizes()[axis], first.strides()[axis] * first.itemsize());
  }
  for (int64_t axis = 0; axis < second.dim(); ++axis) {
    const int64_t size = second.sizes()[axis], stride = second.strides()[axis] * second.itemsize();
    search.add_axis(size, stride);
    distance += (size - 1) * stride;
  }
  return search.spans(distance);
}

// The pairs of tensors to compare in the calls of one plan, which all give the same arguments.
class OverlapCheck {
 public:
  OverlapCheck() = default;

  OverlapCheck(const std::vector<OverlapRule>& rules, Arguments arguments) {
    for (size_t argument = 0; argument < arguments.size() && !rules.empty(); ++argument) {
      const c10::IValue& value = arguments[argument];
      const int64_t items = value.isTensorList() ? value.toListRef().size() : 0;
      if (value.isTensor() && value.toTensor().defined()) tensors_.push_back({int64_t(argument), -1});
      for (int64_t item = 0; item < items; ++item) tensors_.push_back({int64_t(argument), item});
    }
    for (const OverlapRule& rule : rules) {
      for (uint32_t written = 0; written < tensors_.size(); ++written) {
        for (uint32_t other = 0; other < tensors_.size(); ++other) {
          if (tensors_[written].argument == rule.written && tensors_[other].argument == rule.other)
            pairs_.push_back({written, other, rule.may_be_in_place != 0});
        }
      }
    }
  }

  std::optional<Overlap> find(Arguments arguments) const {
    // Separate storages tell most pairs apart. The others recur, so their verdict is remembered.
    static KnownApart known;
    c10::SmallVector<Storage, 16> storages;
    storages.resize_for_overwrite(tensors_.size());
    for (size_t i = 0; i < tensors_.size(); ++i) storages[i].cover(tensors_[i].in(arguments));
    uint64_t hash = 0;
    for (const Pair& pair : pairs_) {
      Storage &written = storages[pair.written], &other = storages[pair.other];
      if (!written.meets(other)) continue;
      const int64_t distance = other.begin - written.begin;
      hash = KnownApart::mix(hash, written.hash_of_view() + 2 * distance + pair.may_be_in_place);
      hash = KnownApart::mix(hash, other.hash_of_view());
    }
    if (hash == 0 || known.has(hash)) return std::nullopt;

    for (const Pair& pair : pairs_) {
      const Storage &written = storages[pair.written], &other = storages[pair.other];
      if (pair.may_be_in_place && is_in_place(*written.view, *other.view)) continue;
      if (written.meets(other) && share_a_byte(*written.view, *other.view))
        return Overlap{tensors_[pair.written], tensors_[pair.other]};
    }
    known.add(hash);
    return std::nullopt;
  }

 private:
  struct Pair {
    uint32_t written, other;
    bool may_be_in_place;
  };

  struct Storage {
    const c10::TensorImpl* view;
    intptr_t begin, end;
    uint64_t hash;

    void cover(const c10::TensorImpl& tensor) {
      const c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
      view = &tensor, hash = 0;
      begin = intptr_t(storage->data()), end = begin + storage->nbytes();
    }

    bool meets(const Storage& other) const { return (begin < other.end) & (other.begin < end); }

    uint64_t hash_of_view() {
      if (hash) return hash;
      const c10::IntArrayRef sizes = view->sizes(), strides = view->strides();
      uint64_t of_sizes = KnownApart::mix(view->itemsize(), 0), of_strides = KnownApart::mix(view->storage_offset(), 0);
      for (size_t axis = 0; axis < sizes.size(); ++axis) {
        of_sizes = KnownApart::mix(of_sizes, sizes[axis]);
        of_strides = KnownApart::mix(of_strides, strides[axis]);
      }
      // The shifts stop a change in one view from cancelling a change in another.
      hash = KnownApart::mix(of_sizes ^ of_sizes >> 32, of_strides);
      return hash ^= hash >> 32;
    }
  };

  std::vector<TensorIndex> tensors_;
  std::vector<Pair> pairs_;
};

}  // namespace jitkv

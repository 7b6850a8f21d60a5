// Maps equal values to one dense index. Include it from source files only: Boost's header is slow
// to compile.
#pragma once

#include <boost/container_hash/hash.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <vector>

#include "runtime/graph/tensor.h"

namespace temper {

inline size_t hash_value(const Extents& extents) {
  return boost::hash_range(extents.begin(), extents.end());
}

// The values are stored in the caller's vector. Each hash maps to a linked list of the indices with
// that hash, so that a large value is stored once.
template <class Value>
class Interner {
 public:
  explicit Interner(std::vector<Value>& values) : values_(&values) {}

  // Returns the index of `value`, appending it if it is new.
  uint32_t intern(const Value& value, size_t hash) {
    uint32_t& head = heads_.try_emplace(hash, kEnd).first->second;
    for (uint32_t index = head; index != kEnd; index = next_[index]) {
      if ((*values_)[index] == value) return index;
    }
    // This order leaves the interner consistent if an allocation fails.
    next_.resize(values_->size() + 1);
    values_->push_back(value);
    next_.back() = head;
    return head = static_cast<uint32_t>(values_->size() - 1);
  }

 private:
  static constexpr uint32_t kEnd = UINT32_MAX;

  std::vector<Value>* values_;
  std::vector<uint32_t> next_;
  boost::unordered_flat_map<size_t, uint32_t> heads_;
};

template <class... Parts>
size_t compute_hash(const Parts&... parts) {
  size_t hash = 0;
  (boost::hash_combine(hash, parts), ...);
  return hash;
}

}  // namespace temper

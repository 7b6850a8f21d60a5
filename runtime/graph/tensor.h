// Shapes, tensor types and memory layouts. Axes are in NumPy's order: the last varies fastest.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "runtime/graph/element_type.h"

namespace temper {

inline constexpr size_t kMaxRank = 8;

// Validation rejects larger tensors, counting an extent of 0 as 1, so that later code can multiply
// extents and strides without overflow checks.
inline constexpr int64_t kMaxTensorBytes = int64_t{1} << 56;

// One number for each axis: extents, strides, bounds or a permutation.
class Extents {
 public:
  Extents() = default;
  // These three throw `invalid_graph` if the size exceeds kMaxRank.
  Extents(std::initializer_list<int64_t> values) : Extents(std::span(values)) {}
  explicit Extents(std::span<const int64_t> values);
  void push_back(int64_t value);

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t operator[](size_t axis) const { return values_[axis]; }
  int64_t& operator[](size_t axis) { return values_[axis]; }
  int64_t back() const { return values_[size_ - 1]; }
  int64_t& back() { return values_[size_ - 1]; }
  const int64_t* data() const { return values_.data(); }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }

  // The first `count` axes.
  Extents first(size_t count) const { return Extents(std::span(data(), count)); }
  int64_t get_product() const;

  bool operator==(const Extents&) const = default;

 private:
  std::array<int64_t, kMaxRank> values_{};
  size_t size_ = 0;
};

struct TensorType {
  ElementType element = ElementType::f32;
  Extents shape;

  size_t get_rank() const { return shape.size(); }
  int64_t get_element_count() const { return shape.get_product(); }
  // Returns the size when stored contiguously. The type must be valid.
  size_t get_size_bytes() const;

  bool operator==(const TensorType&) const = default;
};

// Returns `type`, which has at least one axis, with all axes but the last merged into one.
TensorType flatten_to_matrix(const TensorType& type);

// Throws `invalid_graph` for a negative extent, a partial block or a size above kMaxTensorBytes.
void validate_type(const TensorType& type);

// A tensor's position in its allocation. Only scalar types can be strided.
struct Layout : TensorType {
  Extents strides;     // In values; never negative.
  int64_t offset = 0;  // In values, from the start of the allocation.

  static Layout make_contiguous(const TensorType& type);

  bool is_contiguous() const;
  size_t get_offset_bytes() const;

  bool operator==(const Layout&) const = default;
};

// Returns the strides that read `layout` broadcast to `shape` by NumPy's rule: 0 on broadcast axes.
Extents get_broadcast_strides(const Layout& layout, const Extents& shape);

std::string to_string(const Extents& extents);  // "[2, 32]"
std::string to_string(const TensorType& type);  // "f32[2, 32]"

}  // namespace temper

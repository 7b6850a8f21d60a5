// Reading tensors that have any strides.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "runtime/cpu/simd/routines.h"
#include "runtime/graph/tensor.h"

namespace temper::cpu {

// Iterates over a shape in row-major order, tracking the offsets of two tensors. Axes that are
// contiguous in both tensors are merged, so a contiguous pair is one run.
class StridedIterator {
 public:
  using Offsets = std::array<int64_t, 2>;

  // Strides may have more axes than the shape, which are ignored. If an extent is 0, only size()
  // and get_run_strides() may be called.
  StridedIterator(const Extents& shape, const Extents& first_strides,
                  const Extents& second_strides);

  int64_t size() const { return size_; }
  // Returns the strides between consecutive elements of a run.
  Offsets get_run_strides() const { return axes_[0].strides; }

  Offsets get_offsets(int64_t index) const {
    std::array<int64_t, kMaxRank> position;
    return compute_position(index, position);
  }

  // Calls visit(index, offsets, count) for runs that cover the elements [begin, end).
  template <class Visitor>
  void for_each_run(int64_t begin, int64_t end, const Visitor& visit) const {
    std::array<int64_t, kMaxRank> position;
    Offsets offsets = compute_position(begin, position);
    const auto move = [&](size_t axis, int64_t steps) {
      position[axis] += steps;
      offsets[0] += steps * axes_[axis].strides[0];
      offsets[1] += steps * axes_[axis].strides[1];
    };
    while (begin < end) {
      const int64_t count = std::min(end - begin, axes_[0].extent - position[0]);
      visit(begin, offsets, count);
      begin += count;
      move(0, count);
      for (size_t axis = 0; axis + 1 < rank_ && position[axis] == axes_[axis].extent; ++axis) {
        move(axis, -axes_[axis].extent);
        move(axis + 1, 1);
      }
    }
  }

 private:
  struct Axis {
    int64_t extent = 1;
    Offsets strides{};
  };

  Offsets compute_position(int64_t index, std::array<int64_t, kMaxRank>& position) const;

  std::array<Axis, kMaxRank> axes_;  // The fastest first.
  size_t rank_ = 1;
  int64_t size_;
};

// Copies `count` scalars of `bytes` (1, 2 or 4) bytes each, bit for bit. They are `stride` scalars
// apart at `from`, and `to_stride` at `to`.
void copy_strided(const std::byte* from, int64_t bytes, int64_t stride, int64_t count,
                  std::byte* to, int64_t to_stride = 1);

// Reads evenly spaced values of a scalar type as f32.
class FloatReader {
 public:
  // A buffer size that is a whole number of blocks and fits easily in the L1 cache.
  static constexpr int64_t kChunkSize = 1024;

  FloatReader(const VectorRoutines& routines, ElementType type, int64_t stride)
      : routines_(&routines), type_(type), bytes_(get_block_bytes(type)), stride_(stride) {}

  // Returns whether the values can be read in place.
  bool is_contiguous_f32() const { return type_ == ElementType::f32 && stride_ == 1; }
  int64_t get_stride() const { return stride_; }

  // Converts `count` values to f32 at `to`, starting `offset` values after `tensor`.
  void copy(const std::byte* tensor, int64_t offset, int64_t count, float* to) const;

  // Like copy(), but returns a pointer to the values in place if possible, and otherwise to
  // `buffer`.
  const float* read(const std::byte* tensor, int64_t offset, int64_t count, float* buffer) const {
    if (is_contiguous_f32()) return reinterpret_cast<const float*>(tensor) + offset;
    copy(tensor, offset, count, buffer);
    return buffer;
  }

 private:
  const VectorRoutines* routines_;
  ElementType type_;
  int64_t bytes_;
  int64_t stride_;
};

// Reads evenly spaced values of i32 or bool as integers, like a FloatReader.
class IntegerReader {
 public:
  IntegerReader(const VectorRoutines& /*routines*/, ElementType type, int64_t stride)
      : type_(type), stride_(stride) {}

  int64_t get_stride() const { return stride_; }
  const int32_t* read(const std::byte* tensor, int64_t offset, int64_t count,
                      int32_t* buffer) const;

 private:
  ElementType type_;
  int64_t stride_;
};

// The reader for arithmetic in `Value`, which is float or int32_t.
template <class Value>
using ValueReader = std::conditional_t<std::is_same_v<Value, float>, FloatReader, IntegerReader>;

// These store `count` values as `type`, from element `index` of `tensor`.
void store_values(const VectorRoutines& routines, const float* values, int64_t count,
                  ElementType type, std::byte* tensor, int64_t index);
void store_values(const VectorRoutines& routines, const int32_t* values, int64_t count,
                  ElementType type, std::byte* tensor, int64_t index);

}  // namespace temper::cpu

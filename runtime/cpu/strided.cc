#include "runtime/cpu/strided.h"

#include <cstring>

#include "runtime/base/error.h"

namespace temper::cpu {
namespace {

template <int64_t kBytes>
void copy_scalars(const std::byte* from, int64_t stride, int64_t count, std::byte* to,
                  int64_t to_stride) {
  for (int64_t index = 0; index < count; ++index) {
    std::memcpy(to + index * to_stride * kBytes, from + index * stride * kBytes, kBytes);
  }
}

}  // namespace

StridedIterator::StridedIterator(const Extents& shape, const Extents& first_strides,
                                 const Extents& second_strides)
    : size_(shape.get_product()) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    const Axis next{shape[axis], {first_strides[axis], second_strides[axis]}};
    Axis& last = axes_[rank_ - 1];
    if (last.extent == 1) {
      last = next;
    } else if (next.strides ==
               Offsets{last.strides[0] * last.extent, last.strides[1] * last.extent}) {
      last.extent *= next.extent;
    } else {
      axes_[rank_++] = next;
    }
  }
}

StridedIterator::Offsets StridedIterator::compute_position(
    int64_t index, std::array<int64_t, kMaxRank>& position) const {
  Offsets offsets{};
  for (size_t axis = 0; axis < rank_; ++axis) {
    const auto [extent, strides] = axes_[axis];
    const int64_t above = index < extent ? 0 : index / extent;
    position[axis] = index - above * extent;
    offsets[0] += position[axis] * strides[0];
    offsets[1] += position[axis] * strides[1];
    index = above;
  }
  return offsets;
}

void copy_strided(const std::byte* from, int64_t bytes, int64_t stride, int64_t count,
                  std::byte* to, int64_t to_stride) {
  if (stride == 1 && to_stride == 1) {
    std::memcpy(to, from, count * bytes);
  } else if (bytes == 1) {
    copy_scalars<1>(from, stride, count, to, to_stride);
  } else if (bytes == 2) {
    copy_scalars<2>(from, stride, count, to, to_stride);
  } else if (bytes == 4) {
    copy_scalars<4>(from, stride, count, to, to_stride);
  } else {
    fail(ErrorCode::internal, "the cpu has no strided copy for scalars of {} bytes", bytes);
  }
}

void FloatReader::copy(const std::byte* tensor, int64_t offset, int64_t count, float* to) const {
  const std::byte* from = tensor + offset * bytes_;
  if (stride_ == 1) return routines_->convert_to_f32(type_, from, count, to);
  if (type_ == ElementType::f32) {
    return copy_strided(from, bytes_, stride_, count, reinterpret_cast<std::byte*>(to));
  }
  constexpr int64_t kPartSize = 256;
  alignas(64) std::byte gathered[kPartSize * sizeof(int32_t)];
  for (int64_t done = 0; done < count; done += kPartSize) {
    const int64_t part = std::min(kPartSize, count - done);
    copy_strided(from + done * stride_ * bytes_, bytes_, stride_, part, gathered);
    routines_->convert_to_f32(type_, gathered, part, to + done);
  }
}

const int32_t* IntegerReader::read(const std::byte* tensor, int64_t offset, int64_t count,
                                   int32_t* buffer) const {
  if (type_ == ElementType::boolean) {
    for (int64_t index = 0; index < count; ++index) {
      buffer[index] = tensor[offset + index * stride_] != std::byte{0} ? 1 : 0;
    }
    return buffer;
  }
  const int32_t* from = reinterpret_cast<const int32_t*>(tensor) + offset;
  if (stride_ == 1) return from;
  for (int64_t index = 0; index < count; ++index) buffer[index] = from[index * stride_];
  return buffer;
}

void store_values(const VectorRoutines& routines, const float* values, int64_t count,
                  ElementType type, std::byte* tensor, int64_t index) {
  routines.convert_from_f32(type, values, count, tensor + index * get_block_bytes(type));
}

void store_values(const VectorRoutines& /*routines*/, const int32_t* values, int64_t count,
                  ElementType type, std::byte* tensor, int64_t index) {
  if (type == ElementType::boolean) {
    std::transform(values, values + count, tensor + index,
                   [](int32_t value) { return static_cast<std::byte>(value != 0); });
  } else {
    std::copy_n(values, count, reinterpret_cast<int32_t*>(tensor) + index);
  }
}

}  // namespace temper::cpu

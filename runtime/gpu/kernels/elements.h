// Loads and stores for tensors whose element type is a run-time value. The branch is uniform across
// a launch, costs little next to the memory access, and avoids one kernel instantiation per type.
#pragma once

#include <cstddef>

#include "runtime/gpu/kernels/element_types.h"
#include "runtime/graph/tensor.h"

namespace temper::gpu::kernels {

struct Source {
  const std::byte* data;
  ElementType type;
};

struct Destination {
  std::byte* data;
  ElementType type;
};

// Loads kCount values of type T, starting at element `index` of `data`, with one instruction.
template <class T, int kCount>
TEMPER_DEVICE Pack<T, kCount> load_pack(auto& thread, const void* data, int64_t index) {
  const void* first = static_cast<const T*>(data) + index;
  return thread.load(static_cast<const Pack<T, kCount>*>(first));
}

template <class T, int kCount>
TEMPER_DEVICE void store_pack(auto& thread, void* data, int64_t index, Pack<T, kCount> pack) {
  void* first = static_cast<T*>(data) + index;
  thread.store(static_cast<Pack<T, kCount>*>(first), pack);
}

// Loads kCount values of the float tensor `source`, starting at `index`.
template <int kCount>
TEMPER_DEVICE Pack<float, kCount> load_floats(auto& thread, Source source, int64_t index) {
  Pack<float, kCount> floats{};
  visit_element_type(source.type, [&]<class T>(std::type_identity<T>) {
    if constexpr (FloatElement<T>) {
      const auto pack = load_pack<T, kCount>(thread, source.data, index);
      TEMPER_UNROLL
      for (int i = 0; i < kCount; ++i) floats.values[i] = convert_to_f32(thread, pack.values[i]);
    }
  });
  return floats;
}

template <int kCount>
TEMPER_DEVICE void store_floats(auto& thread, Destination destination, int64_t index,
                                Pack<float, kCount> floats) {
  visit_element_type(destination.type, [&]<class T>(std::type_identity<T>) {
    if constexpr (FloatElement<T>) {
      Pack<T, kCount> pack;
      TEMPER_UNROLL
      for (int i = 0; i < kCount; ++i)
        pack.values[i] = convert_from_f32<T>(thread, floats.values[i]);
      store_pack(thread, destination.data, index, pack);
    }
  });
}

TEMPER_DEVICE float load_float(auto& thread, Source source, int64_t index) {
  return load_floats<1>(thread, source, index).values[0];
}

TEMPER_DEVICE void store_float(auto& thread, Destination destination, int64_t index, float value) {
  store_floats<1>(thread, destination, index, {{value}});
}

// The axes for iterating over up to two strided tensors, innermost first.
struct StridedAxes {
  struct Offsets {
    int64_t first = 0;
    int64_t second = 0;
  };
  struct Axis {
    int64_t extent;
    Offsets stride;
  };

  int rank = 0;
  Axis axes[kMaxRank] = {};

  // Returns the element offset in each tensor of the row-major `index`.
  constexpr Offsets get_offsets(int64_t index) const {
    Offsets result;
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t outer_index = axis + 1 < rank ? index / axes[axis].extent : 0;
      const int64_t position = index - outer_index * axes[axis].extent;
      result.first += position * axes[axis].stride.first;
      result.second += position * axes[axis].stride.second;
      index = outer_index;
    }
    return result;
  }
};

}  // namespace temper::gpu::kernels

// Conversions between f32 and the types of FloatElement, in device code.
#pragma once

#include <bit>
#include <type_traits>

#include "runtime/gpu/kernels/device_intrinsics.h"
#include "runtime/graph/storage_types.h"

namespace temper::gpu::kernels {

template <FloatElement T>
TEMPER_DEVICE float convert_to_f32([[maybe_unused]] auto& thread, T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else if constexpr (std::is_same_v<T, Float16>) {
    return thread.f16_to_f32(value);
  } else {
    static_assert(std::is_same_v<T, BFloat16>);
    return to_float(value);
  }
}

// Returns value `index` of the values of type T in `words`.
template <FloatElement T>
TEMPER_DEVICE float unpack_float(auto& thread, const Vec4<uint32_t>& words, int index) {
  if constexpr (sizeof(T) == 4) {
    return convert_to_f32(thread, std::bit_cast<T>(words.values[index]));
  } else {
    const auto bits = static_cast<uint16_t>(words.values[index / 2] >> index % 2 * 16);
    return convert_to_f32(thread, std::bit_cast<T>(bits));
  }
}

// Rounds to nearest even.
template <FloatElement T>
TEMPER_DEVICE T convert_from_f32([[maybe_unused]] auto& thread, float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else if constexpr (std::is_same_v<T, Float16>) {
    return thread.f32_to_f16(value);
  } else {
    static_assert(std::is_same_v<T, BFloat16>);
    return from_float<BFloat16>(value);
  }
}

}  // namespace temper::gpu::kernels

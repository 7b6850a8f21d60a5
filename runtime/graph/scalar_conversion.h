// Conversions of the scalar types as `cast` defines them, and the integer arithmetic and order that
// op.h specifies. CPU and GPU kernels share them.
#pragma once

#include <bit>
#include <cstdint>

#include "runtime/base/float8.h"

namespace temper {

// A `bool` element. Unlike a C++ bool, it may have any bits.
struct Boolean {
  uint8_t bits;
};

constexpr float to_float(Boolean value) { return value.bits != 0 ? 1 : 0; }
constexpr float to_float(int32_t value) { return static_cast<float>(value); }

template <>
constexpr Boolean from_float<Boolean>(float value) {
  return {value != 0};
}

template <>
constexpr int32_t from_float<int32_t>(float value) {
  if (value >= 0x1p31F) return INT32_MAX;
  if (value > -0x1p31F) return static_cast<int32_t>(value);
  return value < 0 ? INT32_MIN : 0;
}

// Returns a key whose unsigned order is the order of `top_k`.
constexpr uint32_t get_sort_key(int32_t value) { return static_cast<uint32_t>(value) ^ 1U << 31; }
constexpr uint32_t get_sort_key(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return UINT32_MAX;
  return bits == magnitude ? 0x80000000U + magnitude : 0x80000000U - magnitude;
}

// Returns a key that orders by `sort_key`, and then by descending `index`. It is never 0.
constexpr uint64_t get_rank_key(uint32_t sort_key, int64_t index) {
  return uint64_t{sort_key} << 32 | ~static_cast<uint32_t>(index);
}
constexpr int32_t get_index_of_rank_key(uint64_t key) { return static_cast<int32_t>(~key); }

// The sum of integers wraps on overflow.
constexpr int32_t add_scalars(int32_t left, int32_t right) {
  return static_cast<int32_t>(int64_t{left} + right);
}
constexpr float add_scalars(float left, float right) { return left + right; }

// These return NaN if either argument is NaN.
template <class T>
constexpr T get_maximum(T left, T right) {
  return left >= right ? left : left < right ? right : add_scalars(left, right);
}
template <class T>
constexpr T get_minimum(T left, T right) {
  return left <= right ? left : left > right ? right : add_scalars(left, right);
}

}  // namespace temper

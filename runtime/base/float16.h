// The two 16-bit float formats, with conversions that round to nearest even and keep NaN a NaN.
// They are constexpr so that GPU kernels can call them too.
#pragma once

#include <bit>
#include <cstdint>

namespace temper {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

constexpr float to_float(float value) { return value; }

constexpr float to_float(BFloat16 value) {
  return std::bit_cast<float>(static_cast<uint32_t>(value.bits) << 16);
}

constexpr float to_float(Float16 value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t magnitude = value.bits & 0x7fffU;
  if (magnitude >= 0x7c00U) return std::bit_cast<float>(sign | 0x7f800000U | magnitude << 13);
  if (magnitude >= 0x0400U) return std::bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
  const float subnormal = static_cast<float>(magnitude) * 0x1p-24F;
  return sign != 0 ? -subnormal : subnormal;
}

// T is float, Float16 or BFloat16.
template <class T>
constexpr T from_float(float value) {
  return value;
}

template <>
constexpr BFloat16 from_float<BFloat16>(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return {static_cast<uint16_t>(bits >> 16 | 0x40U)};
  return {static_cast<uint16_t>((bits + 0x7fffU + (bits >> 16 & 1U)) >> 16)};
}

template <>
constexpr Float16 from_float<Float16>(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  uint32_t half = 0;
  if (magnitude > 0x7f800000U) {
    half = 0x7e00U;
  } else if (magnitude >= std::bit_cast<uint32_t>(65520.0F)) {
    half = 0x7c00U;
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p-14F)) {
    half = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  } else {
    // Floats near 0.5 are spaced 2^-24 apart, like f16 subnormals, so the addition rounds
    // correctly.
    half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ffU;
  }
  return {static_cast<uint16_t>((bits >> 16 & 0x8000U) | half)};
}

}  // namespace temper

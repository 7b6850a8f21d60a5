// The two 8-bit float formats of the OCP specification, with conversions that round to nearest even
// and do not saturate. They are constexpr so that GPU kernels can call them too.
#pragma once

#include <bit>
#include <cstdint>

#include "runtime/base/float16.h"

namespace temper {

// It has no infinity, and its only NaNs have all bits but the sign set. The largest value is 448.
struct Float8E4M3 {
  uint8_t bits;
};

// The high byte of an f16.
struct Float8E5M2 {
  uint8_t bits;
};

constexpr float to_float(Float8E5M2 value) {
  return to_float(Float16{static_cast<uint16_t>(value.bits << 8)});
}

constexpr float to_float(Float8E4M3 value) {
  const int magnitude = value.bits & 0x7f;
  // An f16 with the same exponent field is 256 times smaller, also if it is subnormal.
  const int half = (value.bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7);
  return to_float(Float16{static_cast<uint16_t>(half)}) * 256;
}

namespace detail {

// Rounds `value` to 8 bits, of which kFractionBits are the fraction. A magnitude whose code would
// exceed kOverflowCode gets that code.
template <int kFractionBits, uint32_t kOverflowCode>
constexpr uint8_t round_to_float8(float value) {
  constexpr uint32_t kExponentOffset = 127 - ((1U << (6 - kFractionBits)) - 1);
  constexpr int kShift = 23 - kFractionBits;
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  uint32_t code = 0;
  if (magnitude > 0x7f800000U) {
    code = 0x7f;
  } else if (magnitude >= (kExponentOffset + 1) << 23) {
    const uint32_t rounding = (1U << (kShift - 1)) - 1 + (magnitude >> kShift & 1U);
    code = (magnitude - (kExponentOffset << 23) + rounding) >> kShift;
    code = code < kOverflowCode ? code : kOverflowCode;
  } else {
    // Floats near this power of two are spaced like the subnormals, so the addition rounds.
    const auto anchor = std::bit_cast<float>((kExponentOffset + 1 + kShift) << 23);
    code = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + anchor) & 0x7fU;
  }
  return static_cast<uint8_t>((bits >> 24 & 0x80U) | code);
}

}  // namespace detail

template <>
constexpr Float8E4M3 from_float<Float8E4M3>(float value) {
  return {detail::round_to_float8<3, 0x7f>(value)};
}

template <>
constexpr Float8E5M2 from_float<Float8E5M2>(float value) {
  return {detail::round_to_float8<2, 0x7c>(value)};
}

}  // namespace temper

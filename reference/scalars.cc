#include "reference/scalars.h"

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "reference/rounding.h"
#include "runtime/base/error.h"

namespace temper::reference {

using Eigen::numext::bit_cast;

[[noreturn, gnu::noinline]] static void throw_not_scalar(ElementType type) {
  fail(ErrorCode::internal, "{} is not a scalar type", get_name(type));
}

// Returns the magnitude that an FP8 type with `traits` encodes in `code`, if that is not NaN or
// infinity.
static double get_float8_magnitude(const ElementTraits& traits, int code) {
  const int fraction_bits = traits.significand_bits - 1;
  const int shift = std::max((code >> fraction_bits) - 1, 0);
  return std::ldexp(code - (shift << fraction_bits), traits.min_exponent - fraction_bits + shift);
}

// Returns the lowest code that is not a finite number.
static int get_float8_overflow_code(const ElementTraits& traits) {
  return traits.has_infinity ? 128 - (1 << (traits.significand_bits - 1)) : 127;
}

[[gnu::noinline]] static double read_float8(ElementType type, uint8_t byte) {
  const ElementTraits traits = get_traits(type);
  const int code = byte % 128;
  const int overflow_code = get_float8_overflow_code(traits);
  if (code > overflow_code || (code == overflow_code && !traits.has_infinity)) return kNan;
  const double magnitude = code == overflow_code ? kInfinity : get_float8_magnitude(traits, code);
  return byte < 128 ? magnitude : -magnitude;
}

static double round_to_float8(ElementType type, double value) {
  if (!std::isfinite(value)) return value;
  const double spacing = 2 * get_half_ulp(type, value);
  const double rounded = std::nearbyint(value / spacing) * spacing;
  const ElementTraits traits = get_traits(type);
  const double largest = get_float8_magnitude(traits, get_float8_overflow_code(traits) - 1);
  return std::abs(rounded) > largest ? rounded * kInfinity : rounded;
}

static uint8_t encode_float8(ElementType type, double value) {
  const ElementTraits traits = get_traits(type);
  const double magnitude = std::abs(round_to_float8(type, value));
  int code = std::isnan(value) ? 127 : get_float8_overflow_code(traits);
  if (std::isfinite(magnitude)) {
    const double spacing = 2 * get_half_ulp(type, magnitude);
    const int fraction_bits = traits.significand_bits - 1;
    const int shift = std::ilogb(spacing) + fraction_bits - traits.min_exponent;
    code = (shift << fraction_bits) + static_cast<int>(magnitude / spacing);
  }
  return static_cast<uint8_t>(code + (std::signbit(value) ? 128 : 0));
}

double read_scalar(ElementType type, const std::byte* source) {
  switch (type) {
    case ElementType::f16:
      return static_cast<float>(bit_cast<Eigen::half>(read_bytes<uint16_t>(source)));
    case ElementType::bf16:
      return static_cast<float>(bit_cast<Eigen::bfloat16>(read_bytes<uint16_t>(source)));
    case ElementType::f8_e4m3:
    case ElementType::f8_e5m2: return read_float8(type, read_bytes<uint8_t>(source));
    case ElementType::boolean: return *source != std::byte{0} ? 1 : 0;
    case ElementType::i32: return read_bytes<int32_t>(source);
    case ElementType::f32: return read_bytes<float>(source);
    case ElementType::q4_0... ElementType::q8_activation: break;
  }
  throw_not_scalar(type);
}

// With a constant type, the loop has no call and no switch.
template <ElementType kType, size_t kBytes>
[[gnu::flatten]] static void read_scalars_as(const std::byte* source, std::span<double> values) {
  for (size_t index = 0; index < values.size(); ++index)
    values[index] = read_scalar(kType, source + index * kBytes);
}

void read_scalars(ElementType type, const std::byte* source, std::span<double> values) {
  switch (type) {
    case ElementType::f16: return read_scalars_as<ElementType::f16, 2>(source, values);
    case ElementType::bf16: return read_scalars_as<ElementType::bf16, 2>(source, values);
    case ElementType::f8_e4m3: return read_scalars_as<ElementType::f8_e4m3, 1>(source, values);
    case ElementType::f8_e5m2: return read_scalars_as<ElementType::f8_e5m2, 1>(source, values);
    case ElementType::boolean: return read_scalars_as<ElementType::boolean, 1>(source, values);
    case ElementType::i32: return read_scalars_as<ElementType::i32, 4>(source, values);
    case ElementType::f32: return read_scalars_as<ElementType::f32, 4>(source, values);
    case ElementType::q4_0... ElementType::q8_activation: break;
  }
  throw_not_scalar(type);
}

void write_scalar(ElementType type, std::byte* destination, double value) {
  const auto single = static_cast<float>(value);
  switch (type) {
    case ElementType::f16: return write_bytes(destination, bit_cast<uint16_t>(Eigen::half(single)));
    case ElementType::bf16:
      return write_bytes(destination, bit_cast<uint16_t>(Eigen::bfloat16(single)));
    case ElementType::f8_e4m3:
    case ElementType::f8_e5m2: return write_bytes(destination, encode_float8(type, single));
    case ElementType::boolean: return write_bytes(destination, value != 0);
    case ElementType::i32: {
      const double saturated =
          std::isnan(value) ? 0 : std::clamp<double>(value, INT32_MIN, INT32_MAX);
      return write_bytes(destination, static_cast<int32_t>(saturated));
    }
    case ElementType::f32: return write_bytes(destination, single);
    case ElementType::q4_0... ElementType::q8_activation: break;
  }
  throw_not_scalar(type);
}

double round_to(ElementType type, double value) {
  if (is_float8(type)) return round_to_float8(type, static_cast<float>(value));
  std::array<std::byte, sizeof(float)> bytes{};
  write_scalar(type, bytes.data(), value);
  return read_scalar(type, bytes.data());
}

double get_half_ulp(ElementType type, double value) {
  constexpr uint64_t kExponentBits = uint64_t{0x7ff} << 52;
  const auto binade = std::bit_cast<double>(std::bit_cast<uint64_t>(value) & kExponentBits);
  switch (type) {
    case ElementType::f16: return std::max(binade, 0x1p-14) * 0x1p-11;
    case ElementType::bf16: return std::max(binade, 0x1p-126) * 0x1p-8;
    case ElementType::f8_e4m3: return std::max(binade, 0x1p-6) * 0x1p-4;
    case ElementType::f8_e5m2: return std::max(binade, 0x1p-14) * 0x1p-3;
    case ElementType::f32:
    case ElementType::boolean:
    case ElementType::i32:
    case ElementType::q4_0... ElementType::q8_activation: break;
  }
  return std::max(binade, 0x1p-126) * 0x1p-24;
}

}  // namespace temper::reference

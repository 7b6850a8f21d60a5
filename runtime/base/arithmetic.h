// Integer arithmetic on sizes. Use the checked functions, which return nullopt on overflow, for
// sizes from untrusted input.
#pragma once

#include <concepts>
#include <optional>
#include <type_traits>

namespace temper {

template <std::integral T>
constexpr std::optional<T> checked_add(T left, std::type_identity_t<T> right) {
  T sum{};
  if (__builtin_add_overflow(left, right, &sum)) return std::nullopt;
  return sum;
}

template <std::integral T>
constexpr std::optional<T> checked_multiply(T left, std::type_identity_t<T> right) {
  T product{};
  if (__builtin_mul_overflow(left, right, &product)) return std::nullopt;
  return product;
}

template <std::integral T>
constexpr T divide_rounding_up(T value, std::type_identity_t<T> divisor) {
  return value / divisor + (value % divisor > 0 ? 1 : 0);
}

template <std::integral T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return divide_rounding_up(value, multiple) * multiple;
}

}  // namespace temper

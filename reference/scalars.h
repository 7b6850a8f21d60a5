// Reads, writes and rounds single values of the scalar types, at any alignment.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>

#include "runtime/graph/element_type.h"

namespace temper::reference {

template <class T>
T read_bytes(const std::byte* source) {
  T value{};
  std::memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
void write_bytes(std::byte* destination, T value) {
  std::memcpy(destination, &value, sizeof(T));
}

double read_scalar(ElementType type, const std::byte* source);
void read_scalars(ElementType type, const std::byte* source, std::span<double> values);

// These round to nearest even, to f32 and from there to a narrower float type, as a kernel does.
// To i32 and bool they convert as `cast` does. On overflow round_to() returns an infinity, so that
// it is monotonic, although f8_e4m3 stores that as NaN.
void write_scalar(ElementType type, std::byte* destination, double value);
double round_to(ElementType type, double value);

// Returns half the distance from `value` to the next value of `type` with a larger magnitude.
double get_half_ulp(ElementType type, double value);

}  // namespace temper::reference

// GGUF's encoding of numbers and strings. It is little-endian, like every supported host.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "runtime/formats/metadata.h"

namespace temper::encoding {

static_assert(std::endian::native == std::endian::little);

// Returns the encoded size in bytes of a scalar of `type`, or 0 for strings and lists.
constexpr size_t get_scalar_size(ValueType type) {
  constexpr std::array<size_t, 13> kBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  return kBytes[static_cast<size_t>(type)];
}

// Removes a T from the front of `bytes` and returns it. Requires bytes.size() >= sizeof(T).
template <class T>
T consume_value(std::string_view& bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return value;
}

// Appends the encoding of `value` to `bytes`. A string is prefixed with its 64-bit length.
template <class T>
void append_value(std::string& bytes, const T& value) {
  if constexpr (std::is_convertible_v<T, std::string_view>) {
    append_value(bytes, uint64_t{value.size()});
    bytes += value;
  } else {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }
}

}  // namespace temper::encoding

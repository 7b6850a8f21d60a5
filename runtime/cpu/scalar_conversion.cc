#include "runtime/cpu/scalar_conversion.h"

#include <algorithm>
#include <array>
#include <limits>

#include "runtime/graph/visit_type.h"

namespace temper::cpu {
namespace {

template <class T>
constexpr auto kValueByByte = [] {
  std::array<float, 256> values{};
  for (int byte = 0; byte < 256; ++byte) {
    // A constant expression cannot multiply a NaN.
    const bool is_nan = std::is_same_v<T, Float8E4M3> && byte % 128 == 127;
    values[byte] =
        is_nan ? std::numeric_limits<float>::quiet_NaN() : to_float(T{static_cast<uint8_t>(byte)});
  }
  return values;
}();

}  // namespace

void convert_scalars_to_f32(ElementType type, const std::byte* from, int64_t count, float* to) {
  visit_scalar(type, [&]<class T>(std::type_identity<T>) {
    const auto* values = reinterpret_cast<const T*>(from);
    std::transform(values, values + count, to, [](T value) {
      if constexpr (sizeof(T) == 1) return kValueByByte<T>[value.bits];
      return to_float(value);
    });
  });
}

void convert_scalars_from_f32(ElementType type, const float* from, int64_t count, std::byte* to) {
  visit_scalar(type, [&]<class T>(std::type_identity<T>) {
    std::transform(from, from + count, reinterpret_cast<T*>(to),
                   [](float value) { return from_float<T>(value); });
  });
}

}  // namespace temper::cpu

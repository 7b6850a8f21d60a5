// The size class of a wrong result, which distinguishes a rounding error from a wrong formula.
#pragma once

#include <cstdint>
#include <string_view>

namespace temper::reference {

// The finite classes are in ascending order. A tensor has the class of its worst finite error.
enum class ErrorSize : uint8_t {
  none,
  non_finite,  // Every wrong element is, or should be, an infinity or a NaN.
  rounding,    // At most 8 times the bound, plus 4 ulps.
  small,       // At most 1/32 of the element's magnitude or of the tensor's RMS.
  large,
};
inline constexpr ErrorSize kLastErrorSize = ErrorSize::large;

constexpr std::string_view get_name(ErrorSize size) {
  switch (size) {
    case ErrorSize::none: break;
    case ErrorSize::non_finite: return "non_finite";
    case ErrorSize::rounding: return "rounding";
    case ErrorSize::small: return "small";
    case ErrorSize::large: return "large";
  }
  return "none";
}

}  // namespace temper::reference

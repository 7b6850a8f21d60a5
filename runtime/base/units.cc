#include "runtime/base/units.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <span>

#include "runtime/base/error.h"

namespace temper {
namespace {

struct Unit {
  std::string_view name;
  double factor;
};

constexpr Unit kBinaryUnits[] = {{"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30},
                                 {"TiB", 0x1p40}, {"PiB", 0x1p50}, {"EiB", 0x1p60}};
constexpr Unit kDecimalUnits[] = {{"", 1},     {"B", 1},    {"kB", 1e3},
                                  {"MB", 1e6}, {"GB", 1e9}, {"TB", 1e12}};
constexpr Unit kTimeUnits[] = {{"", 1}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}};

std::optional<double> parse_quantity(std::string_view text, std::span<const Unit> units) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || !(number >= 0)) return std::nullopt;
  text.remove_prefix(static_cast<size_t>(end - text.data()));
  if (text.starts_with(' ')) text.remove_prefix(1);
  const auto lower = [](unsigned char character) { return std::tolower(character); };
  for (const Unit& unit : units) {
    if (std::ranges::equal(text, unit.name, {}, lower, lower)) return number * unit.factor;
  }
  return std::nullopt;
}

}  // namespace

uint64_t parse_bytes(std::string_view text) {
  auto bytes = parse_quantity(text, kBinaryUnits);
  if (!bytes) bytes = parse_quantity(text, kDecimalUnits);
  if (!bytes || *bytes >= 0x1p63) {
    fail(ErrorCode::invalid_argument, "'{}' is not a size below 8 EiB, such as 512MiB or 11GiB",
         text);
  }
  return static_cast<uint64_t>(*bytes);
}

Seconds parse_duration(std::string_view text) {
  // Longer than any campaign, and small enough to add to a time point without overflow.
  constexpr double kTenYears = 10 * 365 * 86400.0;
  const auto seconds = parse_quantity(text, kTimeUnits);
  if (!seconds || *seconds > kTenYears) {
    fail(ErrorCode::invalid_argument,
         "'{}' is not a duration of at most ten years, such as 30s, 10m or 8h", text);
  }
  return Seconds(*seconds);
}

std::string format_bytes(uint64_t bytes) {
  const auto count = static_cast<double>(bytes);
  for (const Unit& unit : kBinaryUnits) {
    if (count >= unit.factor && count < unit.factor * 1024) {
      return fmt::format("{:.2f} {}", count / unit.factor, unit.name);
    }
  }
  return fmt::format("{} B", bytes);
}

}  // namespace temper

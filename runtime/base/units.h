// Parsing and formatting of byte counts and durations.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace temper {

using Seconds = std::chrono::duration<double>;

inline constexpr uint64_t kKiB = uint64_t{1} << 10;
inline constexpr uint64_t kMiB = uint64_t{1} << 20;
inline constexpr uint64_t kGiB = uint64_t{1} << 30;

// "4096", "512MiB", "1.5 GB". Throws `invalid_argument`.
uint64_t parse_bytes(std::string_view text);

// "30s", "10m", "1.5h"; a bare number is seconds. Throws `invalid_argument`.
Seconds parse_duration(std::string_view text);

// "640 B", "11.00 GiB".
std::string format_bytes(uint64_t bytes);

class Stopwatch {
 public:
  Seconds get_elapsed() const { return std::chrono::steady_clock::now() - start_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace temper

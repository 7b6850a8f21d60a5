// The project's random number generator: SplitMix64. It uses neither the standard distributions nor
// libm, so a seed gives the same sequence on every machine. Stored cases depend on that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <numbers>
#include <string_view>

namespace temper {

class Random {
 public:
  explicit constexpr Random(uint64_t seed) : state_(seed) {}

  // Each `key` selects an independent sequence for the same `seed`.
  constexpr Random(uint64_t seed, uint64_t key) : state_(mix(mix(seed + kIncrement) ^ key)) {}
  constexpr Random(uint64_t seed, std::string_view key) : Random(seed, key.size()) {
    for (const char character : key) state_ = mix(state_ ^ static_cast<unsigned char>(character));
  }

  constexpr uint64_t next() { return mix(state_ += kIncrement); }

  // Uniform in [0, count), to within count / 2^64.
  constexpr uint64_t next_below(uint64_t count) {
    return static_cast<uint64_t>(static_cast<__uint128_t>(next()) * count >> 64);
  }

  // Uniform in [low, high].
  constexpr int64_t next_in_range(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(next_below(static_cast<uint64_t>(high - low) + 1));
  }

  // Uniform in [0, 1).
  constexpr double next_unit() { return static_cast<double>(next() >> 11) * 0x1p-53; }

  // Returns true with the given probability.
  constexpr bool next_bool(double probability) { return next_unit() < probability; }

  // Approximately normal, with mean 0 and variance 1: the sum of four uniform numbers, so within
  // +-3.47.
  constexpr double next_normal() {
    const uint64_t first = next();
    const uint64_t second = next();
    const uint64_t sum =
        (first >> 32) + (first & UINT32_MAX) + (second >> 32) + (second & UINT32_MAX);
    return (static_cast<double>(sum) * 0x1p-32 - 2.0) * std::numbers::sqrt3;
  }

  // Returns a uniformly chosen element of the non-empty array `choices`.
  template <class Choices>
  constexpr auto choose(const Choices& choices) {
    return std::data(choices)[next_below(std::size(choices))];
  }

 private:
  static constexpr uint64_t kIncrement = 0x9e3779b97f4a7c15;

  static constexpr uint64_t mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
  }

  uint64_t state_;
};

}  // namespace temper

// Random choices shared by the generators. Argument evaluation order differs between compilers, so
// no expression here or in a caller may contain two draws.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "runtime/base/random.h"

namespace temper::fuzz {

template <class T>
T pick_one(Random& random, std::initializer_list<T> choices) {
  return random.choose(choices);
}

// Returns a value in [`low`, `high`], with each power-of-two interval about equally likely. `low`
// must be at least 1.
inline int64_t draw_log_uniform(Random& random, int64_t low, int64_t high) {
  const auto get_bit_width = [](int64_t value) {
    return 64 - std::countl_zero(static_cast<uint64_t>(value));
  };
  const int64_t floor = int64_t{1}
                        << (random.next_in_range(get_bit_width(low), get_bit_width(high)) - 1);
  return random.next_in_range(std::max(low, floor), std::min(high, 2 * floor - 1));
}

template <class Items>
void shuffle(Random& random, Items& items) {
  for (size_t count = items.size(); count > 1; --count) {
    std::swap(items[count - 1], items[random.next_below(count)]);
  }
}

}  // namespace temper::fuzz

// The libFuzzer entry points. This file is compiled once per input kind, selected by
// TEMPER_INPUT_KIND.

#include <algorithm>
#include <cstddef>

#include "fuzz/libfuzzer/input_kind.h"

namespace {

using temper::fuzz::InputKind;

// libFuzzer counts what is in this section as coverage.
[[gnu::used, gnu::section("__libfuzzer_extra_counters")]] uint8_t feature_counters[1 << 14];

const InputKind& get_input_kind() {
  return *std::ranges::find(temper::fuzz::get_input_kinds(), TEMPER_INPUT_KIND, &InputKind::name);
}

std::string_view to_string_view(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  for (const uint64_t feature : get_input_kind().run(to_string_view(data, size)).features) {
    feature_counters[feature % sizeof(feature_counters)] = 1;
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  temper::Random random(seed);
  const bool should_reseed = random.next_bool(size < 4 ? 0.5 : 0.02);
  if (!should_reseed && get_input_kind().mutate == nullptr)
    return LLVMFuzzerMutate(data, size, max_size);
  const std::string input = should_reseed
                                ? get_input_kind().make_seed(random)
                                : get_input_kind().mutate(random, to_string_view(data, size));
  // libFuzzer takes 0 as "try again".
  if (input.size() > max_size) return 0;
  std::ranges::copy(input, data);
  return input.size();
}

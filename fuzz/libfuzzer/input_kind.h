// The kinds of input that libFuzzer can explore. They are ordinary functions, so every build tests
// them, and their seeds are generated, so no corpus is stored.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/random.h"

namespace temper::fuzz {

struct InputResult {
  bool is_accepted = false;
  // Hashes of reached states that code coverage cannot distinguish.
  std::vector<uint64_t> features;
};

struct InputKind {
  std::string_view name;
  // Returns a small valid input.
  std::string (*make_seed)(Random& random);
  // Runs `input`, which may be rejected if it is invalid. Any exception is a finding.
  InputResult (*run)(std::string_view input);
  // Null if libFuzzer's byte-level mutator works better.
  std::string (*mutate)(Random& random, std::string_view input) = nullptr;
};

std::span<const InputKind> get_input_kinds();

// Each is defined in the file that implements it.
extern const InputKind kGraphInput;
extern const InputKind kCaseInput;
extern const InputKind kRigInput;
extern const InputKind kDeviceInput;
extern const InputKind kGgufInput;
extern const InputKind kModelInput;
extern const InputKind kSafetensorsInput;
extern const InputKind kTokenizerInput;
extern const InputKind kTemplateInput;
extern const InputKind kGoTemplateInput;
extern const InputKind kRequestInput;
extern const InputKind kModelfileInput;
extern const InputKind kOutputInput;
extern const InputKind kSchemaInput;

}  // namespace temper::fuzz

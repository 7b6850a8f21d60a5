// The context of one run of a suite: its options, and the checks that it makes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "fuzz/campaign/suite.h"

namespace temper::stress {

// Not thread-safe. A failed check is reported to the listener, and the suite continues.
class SuiteContext {
 public:
  SuiteContext(std::string_view suite, fuzz::SuiteOptions options, fuzz::SuiteListener listener)
      : suite_(suite), options_(options), listener_(std::move(listener)) {}

  uint64_t get_seed() const { return options_.seed; }
  bool is_quick() const { return options_.quick; }
  uint64_t select_size(uint64_t quick, uint64_t full) const {
    return options_.quick ? quick : full;
  }

  // Runs `test_case`, checks it against the reference and reports a failure.
  fuzz::Result check_case(const fuzz::Case& test_case);
  // Reports a failure unless `condition` is true. `check_id` identifies the finding, and so must
  // never change. `description` says what was expected.
  void expect(bool condition, std::string_view check_id, std::string_view description);
  void record_note(std::string_view line) const { listener_.on_note(line); }

  uint64_t get_check_count() const { return check_count_; }

 private:
  std::string_view suite_;
  fuzz::SuiteOptions options_;
  fuzz::SuiteListener listener_;
  uint64_t check_count_ = 0;
};

// Returns a failure that has no case. Its identity is `suite`, `verdict` and the fixed `check_id`.
fuzz::Result make_suite_failure(std::string_view suite, fuzz::Verdict verdict,
                                std::string_view check_id, std::string_view description);

}  // namespace temper::stress

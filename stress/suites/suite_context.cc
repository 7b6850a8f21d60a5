#include "stress/suites/suite_context.h"

#include "fuzz/check/check.h"

namespace temper::stress {

fuzz::Result SuiteContext::check_case(const fuzz::Case& test_case) {
  ++check_count_;
  fuzz::Result result = fuzz::check_case(test_case, {.detect_host_leaks = true});
  if (result.is_finding()) listener_.on_failure(result, &test_case);
  if (result.is_inconclusive()) {
    expect(false, "case_checked",
           fmt::format("'{}' is checked ({})", test_case.about, result.message));
  }
  return result;
}

void SuiteContext::expect(bool condition, std::string_view check_id, std::string_view description) {
  ++check_count_;
  if (condition) return;
  listener_.on_failure(make_suite_failure(suite_, fuzz::Verdict::mismatch, check_id,
                                          fmt::format("expected that {}", description)),
                       nullptr);
}

fuzz::Result make_suite_failure(std::string_view suite, fuzz::Verdict verdict,
                                std::string_view check_id, std::string_view description) {
  fuzz::Result failure;
  failure.set_failure(fuzz::Check::suite, fmt::format("suite {}: {}", suite, description));
  failure.verdict = verdict;
  failure.frames = {std::string(suite), std::string(check_id)};
  return failure;
}

}  // namespace temper::stress

// A suite as the campaign runner sees it: a fixed set of checks that runs in rounds.
#pragma once

#include <cstdint>
#include <functional>
#include <stop_token>
#include <string>
#include <string_view>

#include "fuzz/case/case.h"
#include "fuzz/check/result.h"

namespace temper::fuzz {

struct SuiteOptions {
  bool quick = false;  // The short form that ctest runs: seconds instead of minutes.
  uint64_t seed = 0;
};

struct SuiteListener {
  std::function<void(std::string_view line)> on_note;
  // `test_case` is null if the failure has no case.
  std::function<void(const Result& failure, const Case* test_case)> on_failure;
};

struct CampaignSuite {
  std::string name;
  // Runs one round, and returns its number of checks. Throws `cancelled` if the stop is requested.
  std::function<uint64_t(const SuiteOptions&, const SuiteListener&, const std::stop_token&)> run;
  // The user named it, so the campaign fails unless it completes a round.
  bool is_required = false;
};

}  // namespace temper::fuzz

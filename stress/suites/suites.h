// The stress suites. Each is defined in one *_suite.cc.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "fuzz/campaign/campaign.h"
#include "stress/suites/suite_context.h"

namespace temper::stress {

void run_huge_suite(SuiteContext& context);
void run_limits_suite(SuiteContext& context);
void run_multi_gpu_suite(SuiteContext& context);
void run_extents_suite(SuiteContext& context);
void run_faults_suite(SuiteContext& context);
void run_concurrency_suite(SuiteContext& context);
void run_soak_suite(SuiteContext& context);

struct Suite {
  std::string_view name;
  void (*run)(SuiteContext& context);
};

inline constexpr Suite kSuites[] = {
    {"huge", run_huge_suite},       {"limits", run_limits_suite},
    {"cards", run_multi_gpu_suite}, {"extents", run_extents_suite},
    {"faults", run_faults_suite},   {"concurrency", run_concurrency_suite},
    {"soak", run_soak_suite},
};

// Returns the comma-separated names of kSuites and fuzz::kFuzzSuite.
std::string format_suite_names();
// Returns the element of kSuites called `name`. Throws `invalid_argument` if there is none.
const Suite& find_suite(std::string_view name);

// Sets the suites and the profiles of `campaign` by name. An empty list selects all that can use
// the rig and the target of `campaign`. `suite_command` starts a suite's subprocess. Throws
// `invalid_argument`.
void select_work(const std::vector<std::string>& suite_names,
                 const std::vector<std::string>& profile_names,
                 const std::vector<std::string>& suite_command, fuzz::Campaign& campaign);

}  // namespace temper::stress

#include "stress/suites/suites.h"

#include <algorithm>

#include "stress/suites/suite_process.h"

namespace temper::stress {
namespace {

bool is_selected(std::string_view name, const std::vector<std::string>& names) {
  return names.empty() || std::ranges::count(names, name) > 0;
}

}  // namespace

std::string format_suite_names() {
  std::string names(fuzz::kFuzzSuite);
  for (const Suite& suite : kSuites) names.append(", ").append(suite.name);
  return names;
}

const Suite& find_suite(std::string_view name) {
  const auto* suite = std::ranges::find(kSuites, name, &Suite::name);
  if (suite == std::end(kSuites)) {
    fail(ErrorCode::invalid_argument, "there is no suite '{}'; there are {}", name,
         format_suite_names());
  }
  return *suite;
}

void select_work(const std::vector<std::string>& suite_names,
                 const std::vector<std::string>& profile_names,
                 const std::vector<std::string>& suite_command, fuzz::Campaign& campaign) {
  for (const std::string& name : profile_names) fuzz::find_profile(name);
  for (const std::string& name : suite_names) {
    if (name != fuzz::kFuzzSuite) find_suite(name);
  }
  // The fixed suites call Temper's own runtime, on their own rigs.
  const bool is_restricted =
      campaign.overrides.rig || campaign.target != fuzz::kOwnTarget || !profile_names.empty();
  for (const Suite& suite : kSuites) {
    if (!is_selected(suite.name, suite_names) || (suite_names.empty() && is_restricted)) continue;
    const auto run_round = [suite_command, suite](const auto&... arguments) {
      return run_suite_in_subprocess(suite_command, suite, arguments...);
    };
    campaign.suites.push_back({std::string(suite.name), run_round, !suite_names.empty()});
  }
  if (is_selected(fuzz::kFuzzSuite, suite_names)) {
    std::ranges::copy_if(
        fuzz::get_profiles(), std::back_inserter(campaign.profiles),
        [&](const fuzz::Profile& profile) { return is_selected(profile.name, profile_names); });
    campaign.are_profiles_required = !profile_names.empty();
  } else if (is_restricted || campaign.case_limit) {
    fail(ErrorCode::invalid_argument,
         "--rig, --target, --profile and --cases apply only to the suite '{}'; add that one",
         fuzz::kFuzzSuite);
  }
}

}  // namespace temper::stress

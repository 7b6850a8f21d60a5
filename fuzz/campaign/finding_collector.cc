#include "fuzz/campaign/finding_collector.h"

#include <algorithm>

#include "fuzz/campaign/reproduction.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

using SaveMode = CampaignState::SaveMode;

// Returns whether an earlier campaign saved the bug of `finding` in `directory`.
bool contains_same_bug(const std::string& directory, const Finding& finding, Target& target,
                       const std::stop_token& stop) {
  std::optional<Finding> earlier = try_read_finding(directory);
  return earlier && earlier->has_case &&
         replay_finding(*earlier, target, stop) == ReplayOutcome::reproduced &&
         is_same_check(earlier->reduced.result, finding.reduced.result);
}

}  // namespace

// Serializes the reductions of failures of one check, so that two jobs do not report one bug twice.
class FindingCollector::CheckLock {
 public:
  CheckLock(FindingCollector& collector, const Signature& signature) : collector_(collector) {
    std::list<Signature>& checks = collector.checks_in_reduction_;
    const auto is_free = [&] {
      return std::ranges::none_of(
          checks, [&](const Signature& other) { return is_same_check(other, signature); });
    };
    std::unique_lock lock(collector.mutex_);
    if (!collector.reduction_ended_.wait(lock, collector.stop_, is_free)) {
      fail(ErrorCode::cancelled, "the campaign was interrupted");
    }
    position_ = checks.insert(checks.end(), signature);
  }
  CheckLock(const CheckLock&) = delete;
  CheckLock& operator=(const CheckLock&) = delete;

  ~CheckLock() {
    const std::scoped_lock lock(collector_.mutex_);
    collector_.checks_in_reduction_.erase(position_);
    collector_.reduction_ended_.notify_all();
  }

 private:
  FindingCollector& collector_;
  std::list<Signature>::iterator position_;
};

FindingCollector::FindingCollector(const Campaign& campaign, CampaignState& state,
                                   std::function<void(const Finding&)> on_finding,
                                   std::stop_token stop)
    : campaign_(campaign),
      state_(state),
      on_finding_(std::move(on_finding)),
      stop_(std::move(stop)) {
  // A baseline finding that has a case is matched by replay only, never by its name.
  for (const auto& [name, finding] : campaign.baseline.findings) reserved_names_.insert(name);
}

std::vector<Finding> FindingCollector::load_saved_findings() {
  const Record record = state_.take_snapshot();
  std::vector<Finding> unreduced;
  for (const auto& [name, finding_record] : record.finding_records) {
    std::optional<Finding> finding = try_read_finding(campaign_.output_directory + '/' + name);
    if (!finding || !try_reserve_name(name)) continue;
    finding->target = campaign_.target;
    finding->limits = campaign_.limits;
    finding->campaign_command = finding_record.replay_command;
    finding->is_known = record.baseline.contains(name);
    if (!finding_record.is_reduced) {
      unreduced.push_back(*std::move(finding));
    } else if (finding->has_case) {
      index_.add_finding(*std::move(finding), /*is_from_baseline=*/false);
    }
  }
  if (campaign_.baseline.path.empty()) {
    // The record's baseline cannot be replayed, so no further finding may take one of its names.
    const std::scoped_lock lock(mutex_);
    reserved_names_.insert(record.baseline.begin(), record.baseline.end());
  }
  return unreduced;
}

std::optional<Finding> FindingCollector::replay_baseline_finding(Finding finding, Target& target) {
  const TargetRecord& info = state_.get_target();
  // The first release did not store the name of an external target.
  const bool is_same_target = finding.target_name.empty() ? campaign_.target != kOwnTarget
                                                          : finding.target_name == info.name;
  if (!is_same_target) return std::nullopt;
  finding.target = campaign_.target;
  finding.target_name = info.name;
  finding.target_version = info.version;
  finding.limits = campaign_.limits;
  finding.found_after = state_.get_elapsed();
  finding.campaign_command = fmt::format("temper {} --baseline {}", format_command(campaign_),
                                         quote_for_shell(campaign_.baseline.path));

  const ReplayOutcome outcome = replay_finding(finding, target, stop_);
  if (outcome == ReplayOutcome::passed) {
    state_.set_baseline_status(finding.name, BaselineStatus::fixed);
    // A flaky bug that recurs in another case is known, not new.
    if (!is_flaky(finding)) return std::nullopt;
  }
  if (outcome == ReplayOutcome::changed) {
    state_.set_baseline_status(finding.name, BaselineStatus::changed);
    finding.name.clear();
    finding.reduced.is_complete = false;
    return finding;
  }
  set_name(finding, finding.name);
  if (outcome == ReplayOutcome::reproduced) {
    // The output directory can then serve as the next baseline.
    if (!finding.probe) record_symptoms(finding, target, stop_);
    publish_finding(finding, SaveMode::keep_existing);
  }
  index_.add_finding(std::move(finding), /*is_from_baseline=*/true);
  return std::nullopt;
}

std::string FindingCollector::collect_failure(Finding failure, Target& target, Seconds run_time) {
  failure.target_name = state_.get_target().name;
  failure.target_version = state_.get_target().version;
  if (!failure.has_case) return collect_failure_without_case(std::move(failure));

  const Occurrence occurrence(failure);
  std::optional<std::string> name = index_.find_without_reduction(occurrence, false);
  if (!name) {
    const CheckLock lock(*this, occurrence.identity.signature);
    name = index_.find_without_reduction(occurrence, state_.has_reached_limit());
    if (!name) return reduce_and_classify(std::move(failure), occurrence, target, run_time);
  }
  if (!failure.name.empty()) state_.discard_finding(failure.name);
  publish_if_unsaved(failure, *name);
  return *name;
}

std::string FindingCollector::collect_failure_without_case(Finding failure) {
  set_name(failure, compute_finding_name(failure));
  if (try_reserve_name(failure.name)) publish_finding(failure, SaveMode::keep_existing);
  return failure.name;
}

std::string FindingCollector::reduce_and_classify(Finding finding, const Occurrence& occurrence,
                                                  Target& target, Seconds run_time) {
  if (finding.name.empty() && !index_.is_probably_known(occurrence)) save_unreduced(finding);
  const std::string unreduced_name = finding.name;
  std::optional<std::string> name;
  try {
    const auto has_reached_finding = [&](const Case& candidate, const Result& result) {
      return is_same_failure(occurrence.identity.signature, result) &&
             index_.has_equal_finding(candidate, result);
    };
    reduce_finding(finding, target, run_time, has_reached_finding, stop_);
    if (stop_.stop_requested()) fail(ErrorCode::cancelled, "the reduction was interrupted");
    name = find_matching_name(finding, target);
    if (!name) {
      record_symptoms(finding, target, stop_);
      finding.extra_files =
          target.export_failure(finding.reduced.test_case, finding.reduced.result, stop_);
      assign_final_name(finding, target);
    }
  } catch (const Error&) {
    if (!unreduced_name.empty()) publish_finding(finding, SaveMode::unreduced);
    throw;
  }

  if (!name) {
    name = finding.name;
    publish_finding(finding, *name == unreduced_name ? SaveMode::replace : SaveMode::keep_existing);
    index_.add_finding(std::move(finding), /*is_from_baseline=*/false);
  }
  if (!unreduced_name.empty() && unreduced_name != *name) {
    state_.discard_finding(unreduced_name);
    const std::scoped_lock lock(mutex_);
    reserved_names_.erase(unreduced_name);
  }
  index_.record_reduction(*name, occurrence);
  return *name;
}

// Saves `finding` under a temporary name, because a flaky failure may not recur after a kill.
void FindingCollector::save_unreduced(Finding& finding) {
  for (uint64_t salt = 0; finding.name.empty(); ++salt) {
    std::string name = compute_finding_name(finding, salt);
    if (!is_directory(campaign_.output_directory + '/' + name) && try_reserve_name(name)) {
      set_name(finding, std::move(name));
    }
  }
  try {
    state_.save_finding(finding, SaveMode::unreduced);
  } catch (const Error&) {
    on_finding_(finding);
    throw;
  }
}

std::optional<std::string> FindingCollector::find_matching_name(const Finding& finding,
                                                                Target& target) {
  for (const auto& [match, known] : index_.find_matches(Identity(finding))) {
    if (match == Match::smaller && can_reduce_further(*known, target, stop_)) continue;
    if (stop_.stop_requested()) fail(ErrorCode::cancelled, "the reduction was interrupted");
    publish_if_unsaved(finding, known->name);
    return known->name;
  }
  return std::nullopt;
}

// Gives `finding` the first name that is free, or whose directory has the same bug.
void FindingCollector::assign_final_name(Finding& finding, Target& target) {
  const auto is_available = [&](const std::string& name) {
    if (name == finding.name) return true;
    const std::string directory = campaign_.output_directory + '/' + name;
    return try_reserve_name(name) &&
           (!is_directory(directory) || contains_same_bug(directory, finding, target, stop_));
  };
  uint64_t salt = 0;
  while (!is_available(compute_finding_name(finding, salt))) ++salt;
  set_name(finding, compute_finding_name(finding, salt));
}

bool FindingCollector::try_reserve_name(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  return reserved_names_.insert(name).second;
}

void FindingCollector::set_name(Finding& finding, std::string name) const {
  finding.name = std::move(name);
  finding.is_known = state_.is_in_baseline(finding.name);
  if (finding.has_case) {
    finding.path = fmt::format("{}/{}/{}", campaign_.output_directory, finding.name, kCaseFile);
  }
}

// A baseline finding whose own case was not reproduced is saved with its first `occurrence`.
void FindingCollector::publish_if_unsaved(const Finding& occurrence, const std::string& name) {
  if (state_.has_finding(name)) return;
  Finding finding = occurrence;
  set_name(finding, name);
  publish_finding(finding, SaveMode::keep_existing);
}

void FindingCollector::publish_finding(Finding& finding, SaveMode mode) {
  try {
    state_.save_finding(finding, mode);
  } catch (const Error&) {
    on_finding_(finding);
    throw;
  }
  on_finding_(finding);
}

}  // namespace temper::fuzz

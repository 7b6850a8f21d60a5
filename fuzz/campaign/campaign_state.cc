#include "fuzz/campaign/campaign_state.h"

#include <algorithm>
#include <random>

#include "fuzz/campaign/status.h"
#include "runtime/base/machine.h"

namespace temper::fuzz {
namespace {

bool has_limits(const Campaign& campaign) { return campaign.time_limit || campaign.case_limit; }

bool has_same_limits(const Campaign& campaign, const Record& stored) {
  return stored.time_limit == campaign.time_limit && stored.case_limit == campaign.case_limit;
}

// A campaign is resumed only if it has work left. Otherwise the result of an earlier run would be
// reported although nothing was run, whatever has changed in the target's environment since.
bool should_resume(const Campaign& campaign, const Record& stored) {
  if (!has_limits(campaign) || has_same_limits(campaign, stored)) {
    return stored.state != Record::State::finished;
  }
  const bool has_time_left = stored.summary.elapsed < campaign.time_limit.value_or(Seconds::max());
  const uint64_t used_case_count = std::max(
      stored.summary.case_count * stored.shard.count,
      stored.state == Record::State::finished && !stored.time_limit ? stored.case_limit.value_or(0)
                                                                    : 0);
  return has_time_left && used_case_count < campaign.case_limit.value_or(UINT64_MAX);
}

std::optional<Record> find_record_to_resume(const Campaign& campaign, Record& new_record,
                                            CampaignDirectory& directory) {
  if (!campaign.seed) {
    for (Record& stored : directory.list_unfinished_records(new_record)) {
      if (should_resume(campaign, stored) && directory.try_lock_record(stored))
        return std::move(stored);
    }
  }
  if (!directory.try_lock_record(new_record) && campaign.always_writes_record) {
    fail(ErrorCode::invalid_argument,
         "another campaign with this seed is running in '{}'; give each its own --out or --seed",
         campaign.output_directory);
  }
  std::optional<Record> stored = directory.find_record(new_record);
  if (!stored || should_resume(campaign, *stored)) return stored;
  if (!has_same_limits(campaign, *stored)) directory.archive_record(*stored);
  // With an equal start time, reports would take the two records for copies of one campaign.
  new_record.start_time = std::max(new_record.start_time, stored->start_time + 1);
  return std::nullopt;
}

Record load_or_create_record(const Campaign& campaign, const TargetInfo& target,
                             CampaignDirectory& directory) {
  Record record =
      Record::create(format_command(campaign), campaign.seed.value_or(std::random_device()()));
  record.target = make_target_record(target);
  if (std::optional<Record> stored = find_record_to_resume(campaign, record, directory)) {
    record = *std::move(stored);
    record.state = Record::State::running;
    ++record.resume_count;
  }
  record.shard = campaign.shard;
  if (has_limits(campaign)) {
    record.time_limit = campaign.time_limit;
    record.case_limit = campaign.case_limit;
  }
  if (campaign.min_checked_count > 0) record.min_checked_count = campaign.min_checked_count;
  for (const CampaignSuite& suite : campaign.suites) {
    if (suite.is_required) record.required_suites.insert(suite.name);
  }
  if (!campaign.baseline.path.empty()) {
    record.baseline = campaign.baseline.names;
    record.fixed_findings.clear();
    record.changed_findings.clear();
  }
  return record;
}

}  // namespace

CampaignState::CampaignState(const Campaign& campaign, const TargetInfo& target)
    : campaign_(campaign),
      directory_(campaign),
      record_(load_or_create_record(campaign, target, directory_)),
      previous_elapsed_(record_.summary.elapsed) {
  if (record_.resume_count > 0) directory_.create();
  count_new_findings();
}

void CampaignState::create_queues(std::vector<DeviceGroup> groups) {
  health_.resize(groups.size());
  scheduler_.emplace(campaign_, std::move(groups), record_, get_usable_memory_bytes());
}

Seconds CampaignState::get_elapsed() const {
  return previous_elapsed_ + (is_clock_running_ ? stopwatch_.get_elapsed() : Seconds{0});
}

bool CampaignState::has_reached_limit() const {
  return (is_clock_running_ && record_.time_limit && get_elapsed() >= *record_.time_limit) ||
         new_finding_count_ >= campaign_.finding_limit.value_or(UINT64_MAX);
}

std::optional<Batch> CampaignState::take_batch(size_t job_index, const std::stop_token& stop) {
  std::optional<Batch> batch;
  std::unique_lock lock(mutex_);
  if (!is_clock_running_) {
    stopwatch_ = {};
    is_clock_running_ = true;
  }
  batch_committed_.wait(lock, stop, [&] {
    if (stop.stop_requested() || has_reached_limit()) return true;
    batch = scheduler_->take_batch(job_index);
    return batch || !scheduler_->has_running_batches();
  });
  return batch;
}

void CampaignState::commit_batch(const Batch& batch, const BatchResult& result) {
  const std::scoped_lock lock(mutex_);
  scheduler_->finish_batch(batch, result.progress);
  record_.summary.merge(result.summary);
  for (const auto& [name, hit_count] : result.hit_counts) {
    record_.finding_records[name].hit_count += hit_count;
  }
  batch_committed_.notify_all();
}

bool CampaignState::has_finding(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return record_.finding_records.contains(name);
}

void CampaignState::set_baseline_status(const std::string& name, BaselineStatus status) {
  const std::scoped_lock lock(mutex_);
  (status == BaselineStatus::fixed ? record_.fixed_findings : record_.changed_findings)
      .insert(name);
}

void CampaignState::save_finding(Finding& finding, SaveMode mode) {
  const FileContents files = format_finding_files(finding);
  const std::scoped_lock directory_lock(directory_mutex_);
  {
    const std::scoped_lock lock(mutex_);
    record_.get_or_add_finding(finding).is_reduced = mode != SaveMode::unreduced;
    count_new_findings();
  }
  std::string path = std::exchange(finding.path, "");
  directory_.create();
  // The record comes first, so that a resumed campaign knows every directory that is its own.
  directory_.write_record(take_snapshot());
  if ((mode == SaveMode::keep_existing && directory_.has_finding(finding.name)) ||
      directory_.write_finding(finding.name, files)) {
    finding.path = std::move(path);
  }
}

void CampaignState::discard_finding(const std::string& name) {
  const std::scoped_lock directory_lock(directory_mutex_);
  directory_.remove_finding(name);
  {
    const std::scoped_lock lock(mutex_);
    record_.finding_records.erase(name);
    record_.summary.finding_count = record_.finding_records.size();
  }
  directory_.write_record(take_snapshot());
}

RigSpec CampaignState::get_fallback_rig(size_t group_index) const {
  const std::scoped_lock lock(mutex_);
  return scheduler_->get_fallback_rig(group_index);
}

bool CampaignState::record_gpu_health(size_t group_index, bool failed_only_here) {
  const std::scoped_lock lock(mutex_);
  health_[group_index].record_result(failed_only_here);
  return health_[group_index].is_faulty();
}

void CampaignState::quarantine_gpu(size_t group_index) {
  const std::scoped_lock lock(mutex_);
  scheduler_->quarantine_gpu(group_index);
}

Record CampaignState::take_snapshot() {
  const std::scoped_lock lock(mutex_);
  record_.set_elapsed(get_elapsed());
  return record_;
}

void CampaignState::set_state(Record::State state) {
  const std::scoped_lock lock(mutex_);
  record_.state = state;
  record_.summary.was_interrupted = state == Record::State::interrupted;
}

void CampaignState::save_record() {
  const std::scoped_lock lock(directory_mutex_);
  if (directory_.is_created()) directory_.write_record(take_snapshot());
}

Record CampaignState::write_heartbeat() {
  const std::scoped_lock lock(directory_mutex_);
  Record record = take_snapshot();
  if (campaign_.kind == CampaignKind::stress)
    directory_.write_heartbeat(format_status_json(record));
  return record;
}

void CampaignState::count_new_findings() {
  new_finding_count_ = std::ranges::count_if(record_.finding_records, [this](const auto& entry) {
    return entry.second.is_reduced && !is_in_baseline(entry.first);
  });
}

}  // namespace temper::fuzz

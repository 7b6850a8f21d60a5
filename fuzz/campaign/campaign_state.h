// The state that a campaign's jobs share: its record, in memory and on disk.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "fuzz/campaign/campaign_directory.h"
#include "fuzz/campaign/work_scheduler.h"

namespace temper::fuzz {

struct BatchResult {
  BatchProgress progress;
  Summary summary;
  std::map<std::string, uint64_t> hit_counts;  // By finding name.
};

// A batch's counts are added to the record in the step that marks the batch done, and the record
// file is replaced atomically. So after a kill, the stored record counts exactly the work that it
// marks done, and the rest is run again. Thread-safe.
class CampaignState {
 public:
  enum class SaveMode : uint8_t {
    unreduced,      // A resumed campaign reduces it.
    replace,        // Its directory has this campaign's unreduced form of it.
    keep_existing,  // If its directory exists, that is left as it is.
  };

  // Opens the output directory, and loads the campaign to resume, if any. `campaign` must outlive
  // it.
  CampaignState(const Campaign& campaign, const TargetInfo& target);

  const TargetRecord& get_target() const { return record_.target; }

  // Creates the work queues for `groups`. Call it before any function that concerns jobs or groups.
  void create_queues(std::vector<DeviceGroup> groups);
  size_t get_job_count() const { return scheduler_->get_job_count(); }
  const DeviceGroup& get_group(size_t index) const { return scheduler_->get_groups()[index]; }

  // The clock starts at the first take_batch(), so that neither the replay of a baseline nor the
  // start of a target uses up the time limit. Includes the time before earlier resumes.
  Seconds get_elapsed() const;
  // Returns whether the limit on time or on new findings has been reached.
  bool has_reached_limit() const;

  // Waits for a batch that `job_index` may run. Returns nullopt at a limit, on a request on `stop`,
  // and once no running batch can leave work for it.
  std::optional<Batch> take_batch(size_t job_index, const std::stop_token& stop);
  void commit_batch(const Batch& batch, const BatchResult& result);

  bool has_finding(const std::string& name) const;
  bool is_in_baseline(const std::string& name) const { return record_.baseline.contains(name); }
  // Records that the case of the baseline finding `name` is `fixed` or `changed`.
  void set_baseline_status(const std::string& name, BaselineStatus status);
  // Adds `finding` to the record, and writes both. Clears `finding.path` if its directory would
  // exceed the quota, or before throwing if it cannot be written.
  void save_finding(Finding& finding, SaveMode mode);
  // Removes a finding that was saved as `unreduced`, and has turned out to have another name.
  void discard_finding(const std::string& name);

  RigSpec get_fallback_rig(size_t group_index) const;
  // Records one result on the GPU of `group_index`, and returns whether that GPU is now faulty.
  bool record_gpu_health(size_t group_index, bool failed_only_here);
  void quarantine_gpu(size_t group_index);

  Record take_snapshot();
  void set_state(Record::State state);
  // Does nothing while the output directory is yet to be created at the first finding.
  void save_record();
  // Returns the snapshot. Only a `stress` campaign has the file.
  Record write_heartbeat();

 private:
  void count_new_findings();

  const Campaign& campaign_;

  std::mutex directory_mutex_;  // Lock order: before mutex_.
  CampaignDirectory directory_;

  mutable std::mutex mutex_;
  Record record_;  // Its target, baseline and limits are constant.
  std::optional<WorkScheduler> scheduler_;
  std::vector<GpuHealth> health_;  // By device group.
  std::condition_variable_any batch_committed_;
  std::atomic<uint64_t> new_finding_count_ = 0;  // Of the reduced ones.

  Seconds previous_elapsed_;
  Stopwatch stopwatch_;
  std::atomic<bool> is_clock_running_ = false;
};

}  // namespace temper::fuzz

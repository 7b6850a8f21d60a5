// Distributes a campaign's work among its jobs, and tracks which work is done.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "fuzz/campaign/campaign.h"
#include "fuzz/campaign/device_groups.h"
#include "fuzz/campaign/record.h"

namespace temper::fuzz {

// A batch of cases of one profile on one device group, or one round of a suite.
struct Batch {
  size_t source_index = 0;
  // The indices of the cases or the round, independent of sharding.
  std::vector<uint64_t> item_indices;

  const CampaignSuite* suite = nullptr;  // Null for a batch of cases.
  SuiteOptions suite_options;

  size_t group_index = 0;
  CaseSequence cases;
};

// The progress of a batch. The first `done_count` items are done; the rest are scheduled again.
struct BatchProgress {
  size_t done_count = 0;
  uint64_t check_count = 0;
  uint64_t failure_count = 0;
  Seconds time{0};
};

// Each suite, and each profile on each device group, is a queue of indexed work items, and all
// queues get equal time. A real GPU has dedicated jobs, so that it is never idle and few processes
// allocate its memory.
//
// The record's queues are always consistent: an item that was taken and is not finished is listed
// as unfinished. Not thread-safe.
class WorkScheduler {
 public:
  // `campaign` and `record` must outlive it. `memory_bytes` is the machine's usable memory.
  WorkScheduler(const Campaign& campaign, std::vector<DeviceGroup> groups, Record& record,
                uint64_t memory_bytes);

  size_t get_job_count() const { return assigned_groups_.size(); }
  const std::vector<DeviceGroup>& get_groups() const { return groups_; }

  // Returns the next batch for `job_index`, or nullopt if other jobs have taken all remaining work.
  std::optional<Batch> take_batch(size_t job_index);
  void finish_batch(const Batch& batch, const BatchProgress& progress);
  bool has_running_batches() const;

  // Stops scheduling work on the GPU of `group_index`, alone or in a group with others.
  void quarantine_gpu(size_t group_index);
  // Returns the rig on which to retry a case that failed on the GPU of `group_index`: another GPU,
  // or else the CPU.
  RigSpec get_fallback_rig(size_t group_index) const;

 private:
  struct Source {
    WorkQueue* queue = nullptr;
    const CampaignSuite* suite = nullptr;
    const Profile* profile = nullptr;
    size_t group_index = 0;
    uint64_t seed = 0;
    // This shard runs the indices below `limit` that are `first_index` plus a multiple of the shard
    // count.
    uint64_t first_index = 0;
    uint64_t limit = UINT64_MAX;
    std::deque<uint64_t> pending;  // Unfinished, and not taken by any job.
    size_t running_count = 0;
  };

  void add_sources();
  void assign_jobs();
  void update_closed_groups();
  uint64_t get_item_index(const Source& source, uint64_t position) const;
  bool has_work(const Source& source) const;
  size_t choose_batch_size(const Source& source) const;
  // Lower values run first. Returns nullopt if `job_index` may not take work from `source` now.
  std::optional<std::pair<int, Seconds>> get_priority(const Source& source, size_t job_index) const;

  const Campaign& campaign_;
  std::vector<DeviceGroup> groups_;
  Record& record_;
  size_t max_running_suites_;
  std::vector<bool> is_closed_;                         // By device group.
  std::vector<std::optional<size_t>> assigned_groups_;  // For each job, its group of real GPUs.
  std::vector<Source> sources_;
  size_t running_suite_count_ = 0;
};

}  // namespace temper::fuzz

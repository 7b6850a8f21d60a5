#include "fuzz/campaign/work_scheduler.h"

#include <algorithm>

#include "runtime/base/random.h"

namespace temper::fuzz {
namespace {

constexpr size_t kBatchCaseCount = 32;
constexpr size_t kMaxJobsPerGroup = 4;
constexpr uint64_t kMemoryPerSuite = 8 * kGiB;
// A round cannot be split, so a campaign of a few seconds should start with cases.
constexpr Seconds kSuiteTimePenalty{0.25};

// The number of cases if there is neither a time limit nor a case limit.
uint64_t get_default_case_count(bool is_quick) { return is_quick ? 500 : 50'000; }

}  // namespace

WorkScheduler::WorkScheduler(const Campaign& campaign, std::vector<DeviceGroup> groups,
                             Record& record, uint64_t memory_bytes)
    : campaign_(campaign),
      groups_(std::move(groups)),
      record_(record),
      max_running_suites_(std::max<size_t>(1, memory_bytes / kMemoryPerSuite)) {
  update_closed_groups();
  add_sources();
  assign_jobs();
}

void WorkScheduler::add_sources() {
  const auto add_source = [&](const std::string& name, Source source) {
    source.queue = &record_.queues[name];
    source.pending = {source.queue->unfinished.begin(), source.queue->unfinished.end()};
    source.first_index %= campaign_.shard.count;
    sources_.push_back(std::move(source));
  };
  const uint64_t seed = record_.summary.seed;
  const uint64_t queue_count = groups_.size() * campaign_.profiles.size();
  std::optional<uint64_t> case_limit = record_.case_limit;
  if (!case_limit && !record_.time_limit) case_limit = get_default_case_count(campaign_.quick);
  for (const Profile& profile : campaign_.profiles) {
    for (size_t group_index = 0; group_index < groups_.size(); ++group_index) {
      const std::string name = fmt::format("{} on {}", profile.name, groups_[group_index].name);
      Source source{
          .profile = &profile,
          .group_index = group_index,
          .seed = campaign_.kind == CampaignKind::fuzz ? seed : Random(seed, name).next() >> 32,
          .first_index = campaign_.shard.index};
      if (case_limit)
        source.limit =
            *case_limit / queue_count + (sources_.size() < *case_limit % queue_count ? 1 : 0);
      add_source(name, std::move(source));
    }
  }
  // The first rounds of the suites go to different shards.
  uint64_t first_index = campaign_.shard.index;
  for (const CampaignSuite& suite : campaign_.suites) {
    add_source(std::string(kSuiteQueuePrefix) + suite.name, {.suite = &suite,
                                                             .seed = seed,
                                                             .first_index = first_index++,
                                                             .limit = case_limit ? 1 : UINT64_MAX});
  }
}

void WorkScheduler::assign_jobs() {
  std::vector<size_t> real_groups;
  for (size_t group_index = 0; group_index < groups_.size(); ++group_index) {
    if (groups_[group_index].is_real()) real_groups.push_back(group_index);
  }
  const bool has_other_work = real_groups.size() < groups_.size() || !campaign_.suites.empty();
  assigned_groups_.resize(
      std::max<size_t>(campaign_.job_count, real_groups.size() + (has_other_work ? 1 : 0)));
  const size_t gpu_job_budget =
      has_other_work ? assigned_groups_.size() / 2 : assigned_groups_.size();
  const size_t gpu_job_count =
      std::clamp(gpu_job_budget, real_groups.size(), kMaxJobsPerGroup * real_groups.size());
  for (size_t job_index = 0; job_index < gpu_job_count; ++job_index)
    assigned_groups_[job_index] = real_groups[job_index % real_groups.size()];
}

void WorkScheduler::update_closed_groups() {
  is_closed_.clear();
  for (const DeviceGroup& group : groups_) {
    is_closed_.push_back(group.rig != RigSpec{} &&
                         get_active_rig(group, record_.quarantined_gpus) == RigSpec{});
  }
}

uint64_t WorkScheduler::get_item_index(const Source& source, uint64_t position) const {
  return source.first_index + position * campaign_.shard.count;
}

bool WorkScheduler::has_work(const Source& source) const {
  const uint64_t position =
      source.pending.empty() ? source.queue->next_index : source.pending.front();
  return get_item_index(source, position) < source.limit;
}

std::optional<std::pair<int, Seconds>> WorkScheduler::get_priority(const Source& source,
                                                                   size_t job_index) const {
  enum : int { assigned_gpu, normal, fallback };
  if (!has_work(source)) return std::nullopt;
  const Seconds time = source.queue->time;
  if (source.suite != nullptr) {
    if (running_suite_count_ >= max_running_suites_) return std::nullopt;
    const bool has_enough_suites = source.running_count > 0 ||
                                   running_suite_count_ >= std::max<size_t>(1, get_job_count() / 4);
    return {{has_enough_suites ? fallback : normal,
             time + kSuiteTimePenalty * (1 + source.running_count)}};
  }
  if (is_closed_[source.group_index]) return std::nullopt;
  if (!groups_[source.group_index].is_real()) return {{normal, time}};
  if (assigned_groups_[job_index] != source.group_index) return std::nullopt;
  return {{assigned_gpu, time}};
}

// Batches shrink toward the end of a queue, so that a few slow cases are spread over all jobs.
size_t WorkScheduler::choose_batch_size(const Source& source) const {
  if (source.suite != nullptr) return 1;
  const uint64_t share = source.limit / campaign_.shard.count;
  const uint64_t remaining_count = share - std::min(share, source.queue->next_index);
  return std::clamp<uint64_t>(remaining_count / (2 * get_job_count()), 1, kBatchCaseCount);
}

std::optional<Batch> WorkScheduler::take_batch(size_t job_index) {
  std::optional<std::pair<int, Seconds>> best;
  Batch batch;
  for (size_t index = 0; index < sources_.size(); ++index) {
    const auto priority = get_priority(sources_[index], job_index);
    if (!priority || (best && *best <= *priority)) continue;
    best = priority;
    batch.source_index = index;
  }
  if (!best) return std::nullopt;

  Source& source = sources_[batch.source_index];
  WorkQueue& queue = *source.queue;
  const size_t size = choose_batch_size(source);
  while (batch.item_indices.size() < size && has_work(source)) {
    if (source.pending.empty()) {
      queue.unfinished.insert(queue.next_index);
      source.pending.push_back(queue.next_index++);
    }
    batch.item_indices.push_back(get_item_index(source, source.pending.front()));
    source.pending.pop_front();
  }
  ++source.running_count;

  batch.suite = source.suite;
  if (source.suite != nullptr) {
    ++running_suite_count_;
    // The first round is quick, so that even a short campaign completes each suite once.
    const bool is_first_of_many = source.limit > 1 && batch.item_indices[0] == source.first_index;
    batch.suite_options = {campaign_.quick || is_first_of_many,
                           source.seed + batch.item_indices[0]};
  } else {
    batch.group_index = source.group_index;
    batch.cases = {{.profile = *source.profile}, campaign_.overrides, source.seed};
    batch.cases.overrides.rig =
        get_active_rig(groups_[source.group_index], record_.quarantined_gpus);
  }
  return batch;
}

void WorkScheduler::finish_batch(const Batch& batch, const BatchProgress& progress) {
  Source& source = sources_[batch.source_index];
  WorkQueue& queue = *source.queue;
  for (size_t index = batch.item_indices.size(); index-- > 0;) {
    const uint64_t position = batch.item_indices[index] / campaign_.shard.count;
    if (index < progress.done_count) {
      queue.unfinished.erase(position);
    } else {
      source.pending.push_front(position);
    }
  }
  queue.check_count += progress.check_count;
  queue.failure_count += progress.failure_count;
  queue.time += progress.time;
  --source.running_count;
  if (source.suite != nullptr) --running_suite_count_;
}

bool WorkScheduler::has_running_batches() const {
  return std::ranges::any_of(sources_,
                             [](const Source& source) { return source.running_count > 0; });
}

void WorkScheduler::quarantine_gpu(size_t group_index) {
  record_.quarantined_gpus.insert(groups_[group_index].name);
  update_closed_groups();
}

RigSpec WorkScheduler::get_fallback_rig(size_t group_index) const {
  for (size_t step = 1; step < groups_.size(); ++step) {
    const size_t other = (group_index + step) % groups_.size();
    if (groups_[other].is_single_gpu() && !is_closed_[other]) return *groups_[other].rig;
  }
  return {};
}

}  // namespace temper::fuzz

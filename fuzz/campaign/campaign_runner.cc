#include "fuzz/campaign/campaign_runner.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "fuzz/campaign/campaign_state.h"
#include "fuzz/campaign/canary.h"
#include "fuzz/campaign/finding_collector.h"

namespace temper::fuzz {
namespace {

constexpr Seconds kPollInterval{0.05};
constexpr Seconds kHeartbeatInterval{1};
// A slower batch is ended early, so that little work is repeated after a kill.
constexpr Seconds kMaxBatchTime{0.25};

// One second at first, growing to ten in a long campaign.
Seconds get_save_interval(Seconds elapsed) {
  return std::clamp(elapsed / 100, kHeartbeatInterval, 10 * kHeartbeatInterval);
}

Finding make_finding_without_case(const Result& failure, Seconds found_after, std::string command) {
  return {.reduced = Reduction{.result = failure},
          .found_after = found_after,
          .campaign_command = std::move(command),
          .has_case = false};
}

// Removes from `campaign` the profiles that `target` cannot run.
void select_supported_profiles(Target& target, Campaign& campaign) {
  std::string reasons;
  std::erase_if(campaign.profiles, [&](const Profile& profile) {
    GeneratorOptions generator{.profile = profile};
    target.restrict_generator(generator);
    const std::optional<std::string> reason = explain_unsupported_profile(generator);
    if (reason) reasons += (reasons.empty() ? "" : "; ") + *reason;
    return reason.has_value();
  });
  if (!reasons.empty() && (campaign.are_profiles_required || campaign.profiles.empty())) {
    fail(ErrorCode::unsupported, "{}", reasons);
  }
}

template <class Function>
void run_ignoring_cancellation(const Function& function) {
  try {
    function();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::cancelled) throw;
  }
}

class CampaignRunner {
 public:
  // `target` belongs to the calling thread.
  CampaignRunner(const Campaign& campaign, const CampaignObserver& observer,
                 std::unique_ptr<Target> target)
      : campaign_(campaign),
        observer_(observer),
        setup_target_(std::move(target)),
        state_(campaign, setup_target_->get_info()),
        collector_(
            campaign, state_,
            [this](const Finding& finding) { notify_observer(observer_.on_finding, finding); },
            stop_.get_token()) {}

  Record run(const std::stop_token& stop) && {
    const std::stop_callback forward(stop, [this] { stop_.request_stop(); });
    run_and_capture_error([this] { run_stages(); });
    state_.set_state(stop_.stop_requested() ? Record::State::interrupted : Record::State::finished);
    if (is_started_) run_and_capture_error([this] { state_.save_record(); });
    run_and_capture_error([this] { state_.write_heartbeat(); });
    if (error_) std::rethrow_exception(error_);
    return state_.take_snapshot();
  }

 private:
  using Job = std::function<void(Target& target, size_t job_index)>;

  void run_stages() {
    const Record record = state_.write_heartbeat();
    if (campaign_.kind == CampaignKind::stress) {
      run_canary(campaign_, *setup_target_, stop_.get_token());
    }
    std::vector<DeviceGroup> groups =
        find_device_groups(campaign_, *setup_target_, record.quarantined_gpus, stop_.get_token());
    setup_target_.reset();
    std::vector<std::string> group_names(groups.size());
    std::ranges::transform(groups, group_names.begin(), &DeviceGroup::name);
    state_.create_queues(std::move(groups));
    state_.save_record();
    is_started_ = true;
    notify_observer(observer_.on_start, record, state_.get_job_count(), group_names);

    revisit_earlier_findings();
    run_jobs(state_.get_job_count(),
             [this](Target& target, size_t job_index) { run_batches(target, job_index); });
  }

  // Failures can be classified only once every baseline finding has been replayed.
  void revisit_earlier_findings() {
    std::vector<Finding> failures = collector_.load_saved_findings();
    std::vector<const Finding*> known;
    known.reserve(campaign_.baseline.findings.size());
    for (const auto& [name, finding] : campaign_.baseline.findings) known.push_back(&finding);
    for_each_in_parallel(known.size(), [&](Target& target, size_t index) {
      std::optional<Finding> failure = collector_.replay_baseline_finding(*known[index], target);
      const std::scoped_lock lock(mutex_);
      if (failure) failures.push_back(*std::move(failure));
    });
    for_each_in_parallel(failures.size(), [&](Target& target, size_t index) {
      collector_.collect_failure(std::move(failures[index]), target);
    });
  }

  void for_each_in_parallel(size_t item_count, const std::function<void(Target&, size_t)>& visit) {
    std::atomic<size_t> next_index = 0;
    run_jobs(std::min<size_t>(item_count, campaign_.job_count), [&](Target& target, size_t) {
      for (size_t index = next_index++; index < item_count; index = next_index++) {
        visit(target, index);
      }
    });
  }

  // Runs `job` on `job_count` threads, each with its own target, and saves the record meanwhile.
  void run_jobs(size_t job_count, const Job& job) {
    if (stop_.stop_requested()) return;
    size_t running_count = job_count;
    std::condition_variable job_ended;
    std::vector<std::jthread> threads(job_count);
    for (size_t job_index = 0; job_index < job_count; ++job_index) {
      threads[job_index] = std::jthread([&, job_index] {
        run_and_capture_error([&] { job(*campaign_.open_target(), job_index); });
        const std::scoped_lock lock(mutex_);
        --running_count;
        job_ended.notify_one();
      });
    }
    const auto wait_for_jobs = [&] {
      std::unique_lock lock(mutex_);
      return job_ended.wait_for(lock, kPollInterval, [&] { return running_count == 0; });
    };
    while (!wait_for_jobs()) run_and_capture_error([this] { run_periodic_tasks(); });
  }

  void run_periodic_tasks() {
    // At a limit, cases and reductions may finish because they are short; suite rounds may not.
    if (should_stop()) stop_suites_.request_stop();
    if (since_save_.get_elapsed() >= get_save_interval(state_.get_elapsed())) {
      since_save_ = {};
      state_.save_record();
    }
    if (since_heartbeat_.get_elapsed() >= kHeartbeatInterval) {
      since_heartbeat_ = {};
      notify_observer(observer_.on_progress, state_.write_heartbeat());
    }
  }

  // Calls `function`. The first error is stored and stops all other work.
  template <class Function>
  void run_and_capture_error(const Function& function) {
    try {
      run_ignoring_cancellation(function);
    } catch (...) {
      {
        const std::scoped_lock lock(mutex_);
        if (!error_) error_ = std::current_exception();
      }
      stop_.request_stop();
    }
  }

  template <class Callback, class... Values>
  void notify_observer(const Callback& callback, const Values&... values) {
    const std::scoped_lock lock(mutex_);
    if (callback) callback(values...);
  }

  bool should_stop() const { return stop_.stop_requested() || state_.has_reached_limit(); }

  void run_batches(Target& target, size_t job_index) {
    while (std::optional<Batch> batch = state_.take_batch(job_index, stop_.get_token())) {
      const Stopwatch stopwatch;
      BatchResult result;
      run_ignoring_cancellation([&] {
        batch->suite != nullptr ? run_round(target, *batch, result)
                                : run_cases(target, *batch, result);
      });
      result.progress.time = stopwatch.get_elapsed();
      state_.commit_batch(*batch, result);
    }
  }

  // If this throws, `batch_result` counts only completed cases.
  void run_cases(Target& target, Batch& batch, BatchResult& batch_result) {
    const Stopwatch batch_stopwatch;
    target.restrict_generator(batch.cases.generator);
    const bool is_single_gpu = state_.get_group(batch.group_index).is_single_gpu();
    for (const uint64_t case_index : batch.item_indices) {
      Case test_case = batch.cases.generate_case_at(case_index);
      const Stopwatch stopwatch;
      // In a `stress` campaign, a GPU that disappears is quarantined instead of being an error.
      const Result result =
          campaign_.kind == CampaignKind::stress
              ? target.run(test_case, stop_.get_token())
              : run_with_overrides(target, test_case, campaign_.overrides, stop_.get_token());
      std::optional<std::string> finding_name;
      if (result.is_finding()) {
        test_case.about = fmt::format("Case {} of profile {}, seed {}", case_index,
                                      batch.cases.generator.profile.name, batch.cases.seed);
        Finding failure =
            make_unreduced_finding(campaign_, test_case, result, state_.get_elapsed());
        failure.campaign_command = batch.cases.format_command(campaign_.target, case_index);
        finding_name =
            collector_.collect_failure(std::move(failure), target, stopwatch.get_elapsed());
      }
      const bool is_quarantined =
          is_single_gpu && check_gpu_health(target, batch, test_case, result);

      batch_result.summary.elapsed = state_.get_elapsed();
      batch_result.summary.record_result(test_case, result);
      ++batch_result.progress.done_count;
      if (finding_name) {
        ++batch_result.progress.failure_count;
        ++batch_result.hit_counts[*finding_name];
      }
      if (is_quarantined || should_stop() || batch_stopwatch.get_elapsed() > kMaxBatchTime) return;
    }
  }

  // Retries a failed case on another device. Returns whether the batch's GPU was quarantined.
  bool check_gpu_health(Target& target, const Batch& batch, Case test_case, const Result& result) {
    const auto has_failed = [](const Result& attempt) {
      return attempt.is_finding() || attempt.skip_reason == SkipReason::devices_absent;
    };
    bool failed_only_here = has_failed(result);
    if (failed_only_here) {
      Overrides{.rig = state_.get_fallback_rig(batch.group_index)}.apply_to(test_case);
      failed_only_here = !has_failed(target.run(test_case, stop_.get_token()));
    }
    if (!state_.record_gpu_health(batch.group_index, failed_only_here)) return false;

    // Quarantine is reported as a finding, because cases on a missing GPU are skipped, not failed.
    const std::string& gpu_name = state_.get_group(batch.group_index).name;
    Result failure;
    failure.set_failure(
        Check::quarantine,
        fmt::format(
            "{} was quarantined: {} of its last {} cases failed on it and passed on another "
            "device. The last: {}",
            gpu_name, GpuHealth::kFailureThreshold, GpuHealth::kWindowSize, result.message));
    failure.frames = {gpu_name};
    failure.device = gpu_name;
    const std::string command =
        "temper fuzz" + format_flags(campaign_.target, batch.cases.overrides);
    collector_.collect_failure(make_finding_without_case(failure, state_.get_elapsed(), command),
                               target);
    state_.quarantine_gpu(batch.group_index);
    return true;
  }

  void run_round(Target& target, const Batch& batch, BatchResult& batch_result) {
    const Stopwatch stopwatch;
    SuiteRound round{batch.suite->name, batch.suite_options};
    const std::string command =
        fmt::format("temper stress {} --seed {}{}", round.suite, round.options.seed,
                    round.options.quick ? " --quick" : "");
    std::map<std::string, uint64_t> hit_counts;
    const auto on_failure = [&](const Result& failure, const Case* test_case) {
      Finding finding = make_finding_without_case(failure, state_.get_elapsed(), command);
      if (test_case != nullptr) {
        finding = make_unreduced_finding(campaign_, *test_case, failure, state_.get_elapsed());
        finding.campaign_command = command;
      }
      ++hit_counts[collector_.collect_failure(std::move(finding), target)];
      round.failures.push_back(failure.message);
    };
    const auto on_note = [&](std::string_view note) { round.notes.emplace_back(note); };
    round.check_count =
        batch.suite->run(round.options, {on_note, on_failure}, stop_suites_.get_token());
    round.time = stopwatch.get_elapsed();
    batch_result = {.progress = {1, round.check_count, round.failures.size()},
                    .hit_counts = std::move(hit_counts)};
    notify_observer(observer_.on_round, round);
  }

  const Campaign& campaign_;
  const CampaignObserver& observer_;
  std::stop_source stop_;
  std::stop_source stop_suites_;
  std::unique_ptr<Target> setup_target_;
  CampaignState state_;
  FindingCollector collector_;
  bool is_started_ = false;
  Stopwatch since_save_;
  Stopwatch since_heartbeat_;

  std::mutex mutex_;  // Also serializes the observer's callbacks.
  std::exception_ptr error_;
};

}  // namespace

Record run_campaign(Campaign campaign, const CampaignObserver& observer,
                    const std::stop_token& stop) {
  std::unique_ptr<Target> target = campaign.open_target();
  select_supported_profiles(*target, campaign);
  return CampaignRunner(campaign, observer, std::move(target)).run(stop);
}

}  // namespace temper::fuzz

#include "fuzz/campaign/campaign_runner.h"

#include <gmock/gmock.h>

#include <atomic>
#include <filesystem>
#include <thread>

#include "fuzz/campaign/archive.h"
#include "fuzz/campaign/file_tree.h"
#include "fuzz/campaign/status.h"
#include "runtime/base/error_testing.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;
using testing::UnorderedElementsAre;

using Rule = std::function<Result(const Case&)>;

Result make_result(Verdict verdict, const std::string& frame = "") {
  Result result;
  result.verdict = verdict;
  result.frames = {frame};
  return result;
}

Result make_absent_gpu_result() {
  Result result;
  result.set_inconclusive(SkipReason::devices_absent, "no such GPU");
  return result;
}

Result pass_every_case(const Case& /*test_case*/) { return make_result(Verdict::pass); }

// Returns a rule that fails one case in `period`, unaffected by reduction.
Rule make_periodic_failure_rule(uint64_t period, const std::string& frame) {
  return [=](const Case& test_case) {
    return test_case.graphs[0].seed % period == 1 ? make_result(Verdict::leak, frame)
                                                  : pass_every_case(test_case);
  };
}

bool has_gpu(const Case& test_case, std::string_view device) {
  return std::ranges::count(test_case.rig.gpu_groups, device, &GpuGroup::device) > 0;
}

// Executes nothing: it fails the canary's case, and takes other results from the rule.
class ScriptedTarget : public Target {
 public:
  explicit ScriptedTarget(Rule rule) : rule_(std::move(rule)) {}

  Result run(const Case& test_case, const std::stop_token& stop) override {
    if (stop.stop_requested()) fail(ErrorCode::cancelled, "stopped");
    Result result = test_case.about.starts_with("A canary") ? make_result(Verdict::wrong_error)
                                                            : rule_(test_case);
    result.outcome = Outcome{};
    result.node_count = test_case.get_node_count();
    return result;
  }

  Seconds get_reduction_budget() const override { return Seconds{5}; }

 private:
  Rule rule_;
};

Campaign make_campaign(const Rule& rule, const std::string& directory,
                       const char* rig = "sim:6.1,8.6") {
  Campaign campaign{.open_target = [rule] { return std::make_unique<ScriptedTarget>(rule); },
                    .kind = CampaignKind::stress,
                    .profiles = {find_profile("dots")},
                    .seed = 1,
                    .job_count = 2,
                    .output_directory = directory,
                    .case_limit = 300};
  if (rig != nullptr) campaign.overrides.rig = parse_rig(rig);
  return campaign;
}

// Returns the totals, which must not depend on how the work was divided.
std::string format_totals(const std::string& directory) {
  const Archive archive = read_archive({&directory, 1});
  Summary total;
  for (const Record& record : archive.records) total.merge(record.summary);
  std::string text = format_counts(total).get_text();
  for (const auto& [name, finding] : archive.findings)
    text += fmt::format(" {} {}", name, finding.hit_count);
  return text;
}

std::vector<std::string> list_queue_names(const Record& record) {
  std::vector<std::string> names;
  names.reserve(record.queues.size());
  for (const auto& [name, queue] : record.queues) names.push_back(name);
  return names;
}

class CampaignRunnerTest : public testing::Test {
 protected:
  TemporaryDirectory output_directory;
  Rule buggy = make_periodic_failure_rule(20, "bug");
};

TEST_F(CampaignRunnerTest, ResumesToSameTotalsAfterAnyStop) {
  const Record uninterrupted =
      run_campaign(make_campaign(buggy, output_directory / "uninterrupted"));
  EXPECT_EQ(uninterrupted.summary.case_count, 300);
  EXPECT_GT(uninterrupted.summary.failed_count, 3);

  Record record;
  for (int run_count = 20; record.state != Record::State::finished; run_count += 13) {
    std::stop_source stop;
    std::atomic<int> remaining_count = run_count;
    const auto stopping = [&](const Case& test_case) {
      if (--remaining_count == 0) stop.request_stop();
      return buggy(test_case);
    };
    record =
        run_campaign(make_campaign(stopping, output_directory / "resumed"), {}, stop.get_token());
  }
  EXPECT_GT(record.resume_count, 2);
  EXPECT_EQ(format_totals(output_directory / "resumed"),
            format_totals(output_directory / "uninterrupted"));
}

// A copy of the directory, taken during a case, is the state that SIGKILL would leave.
TEST_F(CampaignRunnerTest, ResumesFromAnySnapshotOfTheDirectory) {
  int run_count = 0;
  std::vector<std::string> copies;
  const auto copying = [&](const Case& test_case) {
    if (++run_count % 60 == 0 && copies.size() < 5) {
      copies.push_back(output_directory / std::to_string(run_count));
      std::error_code ignored_error;
      std::filesystem::copy(output_directory / "uninterrupted", copies.back(),
                            std::filesystem::copy_options::recursive, ignored_error);
    }
    return buggy(test_case);
  };
  Campaign campaign = make_campaign(copying, output_directory / "uninterrupted");
  campaign.job_count = 1;
  run_campaign(campaign);
  ASSERT_EQ(copies.size(), 5);
  for (const std::string& copy : copies) {
    run_campaign(make_campaign(buggy, copy));
    EXPECT_EQ(format_totals(copy), format_totals(output_directory / "uninterrupted"));
  }
}

TEST_F(CampaignRunnerTest, ZeroBasedAndOneBasedShardsSumToUnshardedTotals) {
  run_campaign(make_campaign(buggy, output_directory / "uninterrupted"));
  for (const uint64_t first : {0, 1}) {
    for (uint64_t index = first; index < first + 3; ++index) {
      Campaign campaign =
          make_campaign(buggy, output_directory / fmt::format("{}/{}", first, index));
      campaign.shard = {index, 3};
      EXPECT_NEAR(static_cast<double>(run_campaign(campaign).summary.case_count), 100, 3);
    }
    EXPECT_EQ(format_totals(output_directory / std::to_string(first)),
              format_totals(output_directory / "uninterrupted"));
  }
}

TEST_F(CampaignRunnerTest, FinishedCampaignIsExtendedOnlyWithItsSeed) {
  Campaign campaign = make_campaign(pass_every_case, output_directory.get_path());
  run_campaign(campaign);
  campaign.case_limit = 330;
  EXPECT_EQ(run_campaign(campaign).resume_count, 1);
  campaign.seed.reset();
  EXPECT_EQ(run_campaign(campaign).resume_count, 0);
  EXPECT_THAT(format_totals(output_directory.get_path()), HasSubstr(R"("cases":660,)"));
}

TEST_F(CampaignRunnerTest, QuarantinesGpuThatFailsRepeatedly) {
  std::atomic<int> faulty_gpu_run_count = 0;
  const auto faulty_gpu_rule = [&](const Case& test_case) {
    if (!has_gpu(test_case, "7.5")) return pass_every_case(test_case);
    ++faulty_gpu_run_count;
    return make_result(Verdict::mismatch);
  };
  Campaign campaign =
      make_campaign(faulty_gpu_rule, output_directory.get_path(), "sim:6.1,7.5,8.6");
  const Record record = run_campaign(campaign);
  EXPECT_THAT(record.quarantined_gpus, ElementsAre("sim:7.5"));
  EXPECT_EQ(record.queues.at("dots on sim:6.1").get_done_count(), 75);
  EXPECT_LT(record.queues.at("dots on sim:7.5").get_done_count(), 20);
  EXPECT_THAT(record.finding_records,
              Contains(Pair(testing::_, testing::Field(&FindingRecord::message,
                                                       HasSubstr("sim:7.5 was quarantined")))));

  faulty_gpu_run_count = 0;
  campaign.case_limit = 400;
  EXPECT_EQ(run_campaign(campaign).queues.at("dots on all GPUs").get_done_count(), 100);
  EXPECT_EQ(faulty_gpu_run_count, 0);
}

TEST_F(CampaignRunnerTest, CommonOrRareFailuresQuarantineNoGpu) {
  const auto everywhere = [](const Case&) { return make_result(Verdict::mismatch); };
  EXPECT_THAT(run_campaign(make_campaign(everywhere, output_directory / "all")).quarantined_gpus,
              IsEmpty());
  const auto rare = [&](const Case& test_case) {
    return has_gpu(test_case, "6.1") ? buggy(test_case) : pass_every_case(test_case);
  };
  const Record record = run_campaign(make_campaign(rare, output_directory / "rare"));
  EXPECT_EQ(record.finding_records.size(), 1);
  EXPECT_THAT(record.quarantined_gpus, IsEmpty());
}

TEST_F(CampaignRunnerTest, FindsRealGpusAndReportsOneThatDisappears) {
  std::atomic<int> second_gpu_run_count = 0;
  const auto machine = [&](const Case& test_case) {
    const bool is_present = test_case.rig.kind != RigKind::cuda ||
                            test_case.rig.gpu_groups.empty() || has_gpu(test_case, "1") ||
                            (has_gpu(test_case, "2") && ++second_gpu_run_count < 5);
    return is_present ? pass_every_case(test_case) : make_absent_gpu_result();
  };
  const Record record = run_campaign(make_campaign(machine, output_directory.get_path(), nullptr));
  EXPECT_THAT(list_queue_names(record),
              UnorderedElementsAre("dots on generated rigs", "dots on cuda:1", "dots on cuda:2",
                                   "dots on all GPUs"));
  EXPECT_THAT(record.quarantined_gpus, ElementsAre("cuda:2"));
  EXPECT_EQ(count_findings(BaselineStatus::is_new, classify_findings(record)), 1);
  EXPECT_THAT([&] { run_campaign(make_campaign(machine, output_directory.get_path(), "cuda:5")); },
              FailsWith(ErrorCode::not_found, ""));
}

TEST_F(CampaignRunnerTest, CanaryDetectsAlwaysPassingTarget) {
  class AlwaysPassingTarget final : public Target {
    Result run(const Case& test_case, const std::stop_token& /*stop*/) override {
      return pass_every_case(test_case);
    }
  };
  Campaign campaign = make_campaign(pass_every_case, output_directory.get_path());
  campaign.open_target = [] { return std::make_unique<AlwaysPassingTarget>(); };
  EXPECT_THAT([&] { run_campaign(campaign); }, FailsWith(ErrorCode::internal, "canary"));
  EXPECT_THAT(list_directory(output_directory.get_path()), ElementsAre(".lock", "heartbeat.jsonl"));
}

TEST_F(CampaignRunnerTest, TargetNarrowsEveryProfile) {
  class GpuOnlyTarget final : public ScriptedTarget {
    void restrict_generator(GeneratorOptions& generator) override {
      generator.profile.gpu_probability = 1;
    }

   public:
    GpuOnlyTarget()
        : ScriptedTarget([](const Case& test_case) {
            if (test_case.rig.kind == RigKind::simulated) return pass_every_case(test_case);
            return make_absent_gpu_result();
          }) {}
  };
  Campaign campaign = make_campaign(pass_every_case, output_directory.get_path(), nullptr);
  campaign.open_target = [] { return std::make_unique<GpuOnlyTarget>(); };
  EXPECT_EQ(run_campaign(campaign).summary.skipped_count, 0);
}

TEST_F(CampaignRunnerTest, FindingsBeyondQuotaAreReportedWithoutDirectories) {
  const auto noisy = [](const Case& test_case) {
    Result result = make_result(Verdict::crash, std::to_string(test_case.graphs[0].seed % 20));
    result.log.resize(30 * kKiB, '.');
    return result;
  };
  Campaign campaign = make_campaign(noisy, output_directory.get_path(), "cpu");
  campaign.quota = kMiB;
  EXPECT_EQ(run_campaign(campaign).summary.case_count, 300);
  uint64_t bytes = 0;
  for (const std::string& path : list_files_recursively(output_directory.get_path()))
    bytes += get_file_size(path);
  EXPECT_LT(bytes, kMiB);

  const Archive archive = read_archive({&output_directory.get_path(), 1});
  EXPECT_EQ(archive.findings.size(), 20);
  std::set<std::string> commands;
  for (const auto& [name, finding] : archive.findings)
    commands.insert(finding.replay_command.substr(0, 11));
  EXPECT_THAT(commands, ElementsAre("temper fuzz", "temper repl"));

  write_file_atomically(output_directory / "clutter.bin", std::string(kMiB, '.'));
  EXPECT_THAT([&] { run_campaign(campaign); }, FailsWith(ErrorCode::limit_exceeded, "--quota"));
}

TEST_F(CampaignRunnerTest, ReplaysBaselineCasesToClassifyFindings) {
  const auto combine_rules = [](const Rule& first, const Rule& second) {
    return [=](const Case& test_case) {
      return first(test_case).is_finding() ? first(test_case) : second(test_case);
    };
  };
  const Rule fixed_bug = make_periodic_failure_rule(7, "fixed");
  run_campaign(make_campaign(combine_rules(buggy, fixed_bug), output_directory / "monday", "cpu"));

  // With no generated cases, all results come from the baseline's cases.
  Campaign campaign = make_campaign(buggy, output_directory / "tuesday", "cpu");
  campaign.case_limit = 0;
  load_baseline(output_directory / "monday", campaign);
  EXPECT_THAT(classify_findings(run_campaign(campaign)),
              UnorderedElementsAre(Pair(testing::_, BaselineStatus::known),
                                   Pair(testing::_, BaselineStatus::fixed)));

  campaign = make_campaign(combine_rules(buggy, make_periodic_failure_rule(7, "other")),
                           output_directory / "tuesday", "cpu");
  const Record record = run_campaign(campaign);
  EXPECT_THAT(format_progress_line(record), HasSubstr("1 new finding, 1 known"));
  EXPECT_THAT([&] { load_baseline(output_directory.get_path(), campaign); },
              FailsWith(ErrorCode::invalid_argument, "own output directory"));
}

TEST_F(CampaignRunnerTest, SuiteCrashIsAFindingWithItsCommand) {
  const auto run_crashing_round = [](const auto&, const SuiteListener& listener, const auto&) {
    Result failure = make_result(Verdict::crash);
    failure.log = "broken\n";
    listener.on_failure(failure, nullptr);
    return 0;
  };
  const Campaign campaign{
      .open_target = [] { return std::make_unique<ScriptedTarget>(pass_every_case); },
      .kind = CampaignKind::stress,
      .suites = {{"soak", run_crashing_round}},
      .seed = 9,
      .output_directory = output_directory.get_path()};
  // A campaign without limits runs again each time that it is requested.
  for (int round = 0; round < 2; ++round) EXPECT_EQ(run_campaign(campaign).resume_count, 0);
  const Archive archive = read_archive({&output_directory.get_path(), 1});
  ASSERT_EQ(archive.findings.size(), 1);
  const ArchivedFinding& archived = archive.findings.begin()->second;
  EXPECT_EQ(archived.replay_command, "temper stress soak --seed 9");
  EXPECT_EQ(archived.finding.reduced.result.log, "broken\n");
  EXPECT_EQ(archived.hit_count, 1);
}

TEST_F(CampaignRunnerTest, FinishedCampaignRunsAgainAndKeepsALongerRecord) {
  const std::string& directory = output_directory.get_path();
  EXPECT_TRUE(is_success(run_campaign(make_campaign(pass_every_case, directory))));
  Campaign campaign = make_campaign(buggy, directory);
  EXPECT_FALSE(is_success(run_campaign(campaign)));
  campaign.case_limit = 30;
  EXPECT_EQ(run_campaign(campaign).summary.case_count, 30);
  EXPECT_THAT(format_totals(directory), HasSubstr(R"("cases":330,)"));
}

TEST_F(CampaignRunnerTest, OnlyARequiredSuiteMustCompleteARound) {
  const auto run_endless_round = [](const auto&, const auto&,
                                    const std::stop_token& stop) -> uint64_t {
    while (!stop.stop_requested()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    fail(ErrorCode::cancelled, "stopped");
  };
  for (const bool is_required : {false, true}) {
    Campaign campaign =
        make_campaign(pass_every_case, output_directory / std::to_string(is_required));
    campaign.suites = {{"soak", run_endless_round, is_required}};
    campaign.case_limit.reset();
    campaign.time_limit = Seconds{0.05};
    const Record record = run_campaign(campaign);
    EXPECT_THAT(list_suites_without_round(record), ElementsAre("soak"));
    EXPECT_EQ(is_success(record), !is_required);
  }
}

TEST_F(CampaignRunnerTest, TwoCampaignsCannotShareADirectory) {
  const Campaign campaign = make_campaign(pass_every_case, output_directory.get_path());
  int rejection_count = 0;
  run_campaign(campaign, {.on_start = [&](const auto&...) {
                 EXPECT_THAT([&] { run_campaign(campaign); },
                             FailsWith(ErrorCode::invalid_argument, "another campaign"));
                 ++rejection_count;
               }});
  EXPECT_EQ(rejection_count, 1);
}

}  // namespace
}  // namespace temper::fuzz

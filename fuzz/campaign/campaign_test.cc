#include "fuzz/campaign/campaign.h"

#include <gmock/gmock.h>

#include "fuzz/campaign/campaign_runner.h"
#include "fuzz/campaign/identity.h"
#include "fuzz/campaign/replay.h"
#include "fuzz/campaign/status.h"
#include "fuzz/case/case_file.h"
#include "fuzz/reduce/faulty_target_testing.h"
#include "runtime/base/error_testing.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Campaign make_campaign(const std::function<bool(const Case&)>& fails,
                       const std::string& directory) {
  return {.open_target = [fails] { return std::make_unique<FaultyTarget>(fails); },
          .profiles = {get_profiles().front()},
          .seed = 1,
          .job_count = 2,
          .output_directory = directory,
          .always_writes_record = false,
          .case_limit = 300};
}

TEST(Campaign, FailuresWithOneSignatureShareOneDirectory) {
  const TemporaryDirectory output_directory;
  auto campaign = make_campaign(has_batched_gpu_dot, output_directory / "it's here");
  campaign.case_limit = 900;
  const Summary summary = run_campaign(campaign).summary;
  EXPECT_EQ(summary.case_count, 900);
  EXPECT_GT(summary.failed_count, 5);
  EXPECT_EQ(summary.finding_count, 1);

  const std::vector<std::string> names = list_directory(output_directory / "it's here");
  ASSERT_THAT(names,
              ElementsAre(testing::EndsWith("-1.campaign"), testing::Truly(is_finding_name)));
  const std::string directory = output_directory / "it's here/" + names[1];
  EXPECT_THAT(list_directory(directory),
              ElementsAre("case.json", "finding.jsonl", "original.json", "report.txt"));
  EXPECT_THAT(read_file(directory + "/report.txt"),
              testing::AllOf(HasSubstr("5 of 5 times"), HasSubstr(get_build_commit()),
                             HasSubstr("/it'\\''s here/")));
  const std::vector<std::string> files = find_case_files(std::vector{output_directory.get_path()});
  ASSERT_THAT(files, ElementsAre(directory + "/case.json", directory + "/original.json"));
  for (const std::string& file : files) EXPECT_TRUE(has_batched_gpu_dot(read_case(file)));
}

TEST(Campaign, CasesDoNotDependOnJobCount) {
  const TemporaryDirectory output_directory;
  Campaign campaign =
      make_campaign([](const Case&) { return false; }, output_directory / "findings");
  const Record two_jobs = run_campaign(campaign);
  campaign.job_count = 1;
  EXPECT_EQ(run_campaign(campaign).summary.node_count, two_jobs.summary.node_count);
  EXPECT_THAT(format_final_summary(two_jobs, ""), HasSubstr("No findings"));
  EXPECT_FALSE(is_directory(campaign.output_directory));
}

TEST(Campaign, StopRequestReturnsSummary) {
  std::stop_source stop;
  Campaign campaign = make_campaign(
      [&](const Case&) {
        stop.request_stop();
        return false;
      },
      "");
  campaign.case_limit = UINT32_MAX;
  EXPECT_TRUE(run_campaign(campaign, {}, stop.get_token()).summary.was_interrupted);
}

TEST(Campaign, FindingIsReportedEvenIfItCannotBeSaved) {
  const TemporaryDirectory output_directory;
  write_file_atomically(output_directory / "file", "");
  Campaign campaign = make_campaign(has_batched_gpu_dot, output_directory / "file");
  campaign.case_limit = UINT32_MAX;
  std::string printed;
  const CampaignObserver observer{
      .on_finding = [&](const Finding& finding) { printed += to_text(finding); }};
  EXPECT_THAT([&] { run_campaign(campaign, observer); },
              testing::ThrowsMessage<Error>(HasSubstr(output_directory / "file")));
  EXPECT_THAT(printed, HasSubstr("temper fuzz --profile mixed --seed 1 --cases "));
}

TEST(Campaign, FuzzResumesAndTwoSeedsShareADirectory) {
  const TemporaryDirectory output_directory;
  std::stop_source stop;
  std::atomic<int> run_count = 0;
  const auto stop_midway = [&](const Case&) {
    if (++run_count == 100) stop.request_stop();
    return false;
  };
  Campaign campaign = make_campaign(stop_midway, output_directory.get_path());
  campaign.always_writes_record = true;
  Campaign other = make_campaign([](const Case&) { return false; }, output_directory.get_path());
  other.always_writes_record = true;
  const auto run_others = [&](const auto&...) {
    EXPECT_THAT([&] { run_campaign(other); }, FailsWith(ErrorCode::invalid_argument, "this seed"));
    other.seed.reset();
    EXPECT_EQ(run_campaign(other).resume_count, 0);
  };
  EXPECT_FALSE(is_success(run_campaign(campaign, {.on_start = run_others}, stop.get_token())));

  campaign.seed.reset();
  const Record resumed = run_campaign(campaign);
  EXPECT_TRUE(is_success(resumed));
  EXPECT_EQ(resumed.summary.seed, 1);
  EXPECT_EQ(run_count, 300);
}

TEST(Replay, DirectoryWithoutCasesIsAnError) {
  const TemporaryDirectory directory;
  EXPECT_THAT([&] { find_case_files(std::vector{directory.get_path()}); },
              FailsWith(ErrorCode::not_found, "no case files"));
}

}  // namespace
}  // namespace temper::fuzz

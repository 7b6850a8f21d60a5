#include "fuzz/campaign/work_scheduler.h"

#include <gmock/gmock.h>

#include "runtime/base/error_testing.h"

namespace temper::fuzz {
namespace {

using testing::ElementsAre;

struct TimedCampaign {
  TimedCampaign(size_t job_count, const std::vector<std::string>& suites,
                const std::vector<const char*>& rigs) {
    settings.job_count = job_count;
    for (const std::string& name : suites) settings.suites.push_back({name});
    record.time_limit = Seconds{3600};
    std::vector<DeviceGroup> groups;
    groups.reserve(rigs.size());
    for (const char* rig : rigs) groups.push_back({rig, parse_rig(rig)});
    scheduler.emplace(settings, groups, record, 16 * kGiB);
  }

  // Counts the batches that the jobs take when all start at once.
  std::map<std::string, int> take_first_batches() {
    std::map<std::string, int> counts;
    for (size_t job_index = 0; job_index < scheduler->get_job_count(); ++job_index) {
      const std::optional<Batch> batch = scheduler->take_batch(job_index);
      ++counts[!batch         ? "idle"
               : batch->suite ? "suite"
                              : scheduler->get_groups()[batch->group_index].name];
    }
    return counts;
  }

  Campaign settings{.kind = CampaignKind::stress,
                    .profiles = {find_profile("dots"), find_profile("huge")}};
  Record record;
  std::optional<WorkScheduler> scheduler;
};

using Counts = std::map<std::string, int>;

TEST(WorkScheduler, EachRealGpuHasOneToFourJobs) {
  EXPECT_EQ(TimedCampaign(1, {}, {"cpu", "cuda:0", "cuda:1"}).take_first_batches(),
            (Counts{{"cpu", 1}, {"cuda:0", 1}, {"cuda:1", 1}}));
  EXPECT_EQ(TimedCampaign(64, {}, {"cpu", "cuda:0", "cuda:1"}).take_first_batches(),
            (Counts{{"cpu", 56}, {"cuda:0", 4}, {"cuda:1", 4}}));
}

TEST(WorkScheduler, MemoryLimitsConcurrentSuites) {
  TimedCampaign campaign(5, {"huge", "soak", "cards"}, {});
  EXPECT_EQ(campaign.take_first_batches(), (Counts{{"suite", 2}, {"idle", 3}}));
}

TEST(WorkScheduler, FastAndSlowQueuesGetEqualTime) {
  TimedCampaign campaign(1, {"soak"}, {"cpu"});
  std::vector<bool> were_quick;
  for (int iteration = 0; iteration < 2000; ++iteration) {
    const Batch batch = campaign.scheduler->take_batch(0).value();
    if (batch.suite != nullptr) were_quick.push_back(batch.suite_options.quick);
    const bool is_huge = batch.cases.generator.profile.name == "huge";
    campaign.scheduler->finish_batch(batch, {.done_count = 1,
                                             .time = Seconds{batch.suite ? 8
                                                             : is_huge   ? 0.2
                                                                         : 0.01}});
  }
  for (const auto& [name, queue] : campaign.record.queues) {
    EXPECT_NEAR(queue.time.count(), 21, 4) << name;
  }
  EXPECT_THAT(were_quick, ElementsAre(true, false, false));
}

TEST(WorkScheduler, TakenWorkIsScheduledOnceAfterResume) {
  TimedCampaign campaign(2, {}, {"cpu"});
  const Batch first = campaign.scheduler->take_batch(0).value();
  const Batch second = campaign.scheduler->take_batch(1).value();
  ASSERT_EQ(first.source_index, second.source_index);
  campaign.scheduler->finish_batch(second, {.done_count = 30});
  EXPECT_EQ(campaign.record.queues.at("dots on cpu").get_done_count(), 30);

  WorkScheduler resumed(campaign.settings, campaign.scheduler->get_groups(), campaign.record, kGiB);
  EXPECT_EQ(resumed.take_batch(0)->item_indices, first.item_indices);
  const std::vector<uint64_t> rest = resumed.take_batch(1)->item_indices;
  EXPECT_THAT(std::vector(rest.begin(), rest.begin() + 3), ElementsAre(62, 63, 64));
}

TEST(Shard, RejectsInvalidText) {
  EXPECT_THAT(parse_shard("3/16"), testing::FieldsAre(3, 16));
  for (const char* text : {"", "3", "3/", "/3", "4/3", "0/0", "-1/3", "1/2/3", "1/99999999999"}) {
    EXPECT_THAT([&] { parse_shard(text); }, FailsWith(ErrorCode::invalid_argument, "I/N")) << text;
  }
}

}  // namespace
}  // namespace temper::fuzz

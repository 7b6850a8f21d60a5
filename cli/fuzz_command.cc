#include <memory>

#include "cli/campaign_flags.h"
#include "cli/commands.h"
#include "fuzz/campaign/formatting.h"
#include "runtime/base/status_line.h"

namespace temper::cli {
namespace {

constexpr Seconds kDefaultTimeLimit{30};

struct FuzzFlags {
  CampaignFlags common;
  std::string profile{fuzz::get_profiles().front().name};
  std::optional<uint64_t> finding_limit;
};

ExitStatus run_fuzz(const FuzzFlags& flags) {
  fuzz::Campaign campaign = flags.common.make_campaign();
  campaign.profiles = {fuzz::find_profile(flags.profile)};
  campaign.always_writes_record = flags.common.has_output_directory();
  if (!campaign.case_limit && !campaign.time_limit) campaign.time_limit = kDefaultTimeLimit;
  campaign.finding_limit = flags.finding_limit;
  const auto on_start = [](const fuzz::Record& record, const auto&... /*jobs_and_groups*/) {
    if (record.resume_count > 0) fmt::print(stderr, "Resuming {}.\n", record.get_id());
  };
  StatusLine status_line;
  const auto on_progress = [&](const fuzz::Record& record) {
    const fuzz::Summary& summary = record.summary;
    status_line.show(fmt::format("{}  {}, {}", fuzz::format_clock_time(summary.elapsed),
                                 fuzz::format_count(summary.case_count, "case"),
                                 fuzz::format_count(summary.finding_count, "finding")));
  };
  return flags.common.run_and_print(campaign, {.on_start = on_start, .on_progress = on_progress});
}

}  // namespace

void add_fuzz_command(Command& root) {
  const auto flags = std::make_shared<FuzzFlags>();
  Command command =
      root.add_command("fuzz", "Generate cases, check them, and reduce those that fail",
                       "--profile dots --rig sim:8.6 --time 1m");
  command.add_option("--profile", flags->profile,
                     "Generator profile: " + fuzz::format_profile_names());
  command.add_option("--findings", flags->finding_limit, "Stop after this many new findings");
  flags->common.add_to(command, "30s unless --cases is given");
  command.set_action([flags] { return run_fuzz(*flags); });
}

}  // namespace temper::cli

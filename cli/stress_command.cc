#include <fmt/format.h>

#include <memory>

#include "cli/campaign_flags.h"
#include "cli/commands.h"
#include "fuzz/campaign/formatting.h"
#include "runtime/base/status_line.h"
#include "stress/suites/suite_process.h"

namespace temper::cli {
namespace {

struct StressFlags {
  CampaignFlags common;
  std::vector<std::string> suites;
  std::vector<std::string> profiles;
  bool quick = false;
  std::string shard = "1/1";
  std::string quota = "1GiB";
};

fuzz::Campaign make_campaign(const StressFlags& flags) {
  fuzz::Campaign campaign = flags.common.make_campaign();
  campaign.kind = fuzz::CampaignKind::stress;
  campaign.quick = flags.quick;
  campaign.shard = fuzz::parse_shard(flags.shard);
  campaign.quota = parse_bytes(flags.quota);
  stress::select_work(flags.suites, flags.profiles,
                      {fuzz::get_executable_path(), stress::kSuiteCommand}, campaign);
  if (const auto [index, count] = campaign.shard; count > 1) {
    campaign.output_directory += fmt::format("/shard-{}-of-{}", index, count);
  }
  return campaign;
}

std::string format_round_text(const fuzz::SuiteRound& round) {
  std::string text = fmt::format("{} (seed {})\n", round.suite, round.options.seed);
  for (const std::string& note : round.notes) text += fmt::format("  {}\n", note);
  return text + fmt::format("  {}, {} failed, in {:.1f} s\n",
                            fuzz::format_count(round.check_count, "check"), round.failures.size(),
                            round.time.count());
}

std::string format_round_json(const fuzz::SuiteRound& round) {
  const JsonObjectText line{{"suite", round.suite},
                            {"seed", round.options.seed},
                            {"quick", round.options.quick},
                            {"checks", round.check_count},
                            {"failures", JsonText::make_array(round.failures)},
                            {"notes", JsonText::make_array(round.notes)},
                            {"seconds", round.time.count()}};
  return line.get_text() + '\n';
}

void print_start(const fuzz::Record& record, size_t job_count,
                 const std::vector<std::string>& device_group_names) {
  fmt::print(stderr,
             "The canary's wrong value, wrong outcome, crash and hang were all reported.\n");
  fmt::print(stderr, "{} {} with {}{}{}.\n", record.resume_count > 0 ? "Resuming" : "Starting",
             record.get_id(), fuzz::format_count(job_count, "job"),
             device_group_names.empty() ? "" : ", on ", fmt::join(device_group_names, "; "));
}

ExitStatus run_stress(const StressFlags& flags) {
  const fuzz::Campaign campaign = make_campaign(flags);
  const bool is_json = flags.common.is_json();
  StatusLine status_line;
  const auto on_progress = [&](const fuzz::Record& record) {
    status_line.show(fuzz::format_progress_line(record));
  };
  const auto on_round = [&](const fuzz::SuiteRound& round) {
    if (is_json || !campaign.time_limit)
      print_result(is_json ? format_round_json(round) : format_round_text(round));
  };
  return flags.common.run_and_print(
      campaign, {.on_start = print_start, .on_progress = on_progress, .on_round = on_round});
}

void add_suite_command(Command& root) {
  const auto name = std::make_shared<std::string>();
  const auto options = std::make_shared<fuzz::SuiteOptions>();
  Command command = root.add_hidden_command(stress::kSuiteCommand);
  command.add_option("SUITE", *name, "", Command::Presence::required);
  command.add_option("--seed", options->seed, "");
  command.add_flag("--quick", options->quick, "");
  command.set_action([name, options] {
    serve_suite(stress::find_suite(*name), *options);
    return ExitStatus::ok;
  });
}

}  // namespace

void add_stress_command(Command& root) {
  const auto flags = std::make_shared<StressFlags>();
  Command command = root.add_command(
      "stress", "Run suites and generated cases on every core and GPU; resumes in the same --out",
      "--time 8h --out night");
  command.add_option("SUITE", flags->suites,
                     "Suites to run; by default all of: " + stress::format_suite_names());
  command.add_option("--profile", flags->profiles,
                     "Generate only these; by default all of: " + fuzz::format_profile_names());
  command.add_flag("--quick", flags->quick, "Run the short form of each suite");
  command.add_option("--shard", flags->shard, "I/N: run shard I of N, in a subdirectory of --out");
  command.add_option("--quota", flags->quota, "Maximum disk usage of the output directory");
  flags->common.add_to(command, "without it or --cases, each suite runs once");
  command.set_action([flags] { return run_stress(*flags); });
  add_suite_command(root);
}

}  // namespace temper::cli

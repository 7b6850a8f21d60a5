// The flags and the output that `fuzz` and `stress` share.
#pragma once

#include <optional>
#include <string>

#include "cli/activity.h"
#include "cli/case_flags.h"
#include "cli/interrupt.h"
#include "fuzz/campaign/campaign_runner.h"
#include "fuzz/campaign/status.h"
#include "runtime/base/file.h"
#include "runtime/base/machine.h"

namespace temper::cli {

class CampaignFlags {
 public:
  // Registers the flags on `command`, which stores pointers into this object: do not move it
  // afterwards. `default_length` is the help text for the default of --time.
  void add_to(Command& command, const std::string& default_length) {
    command.add_option("--time", time_limit_, "Stop after this long; " + default_length);
    command.add_option("--cases", case_limit_, "Stop after this many cases");
    command.add_option("--jobs", job_count_, "Number of parallel workers");
    command.add_option(
        "--out", output_directory_,
        "Output directory for findings and the campaign record (default: temper-findings)");
    command.add_option("--seed", seed_,
                       "The same seed generates the same cases (default: that of the unfinished "
                       "campaign in --out, or a random one)");
    command.add_option("--baseline", baseline_path_,
                       "Known findings, which do not fail the run: a list, or an earlier --out");
    command.add_option("--min-checked", min_checked_count_,
                       "Fail unless at least this many cases and suite checks were checked");
    case_flags_.add_options_to(command);
  }

  bool is_json() const { return case_flags_.is_json(); }
  bool has_output_directory() const { return output_directory_.has_value(); }

  // Returns the campaign that the flags describe. Throws
  // `invalid_argument` for an invalid flag value.
  fuzz::Campaign make_campaign() const {
    constexpr uint64_t kMaxJobCount = 4096;
    if (job_count_ == 0 || job_count_ > kMaxJobCount) {
      fail(ErrorCode::invalid_argument, "--jobs is {}; use 1 to {}", job_count_, kMaxJobCount);
    }
    fuzz::Campaign campaign = case_flags_.make_campaign();
    campaign.job_count = job_count_;
    campaign.output_directory = output_directory_.value_or("temper-findings");
    campaign.seed = seed_;
    campaign.min_checked_count = min_checked_count_;
    campaign.time_limit = time_limit_;
    campaign.case_limit = case_limit_;
    if (baseline_path_) load_baseline(*baseline_path_, campaign);
    return campaign;
  }

  // Runs `campaign` until it ends or the process is signalled, and prints its findings and summary.
  ExitStatus run_and_print(const fuzz::Campaign& campaign, fuzz::CampaignObserver observer) const {
    observer.on_finding = [this](const fuzz::Finding& finding) {
      print_result(is_json() ? to_json(finding) + '\n' : to_text(finding));
    };
    const Interrupt interrupt;
    const fuzz::Record record = run_campaign(campaign, observer, interrupt.get_token());
    const bool has_record = is_file(get_record_path(campaign.output_directory, record));
    print_result(is_json()
                     ? format_status_json(record)
                     : format_final_summary(record, has_record ? campaign.output_directory : ""));
    return is_success(record) ? ExitStatus::ok : ExitStatus::failed;
  }

 private:
  CaseFlags case_flags_{Seconds{30}, "4GiB"};
  std::optional<Seconds> time_limit_;
  std::optional<uint64_t> case_limit_;
  uint64_t job_count_ = get_usable_core_count();
  std::optional<std::string> output_directory_;
  std::optional<uint64_t> seed_;
  std::optional<std::string> baseline_path_;
  uint64_t min_checked_count_ = 0;
};

}  // namespace temper::cli

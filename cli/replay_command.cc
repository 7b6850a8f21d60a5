// The commands that read case files: replay, reduce and compare.

#include <map>
#include <memory>

#include "cli/activity.h"
#include "cli/case_flags.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/output_path.h"
#include "fuzz/campaign/campaign.h"
#include "fuzz/campaign/comparison.h"
#include "fuzz/campaign/replay.h"
#include "fuzz/case/case_file.h"
#include "runtime/base/file.h"
#include "runtime/formats/printable.h"

namespace temper::cli {
namespace {

// Returns flags with high default limits, because handwritten cases can be far larger than
// generated ones.
CaseFlags make_case_file_flags() { return {Seconds{1800}, "16GiB"}; }

struct ReplayFlags {
  CaseFlags common = make_case_file_flags();
  std::vector<std::string> paths;
  std::string dump_directory;
  uint64_t absent_gpu_status = static_cast<uint64_t>(ExitStatus::failed);
};

struct ReduceFlags {
  CaseFlags common = make_case_file_flags();
  std::string path;
  std::string output_path;
  Seconds time_limit{60};
};

struct CompareFlags {
  CaseFlags common = make_case_file_flags();
  std::string before_target_name;
  std::vector<std::string> paths;
};

std::vector<std::string> list_cases(const std::vector<std::string>& paths) {
  return fuzz::find_case_files(paths, [](const std::string& path) {
    fmt::print(stderr, "temper: ignored '{}': a case file is named *.json, and is not hidden\n",
               make_printable(path));
  });
}

// Counts the cases in which nothing was checked, by reason.
class SkipCounter {
 public:
  // `reason` is `none` for a case that was checked.
  void count_case(fuzz::SkipReason reason) {
    if (reason == fuzz::SkipReason::none) {
      has_checked_case_ = true;
    } else {
      ++count_by_reason_[reason];
    }
  }

  // Prints the counts to stderr. Returns `failed` if no case was checked.
  ExitStatus print_summary() const {
    std::string counts;
    for (const auto& [reason, count] : count_by_reason_) {
      counts += fmt::format("{}{} {}", counts.empty() ? "" : ", ", count, get_name(reason));
    }
    if (!counts.empty()) {
      fmt::print(stderr, "temper: {} checked: {}\n",
                 has_checked_case_ ? "some cases were not" : "no case was", counts);
    }
    return has_checked_case_ ? ExitStatus::ok : ExitStatus::failed;
  }

 private:
  std::map<fuzz::SkipReason, uint64_t> count_by_reason_;
  bool has_checked_case_ = false;
};

fuzz::Result run_case_file(fuzz::Target& target, const std::string& path, fuzz::Case& test_case,
                           const fuzz::Overrides& overrides, const std::stop_token& stop) {
  const Activity activity("running " + path);
  fuzz::Result result = fuzz::run_with_overrides(target, test_case, overrides, stop);
  if (!result.is_inconclusive()) return result;
  // A skip must not hide a misspelt op.
  if (const std::optional<std::string> reason = fuzz::explain_malformed_case(test_case)) {
    result = {};
    result.set_failure(fuzz::Check::unexpected_error, "the case is malformed: " + *reason);
    result.outcome = fuzz::Outcome{ErrorCode::invalid_graph};
  }
  return result;
}

// Calls `run_case` for each of `files` and returns the worst exit status. `run_case` returns
// whether the case passed. An unreadable file is reported, and the other files still run.
ExitStatus for_each_case(const std::vector<std::string>& files,
                         const std::function<bool(const std::string&, fuzz::Case&)>& run_case) {
  ExitStatus status = ExitStatus::ok;
  for (const std::string& path : files) {
    fuzz::Case test_case;
    try {
      test_case = fuzz::read_case(path);
    } catch (const Error& error) {
      fmt::print(stderr, "temper: {}: {}\n", get_name(error.code()), error.what());
      status = ExitStatus::usage;
      continue;
    }
    if (!run_case(path, test_case)) status = std::max(status, ExitStatus::failed);
  }
  return status;
}

ExitStatus run_replay(const ReplayFlags& flags) {
  if (flags.absent_gpu_status > 255) {
    fail(ErrorCode::invalid_argument, "--absent-gpu-status is {}; expected 0 to 255",
         flags.absent_gpu_status);
  }
  const fuzz::Overrides overrides = flags.common.get_overrides();
  const std::vector<std::string> files = list_cases(flags.paths);
  if (!flags.dump_directory.empty()) {
    if (files.size() > 1)
      fail(ErrorCode::invalid_argument, "--dump takes one case, not {}", files.size());
    check_outputs_are_not_inputs(flags.dump_directory, ".npy", files);
    create_directories(flags.dump_directory);
  }
  const Interrupt interrupt;
  const std::unique_ptr<fuzz::Target> target =
      flags.common.make_target_factory(flags.dump_directory)();
  SkipCounter skips;
  bool are_gpus_absent = true;
  const ExitStatus status =
      for_each_case(files, [&](const std::string& path, fuzz::Case& test_case) {
        const fuzz::Result result =
            run_case_file(*target, path, test_case, overrides, interrupt.get_token());
        skips.count_case(result.skip_reason);
        are_gpus_absent &= result.skip_reason == fuzz::SkipReason::devices_absent &&
                           test_case.rig.kind != RigKind::cpu;
        fmt::print(stderr, "{}", result.log);
        print_result(flags.common.is_json() ? to_json(result, path) + '\n'
                                            : to_text(result, path, test_case));
        return !result.is_finding();
      });
  const ExitStatus summary_status = skips.print_summary();
  if (status == ExitStatus::ok && are_gpus_absent)
    return static_cast<ExitStatus>(flags.absent_gpu_status);
  return std::max(status, summary_status);
}

ExitStatus run_reduce(const ReduceFlags& flags) {
  const std::string report_directory = flags.output_path + ".report";
  const std::string& target_name = flags.common.get_target_name();
  std::vector<std::string> input_paths = {flags.path};
  if (target_name.find('/') != std::string::npos) input_paths.push_back(target_name);
  check_output_is_not_input(flags.output_path, input_paths);
  check_outputs_are_not_inputs(report_directory, "", input_paths);
  fuzz::Case test_case = fuzz::read_case(flags.path);
  const Interrupt interrupt;
  AtomicFile output_file(flags.output_path);
  const std::unique_ptr<fuzz::Target> target = flags.common.make_target_factory()();
  std::optional<Activity> activity("reducing " + flags.path);
  // A race condition may need many runs to reproduce.
  constexpr int kMaxRunCount = 200;
  const Stopwatch stopwatch;
  fuzz::Result failure;
  int run_count = 0;
  do {
    failure = fuzz::run_with_overrides(*target, test_case, flags.common.get_overrides(),
                                       interrupt.get_token());
  } while (++run_count < kMaxRunCount && failure.verdict == fuzz::Verdict::pass &&
           stopwatch.get_elapsed() < flags.time_limit / 4);
  if (!failure.is_finding()) {
    activity.reset();
    fmt::print(stderr, "temper: nothing to reduce: the verdict of {} is '{}', after {} runs{}{}\n",
               flags.path, get_name(failure.verdict), run_count,
               failure.message.empty() ? "" : ": ", failure.message);
    return ExitStatus::failed;
  }
  const fuzz::TargetInfo target_info = target->get_info();
  const fuzz::Finding finding{
      flags.output_path,
      test_case,
      fuzz::reduce_case(*target, test_case, failure, flags.time_limit, interrupt.get_token()),
      Seconds{0},
      flags.common.get_resource_limits(),
      target_name,
      target_info.name,
      target_info.version};
  output_file.write(fuzz::format_case(finding.reduced.test_case));
  output_file.commit();
  const fuzz::FileContents report_files = target->export_failure(
      finding.reduced.test_case, finding.reduced.result, interrupt.get_token());
  activity.reset();
  if (!report_files.empty()) {
    fuzz::write_finding_directory(report_directory, report_files);
    fmt::print(stderr, "Wrote the upstream bug report to {}/bug-report.md\n", report_directory);
  }
  print_result(flags.common.is_json() ? to_json(finding) + '\n' : to_text(finding));
  return ExitStatus::ok;
}

ExitStatus run_compare(const CompareFlags& flags) {
  const fuzz::Overrides overrides = flags.common.get_overrides();
  const std::vector<std::string> files = list_cases(flags.paths);
  const Interrupt interrupt;
  const std::unique_ptr<fuzz::Target> before =
      fuzz::find_target(flags.before_target_name, flags.common.get_resource_limits())();
  const std::unique_ptr<fuzz::Target> after = flags.common.make_target_factory()();
  const auto print_report = [&](const auto& report) {
    print_result(flags.common.is_json() ? to_json(report) + '\n' : to_text(report));
  };
  fuzz::ChangeCounts counts;
  SkipCounter skips;
  const ExitStatus status =
      for_each_case(files, [&](const std::string& path, fuzz::Case& test_case) {
        const auto run_on = [&](fuzz::Target& target) {
          return run_case_file(target, path, test_case, overrides, interrupt.get_token());
        };
        const fuzz::Comparison comparison{path, run_on(*before), run_on(*after)};
        print_report(comparison);
        ++counts[comparison.get_change()];
        skips.count_case(comparison.get_skip_reason());
        return !comparison.is_regression() && !fuzz::explain_malformed_case(test_case);
      });
  print_report(counts);
  return std::max(status, skips.print_summary());
}

}  // namespace

void add_replay_command(Command& root) {
  const auto flags = std::make_shared<ReplayFlags>();
  Command command = root.add_command("replay", "Run cases, and check them against the reference",
                                     "temper-findings --rig sim:7.5");
  command.add_option("CASE", flags->paths, "Case files, directories or libFuzzer artifacts",
                     Command::Presence::required);
  command.add_option("--dump", flags->dump_directory,
                     "Write each input and output of a single case to this directory as ID.npy");
  command.add_option("--absent-gpu-status", flags->absent_gpu_status,
                     "Exit status if every case names GPUs that this machine does not have");
  flags->common.add_options_to(command);
  command.set_action([flags] { return run_replay(*flags); });
}

void add_reduce_command(Command& root) {
  const auto flags = std::make_shared<ReduceFlags>();
  Command command =
      root.add_command("reduce", "Minimize a failing case while preserving its failure",
                       "failing.json -o small.json");
  command.add_option("CASE", flags->path, "A case file", Command::Presence::required);
  command.add_option("-o,--out", flags->output_path, "Output path of the reduced case",
                     Command::Presence::required);
  command.add_option("--time", flags->time_limit, "Time limit of the reduction");
  flags->common.add_options_to(command);
  command.set_action([flags] { return run_reduce(*flags); });
}

void add_compare_command(Command& root) {
  const auto flags = std::make_shared<CompareFlags>();
  Command command =
      root.add_command("compare", "Run cases on two targets and report fixed and new failures",
                       "temper-findings --before triton@3.1.0 --target triton@3.6.0");
  command.add_option("CASE", flags->paths, "Case files, or directories of cases or findings",
                     Command::Presence::required);
  command.add_option("--before", flags->before_target_name,
                     "The earlier target; --target is the later one", Command::Presence::required);
  flags->common.add_options_to(command);
  command.set_action([flags] { return run_compare(*flags); });
}

void add_worker_command(Command& root) {
  const auto dump_directory = std::make_shared<std::string>();
  Command command = root.add_hidden_command(fuzz::kWorkerCommand);
  command.add_option("--dump", *dump_directory, "");
  command.set_action([dump_directory] {
    fuzz::serve_cases(*dump_directory);
    return ExitStatus::ok;
  });
}

}  // namespace temper::cli

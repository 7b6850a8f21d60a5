#include <memory>

#include "cli/commands.h"
#include "cli/output_path.h"
#include "fuzz/campaign/file_tree.h"
#include "fuzz/campaign/finding.h"
#include "fuzz/campaign/formatting.h"
#include "runtime/base/file.h"
#include "runtime/formats/printable.h"
#include "stress/report/report.h"

namespace temper::cli {
namespace {

struct ReportFlags {
  std::vector<std::string> directories;
  std::vector<std::string> output_paths;
  std::optional<std::string> baseline;
};

// Returns the inputs whose names could also be those of a report.
std::vector<std::string> list_input_files(const ReportFlags& flags) {
  std::vector<std::string> roots = flags.directories;
  if (flags.baseline) roots.push_back(*flags.baseline);
  std::vector<std::string> paths = roots;
  for (const std::string& root : roots) {
    if (!is_directory(root)) continue;
    for (const std::string& path : fuzz::list_files_recursively(root)) {
      const std::string_view name = fuzz::get_file_name(path);
      const bool is_finding_report =
          name == fuzz::kReportFile &&
          is_file(path.substr(0, path.size() - name.size()).append(fuzz::kFindingFile));
      if (name == fuzz::kCaseFile || name == fuzz::kOriginalFile || is_finding_report) {
        paths.push_back(path);
      }
    }
  }
  return paths;
}

ExitStatus run_report(const ReportFlags& flags) {
  const std::vector<std::string> input_paths = list_input_files(flags);
  for (const std::string& path : flags.output_paths) {
    stress::find_formatter(path);
    check_output_is_not_input(path, input_paths);
  }
  const stress::Report report = stress::merge_campaigns(
      flags.directories,
      flags.baseline ? std::optional(fuzz::read_baseline(*flags.baseline)) : std::nullopt);
  for (const std::string& path : flags.output_paths) {
    write_file_atomically(path, stress::find_formatter(path)(report));
  }
  for (const std::string& warning : report.warnings)
    fmt::print(stderr, "{}\n", make_printable(warning));
  fmt::print("{}; {} in {}.\n", format_headline(report),
             fuzz::format_count(report.total.case_count, "case"),
             fuzz::format_count(report.records.size(), "campaign"));
  return report.has_all_inputs() ? ExitStatus::ok : ExitStatus::failed;
}

}  // namespace

void add_report_command(Command& root) {
  const auto flags = std::make_shared<ReportFlags>();
  Command command = root.add_command("report", "Merge campaigns into HTML, JUnit XML or JSON",
                                     "night -o report.html");
  command.add_option("DIR", flags->directories,
                     "Directories to search recursively for campaigns and findings",
                     Command::Presence::required);
  command.add_option("-o,--out", flags->output_paths,
                     "Output file: .html, .xml (JUnit), .json or .txt (a baseline). Repeatable",
                     Command::Presence::required);
  command.add_option(
      "--baseline", flags->baseline,
      "Known findings: a list or an earlier --out (default: the campaigns' baselines)");
  command.set_action([flags] { return run_report(*flags); });
}

}  // namespace temper::cli

// A finding (one distinct failure) and the files of its directory.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "fuzz/reduce/reduce.h"

namespace temper::fuzz {

// Returns the git commit that this program was built from.
const char* get_build_commit();

inline constexpr const char* kOwnTarget = "temper";

inline constexpr std::string_view kCaseFile = "case.json";
inline constexpr std::string_view kOriginalFile = "original.json";
inline constexpr std::string_view kReportFile = "report.txt";      // Human-readable.
inline constexpr std::string_view kFindingFile = "finding.jsonl";  // Machine-readable.

// A second case of a finding, with more than one element, and its wrong result.
struct Probe {
  Case test_case;
  Result result;
};

struct Finding {
  std::string path;  // Of the reduced case. Empty if that has no file.
  Case original;
  Reduction reduced;
  Seconds found_after{0};
  ResourceLimits limits{};          // The resource limits under which it failed.
  std::string target = kOwnTarget;  // The value of `--target`.
  // From the target's description. The first release stored neither for an external target.
  std::string target_name = kOwnTarget;
  std::string target_version;
  std::string campaign_command;  // A command that reproduces it without a case file.
  FileContents extra_files;      // The files that the target exports.

  // False for a failure such as a suite's crash, of which only `reduced.result` is known.
  bool has_case = true;

  bool is_known = false;  // It is in the campaign's baseline.
  std::optional<Probe> probe;
  std::string name;  // If empty, it is computed from the identity.
  std::string commit = get_build_commit();
};

// Returns the contents of the directory of `finding`, by file name.
FileContents format_finding_files(const Finding& finding);
// Writes each of `files` atomically. kFindingFile is written last, so a directory that contains it
// is complete.
void write_finding_directory(const std::string& directory, const FileContents& files);

// Parses the output of to_json() or format_self_contained_finding(), of this or an earlier version.
// Throws `invalid_argument`, naming `source`.
Finding parse_finding(std::string_view text, const std::string& source);
// Returns `finding` with the cases from its `path` and from the kOriginalFile beside it.
Finding load_cases(Finding finding);
// Returns the finding in `directory` with its cases, or nullopt if it is absent or unreadable.
std::optional<Finding> try_read_finding(const std::string& directory);

std::string quote_for_shell(std::string_view word);
// Returns "temper replay CASE_PATH", without flags.
std::string format_replay_command(std::string_view case_path);
// Returns " --target ggml", or an empty string for Temper itself.
std::string format_target_flag(const std::string& target);

std::string to_json(const Finding& finding);
// Returns one line of JSON with the reduced case in it, and without the log.
std::string format_self_contained_finding(Finding finding);
// Returns a few lines: the failure, and the command that replays it.
std::string to_text(const Finding& finding);

}  // namespace temper::fuzz

#include "fuzz/campaign/baseline.h"

#include <algorithm>
#include <ranges>

#include "fuzz/campaign/identity.h"
#include "fuzz/case/case_file.h"
#include "runtime/base/file.h"
#include "runtime/base/lines.h"
#include "runtime/formats/printable.h"
#include "runtime/text/text_file.h"

namespace temper::fuzz {
namespace {

// Enough for about 5,000 findings with their cases, or 100,000 without.
constexpr uint64_t kMaxBytes = 16 * kMiB;
// A larger case, which the reducer could not shrink, is listed by its name alone.
constexpr size_t kMaxCaseLineBytes = 256 * kKiB;
constexpr std::string_view kCasePrefix = "#case {";

std::string_view get_first_word(std::string_view line) {
  line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
  return line.substr(0, line.find_first_of(" \t#"));
}

Baseline read_list(const std::string& path) {
  const std::string contents = read_unchecked_text(path, kMaxBytes);
  Baseline baseline{path};
  size_t line_number = 0;
  for (std::string_view line : split_lines(contents)) {
    ++line_number;
    // A byte order mark can start any line, because baselines are concatenated with `cat`.
    if (line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
    line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
    if (line.starts_with(kCasePrefix)) {
      Finding finding =
          parse_finding(line.substr(line.find('{')), fmt::format("{}:{}", path, line_number));
      if (finding.has_case) baseline.findings.try_emplace(finding.name, finding);
    } else if (const std::string_view name = get_first_word(line); is_finding_name(name)) {
      baseline.names.emplace(name);
    } else if (!name.empty()) {
      fail(ErrorCode::invalid_argument,
           "{}:{}: '{}' is not the name of a finding, such as mismatch-dot-3fa2c1d0; "
           "`temper report DIR -o FILE.txt` writes a baseline",
           path, line_number, make_printable(name));
    }
  }
  // Deleting the line with its name removes a finding from the baseline.
  std::erase_if(baseline.findings,
                [&](const auto& entry) { return !baseline.names.contains(entry.first); });
  return baseline;
}

bool is_same_target(const Finding& known, const Finding& found) {
  if (!known.target_name.empty()) return known.target_name == found.target_name;
  return found.target_name != kOwnTarget;
}

// Returns whether the two findings have stored different wrong values for one case.
bool has_different_symptoms(const Finding& known, const Finding& found) {
  if (!known.probe || !found.probe) return false;
  const std::optional<WrongValue>& known_value = known.probe->result.wrong_value;
  const std::optional<WrongValue>& found_value = found.probe->result.wrong_value;
  return known_value && found_value &&
         format_case(known.probe->test_case) == format_case(found.probe->test_case) &&
         !is_same_wrong_value(*known_value, *found_value);
}

}  // namespace

Baseline read_baseline(const std::string& path) {
  if (!is_directory(path)) return read_list(path);
  Archive archive = read_archive({&path, 1});
  if (!archive.errors.empty()) fail(ErrorCode::invalid_argument, "{}", archive.errors.front());
  Baseline baseline{path};
  for (auto& [name, archived] : archive.findings) {
    baseline.names.insert(name);
    if (archived.finding.has_case) baseline.findings[name] = load_cases(archived.finding);
  }
  return baseline;
}

std::string format_baseline(const Archive& archive) {
  std::string names = "# Known findings, for --baseline. Text after a name is a comment.\n";
  std::string cases;
  for (const auto& [name, archived] : archive.findings) {
    const Finding& finding = archived.finding;
    names += fmt::format("{}  {}\n", name, make_printable(finding.reduced.result.message));
    if (!finding.has_case) continue;
    const std::string json = format_self_contained_finding(load_cases(finding));
    if (json.size() <= kMaxCaseLineBytes) cases += fmt::format("#case {}\n", json);
  }
  if (cases.empty()) return names;
  return names + "\n# The cases of these findings, which a campaign replays.\n" + cases;
}

std::string_view get_name(BaselineStatus status) {
  switch (status) {
    case BaselineStatus::is_new: return "new";
    case BaselineStatus::known: return "known";
    case BaselineStatus::changed: return "changed";
    case BaselineStatus::unchecked: return "unchecked";
    case BaselineStatus::fixed: break;
  }
  return "fixed";
}

FindingStatuses classify_findings(const std::set<std::string>& seen,
                                  const std::set<std::string>& known,
                                  std::span<const Record> records) {
  FindingStatuses statuses;
  for (const std::string& name : known) {
    const auto is_listed = [&](std::set<std::string> Record::* list) {
      return std::ranges::any_of(
          records, [&](const Record& record) { return (record.*list).contains(name); });
    };
    statuses[name] = BaselineStatus::unchecked;
    if (is_listed(&Record::fixed_findings)) statuses[name] = BaselineStatus::fixed;
    if (is_listed(&Record::changed_findings)) statuses[name] = BaselineStatus::changed;
  }
  for (const std::string& name : seen) {
    statuses[name] = known.contains(name) ? BaselineStatus::known : BaselineStatus::is_new;
  }
  return statuses;
}

uint64_t count_findings(BaselineStatus status, const FindingStatuses& statuses) {
  return static_cast<uint64_t>(std::ranges::count(std::views::values(statuses), status));
}

std::set<std::string> match_baseline(const Baseline& baseline, const Archive& archive) {
  std::set<std::string> names = baseline.names;
  std::vector<std::pair<const Finding*, Identity>> identities;
  identities.reserve(baseline.findings.size());
  for (const auto& [name, known] : baseline.findings)
    identities.emplace_back(&known, Identity(known));
  for (const auto& [name, archived] : archive.findings) {
    if (!archived.finding.has_case || identities.empty()) continue;
    const Finding found = load_cases(archived.finding);
    const Identity identity(found);
    if (baseline.findings.contains(name)) names.erase(name);
    for (const auto& [known, known_identity] : identities) {
      const bool is_match =
          known->name == name || (is_same_target(*known, found) &&
                                  match_identity(known_identity, identity) == Match::same);
      if (!is_match || has_different_symptoms(*known, found)) continue;
      if (!archive.findings.contains(known->name)) names.erase(known->name);
      names.insert(name);
    }
  }
  return names;
}

}  // namespace temper::fuzz

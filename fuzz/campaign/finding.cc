#include "fuzz/campaign/finding.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstdlib>

#include "fuzz/campaign/identity.h"
#include "fuzz/case/case_file.h"
#include "runtime/base/file.h"
#include "runtime/formats/strict_json.h"

namespace temper::fuzz {
namespace {

std::string format_finding_replay_command(const Finding& finding) {
  if (finding.path.empty()) return finding.campaign_command;
  const Result& result = finding.reduced.result;
  std::string command = format_replay_command(finding.path) + format_target_flag(finding.target);
  if (result.verdict == Verdict::hang) {
    command += fmt::format(" --timeout {}s", finding.limits.timeout.count());
  }
  if (result.check == Check::memory_limit) {
    command += fmt::format(" --memory {}", finding.limits.memory_limit);
  }
  return command;
}

std::string format_report(const Finding& finding) {
  const Result& result = finding.reduced.result;
  std::string text = to_text(finding);
  const auto add_line = [&](std::string_view label, const std::string& value) {
    if (!value.empty()) text += fmt::format("  {:<12}{}\n", label, value);
  };
  add_line("commit:", finding.commit);
  add_line("target:", finding.target_name + ' ' + finding.target_version);
  if (finding.has_case) {
    add_line("rig:", to_string(finding.reduced.test_case.rig));
    add_line("traits:", format_traits(compute_traits(finding.reduced.test_case, result)));
  }
  add_line("device:", result.device);
  add_line("check:", std::string(get_name(result.check)));
  add_line("signature:", fmt::to_string(fmt::join(result.frames, " < ")));
  return result.log.empty() ? text : text + "\nThe worker's output:\n" + result.log;
}

// Returns the result of `finding`, with all that its identity needs except the reduced case.
JsonObjectText format_identity(const Finding& finding) {
  JsonObjectText object = to_json(finding.reduced.result);
  object.add_member("name", finding.name.empty() ? compute_finding_name(finding) : finding.name)
      .add_member("target_name", finding.target_name)
      .add_member("target_version", finding.target_version)
      .add_member("commit", finding.commit);
  if (!finding.has_case) return object;
  object.add_member("minimal", finding.reduced.is_complete)
      .add_member("replays", finding.reduced.replay_count)
      .add_member("failed_replays", finding.reduced.reproduced_count);
  if (finding.probe) {
    object.add_member("probe",
                      JsonObjectText{{"case_text", format_case(finding.probe->test_case)},
                                     {"result", to_json(finding.probe->result).get_text()}});
  }
  return object;
}

Case read_case_text(const JsonValue& value) {
  return value.parse_with([](const std::string& text) { return parse_case(text); });
}

Probe read_probe(const JsonValue& value) {
  JsonObject object(value);
  return {read_case_text(object.require("case_text")),
          object.require("result").parse_with(parse_result)};
}

// The first release stored a wrong value only in the message: "element [0] is 2.5, expected 1.5".
void recover_wrong_value(Result& result) {
  constexpr std::string_view kActual = "] is ";
  constexpr std::string_view kExpected = ", expected ";
  constexpr double kMaxRoundingError = 1e-6;
  constexpr double kMaxSmallError = 1.0 / 32;
  const size_t actual_offset = result.message.rfind(kActual);
  const size_t expected_offset = result.message.find(kExpected, actual_offset);
  if (result.verdict != Verdict::mismatch || expected_offset == std::string::npos) return;
  const double actual = std::strtod(&result.message[actual_offset + kActual.size()], nullptr);
  const double expected = std::strtod(&result.message[expected_offset + kExpected.size()], nullptr);
  result.wrong_value = WrongValue{.actual = actual, .expected = expected, .wrong_count = 0};
  const double relative_error = std::abs((actual - expected) / expected);
  result.error_size = relative_error <= kMaxRoundingError ? ErrorSize::rounding
                      : relative_error <= kMaxSmallError  ? ErrorSize::small
                                                          : ErrorSize::large;
  if (!std::isfinite(actual) || !std::isfinite(expected)) result.error_size = ErrorSize::non_finite;
}

// Sets the fields that the first release did not store.
void migrate_first_release_finding(JsonObject& object, Finding& finding) {
  const std::string command = object.require("replay").get_string();
  if (command.find(" --target ") != std::string::npos) finding.target_name.clear();
  finding.reduced.is_complete = true;
  recover_wrong_value(finding.reduced.result);
}

}  // namespace

FileContents format_finding_files(const Finding& finding) {
  FileContents files = finding.extra_files;
  if (finding.has_case) {
    files[std::string(kOriginalFile)] = format_case(finding.original);
    files[std::string(kCaseFile)] = format_case(finding.reduced.test_case);
  }
  files[std::string(kReportFile)] = format_report(finding);
  files[std::string(kFindingFile)] = to_json(finding) + '\n';
  return files;
}

void write_finding_directory(const std::string& directory, const FileContents& files) {
  create_directories(directory);
  for (const bool is_last : {false, true}) {
    for (const auto& [name, contents] : files) {
      if ((name == kFindingFile) != is_last) continue;
      write_file_atomically(fmt::format("{}/{}", directory, name), contents);
    }
  }
}

Finding parse_finding(std::string_view text, const std::string& source) {
  Finding finding;
  read_document(text, source, [&](JsonObject& object) {
    const JsonValue name = object.require("name");
    finding.name = name.get_string();
    if (!is_finding_name(finding.name)) name.throw_expected("the name of a finding");
    finding.reduced.result = parse_result(text);
    finding.commit = object.require("commit").get_string();
    if (const auto seconds = object.find("found_after_seconds")) {
      finding.found_after = Seconds{seconds->get_number()};
    }
    object.read("case", finding.path, &JsonValue::get_string);
    const std::optional<JsonValue> case_text = object.find("case_text");
    if (case_text) finding.original = finding.reduced.test_case = read_case_text(*case_text);
    finding.has_case = case_text || !finding.path.empty();
    object.read("replays", finding.reduced.replay_count, &JsonValue::get_unsigned);
    object.read("failed_replays", finding.reduced.reproduced_count, &JsonValue::get_unsigned);
    object.read("minimal", finding.reduced.is_complete, &JsonValue::get_boolean);
    object.read("probe", finding.probe, read_probe);
    object.read("target_version", finding.target_version, &JsonValue::get_string);
    if (const auto target_name = object.find("target_name")) {
      finding.target_name = target_name->get_string();
    } else {
      migrate_first_release_finding(object, finding);
    }
  });
  return finding;
}

Finding load_cases(Finding finding) {
  finding.reduced.test_case = read_case(finding.path);
  const std::string original_path =
      finding.path.substr(0, finding.path.rfind('/') + 1).append(kOriginalFile);
  finding.original = is_file(original_path) ? read_case(original_path) : finding.reduced.test_case;
  return finding;
}

std::optional<Finding> try_read_finding(const std::string& directory) {
  try {
    const std::string path = fmt::format("{}/{}", directory, kFindingFile);
    Finding finding = parse_finding(read_file(path, JsonDocument::kMaxBytes), path);
    if (!finding.has_case) return finding;
    finding.path = fmt::format("{}/{}", directory, kCaseFile);
    return load_cases(std::move(finding));
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string quote_for_shell(std::string_view word) {
  constexpr std::string_view kSafeCharacters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:,@";
  if (word.find_first_not_of(kSafeCharacters) == std::string_view::npos) return std::string(word);
  std::string quoted = "'";
  for (const char character : word)
    quoted += character == '\'' ? "'\\''" : std::string(1, character);
  return quoted + '\'';
}

std::string format_replay_command(std::string_view case_path) {
  return "temper replay " + quote_for_shell(case_path);
}

std::string format_target_flag(const std::string& target) {
  return target == kOwnTarget ? "" : " --target " + quote_for_shell(target);
}

std::string to_json(const Finding& finding) {
  const Reduction& reduced = finding.reduced;
  JsonObjectText object = format_identity(finding);
  if (!finding.path.empty()) {
    object.add_member("case", finding.path)
        .add_member("original_listed_nodes", count_case_nodes(finding.original))
        .add_member("listed_nodes", count_case_nodes(reduced.test_case))
        .add_member("reduce_seconds", reduced.elapsed.count())
        .add_member("rig", to_string(reduced.test_case.rig));
  }
  return object.add_member("standing", finding.is_known ? "known" : "new")
      .add_member("found_after_seconds", finding.found_after.count())
      .add_member("replay", format_finding_replay_command(finding))
      .get_text();
}

std::string format_self_contained_finding(Finding finding) {
  finding.reduced.result.log.clear();
  return format_identity(finding)
      .add_member("case_text", format_case(finding.reduced.test_case))
      .get_text();
}

std::string to_text(const Finding& finding) {
  const Reduction& reduced = finding.reduced;
  std::string text = fmt::format("{}{}: {}\n", finding.is_known ? "known " : "",
                                 get_name(reduced.result.verdict), reduced.result.message);
  if (reduced.attempt_count > 0) {
    text += fmt::format("  reduced:    from {} listed nodes to {}, in {:.1f} s\n",
                        count_case_nodes(finding.original), count_case_nodes(reduced.test_case),
                        reduced.elapsed.count());
  }
  if (reduced.replay_count > 0) {
    text += fmt::format("  reproduces: {} of {} times\n", reduced.reproduced_count,
                        reduced.replay_count);
  }
  return text + fmt::format("  replay:     {}\n", format_finding_replay_command(finding));
}

}  // namespace temper::fuzz

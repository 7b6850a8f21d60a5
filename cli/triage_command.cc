#include <fmt/format.h>

#include <memory>

#include "cli/commands.h"
#include "cli/output_path.h"
#include "fuzz/campaign/finding.h"
#include "fuzz/case/case_file.h"
#include "fuzz/triage/triage.h"
#include "runtime/base/file.h"
#include "runtime/formats/json_writer.h"
#include "runtime/text/text_file.h"

namespace temper::cli {
namespace {

struct TriageFlags {
  std::string log_path;
  std::optional<std::string> output_path;
  bool json = false;
};

// A key, and its value. The value is empty if the log does not give it.
using Fields = std::vector<std::pair<std::string_view, std::string>>;

Fields list_facts(const fuzz::LogFacts& facts) {
  std::vector<std::string> types;
  std::vector<std::string> shapes;
  types.reserve(facts.types.size());
  shapes.reserve(facts.shapes.size());
  for (const ElementType type : facts.types) types.emplace_back(get_name(type));
  for (const Extents& shape : facts.shapes)
    shapes.push_back(fmt::format("[{}]", fmt::join(shape, ", ")));
  const fuzz::LogDevices& devices = facts.devices;
  std::string gpus = devices.rig.gpu_groups.empty() ? "" : to_string(devices.rig);
  if (devices.is_inferred) gpus += " (inferred from the shared memory limit)";
  if (gpus.empty() && !devices.other_gpu.empty())
    gpus = devices.other_gpu + " (cannot be simulated)";
  return {{"error", facts.error},
          {"library", facts.library},
          {"version", facts.version},
          {"gpus", gpus},
          {"op", std::string(facts.op ? get_name(*facts.op) : "")},
          {"types", fmt::to_string(fmt::join(types, ", "))},
          {"shapes", fmt::to_string(fmt::join(shapes, ", "))}};
}

void add_match_fields(const fuzz::TriageMatch& match, const TriageFlags& flags, Fields& fields) {
  const std::string rig = to_string(match.test_case.rig);
  const std::string target_flag = fuzz::format_target_flag(match.target);
  fields.insert(fields.end(), {{"match", match.is_exact ? "exact" : "by family"},
                               {"family", std::string(match.family)},
                               {"case", match.test_case.about},
                               {"rig", rig}});
  if (flags.output_path) {
    fields.emplace_back("replay", fuzz::format_replay_command(*flags.output_path) + target_flag);
  }
  fields.emplace_back("fuzz", fmt::format("temper fuzz --profile {} --rig {}{} --time 10m",
                                          match.profile, fuzz::quote_for_shell(rig), target_flag));
}

void print_fields(const Fields& fields, std::FILE* stream, bool is_json) {
  JsonObjectText object;
  for (const auto& [key, value] : fields) {
    if (!is_json) {
      fmt::print(stream, "{:8} {}\n", key, value.empty() ? "(not in the log)" : value);
    } else if (!value.empty()) {
      object.add_member(key, value);
    }
  }
  if (is_json) fmt::print(stream, "{}\n", object.get_text());
}

ExitStatus run_triage(const TriageFlags& flags) {
  if (flags.output_path) check_output_is_not_input(*flags.output_path, {flags.log_path});
  const auto [facts, match] = fuzz::triage_log(read_unchecked_text(flags.log_path));
  Fields fields = list_facts(facts);
  if (!match) {
    print_fields(fields, flags.output_path ? stdout : stderr, flags.json);
    fmt::print(stderr,
               "temper: '{}' contains no known crash signature, so no case was written; the log "
               "must include the assertion or the CUDA error\n",
               flags.log_path);
    return ExitStatus::failed;
  }
  add_match_fields(*match, flags, fields);
  if (flags.output_path) {
    write_file_atomically(*flags.output_path, format_case(match->test_case));
  } else {
    fmt::print("{}", format_case(match->test_case));
  }
  print_fields(fields, flags.output_path ? stdout : stderr, flags.json);
  return ExitStatus::ok;
}

}  // namespace

void add_triage_command(Command& root) {
  const auto flags = std::make_shared<TriageFlags>();
  Command command = root.add_command(
      "triage", "Convert a crash log of ggml, Triton, PyTorch or ONNX Runtime into a case",
      "ollama.log -o case.json");
  command.add_option("LOG", flags->log_path, "The log file, or - for stdin",
                     Command::Presence::required);
  command.add_option("-o,--out", flags->output_path,
                     "Output path of the case (default: stdout, and the summary goes to stderr)");
  command.add_flag("--json", flags->json, "Print the summary as one JSON object");
  command.set_action([flags] { return run_triage(*flags); });
}

}  // namespace temper::cli

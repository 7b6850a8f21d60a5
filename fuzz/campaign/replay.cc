#include "fuzz/campaign/replay.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "fuzz/campaign/formatting.h"
#include "runtime/base/file.h"
#include "runtime/base/letter_case.h"
#include "runtime/graph/analysis.h"

namespace temper::fuzz {
namespace {

bool is_case_name(const std::string& name) {
  return to_lower_case(name).ends_with(".json") || name.find('.') == std::string::npos;
}

// Returns whether `name` is one of the files, other than cases, that campaigns write.
bool is_campaign_file_name(std::string_view name) {
  constexpr std::string_view kPrefixes[] = {"bug-report.", "export-failed.", "reproduce.",
                                            "inputs.bin", ".lock"};
  constexpr std::string_view kSuffixes[] = {".campaign", ".jsonl", "report.txt"};
  return std::ranges::any_of(kPrefixes, [&](auto prefix) { return name.starts_with(prefix); }) ||
         std::ranges::any_of(kSuffixes, [&](auto suffix) { return name.ends_with(suffix); });
}

void add_case_files(const std::string& root,
                    const std::function<void(const std::string&)>& on_ignored,
                    std::vector<std::string>& files) {
  std::vector<std::filesystem::path> directories = {root};
  std::set<std::filesystem::path> visited;  // Links may form a cycle.
  for (size_t index = 0; index < directories.size(); ++index) {
    const std::filesystem::path directory = directories[index];
    if (!visited.insert(canonical(directory)).second) continue;
    for (const std::string& name : list_directory(directory)) {
      const std::string path = directory / name;
      const bool is_hidden = name.starts_with('.');
      if (!is_hidden && is_directory(path)) {
        directories.emplace_back(path);
      } else if (!is_hidden && is_case_name(name) &&
                 (is_file(path) || !std::filesystem::exists(path))) {
        files.push_back(path);  // A broken link is included, so that reading it fails.
      } else if (!is_campaign_file_name(name)) {
        on_ignored(path);
      }
    }
  }
}

// Throws `invalid_graph` if `graph` is invalid. The cost does not grow with `repeat`.
void validate_graph(const CaseGraph& graph) {
  std::vector<NamedNode> nodes(graph.nodes.begin(), graph.nodes.end());
  for (NamedNode& node : nodes) node.repeat = std::min<uint64_t>(node.repeat, 2);
  analyze_graph(resolve_names(nodes).graph);
}

std::string describe_checked_work(const Result& result, const Case& test_case) {
  if (test_case.sampler) return format_count(result.checked_value_count, "sampled token");
  if (test_case.tokenizer) return format_count(result.checked_value_count - 1, "token");
  if (!test_case.model) {
    std::string text =
        fmt::format("{}, {} computed on a GPU", format_count(result.node_count, "node"),
                    format_with_commas(result.gpu_node_count));
    if (result.unsampled_value_count == 0) return text;
    return fmt::format("{}; {} checked, and of {} others {} checksummed", text,
                       format_count(result.checked_value_count, "value"),
                       format_with_commas(result.unsampled_value_count),
                       format_with_commas(result.checksummed_value_count));
  }
  const ModelCase& model = *test_case.model;
  return fmt::format("a {} model of {}: {}, and {} checked layer by layer", model.architecture,
                     format_count(model.layer_count, "layer"),
                     format_count(model.requests.size(), "request"),
                     format_count(result.checked_value_count, "value"));
}

}  // namespace

std::vector<std::string> find_case_files(
    std::span<const std::string> paths, const std::function<void(const std::string&)>& on_ignored) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    const size_t previous_count = files.size();
    if (is_directory(path)) {
      add_case_files(path, on_ignored, files);
    } else {
      files.push_back(path);
    }
    if (files.size() == previous_count)
      fail(ErrorCode::not_found, "the directory '{}' has no case files", path);
  }
  return files;
}

std::optional<std::string> explain_malformed_case(const Case& test_case) {
  for (const CaseGraph& graph : test_case.graphs) {
    if (graph.is_permitted({ErrorCode::invalid_graph})) continue;
    try {
      validate_graph(graph);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::invalid_graph) return error.what();
    }
  }
  return std::nullopt;
}

std::string to_json(const Result& result, const std::string& path) {
  return to_json(result).add_member("case", path).get_text();
}

std::string to_text(const Result& result, const std::string& path, const Case& test_case) {
  std::string text = fmt::format("{:<7} {}\n", get_name(result.verdict), path);
  if (result.verdict != Verdict::pass || !result.outcome)
    return text + fmt::format("        {}\n", result.message);
  if (!result.outcome->is_ok()) {
    return text +
           fmt::format("        {}, as it should: {}\n", get_name(*result.outcome), result.message);
  }
  text += "        " + describe_checked_work(result, test_case);
  for (const DotUse& dot : result.dots) {
    text += fmt::format("; dot{}{} in {}", dot.kernel.empty() ? "" : " by ", dot.kernel,
                        get_name(dot.precision));
  }
  if (!result.message.empty()) text += "\n        " + result.message;
  return text + '\n';
}

}  // namespace temper::fuzz

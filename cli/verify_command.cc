// temper verify
#include <fmt/core.h>

#include <cmath>
#include <filesystem>

#include "cli/activity.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/output_path.h"
#include "fuzz/campaign/finding.h"
#include "fuzz/case/case_file.h"
#include "fuzz/targets/external_model.h"
#include "fuzz/verify/verify.h"
#include "runtime/base/machine.h"
#include "runtime/formats/json_writer.h"
#include "runtime/formats/npy.h"

namespace temper::cli {
namespace {

struct VerifyFlags {
  ModelFlags model;
  std::optional<std::string> prompt;
  std::optional<std::string> dump_directory;
  std::string target = "temper";
  std::string case_path = "temper-verify-case.json";
  bool no_flash_attention = false;
  bool json = false;
};

// Writes `values` to `path` as an f32 array of shape [token_count, values.size() / token_count].
void write_rows_npy(const std::string& path, size_t token_count, std::span<const float> values) {
  const auto row_count = static_cast<int64_t>(token_count);
  write_npy(path, {ElementType::f32, {row_count, std::ssize(values) / row_count}},
            std::as_bytes(values));
}

void write_dump_files(const std::string& dump_directory, const verify::Recording& recording,
                      const verify::EndToEndComparison& end_to_end) {
  const std::span tokens(recording.tokens);
  write_npy(dump_directory + "/tokens.npy", {ElementType::i32, {std::ssize(tokens)}},
            std::as_bytes(tokens));
  write_rows_npy(dump_directory + "/logits.npy", tokens.size(), recording.result);
  if (end_to_end.reference.empty()) return;
  write_rows_npy(dump_directory + "/reference.npy", tokens.size(), end_to_end.reference);
}

// Prints the line of each stage, and returns the last line for the caller to complete.
JsonObjectText print_json_stages(const verify::Report& report, std::string_view verdict,
                                 size_t token_count, double relative_error) {
  for (const verify::StageReport& stage : report.stages) {
    const JsonObjectText line = {
        {"stage", stage.name},
        {"verdict", stage.violation ? verdict : "pass"},
        {"elements", stage.stats.element_count},
        {"vacuous", stage.stats.vacuous_count},
        {"worst_ratio", stage.stats.worst_ratio},
        {"distance", stage.distance},
    };
    fmt::print("{}\n", line.get_text());
  }
  JsonObjectText summary = {
      {"verdict", verdict}, {"tokens", token_count}, {"relative_error", relative_error}};
  if (const verify::StageReport& last = report.stages.back(); last.violation) {
    summary.add_member("stage", last.name)
        .add_member("node", last.violation->node)
        .add_member("message", last.violation->message);
  }
  return summary;
}

// Prints the table of stages, and the failure if there is one. A NaN is a figure that is not known.
void print_text(const verify::Report& report, size_t token_count, double relative_error) {
  fmt::print("{:10} {:>14} {:>14} {:>10}\n", "", "values checked", "error / bound", "distance");
  for (const verify::StageReport& stage : report.stages) {
    fmt::print("{:10} {:14} {:14.3f} {:>10}  {}\n", stage.name, stage.stats.element_count,
               stage.stats.worst_ratio,
               std::isnan(stage.distance) ? "-" : fmt::format("{:.1e}", stage.distance),
               stage.violation ? "WRONG" : "ok");
  }
  if (!std::isnan(relative_error)) {
    fmt::print("Over {} tokens, the output's relative RMS error against the reference is {:.2g}.\n",
               token_count, relative_error);
  }
  if (const std::optional<verify::Violation>& violation = report.stages.back().violation) {
    fmt::print("FAILED in {}, {}: {}\n", report.stages.back().name, violation->node,
               violation->message);
  }
}

void prepare_dump_directory(const VerifyFlags& flags) {
  if (!flags.dump_directory) return;
  check_outputs_are_not_inputs(*flags.dump_directory, ".npy",
                               list_model_files(flags.model.get_argument()));
  create_directories(*flags.dump_directory);
}

fuzz::ExternalModelOptions make_external_options(const VerifyFlags& flags) {
  const std::string& model = flags.model.get_argument();
  const std::vector<std::string> paths = list_model_files(model);
  if (paths.empty() || is_directory(paths.front())) {
    fail(ErrorCode::invalid_argument,
         "--target {} needs a GGUF file; write one with: temper quantize {} model.gguf f16",
         flags.target, fuzz::quote_for_shell(model));
  }
  check_output_is_not_input(flags.case_path, paths);
  const RigFlags& rig_flags = flags.model.get_rig_flags();
  const RigSpec rig = rig_flags.get_spec().value_or(RigSpec{RigKind::automatic});
  if (!rig.gpu_groups.empty()) {
    fail(ErrorCode::invalid_argument,
         "with --target, --rig is auto, cpu or cuda; TEMPER_GGML_BACKENDS selects among ggml's "
         "devices");
  }
  const ModelOptions options = flags.model.get_options();
  if (options.batch_size == 0 ||
      (!is_float(options.cache_type) && options.cache_type != ElementType::q8_0)) {
    fail(ErrorCode::invalid_argument,
         "--batch must be positive, and --cache-type f16, bf16, f32 or q8_0");
  }
  const size_t thread_count = rig_flags.get_options().thread_count;
  return {paths.front(), flags.prompt.value_or(std::string(verify::kDefaultPrompt)),
          rig.kind,      thread_count == 0 ? get_usable_core_count() : thread_count,
          options,       !flags.no_flash_attention};
}

// Compares `result` with the reference's forward pass. If the reference cannot run the model, its
// values are empty and the error is NaN.
verify::EndToEndComparison compare_with_reference(const VerifyFlags& flags,
                                                  const fuzz::ExternalModelReport& result,
                                                  ThreadPool& pool) {
  verify::EndToEndComparison end_to_end{.relative_error = NAN};
  try {
    end_to_end = run_with_activity("running the reference alone", [&] {
      return verify::compare_end_to_end(flags.model.open_file(), result.recording, &pool);
    });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported && error.code() != ErrorCode::invalid_model) throw;
    log(LogLevel::warning, "the output is not compared with the reference: {}", error.what());
  }
  if (flags.dump_directory) write_dump_files(*flags.dump_directory, result.recording, end_to_end);
  return end_to_end;
}

void print_external_report(const VerifyFlags& flags, const fuzz::ExternalModelReport& result,
                           double relative_error) {
  const size_t token_count = result.recording.tokens.size();
  const bool has_case = result.failed_node && result.failed_node->test_case;
  if (flags.json) {
    JsonObjectText summary =
        print_json_stages(result.report, result.get_verdict(), token_count, relative_error);
    JsonObjectText unchecked;
    for (const auto& [reason, count] : result.unchecked_node_counts)
      unchecked.add_member(reason, count);
    summary.add_member("target", result.version)
        .add_member("checked_nodes", result.checked_node_count)
        .add_member("unchecked_nodes", unchecked);
    if (result.failed_node) {
      summary.add_member("op", result.failed_node->op)
          .add_member("backend", result.failed_node->backend);
    }
    if (has_case) summary.add_member("case", flags.case_path);
    fmt::print("{}\n", summary.get_text());
    return;
  }
  print_text(result.report, token_count, relative_error);
  for (const auto& [reason, count] : result.unchecked_node_counts) {
    fmt::print("Not checked, {} times: {}\n", count, reason);
  }
  if (has_case) {
    fmt::print("To run that op alone, on its real inputs:\n  {}{}\n",
               fuzz::format_replay_command(flags.case_path),
               fuzz::format_target_flag(flags.target));
  }
  if (!result.report.has_passed()) return;
  fmt::print("{}: {} nodes are within their error bounds in {}.\n",
             result.unchecked_node_counts.empty() ? "PASSED" : "INCOMPLETE",
             result.checked_node_count, result.version);
}

ExitStatus run_external_verify(const VerifyFlags& flags) {
  const fuzz::ExternalModelOptions options = make_external_options(flags);
  prepare_dump_directory(flags);
  ThreadPool pool(options.thread_count);
  fuzz::ExternalModelReport result = run_with_activity("checking each node", [&] {
    return fuzz::verify_external_model(flags.target, options, &pool);
  });
  double relative_error = NAN;
  if (!result.recording.tokens.empty()) {
    const verify::EndToEndComparison end_to_end = compare_with_reference(flags, result, pool);
    relative_error = end_to_end.relative_error;
    result.check_output_distances(end_to_end.reference);
  }
  // The failure is printed even if its case cannot be written.
  print_external_report(flags, result, relative_error);
  if (result.failed_node && result.failed_node->test_case) {
    create_directories(std::filesystem::absolute(flags.case_path).parent_path());
    write_file_atomically(flags.case_path, format_case(*result.failed_node->test_case));
  }
  return result.get_verdict() == "pass" ? ExitStatus::ok : ExitStatus::failed;
}

ExitStatus run_verify(const VerifyFlags& flags) {
  const ModelFile file = flags.model.open_file();
  const std::vector<Token> tokens = verify::get_verification_tokens(file, flags.prompt);
  prepare_dump_directory(flags);
  const Rig rig = flags.model.open_rig();
  Model model = load_model(
      file, rig, verify::reserve_token_capacity(flags.model.get_options(), tokens.size()));

  ThreadPool pool(flags.model.get_rig_flags().get_options().thread_count);
  const verify::Recording recording = run_with_activity(
      "checking each node", [&] { return verify::record_run(model, tokens, &pool); });
  const verify::Report report = run_with_activity(
      "checking each layer", [&] { return verify::compare_layers(file, recording); });
  const verify::EndToEndComparison end_to_end =
      run_with_activity("running the reference alone",
                        [&] { return verify::compare_end_to_end(file, recording, &pool); });
  if (flags.dump_directory) write_dump_files(*flags.dump_directory, recording, end_to_end);
  if (flags.json) {
    const std::string_view verdict = report.has_passed() ? "pass" : "mismatch";
    fmt::print(
        "{}\n",
        print_json_stages(report, verdict, tokens.size(), end_to_end.relative_error).get_text());
  } else {
    print_text(report, tokens.size(), end_to_end.relative_error);
    if (report.has_passed()) {
      fmt::print(
          "PASSED: every node is within its error bound, and every layer matches the reference.\n");
    }
  }
  return report.has_passed() ? ExitStatus::ok : ExitStatus::failed;
}

}  // namespace

void add_verify_command(Command& root) {
  auto flags = std::make_shared<VerifyFlags>();
  Command command =
      root.add_command("verify", "Check a model, layer by layer, against the reference",
                       "synthetic:tiny-gemma3:q4_k_m --rig sim:8x6.1");
  flags->model.add_to(command);
  command.add_option("--prompt", flags->prompt, "Raw text to run; by default a fixed sentence");
  command.add_option("--dump", flags->dump_directory,
                     "Output directory for tokens.npy, logits.npy and reference.npy");
  command.add_option("--target", flags->target,
                     "The runtime under test: temper, or ggml[@VERSION] for that llama.cpp");
  command.add_option("-o,--out", flags->case_path,
                     "With --target, the output path of the wrong op's case");
  command.add_flag("--no-flash-attention", flags->no_flash_attention,
                   "With --target, turn off its flash attention");
  command.add_flag("--json", flags->json,
                   "Print a JSON object for each layer, and one for the verdict");
  command.set_action([flags] {
    return flags->target == "temper" ? run_verify(*flags) : run_external_verify(*flags);
  });
}

}  // namespace temper::cli

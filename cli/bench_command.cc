#include <fmt/core.h>

#include <memory>

#include "cli/activity.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/speculation_flags.h"
#include "runtime/engine/measure.h"
#include "runtime/formats/json_writer.h"
#include "runtime/model/hyperparameters.h"
#include "runtime/model/model_spec.h"

namespace temper::cli {
namespace {

struct BenchFlags {
  ModelFlags model;
  SpeculationFlags speculation;
  Workload workload;
  int64_t parallel = 1;
  bool json = false;
};

JsonText make_json_rate(std::optional<double> rate) { return rate ? JsonText(*rate) : nullptr; }

// Returns null if speculation is not measured. Only it needs a tokenizer.
std::unique_ptr<const Tokenizer> load_speculation_tokenizer(const BenchFlags& flags,
                                                            const ModelFile& file) {
  if (!flags.speculation.is_enabled() || flags.workload.decode_token_count == 0 ||
      !has_tokenizer(file) || read_model_config(file).is_encoder)
    return nullptr;
  try {
    return load_tokenizer(file);
  } catch (const Error& error) {
    log(LogLevel::warning, "speculation is not measured: {}", error.what());
    return nullptr;
  }
}

std::optional<SpeculativeSpeed> run_speculation(const BenchFlags& flags, const ModelFile& file,
                                                const Rig& rig, ModelOptions options) {
  const auto tokenizer = load_speculation_tokenizer(flags, file);
  if (!tokenizer) return std::nullopt;
  const int64_t token_count = flags.workload.decode_token_count;
  options.context_length = flags.model.get_options().context_length.value_or(
      std::min(kSpeculationPromptLength + token_count, read_model_config(file).context_length));
  options.logit_row_count = flags.speculation.get_logit_row_count();
  Model model = load_model(file, rig, options);
  const auto draft = flags.speculation.load_draft_model(file, model, rig, options);
  return run_with_activity("measuring speculation", [&] {
    return measure_speculation(model, *tokenizer, {draft.get()}, token_count);
  });
}

ExitStatus run_bench(const BenchFlags& flags) {
  const Workload& workload = flags.workload;
  for (const int64_t count :
       {workload.prompt_token_count, workload.decode_token_count, workload.depth}) {
    if (count < 0 || count > Hyperparameters::kMaxCount) {
      fail(ErrorCode::invalid_argument, "--prompt, --generate and --depth must be from 0 to {}",
           Hyperparameters::kMaxCount);
    }
  }
  ModelOptions options = flags.model.get_options();
  options.context_length = options.context_length.value_or(workload.get_context_length());
  options.sequence_count = flags.parallel;

  const Stopwatch clock;
  const Rig rig = flags.model.open_rig();
  const ModelFile file = flags.model.open_file();
  double load_seconds = 0;
  const auto [prefill, decode] = [&] {
    Model model = load_model(file, rig, options);
    load_seconds = clock.get_elapsed().count();
    return run_with_activity("measuring", [&] { return measure_speed(model, workload); });
  }();
  const std::optional<SpeculativeSpeed> speculative = run_speculation(flags, file, rig, options);

  if (flags.json) {
    const JsonObjectText object{{"prefill_tokens_per_second", make_json_rate(prefill)},
                                {"decode_tokens_per_second", make_json_rate(decode)},
                                {"speculative_tokens_per_second",
                                 speculative ? JsonText(speculative->tokens_per_second) : nullptr},
                                {"speculative_tokens_per_pass",
                                 speculative ? JsonText(speculative->tokens_per_pass) : nullptr},
                                {"load_seconds", load_seconds}};
    fmt::print("{}\n", object.get_text());
    return ExitStatus::ok;
  }
  fmt::print("load     {:9.2f} s\n", load_seconds);
  const auto print_rate = [&](std::string_view phase, std::optional<double> rate,
                              int64_t token_count) {
    if (!rate) return;
    fmt::print("{:8} {:9.2f} tokens/s  ({} x {} tokens, from position {})\n", phase, *rate,
               flags.parallel, token_count, workload.depth);
  };
  print_rate("prefill", prefill, workload.prompt_token_count);
  print_rate("decode", decode, workload.decode_token_count);
  if (speculative) {
    fmt::print("copy     {:9.2f} tokens/s  (with speculation, {:.1f} tokens a pass)\n",
               speculative->tokens_per_second, speculative->tokens_per_pass);
  }
  return ExitStatus::ok;
}

}  // namespace

void add_bench_command(Command& root) {
  const auto flags = std::make_shared<BenchFlags>();
  Command command = root.add_command("bench", "Measure a model's tokens per second",
                                     "synthetic:llama-3.2-1b:q4_0 --prompt 512 --generate 64");
  flags->model.add_to(command);
  flags->speculation.add_to(command);
  command.add_option("--prompt", flags->workload.prompt_token_count, "Tokens to prefill");
  command.add_option("--generate", flags->workload.decode_token_count, "Tokens to decode");
  command.add_option("--depth", flags->workload.depth,
                     "Tokens in the cache before each measurement");
  command.add_option("--parallel", flags->parallel, "Sequences at once; the rates are their sum");
  command.add_flag("--json", flags->json, "Print one JSON object");
  command.set_action([flags] { return run_bench(*flags); });
}

}  // namespace temper::cli

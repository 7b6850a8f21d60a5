#include <fmt/core.h>

#include <memory>

#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/model_flags.h"
#include "runtime/base/status_line.h"
#include "runtime/engine/measure.h"
#include "runtime/formats/json_writer.h"
#include "runtime/text/text_file.h"

namespace temper::cli {
namespace {

// llama.cpp's default, so that figures can be compared.
constexpr int64_t kDefaultWindow = 512;

struct PerplexityFlags {
  ModelFlags model;
  std::string path;
  bool json = false;
};

// Measures the perplexity of `tokens`. If `stop` is requested, returns the result of the windows
// completed so far.
Perplexity measure_until_interrupted(Model& model, std::span<const Token> tokens,
                                     std::optional<Token> bos, const std::stop_token& stop) {
  StatusLine status;
  Perplexity latest;
  try {
    return measure_perplexity(model, tokens, bos, [&](const Perplexity& partial_result) {
      latest = partial_result;
      status.show(
          fmt::format("{:.4f} after {} tokens", partial_result.value, partial_result.token_count));
      if (stop.stop_requested()) fail(ErrorCode::cancelled, "interrupted");
    });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::cancelled) throw;
    status.finish("Interrupted: the result covers the windows completed so far.");
    return latest;
  }
}

ExitStatus run_perplexity(const PerplexityFlags& flags) {
  const std::string text = read_text(flags.path);
  const ModelFile file = flags.model.open_file();
  const std::unique_ptr<const Tokenizer> tokenizer = load_tokenizer(file);
  const SpecialTokens& special = tokenizer->get_special_tokens();
  const std::vector<Token> tokens = tokenizer->encode_prompt(text, ControlTokens::as_text);

  ModelOptions options = flags.model.get_options();
  options.context_length = options.context_length.value_or(kDefaultWindow);
  options.logit_row_count = *options.context_length / 2;
  const Interrupt interrupt;
  const Rig rig = flags.model.open_rig();
  Model model = load_model(file, rig, options);
  const Perplexity result = measure_until_interrupted(
      model, tokens, special.add_bos ? special.bos : std::nullopt, interrupt.get_token());
  if (flags.json) {
    const JsonObjectText object{{"perplexity", result.value},
                                {"standard_error", result.standard_error},
                                {"tokens", result.token_count}};
    fmt::print("{}\n", object.get_text());
  } else {
    fmt::print("perplexity {:.4f} +/- {:.4f}, over {} tokens\n", result.value,
               result.standard_error, result.token_count);
  }
  return interrupt.get_token().stop_requested() ? ExitStatus::failed : ExitStatus::ok;
}

}  // namespace

void add_perplexity_command(Command& root) {
  const auto flags = std::make_shared<PerplexityFlags>();
  Command command = root.add_command("perplexity", "Measure how well a model predicts a text",
                                     "model.gguf book.txt");
  flags->model.add_to(command);
  command.add_option("FILE", flags->path, "A text, or - for standard input",
                     Command::Presence::required);
  command.add_flag("--json", flags->json, "Print one JSON object");
  command.set_action([flags] { return run_perplexity(*flags); });
}

}  // namespace temper::cli

#include <fmt/core.h>

#include <algorithm>
#include <memory>

#include "cli/commands.h"
#include "cli/model_flags.h"
#include "runtime/base/lines.h"
#include "runtime/engine/embeddings.h"
#include "runtime/formats/json_writer.h"
#include "runtime/text/text_file.h"

namespace temper::cli {
namespace {

constexpr int64_t kMaxWindowsPerPass = 32;

struct EmbedFlags {
  ModelFlags model;
  std::vector<std::string> texts;
  bool no_normalize = false;
  bool json = false;
};

// Returns `options` with a KV cache just large enough for the windows of `inputs`.
ModelOptions size_cache_for_inputs(ModelOptions options, std::span<const EmbeddingInput> inputs) {
  int64_t window_count = 0;
  int64_t max_length = 1;
  for (const EmbeddingInput& input : inputs) {
    window_count += std::ssize(input.windows);
    for (const auto& window : input.windows) max_length = std::max(max_length, std::ssize(window));
  }
  options.context_length = max_length;
  // Each sequence takes a KV cache for `max_length` tokens, so long windows get fewer sequences.
  options.sequence_count =
      std::max<int64_t>(1, std::min({window_count, kMaxWindowsPerPass,
                                     ModelOptions::kDefaultContextLength / max_length}));
  return options;
}

std::vector<EmbeddingInput> make_inputs(std::span<const std::string_view> texts,
                                        const Tokenizer& tokenizer, const ModelConfig& config,
                                        int64_t context_length) {
  if (context_length < 1) fail(ErrorCode::invalid_argument, "--context must be at least 1");
  std::vector<EmbeddingInput> inputs;
  for (const std::string_view text : texts) {
    inputs.push_back(make_embedding_input(text, tokenizer, config, context_length));
    if (inputs.back().windows.empty()) {
      fail(ErrorCode::invalid_argument, "text {} has no tokens", inputs.size());
    }
  }
  return inputs;
}

void print_embedding(const Embedding& embedding, size_t window_count, bool as_json) {
  const JsonText list = JsonText::make_array(embedding);
  const JsonObjectText object{{"embedding", list}, {"windows", window_count}};
  fmt::print("{}\n", as_json ? object.get_text() : list.get_text());
}

ExitStatus embed_texts(const EmbedFlags& flags) {
  const std::string standard_input = flags.texts.empty() ? read_text("-") : "";
  std::vector<std::string_view> texts = split_lines(standard_input);
  texts.insert(texts.end(), flags.texts.begin(), flags.texts.end());
  const ModelFile file = flags.model.open_file();
  const ModelConfig config = read_model_config(file);
  const std::unique_ptr<const Tokenizer> tokenizer = load_tokenizer(file);
  ModelOptions options = flags.model.get_options();
  options.lazy_packing = true;
  std::vector<EmbeddingInput> inputs = make_inputs(
      texts, *tokenizer, config, options.context_length.value_or(config.context_length));

  const Rig rig = flags.model.open_rig();
  options = size_cache_for_inputs(options, inputs);
  Model model = load_model_to_fit(file, rig, options);
  const int64_t window_length = model.get_limits().context_length;
  if (window_length < options.context_length) {
    inputs = make_inputs(texts, *tokenizer, config, window_length);
  }
  const auto split_count = std::ranges::count_if(
      inputs, [](const EmbeddingInput& input) { return input.windows.size() > 1; });
  if (split_count > 0) {
    log(LogLevel::warning, "{} of {} texts exceed {} tokens, and are averaged over several windows",
        split_count, inputs.size(), window_length);
  }
  std::vector<Embedding> embeddings =
      run_with_activity("embedding", [&] { return embed(model, inputs); });
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!flags.no_normalize) normalize(embeddings[index]);
    print_embedding(embeddings[index], inputs[index].windows.size(), flags.json);
  }
  return ExitStatus::ok;
}

}  // namespace

void add_embed_command(Command& root) {
  const auto flags = std::make_shared<EmbedFlags>();
  Command command =
      root.add_command("embed", "Print each text's embedding, one to a line",
                       R"(hf.co/sentence-transformers/all-MiniLM-L6-v2 "A first text" "A second")");
  flags->model.add_to(command);
  command.add_option("TEXT", flags->texts, "Without any: each line of standard input");
  command.add_flag("--no-normalize", flags->no_normalize,
                   "Do not scale embeddings to a length of 1");
  command.add_flag("--json", flags->json, "Print a JSON object for each text");
  command.set_action([flags] { return embed_texts(*flags); });
}

}  // namespace temper::cli

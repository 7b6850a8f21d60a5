#include "runtime/model/embedding_config.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/formats/json.h"
#include "runtime/model/hyperparameters.h"

namespace temper {
namespace {

// Returns `limit`, or the value of `key` if that is smaller. A tokenizer without a limit has 1e30.
int64_t apply_limit(const Metadata& metadata, std::string_view key, int64_t limit) {
  const auto value = metadata.get_or<double>(key, static_cast<double>(limit));
  if (value < 1) metadata.throw_invalid(key, fmt::format("is {}, and must be at least 1", value));
  return static_cast<int64_t>(std::min(value, static_cast<double>(limit)));
}

// Returns the length limit of tokenizer_config.json as metadata. The file can list thousands of
// tokens, which read_auxiliary_metadata() would turn into keys.
Metadata read_tokenizer_limit(const ModelFile& file) {
  const std::optional<std::string> path = file.find_auxiliary_file("tokenizer_config.json");
  if (!path) return Metadata();
  Metadata metadata(*path);
  const JsonDocument document = JsonDocument::parse_file(*path);
  if (const Json limit = document.get_root()["model_max_length"]; !limit.is_null()) {
    metadata.set("model_max_length", limit.get_number());
  }
  return metadata;
}

void require_text(const Metadata& metadata, std::string_view key, std::string_view expected) {
  const auto actual = metadata.get_or<std::string_view>(key, expected);
  if (actual != expected) throw_unsupported_key(metadata, key, fmt::format("'{}'", actual));
}

// Returns the config.json of entry `index` of `modules`, the contents of modules.json.
Metadata read_module_config(const ModelFile& file, const Metadata& modules, size_t index) {
  const std::string key = fmt::format("{}.path", index);
  const auto path = modules.get_or<std::string>(key, "");
  if (path.find('/') != std::string::npos || path == "..") {
    modules.throw_invalid(key, "must be the name of a subdirectory");
  }
  return file.read_auxiliary_metadata(path + "/config.json");
}

// Checks that modules.json lists only a transformer, pooling and normalization, and returns the
// pooling module's config, which is empty if the model has none.
Metadata read_pooling_module(const ModelFile& file) {
  const Metadata modules = file.read_auxiliary_metadata("modules.json");
  Metadata pooling = file.read_auxiliary_metadata("1_Pooling/config.json");
  for (size_t index = 0; modules.contains(fmt::format("{}.type", index)); ++index) {
    const std::string key = fmt::format("{}.type", index);
    const auto type = modules.get<std::string_view>(key);
    const auto is_module = [&](std::string_view suffix) {
      return type.starts_with("sentence_transformers.") && type.ends_with(suffix);
    };
    if (is_module(".Transformer")) {
      require_text(modules, fmt::format("{}.path", index), "");
    } else if (is_module(".Pooling")) {
      pooling = read_module_config(file, modules, index);
      if (pooling.get_entries().empty()) {
        modules.throw_invalid(key, fmt::format("requires {}", pooling.get_source()));
      }
    } else if (is_module(".Normalize")) {
      require_text(read_module_config(file, modules, index), "module_input_name",
                   "sentence_embedding");
    } else {
      throw_unsupported_key(modules, key, fmt::format("the module '{}'", type));
    }
  }
  return pooling;
}

Pooling read_pooling_mode(const Metadata& module) {
  struct Mode {
    std::string_view name;
    std::string_view legacy_flag;
    std::optional<Pooling> pooling;
  };
  constexpr auto kModes = std::to_array<Mode>({
      {"mean", "pooling_mode_mean_tokens", Pooling::mean},
      {"cls", "pooling_mode_cls_token", Pooling::first},
      {"lasttoken", "pooling_mode_lasttoken", Pooling::last},
      {"max", "pooling_mode_max_tokens", std::nullopt},
      {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", std::nullopt},
      {"weightedmean", "pooling_mode_weightedmean_tokens", std::nullopt},
  });
  std::string_view key = "pooling_mode";
  auto names = module.get_or<std::vector<std::string_view>>(key, {});
  for (const Mode& mode : kModes) {
    if (module.contains("pooling_mode") || !module.get_or<bool>(mode.legacy_flag, false)) continue;
    names.push_back(mode.name);
    key = mode.legacy_flag;
  }
  if (names.empty()) return Pooling::mean;
  if (names.size() > 1) throw_unsupported_key(module, key, "several pooling modes at once");
  const auto* mode = std::ranges::find(kModes, names.front(), &Mode::name);
  if (mode != kModes.end() && mode->pooling) return *mode->pooling;
  throw_unsupported_key(module, key, fmt::format("'{}' pooling", names.front()));
}

// Returns the options of the transformer module. Old models name the file after their architecture.
Metadata read_transformer_module(const ModelFile& file) {
  for (const char* family :
       {"bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"}) {
    Metadata module = file.read_auxiliary_metadata(fmt::format("sentence_{}_config.json", family));
    if (!module.get_entries().empty()) return module;
  }
  return Metadata();
}

// sentence-transformers passes these options on to transformers, so an unknown one is not inert.
void check_transformer_module(const Metadata& module) {
  constexpr auto kRequiredValues = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"transformer_task", "feature-extraction"},
      {"modality_config.text.method", "forward"},
      {"modality_config.text.method_output_name", "last_hidden_state"},
      {"module_output_name", "token_embeddings"},
  });
  // The tokenizer implements do_lower_case. The last three do not affect results.
  constexpr std::array kAcceptedSuffixes = {"max_seq_length", "do_lower_case", "unpad_inputs",
                                            "trust_remote_code", "backend"};
  for (const auto& [key, value] : kRequiredValues) require_text(module, key, value);
  for (const auto& entry : module.get_entries()) {
    const std::string& key = entry.first;
    const bool is_known =
        std::ranges::any_of(kRequiredValues, [&](const auto& pair) { return pair.first == key; }) ||
        std::ranges::any_of(kAcceptedSuffixes, [&](const char* end) { return key.ends_with(end); });
    if (!is_known) throw_unsupported_key(module, key, "an option of the transformer module");
  }
}

void read_sentence_transformers_files(const ModelFile& file, EmbeddingConfig& embedding) {
  const Metadata pooling = read_pooling_module(file);
  if (!pooling.get_entries().empty()) embedding.pooling = read_pooling_mode(pooling);

  const Metadata transformer = read_transformer_module(file);
  check_transformer_module(transformer);
  embedding.window_length =
      transformer.contains("max_seq_length")
          ? apply_limit(transformer, "max_seq_length", embedding.window_length)
          : apply_limit(read_tokenizer_limit(file), "model_max_length", embedding.window_length);

  const Metadata model = file.read_auxiliary_metadata("config_sentence_transformers.json");
  require_text(model, "model_type", "SentenceTransformer");
  embedding.dimension_count = apply_limit(model, "truncate_dim", embedding.dimension_count);
  if (const auto name = model.find<std::string>("default_prompt_name")) {
    embedding.prompt = model.get<std::string>("prompts." + *name);
  }
  if (!embedding.prompt.empty() && !pooling.get_or<bool>("include_prompt", true)) {
    throw_unsupported_key(pooling, "include_prompt", "pooling that excludes the default prompt");
  }
}

void read_gguf_keys(const Hyperparameters& hyperparameters, EmbeddingConfig& embedding) {
  const Key pooling_key{"pooling_type", ""};
  const int64_t pooling = hyperparameters.find<int64_t>(pooling_key).value_or(0);
  if (pooling < 0 || pooling > static_cast<int64_t>(Pooling::last)) {
    hyperparameters.throw_unsupported(pooling_key, "ranking");
  }
  if (pooling != 0) embedding.pooling = static_cast<Pooling>(pooling);
  const auto read_limit = [&](const char* name, int64_t limit) {
    return std::min(limit, hyperparameters.get_count({name, ""}, limit));
  };
  embedding.window_length = read_limit("temper.embedding_window", embedding.window_length);
  embedding.dimension_count = read_limit("temper.embedding_dimensions", embedding.dimension_count);
  embedding.prompt =
      hyperparameters.find<std::string>({"temper.embedding_prompt", ""}).value_or("");
}

}  // namespace

EmbeddingConfig make_default_embedding_config(const ModelConfig& config) {
  return {.pooling = config.is_encoder ? Pooling::mean : Pooling::last,
          .window_length = config.context_length,
          .dimension_count = config.hidden_size};
}

EmbeddingConfig read_embedding_config(const Hyperparameters& hyperparameters,
                                      const ModelConfig& config) {
  EmbeddingConfig embedding = make_default_embedding_config(config);
  if (hyperparameters.is_gguf()) {
    read_gguf_keys(hyperparameters, embedding);
  } else {
    read_sentence_transformers_files(hyperparameters.get_file(), embedding);
  }
  return embedding;
}

}  // namespace temper

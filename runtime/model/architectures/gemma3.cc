// The text model of Gemma 3: five sliding-window layers per global one, each type with its own
// RoPE, and norms of the query and key heads.
#include <algorithm>

#include "runtime/model/architectures/gemma.h"

namespace temper {
namespace {

constexpr int64_t kLongContextLength = 131072;

// Returns whether Ollama wrote the GGUF file, by the rule that Ollama itself applies.
bool is_ollama_file(const Hyperparameters& hyperparameters) {
  const auto is_vision_tensor = [](const StoredTensor& tensor) {
    return tensor.name.starts_with("v.") || tensor.name.starts_with("mm.");
  };
  return hyperparameters.is_gguf() &&
         (hyperparameters.has_key({"rope.global.freq_base", ""}) ||
          hyperparameters.has_key({"rope.local.freq_base", ""}) ||
          !hyperparameters.has_key({"attention.layer_norm_rms_epsilon", ""}) ||
          std::ranges::any_of(hyperparameters.get_file().get_tensors(), is_vision_tensor));
}

Rope read_global_rope(const Hyperparameters& hyperparameters, const ModelConfig& config) {
  const bool is_ollama = is_ollama_file(hyperparameters);
  // llama.cpp has the same default base for every architecture.
  const double default_base = hyperparameters.is_gguf() && !is_ollama ? 1e4 : 1e6;
  Rope rope =
      read_rope(hyperparameters, config.head_dim, {default_base, RopeLayers::full_attention});
  // Ollama's files leave out the scaling that the long-context models were trained with.
  const auto type = hyperparameters.find<std::string_view>({"rope.scaling.type", ""});
  if (is_ollama && config.context_length >= kLongContextLength &&
      type.value_or("linear") == "linear" &&
      !hyperparameters.has_key({"rope.scaling.factor", ""})) {
    for (double& frequency : rope.frequencies) frequency /= 8;
  }
  return rope;
}

void add_local_layers(ModelConfig& config, const Hyperparameters& hyperparameters) {
  const Key window{"attention.sliding_window", "sliding_window"};
  if (hyperparameters.is_gguf() && hyperparameters.find<int64_t>(window).value_or(0) == 0) return;
  const Key period{"attention.sliding_window_pattern", "sliding_window_pattern"};
  add_sliding_window_layers(
      config, hyperparameters,
      {hyperparameters.get_count(window, 4096),
       read_rope(hyperparameters, config.head_dim, {.layers = RopeLayers::sliding_attention})},
      [&](int64_t layer) { return (layer + 1) % hyperparameters.get_count(period, 6) != 0; });
}

// Returns the cap on the logits, or 0 if there is none.
float read_logit_softcap(const Hyperparameters& hyperparameters, const ModelConfig& config) {
  const Key key{"final_logit_softcapping", "final_logit_softcapping"};
  if (hyperparameters.find<double>(key).value_or(0) == 0) return 0;
  // Ollama's files of the sliding-window models carry Gemma 2's cap, which they were not trained
  // with.
  const auto window = hyperparameters.find<int64_t>({"attention.sliding_window", ""}).value_or(0);
  if (is_ollama_file(hyperparameters) && window > 0 && window < config.context_length) return 0;
  // In transformers, only the text-only model applies the cap.
  const Metadata& metadata = hyperparameters.get_file().get_metadata();
  if (metadata.find<std::string_view>("model_type") == "gemma3") return 0;
  return static_cast<float>(hyperparameters.get_positive(key));
}

void reject_variants(const Hyperparameters& hyperparameters) {
  // Ollama labels EmbeddingGemma a gemma3 too, and gives it a pooling type.
  const Key embedding{"pooling_type", "use_bidirectional_attention"};
  if (hyperparameters.is_gguf() ? hyperparameters.has_key(embedding)
                                : hyperparameters.find<bool>(embedding).value_or(false)) {
    hyperparameters.throw_unsupported(embedding, "EmbeddingGemma");
  }
  hyperparameters.require_absent({"", "attn_logit_softcapping"}, "capped attention scores");
}

ModelConfig read_config(const Hyperparameters& hyperparameters) {
  reject_variants(hyperparameters);
  ModelConfig config = read_gemma_config(hyperparameters, kLongContextLength, 62);
  config.attention_kinds = {{.rope = read_global_rope(hyperparameters, config)}};
  add_local_layers(config, hyperparameters);
  // The cap depends on the file's own context length, so it is read before that is extended.
  config.logit_softcap = read_logit_softcap(hyperparameters, config);
  // The published context lengths already include the linear scaling.
  if (config.attention_kinds.front().rope.scaling.type == RopeScaling::Type::yarn) {
    extend_context_length(config);
  }
  return config;
}

}  // namespace

Architecture make_gemma3_architecture() {
  Architecture gemma = make_common_gemma();
  gemma.name = "gemma3";
  gemma.model_types = {"gemma3", "gemma3_text"};
  gemma.read_config = read_config;
  add_head_norms(gemma);
  return gemma;
}

}  // namespace temper

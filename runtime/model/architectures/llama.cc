// Llama 2 and 3, and the models that share their layout, such as Mistral and SmolLM2.
#include "runtime/model/architectures/decoder.h"

namespace temper {
namespace {

ModelConfig read_config(const Hyperparameters& hyperparameters) {
  ModelConfig config = read_decoder_config(hyperparameters);
  Rope& rope = config.attention_kinds.front().rope;
  // Conversion to GGUF reorders the rows of the query and key matrices.
  if (hyperparameters.is_gguf()) rope.pairing = RopePairing::adjacent;

  const bool is_mistral = hyperparameters.find<std::string_view>({"", "model_type"}) == "mistral";
  for (const Key& key : {Key{"", "attention_bias"}, {"", "mlp_bias"}}) {
    if (is_mistral) hyperparameters.require_flag(key, false, "biases in Mistral");
  }
  // Mistral has a sliding window in every layer, unless config.json sets it to null.
  if (hyperparameters.is_gguf() ? hyperparameters.has_key(kSlidingWindowKey)
                                : is_mistral && !hyperparameters.is_null("sliding_window")) {
    add_sliding_window_layers(config, hyperparameters,
                              {hyperparameters.get_count(kSlidingWindowKey, 4096), rope},
                              [](int64_t) { return true; });
  }
  return config;
}

}  // namespace

Architecture make_llama_architecture() {
  Architecture llama = make_common_decoder();
  llama.name = "llama";
  llama.model_types = {"llama", "mistral"};
  llama.read_config = read_config;
  for (TensorRole& role : llama.layer_tensors) {
    if (!role.hugging_face_name.starts_with("mlp.")) continue;
    role.bias = Presence::optional;
    role.bias_key = "mlp_bias";
  }
  return llama;
}

}  // namespace temper

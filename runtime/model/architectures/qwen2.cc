// Qwen2 and Qwen2.5: the common decoder, with biases on queries, keys and values.
#include "runtime/model/architectures/decoder.h"

namespace temper {

bool has_qwen_window(const Hyperparameters& hyperparameters) {
  if (hyperparameters.is_gguf()) return hyperparameters.has_key(kSlidingWindowKey);
  return hyperparameters.find<bool>({"", "use_sliding_window"}).value_or(false) &&
         !hyperparameters.is_null("sliding_window");
}

ModelConfig read_qwen_config(const Hyperparameters& hyperparameters, const SizeDefaults& defaults) {
  ModelConfig config = read_decoder_config(hyperparameters, defaults);
  if (has_qwen_window(hyperparameters)) {
    const int64_t first_sliding_layer =
        hyperparameters.find<int64_t>({"", "max_window_layers"}).value_or(28);
    add_sliding_window_layers(
        config, hyperparameters,
        {hyperparameters.get_count(kSlidingWindowKey, 4096), config.attention_kinds.front().rope},
        [&](int64_t layer) { return layer >= first_sliding_layer; });
  }
  return config;
}

Architecture make_qwen2_architecture() {
  Architecture qwen = make_common_decoder();
  qwen.name = "qwen2";
  qwen.model_types = {"qwen2"};
  qwen.read_config = [](const Hyperparameters& hyperparameters) {
    return read_qwen_config(hyperparameters);
  };
  for (TensorRole& role : qwen.layer_tensors) {
    const bool is_biased = role.name == "attn_q" || role.name == "attn_k" || role.name == "attn_v";
    role.bias = is_biased ? Presence::required : Presence::absent;
  }
  return qwen;
}

}  // namespace temper

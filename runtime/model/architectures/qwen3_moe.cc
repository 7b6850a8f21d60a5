// Qwen3-MoE: Qwen3's attention, with a mixture of experts in every layer.
#include <algorithm>

#include "runtime/model/architectures/decoder.h"
#include "runtime/model/architectures/experts.h"

namespace temper {
namespace {

int64_t read_expert_size(const Hyperparameters& hyperparameters, const ModelConfig& config) {
  const int64_t gguf_default =
      std::max<int64_t>(config.intermediate_size / config.experts.used_count, 1);
  return hyperparameters.get_count({"expert_feed_forward_length", "moe_intermediate_size"},
                                   hyperparameters.is_gguf() ? gguf_default : 768);
}

ModelConfig read_config(const Hyperparameters& hyperparameters) {
  const bool is_gguf = hyperparameters.is_gguf();
  constexpr std::string_view kDenseLayers = "layers without experts";
  hyperparameters.require_number({"", "decoder_sparse_step"}, 1, kDenseLayers);
  if (const Key key{"", "mlp_only_layers"};
      !hyperparameters.find<std::vector<int64_t>>(key).value_or(std::vector<int64_t>()).empty()) {
    hyperparameters.throw_unsupported(key, kDenseLayers);
  }
  SizeDefaults defaults{.intermediate_size = 6144, .has_experts = true};
  if (!is_gguf) defaults.kv_head_count = 4;
  ModelConfig config = read_decoder_config(hyperparameters, defaults);
  config.experts = read_expert_counts(hyperparameters, 128, 8);
  config.experts.normalizes_weights =
      hyperparameters.find<bool>({"temper.expert_weights_norm", "norm_topk_prob"})
          .value_or(is_gguf);
  config.intermediate_size = read_expert_size(hyperparameters, config);
  if (has_qwen_window(hyperparameters)) add_uniform_window(config, hyperparameters);
  return config;
}

}  // namespace

Architecture make_qwen3_moe_architecture() {
  Architecture qwen = make_common_decoder();
  qwen.name = "qwen3moe";
  qwen.model_types = {"qwen3_moe"};
  qwen.read_config = read_config;
  qwen.rewrite_layer_tensors = stack_experts;
  add_head_norms(qwen);
  add_expert_roles(qwen, "mlp.gate");
  return qwen;
}

}  // namespace temper

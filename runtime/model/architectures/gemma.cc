#include "runtime/model/architectures/gemma.h"

#include <algorithm>
#include <cmath>

#include "runtime/model/graph_builder.h"

namespace temper {
namespace {

// Returns the value whose square root divides the attention scores.
double read_query_scalar(const Hyperparameters& hyperparameters, const ModelConfig& config,
                         int64_t layer_count_27b) {
  if (!hyperparameters.is_gguf())
    return hyperparameters.get_positive({"", "query_pre_attn_scalar"}, 256);
  const int64_t divisor = config.layer_count == layer_count_27b
                              ? std::max<int64_t>(config.hidden_size / config.head_count, 1)
                              : config.head_dim;
  return static_cast<double>(divisor);
}

NodeId build_embedding(ModelGraphBuilder& builder) {
  return builder.add_scale("token_embd.scaled",
                           builder.add_embedding_lookup("token_embd", builder.get_tokens()),
                           std::sqrt(static_cast<float>(builder.get_config().hidden_size)));
}

NodeId build_layer(ModelGraphBuilder& builder, NodeId input) {
  const NodeId attended =
      builder.add_rms_norm("post_attention_norm",
                           build_self_attention(builder, builder.add_rms_norm("attn_norm", input)));
  const NodeId attention_residual =
      builder.add_op("middle", Op::add, {builder.get_residual_rows(input), attended});
  const NodeId ffn_output = build_gated_feed_forward(
      builder, builder.add_rms_norm("ffn_norm", attention_residual), Op::gelu_tanh);
  return builder.add_op("out", Op::add,
                        {attention_residual, builder.add_rms_norm("post_ffw_norm", ffn_output)});
}

}  // namespace

Architecture make_common_gemma() {
  Architecture gemma = make_common_decoder();
  gemma.build_embedding = build_embedding;
  gemma.build_layer = build_layer;
  std::vector<TensorRole>& roles = gemma.layer_tensors;
  std::ranges::find(roles, "ffn_norm", &TensorRole::name)->hugging_face_name =
      "pre_feedforward_layernorm";
  roles.push_back({"post_attention_norm", "post_attention_layernorm", Dimension::hidden_size});
  roles.push_back({"post_ffw_norm", "post_feedforward_layernorm", Dimension::hidden_size});
  return gemma;
}

ModelConfig read_gemma_config(const Hyperparameters& hyperparameters,
                              int64_t default_context_length, int64_t layer_count_27b) {
  hyperparameters.require_value({"", "hidden_activation"}, "gelu_pytorch_tanh");
  require_causal_attention(hyperparameters);
  // The multimodal models' config.json leaves out whatever equals these.
  ModelConfig config = read_sizes(
      hyperparameters,
      hyperparameters.is_gguf() ? SizeDefaults{} : SizeDefaults{8, 4, 256, default_context_length});
  config.epsilon = static_cast<float>(
      hyperparameters.get_positive({"attention.layer_norm_rms_epsilon", "rms_norm_eps"}, 1e-6));
  config.attention_scale = static_cast<float>(
      1 / std::sqrt(read_query_scalar(hyperparameters, config, layer_count_27b)));
  config.norm_weight_offset = hyperparameters.is_gguf() ? 0 : 1;
  return config;
}

}  // namespace temper

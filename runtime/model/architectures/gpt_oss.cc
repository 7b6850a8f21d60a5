// gpt-oss: alternating sliding-window and full attention with sinks, and a mixture of experts with
// biases and a clamped SwiGLU. The published experts are MXFP4.
#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "runtime/model/architectures/decoder.h"
#include "runtime/model/architectures/experts.h"
#include "runtime/model/unbound_tensors.h"

namespace temper {
namespace {

bool is_ollama_file(const Hyperparameters& hyperparameters) {
  const Metadata& metadata = hyperparameters.get_file().get_metadata();
  return metadata.find<std::string_view>("general.architecture") == "gptoss";
}

RopeOptions get_rope_options(const Hyperparameters& hyperparameters) {
  if (hyperparameters.is_gguf() && !is_ollama_file(hyperparameters)) return {};
  return {.default_base = 1.5e5,
          .default_scaling = {.type = RopeScaling::Type::yarn,
                              .factor = 32,
                              .original_context_length = 4096,
                              .truncate = false}};
}

ModelConfig read_config(const Hyperparameters& hyperparameters) {
  SizeDefaults defaults{.intermediate_size = 2880, .has_experts = true, .allows_mxfp4 = true};
  if (!hyperparameters.is_gguf()) {
    defaults.kv_head_count = 8;
    defaults.head_dim = 64;
  }
  ModelConfig config =
      read_decoder_config(hyperparameters, defaults, 1e-5, get_rope_options(hyperparameters));
  config.intermediate_size =
      hyperparameters.get_count({"expert_feed_forward_length", ""}, config.intermediate_size);
  config.experts = read_expert_counts(hyperparameters, 128, 4);
  config.experts.swiglu_alpha = static_cast<float>(
      hyperparameters.get_positive({"temper.swiglu_alpha", "swiglu_alpha"}, kDefaultSwigluAlpha));
  config.experts.swiglu_limit = static_cast<float>(
      hyperparameters.get_positive({"temper.swiglu_limit", "swiglu_limit"}, kDefaultSwigluLimit));
  add_alternating_window(config, hyperparameters, 128);
  return config;
}

// Ollama's files have other names for three tensors, and may have the original fused matrices.
void rewrite_gguf_tensors(UnboundTensors& tensors, const ModelConfig& config) {
  tensors.rename("attn_sinks", "attn_sinks.weight");
  tensors.rename("ffn_norm.weight", "post_attention_norm.weight");
  const int64_t kv_size = config.kv_head_count * config.head_dim;
  for (const std::string suffix : {".weight", ".bias"}) {
    tensors.rename("attn_out" + suffix, "attn_output" + suffix);
    if (tensors.contains("attn_qkv" + suffix)) {
      tensors.split("attn_qkv" + suffix, 0,
                    std::to_array<UnboundTensors::Part>(
                        {{"attn_q" + suffix, config.head_count * config.head_dim},
                         {"attn_k" + suffix, kv_size},
                         {"attn_v" + suffix, kv_size}}));
    }
    if (tensors.contains("ffn_gate_up_exps" + suffix)) {
      tensors.deinterleave("ffn_gate_up_exps" + suffix, "ffn_gate_exps" + suffix,
                           "ffn_up_exps" + suffix);
    }
  }
}

void rewrite_layer_tensors(UnboundTensors& tensors, const ModelConfig& config) {
  if (tensors.is_gguf()) return rewrite_gguf_tensors(tensors, config);
  tensors.rename("self_attn.sinks", "self_attn.sinks.weight");
  for (const std::string name : {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}) {
    if (tensors.contains(name + "_blocks")) {
      tensors.merge_mxfp4(name);
    } else {
      tensors.transpose(name);
    }
  }
  tensors.deinterleave("mlp.experts.gate_up_proj", "mlp.experts.gate_proj.weight",
                       "mlp.experts.up_proj.weight");
  tensors.deinterleave("mlp.experts.gate_up_proj_bias", "mlp.experts.gate_proj.bias",
                       "mlp.experts.up_proj.bias");
  tensors.rename("mlp.experts.down_proj", "mlp.experts.down_proj.weight");
  tensors.rename("mlp.experts.down_proj_bias", "mlp.experts.down_proj.bias");
}

}  // namespace

Architecture make_gpt_oss_architecture() {
  Architecture gpt_oss = make_common_decoder();
  gpt_oss.name = "gpt-oss";
  gpt_oss.ollama_name = "gptoss";
  gpt_oss.model_types = {"gpt_oss"};
  gpt_oss.read_config = read_config;
  gpt_oss.rewrite_layer_tensors = rewrite_layer_tensors;
  for (TensorRole& role : gpt_oss.layer_tensors) {
    if (role.bias == Presence::optional) role.bias = Presence::required_unless_disabled;
    if (role.name == "ffn_norm") role.name = "post_attention_norm";
  }
  gpt_oss.layer_tensors.push_back({"attn_sinks", "self_attn.sinks", Dimension::head_count});
  add_expert_roles(gpt_oss, "mlp.router", Presence::required);
  return gpt_oss;
}

}  // namespace temper

// nomic-bert, for embeddings: BERT with RoPE, a SwiGLU feed-forward network and no matrix biases.
#include <algorithm>

#include "runtime/model/architectures/decoder.h"
#include "runtime/model/architectures/encoder.h"
#include "runtime/model/graph_builder.h"

namespace temper {
namespace {

// The published config.json files also have the keys of the model's own code, which can describe
// other architectures.
void reject_variants(const Hyperparameters& hyperparameters) {
  hyperparameters.require_value({"", "hidden_act"}, "silu");
  hyperparameters.require_value({"", "activation_function"}, "swiglu");
  hyperparameters.require_flag({"attention.causal", "causal"}, false, "nomic-bert as a decoder");
  for (const char* key :
       {"prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved", "qkv_proj_bias",
        "mlp_fc1_bias", "mlp_fc2_bias", "scale_attn_by_inverse_layer_idx", "norm_mlp"}) {
    hyperparameters.require_flag({"", key}, false, "a variant of nomic-bert");
  }
  hyperparameters.require_flag({"", "scale_attn_weights"}, true, "unscaled attention scores");
  hyperparameters.require_number({"", "rotary_emb_fraction"}, 1, "partial RoPE");
  hyperparameters.require_absent({"", "rotary_emb_scale_base"}, "xPos scaling");
  hyperparameters.require_number({"moe_every_n_layers", "moe_every_n_layers"}, 0,
                                 "a mixture of experts");
}

// A key of the model's own code applies where transformers' key is absent.
ModelConfig read_config(const Hyperparameters& hyperparameters) {
  reject_variants(hyperparameters);
  const auto find_count = [&](const char* name) -> std::optional<int64_t> {
    if (!hyperparameters.has_key({"", name})) return std::nullopt;
    return hyperparameters.get_count({"", name});
  };
  const int64_t trained_length = find_count("max_trained_positions").value_or(2048);
  ModelConfig config = read_sizes(
      hyperparameters,
      {.head_count = find_count("n_head"),
       .context_length = std::min(trained_length, find_count("n_positions").value_or(2048)),
       .layer_count = find_count("n_layer"),
       .hidden_size = find_count("n_embd"),
       .intermediate_size = find_count("n_inner")});
  // This scaling changes nothing up to the trained length.
  if (hyperparameters.has_key({"", "rotary_scaling_factor"})) {
    config.context_length = std::min(config.context_length, trained_length);
  }
  if (!hyperparameters.is_gguf()) config.kv_head_count = config.head_count;
  read_encoder_settings(hyperparameters, config,
                        hyperparameters.get_positive({"", "layer_norm_epsilon"}, 1e-12));
  const double default_base =
      hyperparameters.get_positive({"", "rotary_emb_base"}, hyperparameters.is_gguf() ? 1e4 : 1e3);
  config.attention_kinds = {
      {.rope = read_rope(hyperparameters, config.head_dim, {.default_base = default_base})}};
  return config;
}

}  // namespace

Architecture make_nomic_bert_architecture() {
  using enum Dimension;
  constexpr Presence kBias = Presence::required;
  Architecture nomic = make_common_encoder();
  nomic.name = "nomic-bert";
  nomic.model_types = {"nomic_bert"};
  nomic.tensors.push_back({"token_embd_norm", "emb_ln", hidden_size, none, kBias});
  nomic.layer_tensors = {{"attn_q", "attn.q_proj", query_size, hidden_size},
                         {"attn_k", "attn.k_proj", kv_size, hidden_size},
                         {"attn_v", "attn.v_proj", kv_size, hidden_size},
                         {"attn_output", "attn.out_proj", hidden_size, query_size},
                         {"attn_output_norm", "norm1", hidden_size, none, kBias},
                         {"ffn_gate", "mlp.fc12", intermediate_size, hidden_size},
                         {"ffn_up", "mlp.fc11", intermediate_size, hidden_size},
                         {"ffn_down", "mlp.fc2", hidden_size, intermediate_size},
                         {"layer_output_norm", "norm2", hidden_size, none, kBias}};
  nomic.fused_tensors = {{"attn_qkv", "attn.Wqkv", {"attn_q", "attn_k", "attn_v"}}};
  nomic.layer_prefix = "encoder.layers.";
  nomic.read_config = read_config;
  nomic.build_feed_forward = build_swiglu;
  return nomic;
}

}  // namespace temper

// BERT, for embeddings: learned positions, bidirectional attention, and post-layer normalization.
#include <algorithm>
#include <cmath>

#include "runtime/model/architectures/encoder.h"
#include "runtime/model/graph_builder.h"

namespace temper {
namespace {

ModelConfig read_config(const Hyperparameters& hyperparameters) {
  hyperparameters.require_value({"", "hidden_act"}, "gelu");
  hyperparameters.require_value({"", "position_embedding_type"}, "absolute");
  hyperparameters.require_flag({"attention.causal", "is_decoder"}, false, "BERT as a decoder");
  ModelConfig config = read_sizes(hyperparameters);
  if (!hyperparameters.is_gguf()) {
    // transformers reads neither head_dim nor num_key_value_heads for BERT.
    config.head_dim = std::max<int64_t>(config.hidden_size / config.head_count, 1);
    config.kv_head_count = config.head_count;
    config.attention_scale = 1 / std::sqrt(static_cast<float>(config.head_dim));
  }
  read_encoder_settings(hyperparameters, config);
  config.attention_kinds.resize(1);
  return config;
}

NodeId build_feed_forward(ModelGraphBuilder& builder, NodeId input) {
  return builder.add_linear(
      "ffn_down", builder.add_op("ffn_act", Op::gelu_erf, {builder.add_linear("ffn_up", input)}));
}

}  // namespace

Architecture make_bert_architecture() {
  using enum Dimension;
  constexpr Presence kBias = Presence::required;
  Architecture bert = make_common_encoder();
  bert.name = "bert";
  bert.model_types = {"bert"};
  bert.tensors.push_back(
      {"position_embd", "embeddings.position_embeddings", context_length, hidden_size});
  bert.tensors.push_back({"token_embd_norm", "embeddings.LayerNorm", hidden_size, none, kBias});
  bert.layer_tensors = {
      {"attn_q", "attention.self.query", query_size, hidden_size, kBias},
      {"attn_k", "attention.self.key", kv_size, hidden_size, kBias},
      {"attn_v", "attention.self.value", kv_size, hidden_size, kBias},
      {"attn_output", "attention.output.dense", hidden_size, query_size, kBias},
      {"attn_output_norm", "attention.output.LayerNorm", hidden_size, none, kBias},
      {"ffn_up", "intermediate.dense", intermediate_size, hidden_size, kBias},
      {"ffn_down", "output.dense", hidden_size, intermediate_size, kBias},
      {"layer_output_norm", "output.LayerNorm", hidden_size, none, kBias}};
  bert.layer_prefix = "encoder.layer.";
  bert.read_config = read_config;
  bert.build_feed_forward = build_feed_forward;
  return bert;
}

}  // namespace temper

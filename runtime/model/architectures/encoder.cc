#include "runtime/model/architectures/encoder.h"

#include "runtime/model/architectures/decoder.h"
#include "runtime/model/graph_builder.h"

namespace temper {
namespace {

// Every token has token type 0.
NodeId build_embedding(ModelGraphBuilder& builder) {
  const NodeId words = builder.add_embedding_lookup("token_embd", builder.get_tokens());
  NodeId sum = builder.add_op("typed", Op::add, {words, builder.add_first_row("token_types")});
  if (builder.has_tensor("position_embd")) {
    sum = builder.add_op(
        "placed", Op::add,
        {sum, builder.add_embedding_lookup("position_embd", builder.get_positions())});
  }
  return builder.add_layer_norm("token_embd_norm", sum);
}

NodeId build_layer(ModelGraphBuilder& builder, NodeId input) {
  const NodeId attended = build_self_attention(builder, input);
  const NodeId attention_residual = builder.add_layer_norm(
      "attn_output_norm",
      builder.add_op("attn_sum", Op::add, {builder.get_residual_rows(input), attended}));
  const NodeId sum = builder.add_op(
      "ffn_sum", Op::add, {attention_residual, builder.add_feed_forward(attention_residual)});
  return builder.add_layer_norm("layer_output_norm", sum);
}

}  // namespace

Architecture make_common_encoder() {
  using enum Dimension;
  return {
      .tensors = {{"token_embd", "embeddings.word_embeddings", vocabulary_size, hidden_size},
                  {"token_types", "embeddings.token_type_embeddings", token_type_count,
                   hidden_size}},
      .build_embedding = build_embedding,
      .build_layer = build_layer,
      .build_final_norm = [](ModelGraphBuilder&, NodeId input) { return input; },
  };
}

void read_encoder_settings(const Hyperparameters& hyperparameters, ModelConfig& config,
                           double default_epsilon) {
  config.epsilon = static_cast<float>(hyperparameters.get_positive(
      {"attention.layer_norm_epsilon", "layer_norm_eps"}, default_epsilon));
  config.token_type_count = hyperparameters.is_gguf()
                                ? hyperparameters.get_file().get_metadata().get_or<int64_t>(
                                      "tokenizer.ggml.token_type_count", 2)
                                : hyperparameters.get_count({"", "type_vocab_size"}, 2);
  config.is_encoder = true;
}

}  // namespace temper

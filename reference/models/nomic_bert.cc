// nomic-bert: BERT with RoPE, one matrix for queries, keys and values, and a SwiGLU feed-forward
// block. config.json may have transformers' keys, or those of the model's own code.
#include <algorithm>

#include "reference/models/reference_model.h"

namespace temper::reference {

Array run_nomic_bert(const ReferenceModel& model) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const auto get_count = [&](const FormatNames& name, std::string_view original_name) {
    const auto count = hyperparameters.find<int64_t>(name);
    return count ? *count : hyperparameters.get<int64_t>({name.gguf, original_name});
  };
  const auto epsilon = hyperparameters.get_or<double>(
      {"attention.layer_norm_epsilon", "layer_norm_eps"},
      hyperparameters.get_or<double>({"", "layer_norm_epsilon"}, 1e-12));
  const auto head_dim = hyperparameters.get_or<int64_t>(
      kHeadDim,
      get_count(kHiddenSize, "n_embd") / std::max<int64_t>(get_count(kHeadCount, "n_head"), 1));
  const RopeSpec rope =
      read_rope(model.get_file(), head_dim,
                hyperparameters.get_or<double>({"", "rotary_emb_base"},
                                               hyperparameters.is_gguf() ? 1e4 : 1e3));
  const Attention attention{
      .head_dim = head_dim, .scale = 1 / std::sqrt(head_dim), .is_causal = false};

  Array x = model.gather_rows({"token_embd", "embeddings.word_embeddings"}, model.get_tokens());
  x += model.gather_rows({"token_types", "embeddings.token_type_embeddings"},
                         std::vector<int32_t>(model.get_tokens().size()));
  x = model.layer_norm(x, {"token_embd_norm", "emb_ln"}, epsilon);
  for (int64_t index = 0; index < get_count(kLayerCount, "n_layer"); ++index) {
    const ReferenceModel layer = model.get_layer(index, {"blk", "encoder.layers"});
    const auto [queries, keys, values] =
        layer.project_heads(x, head_dim, {"attn_qkv", "attn.Wqkv"});
    x += layer.linear(layer.attend(layer.apply_rope(queries, head_dim, rope),
                                   layer.apply_rope(keys, head_dim, rope), values, attention),
                      {"attn_output", "attn.out_proj"});
    x = layer.layer_norm(x, {"attn_output_norm", "norm1"}, epsilon);

    const Array gate = silu(layer.linear(x, {"ffn_gate", "mlp.fc12"}));
    x += layer.linear(gate * layer.linear(x, {"ffn_up", "mlp.fc11"}), {"ffn_down", "mlp.fc2"});
    x = layer.end_layer(layer.layer_norm(x, {"layer_output_norm", "norm2"}, epsilon));
  }
  return x;
}

}  // namespace temper::reference

// BERT: learned position embeddings, bidirectional attention, and norms after the residual sums.
#include <algorithm>
#include <numeric>

#include "reference/models/reference_model.h"

namespace temper::reference {
namespace {

Array compute_embeddings(const ReferenceModel& model, double epsilon) {
  const std::vector<int32_t> first_segment(model.get_tokens().size());
  std::vector<int32_t> positions = first_segment;
  std::iota(positions.begin(), positions.end(), 0);
  Array x = model.gather_rows({"token_embd", "embeddings.word_embeddings"}, model.get_tokens());
  x += model.gather_rows({"token_types", "embeddings.token_type_embeddings"}, first_segment);
  x += model.gather_rows({"position_embd", "embeddings.position_embeddings"}, positions);
  return model.layer_norm(x, {"token_embd_norm", "embeddings.LayerNorm"}, epsilon);
}

}  // namespace

Array run_bert(const ReferenceModel& model) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const auto epsilon =
      hyperparameters.get_or<double>({"attention.layer_norm_epsilon", "layer_norm_eps"}, 1e-12);
  const int64_t head_dim = hyperparameters.get<int64_t>(kHiddenSize) /
                           std::max<int64_t>(hyperparameters.get<int64_t>(kHeadCount), 1);
  const Attention attention{
      .head_dim = head_dim, .scale = 1 / std::sqrt(head_dim), .is_causal = false};

  Array x = compute_embeddings(model, epsilon);
  for (int64_t index = 0; index < hyperparameters.get<int64_t>(kLayerCount); ++index) {
    const ReferenceModel layer = model.get_layer(index, {"blk", "encoder.layer"});
    const Array queries = layer.linear(x, {"attn_q", "attention.self.query"});
    const Array keys = layer.linear(x, {"attn_k", "attention.self.key"});
    const Array values = layer.linear(x, {"attn_v", "attention.self.value"});
    x += layer.linear(layer.attend(queries, keys, values, attention),
                      {"attn_output", "attention.output.dense"});
    x = layer.layer_norm(x, {"attn_output_norm", "attention.output.LayerNorm"}, epsilon);

    x += layer.linear(gelu_erf(layer.linear(x, {"ffn_up", "intermediate.dense"})),
                      {"ffn_down", "output.dense"});
    x = layer.end_layer(layer.layer_norm(x, {"layer_output_norm", "output.LayerNorm"}, epsilon));
  }
  return x;
}

}  // namespace temper::reference

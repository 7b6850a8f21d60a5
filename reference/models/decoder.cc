#include "reference/models/decoder.h"

namespace temper::reference {

Array Decoder::run(const ReferenceModel& model) const {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const auto epsilon = hyperparameters.get_or<double>(kRmsEpsilon, default_epsilon);
  RopeSpec rope =
      read_rope(model.get_file(), head_dim, default_rope_base, "", model.get_context_length());
  rope.pairing = pairing;

  Array x = model.gather_rows(kEmbedding, model.get_tokens());
  for (int64_t index = 0; index < hyperparameters.get<int64_t>(kLayerCount); ++index) {
    const ReferenceModel layer = model.get_layer(index);
    const auto rotate = [&](const Array& heads, const FormatNames& norm_weight) {
      return layer.apply_rope(has_qk_norm ? layer.rms_norm(heads, norm_weight, epsilon) : heads,
                              head_dim, rope);
    };
    const auto [queries, keys, values] =
        layer.project_heads(layer.rms_norm(x, kAttentionNorm, epsilon), head_dim);
    const Attention attention{head_dim, 1 / std::sqrt(head_dim),
                              get_window(hyperparameters, index)};
    x += layer.linear(
        layer.attend(rotate(queries, kQueryNorm), rotate(keys, kKeyNorm), values, attention),
        kAttentionOutput);
    const Array h = layer.rms_norm(x, kFeedForwardNorm, epsilon);
    x = layer.end_layer(
        x + (feed_forward != nullptr ? feed_forward(layer, h) : layer.apply_gated_ffn(h, silu)));
  }
  return model.compute_logits(model.rms_norm(x, kOutputNorm, epsilon));
}

int64_t get_uniform_window(const Hyperparameters& hyperparameters, int64_t /*layer*/) {
  return hyperparameters.get_or<int64_t>({kConvertedWindow.gguf, kWindow.hugging_face}, 0);
}

}  // namespace temper::reference

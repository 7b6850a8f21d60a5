#include "reference/models/gemma.h"

namespace temper::reference {
namespace {

constexpr FormatNames kAfterAttentionNorm{"post_attention_norm", "post_attention_layernorm"};
constexpr FormatNames kBeforeFeedForwardNorm{"ffn_norm", "pre_feedforward_layernorm"};
constexpr FormatNames kAfterFeedForwardNorm{"post_ffw_norm", "post_feedforward_layernorm"};

double get_attention_scale(const Hyperparameters& hyperparameters, int64_t layer_count_27b) {
  if (!hyperparameters.is_gguf()) {
    return 1 / std::sqrt(hyperparameters.get_or<double>({"", "query_pre_attn_scalar"}, 256));
  }
  // GGUF has no key for it. It is head_dim, except in the 27B model.
  if (hyperparameters.get<int64_t>(kLayerCount) != layer_count_27b) {
    return 1 / std::sqrt(hyperparameters.get_head_dim());
  }
  return 1 / std::sqrt(std::floor(hyperparameters.get<double>(kHiddenSize) /
                                  hyperparameters.get<double>(kHeadCount)));
}

}  // namespace

int64_t Gemma::get_head_dim(const Hyperparameters& hyperparameters) {
  return hyperparameters.is_gguf() ? hyperparameters.get_head_dim()
                                   : hyperparameters.get_or<int64_t>(kHeadDim, 256);
}

Array Gemma::run(const ReferenceModel& model) const {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const auto epsilon = hyperparameters.get_or<double>(kRmsEpsilon, 1e-6);
  const int64_t head_dim = get_head_dim(hyperparameters);
  // Norm weights are trained around 0, and conversion to GGUF adds the 1.
  const auto norm = [&](const ReferenceModel& scope, const Array& x,
                        const FormatNames& norm_weight) {
    return scope.rms_norm(x, norm_weight, epsilon, hyperparameters.is_gguf() ? 0 : 1);
  };

  Array x = model.gather_rows(kEmbedding, model.get_tokens());
  x *= std::sqrt(x.cols());
  for (int64_t index = 0; index < hyperparameters.get<int64_t>(kLayerCount); ++index) {
    const ReferenceModel layer = model.get_layer(index);
    const bool is_local = window > 0 && hyperparameters.is_sliding_layer(index, default_period);
    const auto rotate = [&](const Array& heads, const FormatNames& norm_weight) {
      return layer.apply_rope(has_qk_norm ? norm(layer, heads, norm_weight) : heads, head_dim,
                              is_local ? local_rope : global_rope);
    };
    const Attention attention{.head_dim = head_dim,
                              .scale = get_attention_scale(hyperparameters, layer_count_27b),
                              .window = is_local ? window : 0,
                              .softcap = attention_softcap};
    const auto [queries, keys, values] =
        layer.project_heads(norm(layer, x, kAttentionNorm), head_dim);
    Array h = layer.attend(rotate(queries, kQueryNorm), rotate(keys, kKeyNorm), values, attention);
    x += norm(layer, layer.linear(h, kAttentionOutput), kAfterAttentionNorm);

    h = layer.apply_gated_ffn(norm(layer, x, kBeforeFeedForwardNorm), gelu_tanh);
    x = layer.end_layer(x + norm(layer, h, kAfterFeedForwardNorm));
  }
  return apply_softcap(model.compute_logits(norm(model, x, kOutputNorm)), logit_softcap);
}

}  // namespace temper::reference

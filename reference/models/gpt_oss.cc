// gpt-oss: attention with sinks, a sliding window in every other layer, and a mixture of experts.
#include "reference/models/experts.h"

namespace temper::reference {
namespace {

std::vector<double> read_sinks(const ReferenceModel& layer) {
  const bool is_gguf = layer.get_hyperparameters().is_gguf();
  std::string name = layer.get_prefix() + (is_gguf ? "attn_sinks" : "self_attn.sinks");
  if (!layer.get_file().has_tensor(name)) name += ".weight";
  const StoredTensor& sinks = layer.get_file().get_tensor(name);
  return decode({sinks.type, sinks.read().span});
}

Experts read_experts(const Hyperparameters& hyperparameters) {
  const auto alpha = hyperparameters.get_or<double>({"temper.swiglu_alpha", "swiglu_alpha"}, 1.702);
  const auto limit = hyperparameters.get_or<double>({"temper.swiglu_limit", "swiglu_limit"}, 7);
  const auto activate = [=](const Array& gate, const Array& up) -> Array {
    const Array clamped = gate.min(limit);
    return clamped / (1 + compute_exp(-alpha * clamped)) * (up.min(limit).max(-limit) + 1);
  };
  return {.router = {"ffn_gate_inp", "mlp.router"}, .default_used_count = 4, .activate = activate};
}

}  // namespace

Array run_gpt_oss(const ReferenceModel& model) {
  const Hyperparameters& hyperparameters = model.get_hyperparameters();
  const auto epsilon = hyperparameters.get_or<double>(kRmsEpsilon, 1e-5);
  const int64_t head_dim = hyperparameters.is_gguf()
                               ? hyperparameters.get_head_dim()
                               : hyperparameters.get_or<int64_t>(kHeadDim, 64);
  const bool is_llama_cpp_file = hyperparameters.get_architecture() == "gpt-oss";
  const RopeSpec rope = read_rope(model.get_file(), head_dim, is_llama_cpp_file ? 1e4 : 1.5e5);
  const auto window = hyperparameters.get_or<int64_t>(kWindow, 128);
  const Experts experts = read_experts(hyperparameters);

  Array x = model.gather_rows(kEmbedding, model.get_tokens());
  for (int64_t index = 0; index < hyperparameters.get<int64_t>(kLayerCount); ++index) {
    const ReferenceModel layer = model.get_layer(index);
    // Ollama's files have other names for two tensors.
    const FormatNames output =
        layer.has_matrix({"attn_out", ""}) ? FormatNames{"attn_out", ""} : kAttentionOutput;
    const FormatNames norm = layer.has_matrix(kFeedForwardNorm)
                                 ? kFeedForwardNorm
                                 : FormatNames{"post_attention_norm", ""};
    const auto [queries, keys, values] =
        layer.project_heads(layer.rms_norm(x, kAttentionNorm, epsilon), head_dim);
    const Attention attention{.head_dim = head_dim,
                              .scale = 1 / std::sqrt(head_dim),
                              .window = hyperparameters.is_sliding_layer(index, 2) ? window : 0,
                              .sinks = read_sinks(layer)};
    x += layer.linear(layer.attend(layer.apply_rope(queries, head_dim, rope),
                                   layer.apply_rope(keys, head_dim, rope), values, attention),
                      output);
    x = layer.end_layer(x + experts.run(layer, layer.rms_norm(x, norm, epsilon)));
  }
  return model.compute_logits(model.rms_norm(x, kOutputNorm, epsilon));
}

}  // namespace temper::reference

#include "runtime/model/architectures/decoder.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/model/graph_builder.h"

namespace temper {
namespace {

NodeId build_embedding(ModelGraphBuilder& builder) {
  return builder.add_embedding_lookup("token_embd", builder.get_tokens());
}

NodeId build_layer(ModelGraphBuilder& builder, NodeId input) {
  const NodeId attended = build_self_attention(builder, builder.add_rms_norm("attn_norm", input));
  const NodeId attention_residual =
      builder.add_op("middle", Op::add, {builder.get_residual_rows(input), attended});
  const char* norm = builder.has_tensor("ffn_norm") ? "ffn_norm" : "post_attention_norm";
  const NodeId ffn_output =
      builder.add_feed_forward(builder.add_rms_norm(norm, attention_residual));
  return builder.add_op("out", Op::add, {attention_residual, ffn_output});
}

NodeId build_final_norm(ModelGraphBuilder& builder, NodeId input) {
  return builder.add_rms_norm("output_norm", input);
}

NodeId build_rotated_heads(ModelGraphBuilder& builder, const std::string& role, NodeId heads) {
  if (builder.has_tensor(role + "_norm")) heads = builder.add_rms_norm(role + "_norm", heads);
  return builder.add_rope(role, heads);
}

// Returns, for each layer, 1 if `key` lists it as sliding and 0 if not. Empty unless `key` is a
// list.
std::vector<int64_t> read_sliding_layer_list(const Hyperparameters& hyperparameters,
                                             const Key& key) {
  if (!hyperparameters.is_list(key)) return {};
  if (hyperparameters.is_gguf()) return *hyperparameters.find<std::vector<int64_t>>(key);
  const auto types = *hyperparameters.find<std::vector<std::string_view>>(key);
  std::vector<int64_t> is_sliding;
  for (const std::string_view type : types) {
    if (type != "sliding_attention" && type != "full_attention")
      hyperparameters.throw_unsupported(key, type);
    is_sliding.push_back(type == "sliding_attention" ? 1 : 0);
  }
  return is_sliding;
}

}  // namespace

Architecture make_common_decoder() {
  using enum Dimension;
  constexpr Presence kOptional = Presence::optional;
  constexpr std::string_view kBiasKey = "attention_bias";
  return {
      .tensors = {{"token_embd", "embed_tokens", vocabulary_size, hidden_size},
                  {"output_norm", "norm", hidden_size}},
      .layer_tensors = {{"attn_norm", "input_layernorm", hidden_size},
                        {"attn_q", "self_attn.q_proj", query_size, hidden_size, kOptional,
                         kBiasKey},
                        {"attn_k", "self_attn.k_proj", kv_size, hidden_size, kOptional, kBiasKey},
                        {"attn_v", "self_attn.v_proj", kv_size, hidden_size, kOptional, kBiasKey},
                        {"attn_output", "self_attn.o_proj", hidden_size, query_size, kOptional,
                         kBiasKey},
                        {"ffn_norm", "post_attention_layernorm", hidden_size},
                        {"ffn_gate", "mlp.gate_proj", intermediate_size, hidden_size},
                        {"ffn_up", "mlp.up_proj", intermediate_size, hidden_size},
                        {"ffn_down", "mlp.down_proj", hidden_size, intermediate_size}},
      .layer_prefix = "layers.",
      .build_embedding = build_embedding,
      .build_layer = build_layer,
      .build_feed_forward = build_swiglu,
      .build_final_norm = build_final_norm,
  };
}

void add_head_norms(Architecture& architecture) {
  architecture.layer_tensors.push_back({"attn_q_norm", "self_attn.q_norm", Dimension::head_dim});
  architecture.layer_tensors.push_back({"attn_k_norm", "self_attn.k_norm", Dimension::head_dim});
}

void require_causal_attention(const Hyperparameters& hyperparameters) {
  hyperparameters.require_flag({"attention.causal", "is_causal"}, true,
                               "a decoder that attends in both directions");
}

void extend_context_length(ModelConfig& config) {
  const RopeScaling& scaling = config.attention_kinds.front().rope.scaling;
  if (scaling.type != RopeScaling::Type::linear && scaling.type != RopeScaling::Type::yarn) return;
  const double length = scaling.factor * static_cast<double>(scaling.original_context_length);
  config.context_length = std::max<int64_t>(
      config.context_length, std::llround(std::min(length, double{Hyperparameters::kMaxCount})));
}

ModelConfig read_decoder_config(const Hyperparameters& hyperparameters,
                                const SizeDefaults& defaults, double default_epsilon,
                                const RopeOptions& rope_options) {
  require_causal_attention(hyperparameters);
  // "swish" is another name for SiLU.
  if (const Key key{"", "hidden_act"}; hyperparameters.find<std::string_view>(key) != "swish") {
    hyperparameters.require_value(key, "silu");
  }
  ModelConfig config = read_sizes(hyperparameters, defaults);
  config.epsilon = static_cast<float>(hyperparameters.get_positive(
      {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
      hyperparameters.is_gguf() ? std::nullopt : std::optional(default_epsilon)));
  config.attention_kinds = {{.rope = read_rope(hyperparameters, config.head_dim, rope_options)}};
  extend_context_length(config);
  return config;
}

void add_sliding_window_layers(ModelConfig& config, const Hyperparameters& hyperparameters,
                               AttentionKind windowed,
                               const std::function<bool(int64_t layer)>& is_sliding_by_default) {
  const Key key = hyperparameters.choose_key(
      {{"temper.sliding_window_pattern", "layer_types"}, {"attention.sliding_window_pattern", ""}});
  const std::vector<int64_t> listed = read_sliding_layer_list(hyperparameters, key);
  const bool is_listed = std::ssize(listed) == config.layer_count;
  if (!is_listed && !listed.empty()) {
    hyperparameters.throw_invalid(
        key, fmt::format("lists {} layers of {}", listed.size(), config.layer_count));
  }
  std::vector<uint8_t>& kinds = config.attention_kind_by_layer;
  for (int64_t layer = 0; layer < config.layer_count; ++layer) {
    kinds[layer] = (is_listed ? listed[layer] != 0 : is_sliding_by_default(layer)) ? 1 : 0;
  }
  // An unused kind would needlessly restrict rewinding.
  if (std::ranges::count(kinds, 1) > 0) config.attention_kinds.push_back(std::move(windowed));
}

void add_uniform_window(ModelConfig& config, const Hyperparameters& hyperparameters) {
  add_sliding_window_layers(
      config, hyperparameters,
      {hyperparameters.get_count(kSlidingWindowKey, 4096), config.attention_kinds.front().rope},
      [](int64_t) { return true; });
  // transformers masks every layer of these architectures, whatever the list says.
  if (std::ranges::count(config.attention_kind_by_layer, 0) > 0) {
    hyperparameters.throw_unsupported({"temper.sliding_window_pattern", "layer_types"},
                                      "a sliding window in only some layers");
  }
}

void add_alternating_window(ModelConfig& config, const Hyperparameters& hyperparameters,
                            int64_t default_window) {
  const Rope rope = config.attention_kinds.front().rope;
  constexpr std::string_view kSeparateRope = "a separate RoPE for the sliding-window layers";
  hyperparameters.require_number({"rope.freq_base_swa", ""}, rope.base, kSeparateRope);
  hyperparameters.require_number({"rope.dimension_count_swa", ""},
                                 2 * static_cast<double>(rope.frequencies.size()), kSeparateRope);
  const Key window{"attention.sliding_window", "sliding_window"};
  const Key period{"attention.sliding_window_pattern", ""};
  add_sliding_window_layers(
      config, hyperparameters, {hyperparameters.get_count(window, default_window), rope},
      [&](int64_t layer) { return (layer + 1) % hyperparameters.get_count(period, 2) != 0; });
  if (config.attention_kinds.size() > 1 && hyperparameters.is_null("sliding_window")) {
    hyperparameters.throw_invalid(window, "is null, but the model has sliding-window layers");
  }
}

NodeId build_self_attention(ModelGraphBuilder& builder, NodeId input) {
  // Only consecutive nodes are fused, so the projections precede all that reads them.
  const NodeId query_heads = builder.add_head_projection("attn_q", input);
  const NodeId key_heads = builder.add_head_projection("attn_k", input);
  const NodeId values = builder.add_head_projection("attn_v", input);
  const NodeId queries = build_rotated_heads(builder, "attn_q", query_heads);
  const NodeId keys = build_rotated_heads(builder, "attn_k", key_heads);
  return builder.add_linear("attn_output", builder.add_attention(queries, keys, values));
}

NodeId build_gated_feed_forward(ModelGraphBuilder& builder, NodeId input, Op activation) {
  const NodeId gate = builder.add_linear("ffn_gate", input);
  const NodeId up = builder.add_linear("ffn_up", input);
  const NodeId gated =
      builder.add_op("ffn_gated", Op::mul, {builder.add_op("ffn_act", activation, {gate}), up});
  return builder.add_linear("ffn_down", gated);
}

NodeId build_swiglu(ModelGraphBuilder& builder, NodeId input) {
  return build_gated_feed_forward(builder, input, Op::silu);
}

}  // namespace temper

#include "runtime/model/architectures/experts.h"

#include <array>

#include "runtime/base/error.h"
#include "runtime/model/graph_builder.h"
#include "runtime/model/unbound_tensors.h"

namespace temper {
namespace {

// Returns the weight of each of the selected `experts`: f32 [row count, used count].
NodeId build_routing_weights(ModelGraphBuilder& builder, NodeId scores, NodeId experts) {
  const auto select = [&](NodeId values) {
    return builder.add_op("routing.selected", Op::take_along_axis, {values, experts}, {.axis = 1});
  };
  // A softmax over the selected scores equals the renormalized softmax over all of them.
  if (builder.get_config().experts.normalizes_weights) {
    return builder.add_op("routing.softmax", Op::softmax, {select(scores)});
  }
  return select(builder.add_op("routing.softmax", Op::softmax, {scores}));
}

// gpt-oss's variant: gate * sigmoid(alpha * gate) * (up + 1), with both inputs clamped.
NodeId build_clamped_swiglu(ModelGraphBuilder& builder, NodeId gate, NodeId up) {
  const ExpertConfig& config = builder.get_config().experts;
  const auto apply = [&](std::string_view name, Op op, NodeId input, float constant) {
    return builder.add_op(name, op, {input, builder.add_constant(name, constant)});
  };
  gate = apply("ffn_gate.clamped", Op::minimum, gate, config.swiglu_limit);
  const NodeId sigmoid =
      builder.add_op("ffn_gate.sigmoid", Op::sigmoid,
                     {builder.add_scale("ffn_gate.scaled", gate, config.swiglu_alpha)});
  const NodeId activated = builder.add_op("ffn_act", Op::mul, {gate, sigmoid});
  up = apply("ffn_up.upper_clamped", Op::minimum, up, config.swiglu_limit);
  up = apply("ffn_up.clamped", Op::maximum, up, -config.swiglu_limit);
  return builder.add_op("ffn_gated", Op::mul, {activated, apply("ffn_up.shifted", Op::add, up, 1)});
}

}  // namespace

void add_expert_roles(Architecture& architecture, std::string_view router_name, Presence bias) {
  using enum Dimension;
  std::vector<TensorRole>& roles = architecture.layer_tensors;
  std::erase_if(roles,
                [](const TensorRole& role) { return role.hugging_face_name.starts_with("mlp."); });
  roles.push_back({"ffn_gate_inp", router_name, expert_count, hidden_size, bias});
  for (TensorRole role :
       {TensorRole{"ffn_gate_exps", "mlp.experts.gate_proj", intermediate_size, hidden_size, bias},
        TensorRole{"ffn_up_exps", "mlp.experts.up_proj", intermediate_size, hidden_size, bias},
        TensorRole{"ffn_down_exps", "mlp.experts.down_proj", hidden_size, intermediate_size,
                   bias}}) {
    role.is_per_expert = true;
    roles.push_back(role);
  }
  architecture.build_feed_forward = build_experts;
}

ExpertConfig read_expert_counts(const Hyperparameters& hyperparameters, int64_t default_count,
                                int64_t default_used_count) {
  const auto read_count = [&](const Key& key, int64_t fallback) {
    return hyperparameters.get_count(
        key, hyperparameters.is_gguf() ? std::nullopt : std::optional(fallback));
  };
  if (const Key key{"expert_group_count", ""}; hyperparameters.find<int64_t>(key) > 1) {
    hyperparameters.throw_unsupported(key, "routing by groups of experts");
  }
  const Key count_key =
      hyperparameters.choose_key({{"expert_count", "num_local_experts"}, {"", "num_experts"}});
  const Key used_count_key{"expert_used_count", "num_experts_per_tok"};
  const ExpertConfig experts{.count = read_count(count_key, default_count),
                             .used_count = read_count(used_count_key, default_used_count)};
  if (experts.used_count > experts.count) {
    hyperparameters.throw_invalid(
        used_count_key,
        fmt::format("is {}, but the model has only {} experts", experts.used_count, experts.count));
  }
  return experts;
}

void stack_experts(UnboundTensors& tensors, const ModelConfig& config) {
  if (tensors.is_gguf()) return;
  for (const char* matrix : {"gate", "up", "down"}) {
    tensors.stack(fmt::format("mlp.experts.*.{}_proj.weight", matrix), config.experts.count,
                  fmt::format("mlp.experts.{}_proj.weight", matrix));
  }
  if (!tensors.contains("mlp.experts.gate_up_proj")) return;
  tensors.split("mlp.experts.gate_up_proj", 1,
                std::to_array<UnboundTensors::Part>(
                    {{"mlp.experts.gate_proj.weight", config.intermediate_size},
                     {"mlp.experts.up_proj.weight", config.intermediate_size}}));
  tensors.rename("mlp.experts.down_proj", "mlp.experts.down_proj.weight");
}

NodeId build_experts(ModelGraphBuilder& builder, NodeId input) {
  const ModelConfig& config = builder.get_config();
  const int64_t used_count = config.experts.used_count;
  const NodeId scores = builder.add_linear("ffn_gate_inp", input);
  const NodeId experts = builder.add_op("routing.experts", Op::top_k, {scores}, {.k = used_count});
  const NodeId weights = builder.add_op("routing.weights", Op::reshape,
                                        {build_routing_weights(builder, scores, experts)},
                                        {.shape = {-1, used_count, 1}});

  const NodeId gate = builder.add_expert_linear("ffn_gate_exps", input, experts);
  const NodeId up = builder.add_expert_linear("ffn_up_exps", input, experts);
  const NodeId gated =
      config.experts.swiglu_limit != 0
          ? build_clamped_swiglu(builder, gate, up)
          : builder.add_op("ffn_gated", Op::mul, {builder.add_op("ffn_act", Op::silu, {gate}), up});
  const NodeId outputs = builder.add_expert_linear("ffn_down_exps", gated, experts);
  const NodeId weighted = builder.add_op("ffn_weighted", Op::mul, {outputs, weights});
  const NodeId sum = builder.add_op("ffn_sum", Op::sum, {weighted}, {.axes = {1}});
  builder.end_experts();
  return builder.add_op("ffn_out", Op::reshape, {sum}, {.shape = {-1, config.hidden_size}});
}

}  // namespace temper

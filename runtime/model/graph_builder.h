// The building blocks of architectures. Each adds named nodes, pinned to the current stage's
// device, to a graph.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/model/model_graph.h"

namespace temper {

// A `role` is a TensorRole's name; within a layer it refers to that layer's tensor. Values are f32
// [row count, hidden size], except for heads, which are [token count, head count, head dim].
class ModelGraphBuilder {
 public:
  ModelGraphBuilder(const ModelSpec& spec, const CacheLayout& cache, const Placement& placement,
                    const BatchShape& shape);

  ModelGraph build(int64_t first_layer, int64_t end_layer) &&;

  const ModelConfig& get_config() const { return spec_.config; }
  bool has_tensor(std::string_view role) const { return find_tensor(role, ".weight") != nullptr; }

  NodeId get_tokens();
  NodeId get_positions();

  NodeId add_embedding_lookup(std::string_view role, NodeId ids);
  NodeId add_first_row(std::string_view role);
  // Multiplies `input` by the matrix of `role`, and adds its bias if present. An input is quantized
  // once for all the matrices that read it.
  NodeId add_linear(std::string_view role, NodeId input);
  // Like add_linear(), with the matrices of `experts`, which is i32 [row count, used count].
  // Returns [row count, used count, matrix rows]. Later nodes run on the device of this matrix,
  // until the next call or end_experts().
  NodeId add_expert_linear(std::string_view role, NodeId input, NodeId experts);
  void end_experts() { expert_pin_.reset(); }
  // Adds the architecture's feed-forward block.
  NodeId add_feed_forward(NodeId input) {
    return spec_.architecture.build_feed_forward(*this, input);
  }
  NodeId add_rms_norm(std::string_view role, NodeId input);
  NodeId add_layer_norm(std::string_view role, NodeId input);
  // Adds an f32 [1] operand for the node `name`.
  NodeId add_constant(std::string_view name, float value);
  NodeId add_scale(std::string_view name, NodeId input, float factor);
  NodeId add_op(std::string_view name, Op op, std::initializer_list<NodeId> inputs,
                const Attributes& attributes = {});

  // add_linear(), reshaped into heads.
  NodeId add_head_projection(std::string_view role, NodeId input);
  // Returns `heads` itself if the model has no RoPE.
  NodeId add_rope(std::string_view role, NodeId heads);
  // Writes `keys` and `values` to the KV cache and computes attention, with the layer's sinks if it
  // has any. In the last layer, the result has only the output rows, because no later node mixes
  // tokens.
  NodeId add_attention(NodeId queries, NodeId keys, NodeId values);
  // Returns the rows of the layer input `input` that correspond to the result of add_attention().
  NodeId get_residual_rows(NodeId input);

 private:
  void enter_stage(std::optional<size_t> stage, std::string prefix);
  Pin get_pin() const {
    return expert_pin_.value_or(stage_ ? placement_.stages[*stage_] : Pin::host);
  }
  size_t get_attention_kind() const { return get_config().attention_kind_by_layer[*stage_]; }
  const StoredTensor* find_tensor(std::string_view role, std::string_view suffix) const;

  NodeId get_or_add_input(std::optional<NodeId>& node, std::string name, const TensorType& type);
  NodeId get_or_add_leaf(Leaf get_or_add_leaf);
  NodeId add_matrix(std::string_view role);
  NodeId add_parameter(std::string_view role, std::string_view suffix, float offset = 0);
  // Returns `input` in the type that a product with `matrix` takes.
  NodeId add_input_cast(std::string_view name, NodeId input, NodeId matrix);
  NodeId add_matmul(std::string_view name, NodeId input, NodeId matrix);
  NodeId add_cache_write(const std::string& name, NodeId heads);
  bool is_last_layer() const;
  NodeId select_output_rows(std::string_view name, NodeId input);

  const ModelSpec& spec_;
  const CacheLayout& cache_;
  const Placement& placement_;
  BatchShape shape_;

  ModelGraph built_;
  std::optional<size_t> stage_;
  std::optional<Pin> expert_pin_;
  std::string prefix_;
  std::map<std::string, NodeId, std::less<>> leaves_;
  std::map<NodeId, NodeId> quantized_;
};

}  // namespace temper

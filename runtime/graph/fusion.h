// A run of consecutive nodes that the scheduler asks a device to run as one step.
//
// Every value is f32 and contiguous, apart from the results of quantization and the caches. The
// nodes form this pattern, in which each is optional and reads its nearest predecessor:
//
//   prologue  [[input_norm] input_addition] [row_norm] [input_quantization], or
//             input_activation input_product [input_quantization]
//   branches  up to three of: linear [addition] [head_norm] [rope] [cache_write]. The linears read
//             one value, which is the result of the prologue if there is one. Without a prologue,
//             either every branch has a linear or none has.
//   gate      activation product [quantization]. There are two branches, which end before their
//             head_norm: the activation reads its own, and the product multiplies it by the other.
//   attention of the result of a branch. It may read any node.
//
// Any other input of a node is computed before the step.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "runtime/graph/device.h"
#include "runtime/graph/fusion_limits.h"

namespace temper {

// In the order of the pattern.
enum class FusionRole : uint8_t {
  input_norm,
  input_addition,  // Of two tensors of one shape.
  row_norm,
  input_activation,
  input_product,  // Of two tensors of one shape.
  input_quantization,
  linear,
  addition,   // Of a residual, which has the shape of the result, or of a bias, which is one row.
  head_norm,  // These three read [tokens, heads, head_dim], with one token count in all branches.
  rope,
  cache_write,
  activation,
  product,
  quantization,
  attention,
};

struct FusedNode {
  KernelRequest request;
  FusionRole role;
  size_t branch = 0;           // 0 for the roles that occur only once, except for `activation`.
  size_t value_input = 0;      // The input that carries the pattern's value.
  bool is_read_later = false;  // By the attention, by a node after the step, or as an output.

  const Layout& get_value_layout() const { return request.inputs[value_input]; }
  // Returns the other input of an addition or a product.
  size_t get_other_input() const { return 1 - value_input; }
  // Returns the distance between two tokens' rows in the other input of an addition.
  int64_t get_addend_stride() const {
    const bool is_bias = request.inputs[get_other_input()].shape != request.output.shape;
    return is_bias ? 0 : request.output.shape.back();
  }
};

struct Fusion {
  std::vector<FusedNode> nodes;  // At least two, in topological order.

  // Returns the index of the node that has `role` in `branch`.
  std::optional<size_t> find_node(FusionRole role, size_t branch = 0) const {
    for (size_t index = 0; index < nodes.size(); ++index) {
      if (nodes[index].role == role && nodes[index].branch == branch) return index;
    }
    return std::nullopt;
  }
  // Likewise, for a node that exists.
  size_t get_node_index(FusionRole role, size_t branch = 0) const {
    return find_node(role, branch).value_or(nodes.size());
  }
  // Returns the index of the first node that has `role` in any branch.
  std::optional<size_t> find_first_node(FusionRole role) const {
    const auto node = std::ranges::find(nodes, role, &FusedNode::role);
    return node == nodes.end() ? std::nullopt : std::optional<size_t>(node - nodes.begin());
  }
  bool has_role(FusionRole role) const { return find_first_node(role).has_value(); }

  // Returns the last role in the pattern that a node has.
  FusionRole get_last_role() const {
    return std::ranges::max_element(nodes, {}, &FusedNode::role)->role;
  }
  // Returns the number of rows of the first node's value, which is that of the linears' tokens.
  int64_t get_row_count() const {
    const Layout& value = nodes.front().get_value_layout();
    return value.get_element_count() / value.shape.back();
  }
  // The prologue's nodes come first.
  size_t get_prologue_size() const {
    return std::ranges::count_if(
        nodes, [](const FusedNode& node) { return node.role < FusionRole::linear; });
  }
  size_t get_branch_count() const {
    size_t count = 0;
    for (const FusedNode& node : nodes) {
      if (node.role >= FusionRole::linear) count = std::max(count, node.branch + 1);
    }
    return count;
  }
};

}  // namespace temper

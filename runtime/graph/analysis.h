// Graph validation and device-independent analysis.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/graph/graph.h"

namespace temper {

// A node's op, attributes and input layouts, without the identity of its inputs. A large graph has
// few distinct signatures, so shape rules and kernel selection run once per signature and not once
// per node.
struct NodeSignature {
  Op op;
  bool is_view;  // Shares the memory of its input, and needs no step.
  bool is_output;
  NodeId first_node;      // The first node with this signature.
  uint32_t layout_index;  // Index in Analysis::layouts.
};

struct Analysis {
  std::vector<NodeId> order;  // Topological order, as close to id order as possible.
  std::vector<Layout> layouts;
  std::vector<NodeSignature> signatures;
  // Indexed by node:
  std::vector<uint32_t> signature_index_by_node;
  std::vector<NodeId> owner_by_node;  // The node whose buffer stores this node's value.

  const NodeSignature& get_signature(NodeId node) const {
    return signatures[signature_index_by_node[to_index(node)]];
  }
  const Layout& get_layout(NodeId node) const { return layouts[get_signature(node).layout_index]; }
  NodeId get_owner(NodeId node) const { return owner_by_node[to_index(node)]; }
};

// Returns the position of the input on whose device `node` must run (its weights, or the cache that
// it writes), or nullopt if there is none.
std::optional<size_t> find_colocated_input(const Graph& graph, NodeId node);

// Validates `graph`. Throws `invalid_graph`, naming the node and the cause.
Analysis analyze_graph(const Graph& graph);

}  // namespace temper

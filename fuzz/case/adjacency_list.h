// The edges between a case's nodes, computed independently of the runtime. A node is identified by
// its index in the case's list. The graph may be malformed.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "fuzz/case/case.h"

namespace temper::fuzz {

struct AdjacencyList {
  explicit AdjacencyList(std::span<const CaseNode> nodes);

  // Returns a flag per node, set for `roots` and all their transitive inputs.
  std::vector<bool> mark_ancestors(std::vector<size_t> roots) const;

  // Both omit ids that name no node, and list a node once per edge.
  std::vector<std::vector<size_t>> inputs;
  std::vector<std::vector<size_t>> consumers;
  // Inputs precede consumers. Nodes on a cycle, or downstream of one, are omitted.
  std::vector<size_t> topological_order;
};

// Returns the entries of `nodes` for which `is_selected` is set.
std::vector<CaseNode> select_nodes(std::span<const CaseNode> nodes,
                                   const std::vector<bool>& is_selected);

// Returns the type of each node after its last repeat, or nullopt for a node that violates its
// shape rule and for every node downstream of one.
std::vector<std::optional<TensorType>> infer_types(std::span<const CaseNode> nodes,
                                                   const AdjacencyList& adjacency);

}  // namespace temper::fuzz

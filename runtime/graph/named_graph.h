// A graph with string names for nodes and ops, as in a case file, and its translation to a Graph.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/graph/graph.h"
#include "runtime/graph/limits.h"

namespace temper {

// Can represent malformed nodes, so that the runtime is what rejects them. A missing required
// attribute, or one that the op does not read, is an error. `epsilon`, `scale`, `pairing`,
// `softcap` and the `type` of a leaf default to the values in Attributes.
struct NamedNode {
  std::string id;
  std::string op;
  std::vector<std::string> inputs;
  std::optional<std::string> type;
  std::optional<std::vector<int64_t>> shape;
  std::optional<std::vector<int64_t>> axes;
  std::optional<std::vector<int64_t>> start;
  std::optional<std::vector<int64_t>> stop;
  std::optional<float> epsilon;
  std::optional<float> scale;
  std::optional<RopePairing> pairing;
  std::optional<int64_t> axis;
  std::optional<int64_t> k;
  std::optional<float> softcap;
  std::optional<Precision> precision;
  Pin device = Pin::none;
  // Expands to this many nodes, each with the previous one as its first input. `id` names the last.
  uint64_t repeat = 1;

  bool operator==(const NamedNode&) const = default;
};

// Returns the attributes of `node`, with defaults for unset ones. Throws `invalid_graph`.
Attributes resolve_attributes(const NamedNode& node);
// The inverse: gives `node` those of `attributes` that `op` reads.
void set_attributes(NamedNode& node, Op op, const Attributes& attributes);

struct NamedGraph {
  Graph graph;
  // For each NamedNode, the last of its `repeat` consecutive nodes.
  std::vector<NodeId> ids;
};

// Builds a Graph from `nodes`, which may be in any order. Throws `invalid_graph` for a duplicate
// id, an unknown op, type or input, or an unexpected attribute, and `limit_exceeded` before
// expanding more repeats than `limits` allows.
NamedGraph resolve_names(std::span<const NamedNode> nodes, const Limits& limits = {});

}  // namespace temper

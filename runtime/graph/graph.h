// A computation graph, stored as flat arrays. Graph does not validate: inputs may refer to later or
// nonexistent nodes, and analyze_graph() checks them. Not thread-safe during construction.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/graph/op.h"

namespace temper {

// Dense: the n-th node added has id n.
enum class NodeId : uint32_t {};
constexpr uint32_t to_index(NodeId node) { return static_cast<uint32_t>(node); }

// The device on which a node must run or a persistent tensor is stored. Values from 0 up are GPU
// indices, taken modulo the GPU count; they are ignored if there is no GPU.
enum class Pin : int32_t { host = -2, none = -1 };
constexpr Pin pin_to_gpu(int32_t index) { return Pin{index}; }

struct NodeOptions {
  Pin device = Pin::none;
  std::optional<Precision> precision;  // For a `dot`. If unset, the plan's default applies.
};

// Node names for messages. One entry covers a range of nodes, so a million repeats cost one string.
class NodeNames {
 public:
  // Names the `count` nodes from `first`. Call it in increasing node order. The last node of the
  // range gets the name without a repeat suffix.
  void assign(NodeId first, std::string name, uint32_t count = 1);
  // "'sum'", "'sum' (repeat 3 of 10)", or "#17" for a node without a name.
  std::string describe(NodeId node) const;

  struct Range {
    NodeId first;
    uint32_t count;
    std::string name;
  };
  std::span<const Range> get_ranges() const { return ranges_; }

 private:
  std::vector<Range> ranges_;
};

class Graph {
 public:
  struct Node {
    uint32_t inputs_end;
    uint32_t attributes_index;  // Equal attributes share one index.
    Pin device;
    Op op;
    uint8_t precision;   // 0 for none, or 1 + the Precision.
    uint16_t is_output;  // 16 bits leave no padding, so that nodes can be hashed as bytes.
  };

  Graph();
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  // Preallocates storage. It is not a limit.
  void reserve(size_t node_count, size_t edge_count);

  NodeId add(Op op, std::span<const NodeId> inputs, const Attributes& attributes = {},
             NodeOptions options = {});
  NodeId add(Op op, std::initializer_list<NodeId> inputs, const Attributes& attributes = {},
             NodeOptions options = {}) {
    return add(op, std::span(inputs), attributes, options);
  }
  // Adds an `input`, `weights` or `state` node.
  NodeId add_leaf(Op op, const TensorType& type, Pin device = Pin::none) {
    return add(op, {}, {.type = type.element, .shape = type.shape}, {.device = device});
  }

  // The graph's outputs are the nodes without readers and the nodes marked here.
  void mark_as_output(NodeId node);

  size_t size() const { return nodes_.size(); }
  const Node& get_node(NodeId id) const { return nodes_[to_index(id)]; }
  std::span<const NodeId> get_inputs(NodeId id) const {
    const uint32_t begin = id == NodeId{0} ? 0 : nodes_[to_index(id) - 1].inputs_end;
    return {edges_.data() + begin, get_node(id).inputs_end - begin};
  }
  const Attributes& get_attributes(NodeId id) const;
  std::optional<Precision> get_precision(NodeId id) const;
  size_t get_edge_count() const { return edges_.size(); }

  NodeNames& get_names() { return names_; }
  const NodeNames& get_names() const { return names_; }
  // "node 'c' (dot)"
  std::string describe(NodeId id) const;

  // Returns a 128-bit hash of the nodes, edges, attributes and names.
  std::array<uint64_t, 2> compute_fingerprint() const;

 private:
  struct AttributeTable;

  std::vector<Node> nodes_;
  std::vector<NodeId> edges_;
  std::unique_ptr<AttributeTable> attributes_;
  NodeNames names_;
};

}  // namespace temper

#include "runtime/graph/named_graph.h"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>

#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/base/suggestion.h"
#include "runtime/graph/attribute_schema.h"

namespace temper {
namespace {

using IdsByName = boost::unordered_flat_map<std::string_view, NodeId, std::hash<std::string_view>>;

// Conversions between an attribute's type in NamedNode and its type in Attributes.
template <class Value>
Value resolve_value(Value value) {
  return value;
}
Extents resolve_value(const std::vector<int64_t>& values) { return Extents(values); }
ElementType resolve_value(const std::string& name) {
  const auto type = parse_element_type(name);
  if (!type) fail(ErrorCode::invalid_graph, "unknown type '{}'", name);
  return *type;
}

template <class Value>
Value to_named_value(Value value) {
  return value;
}
std::vector<int64_t> to_named_value(const Extents& values) {
  return {values.begin(), values.end()};
}
std::string to_named_value(ElementType type) { return std::string(get_name(type)); }

void check_attributes(const NamedNode& node, Op op) {
  const auto check = [&](std::string_view name, bool is_given, bool has_default) {
    if (!is_given && has_default) return;
    const bool is_read = reads_attribute(op, name);
    if (is_given && !is_read) fail(ErrorCode::invalid_graph, "takes no '{}'", name);
    if (is_read && !is_given) fail(ErrorCode::invalid_graph, "needs '{}'", name);
  };
  for_each_attribute([&](const auto& field) {
    const bool is_leaf_type = field.name == "type" && get_definition(op).kind == OpKind::leaf;
    check(field.name, (node.*field.named_value).has_value(),
          field.kind == AttributeKind::optional || field.kind == AttributeKind::extension ||
              is_leaf_type);
  });
  check("precision", node.precision.has_value(), true);
}

void add_repeats(const NamedNode& node, const IdsByName& ids, Graph& graph) {
  const auto op = parse_op(node.op);
  if (!op) {
    std::vector<std::string_view> names;
    for (uint8_t known = 0; known <= static_cast<uint8_t>(kLastOp); ++known) {
      names.push_back(get_name(static_cast<Op>(known)));
    }
    fail(ErrorCode::invalid_graph, "unknown op '{}'{}", node.op, format_suggestion(node.op, names));
  }
  // Checked before expansion, because each repeat copies the input list.
  check_arity(*op, node.inputs.size());
  check_attributes(node, *op);
  if (node.repeat > 1 && node.inputs.empty()) {
    fail(ErrorCode::invalid_graph, "has no input, so it cannot repeat");
  }
  std::vector<NodeId> inputs;
  for (const std::string& name : node.inputs) {
    const auto found = ids.find(name);
    if (found == ids.end()) {
      fail(ErrorCode::invalid_graph, "dangling input: no node has the id '{}'", name);
    }
    inputs.push_back(found->second);
  }
  const Attributes attributes = resolve_attributes(node);
  graph.get_names().assign(static_cast<NodeId>(graph.size()), node.id,
                           static_cast<uint32_t>(node.repeat));
  for (uint64_t count = 0; count < node.repeat; ++count) {
    const NodeId added = graph.add(*op, inputs, attributes, {node.device, node.precision});
    if (!inputs.empty()) inputs[0] = added;
  }
}

NamedGraph resolve_nodes(std::span<const NamedNode> nodes, const Limits& limits) {
  NamedGraph resolved;
  IdsByName ids;
  uint64_t node_count = 0;
  uint64_t edge_count = 0;
  for (const NamedNode& node : nodes) {
    if (node.repeat == 0) {
      fail(ErrorCode::invalid_graph, "node '{}' ({}): repeat must be at least 1", node.id, node.op);
    }
    node_count = checked_add(node_count, node.repeat).value_or(UINT64_MAX);
    edge_count += node.repeat * std::min(node.inputs.size(), kMaxArity);
    resolved.ids.push_back(static_cast<NodeId>(node_count - 1));
    if (!ids.emplace(node.id, resolved.ids.back()).second) {
      fail(ErrorCode::invalid_graph, "node '{}' ({}): duplicate id", node.id, node.op);
    }
  }
  limits.check_node_count(node_count);
  resolved.graph.reserve(node_count, edge_count);
  for (const NamedNode& node : nodes) {
    try {
      add_repeats(node, ids, resolved.graph);
    } catch (const Error& error) {
      fail(error.code(), "node '{}' ({}): {}", node.id, node.op, error.what());
    }
  }
  return resolved;
}

}  // namespace

Attributes resolve_attributes(const NamedNode& node) {
  Attributes attributes;
  for_each_attribute([&](const auto& field) {
    if (const auto& value = node.*field.named_value)
      attributes.*field.value = resolve_value(*value);
  });
  return attributes;
}

void set_attributes(NamedNode& node, Op op, const Attributes& attributes) {
  for_each_attribute([&](const auto& field) {
    if (!reads_attribute(op, field.name) || field.is_omitted(attributes)) return;
    node.*field.named_value = to_named_value(attributes.*field.value);
  });
}

NamedGraph resolve_names(std::span<const NamedNode> nodes, const Limits& limits) {
  return translate_bad_alloc([&] { return resolve_nodes(nodes, limits); });
}

}  // namespace temper

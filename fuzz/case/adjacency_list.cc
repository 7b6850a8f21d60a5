#include "fuzz/case/adjacency_list.h"

#include <string_view>
#include <unordered_map>

namespace temper::fuzz {
namespace {

// The type of a repeated node reaches a fixed point immediately, unless the op is a view.
constexpr uint64_t kMaxTypeChangingRepeats = 64;

std::optional<TensorType> infer_type(const CaseNode& node, std::vector<TensorType> inputs) {
  const std::optional<Op> op = parse_op(node.op);
  if (!op || inputs.size() != node.inputs.size()) return std::nullopt;
  try {
    const Attributes attributes = resolve_attributes(node);
    TensorType type = infer_result_type(*op, inputs, attributes);
    for (uint64_t repeat_index = 1; repeat_index < node.repeat; ++repeat_index) {
      if (inputs.empty() || repeat_index == kMaxTypeChangingRepeats) return std::nullopt;
      if (type == inputs.front()) break;
      inputs.front() = type;
      type = infer_result_type(*op, inputs, attributes);
    }
    return type;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

AdjacencyList::AdjacencyList(std::span<const CaseNode> nodes)
    : inputs(nodes.size()), consumers(nodes.size()) {
  std::unordered_map<std::string_view, size_t> index_by_id(nodes.size());
  for (size_t node = 0; node < nodes.size(); ++node) index_by_id.emplace(nodes[node].id, node);

  std::vector<size_t> pending_input_counts(nodes.size());
  for (size_t node = 0; node < nodes.size(); ++node) {
    for (const std::string& id : nodes[node].inputs) {
      const auto input = index_by_id.find(id);
      if (input == index_by_id.end()) continue;
      inputs[node].push_back(input->second);
      consumers[input->second].push_back(node);
    }
    pending_input_counts[node] = inputs[node].size();
    if (pending_input_counts[node] == 0) topological_order.push_back(node);
  }
  for (size_t next = 0; next < topological_order.size(); ++next) {
    for (const size_t consumer : consumers[topological_order[next]]) {
      if (--pending_input_counts[consumer] == 0) topological_order.push_back(consumer);
    }
  }
}

std::vector<bool> AdjacencyList::mark_ancestors(std::vector<size_t> roots) const {
  std::vector<bool> is_marked(inputs.size());
  while (!roots.empty()) {
    const size_t node = roots.back();
    roots.pop_back();
    if (is_marked[node]) continue;
    is_marked[node] = true;
    roots.insert(roots.end(), inputs[node].begin(), inputs[node].end());
  }
  return is_marked;
}

std::vector<CaseNode> select_nodes(std::span<const CaseNode> nodes,
                                   const std::vector<bool>& is_selected) {
  std::vector<CaseNode> selected;
  for (size_t node = 0; node < nodes.size(); ++node) {
    if (is_selected[node]) selected.push_back(nodes[node]);
  }
  return selected;
}

std::vector<std::optional<TensorType>> infer_types(std::span<const CaseNode> nodes,
                                                   const AdjacencyList& adjacency) {
  std::vector<std::optional<TensorType>> types(nodes.size());
  for (const size_t node : adjacency.topological_order) {
    std::vector<TensorType> inputs;
    for (const size_t input : adjacency.inputs[node]) {
      if (types[input]) inputs.push_back(*types[input]);
    }
    types[node] = infer_type(nodes[node], std::move(inputs));
  }
  return types;
}

}  // namespace temper::fuzz

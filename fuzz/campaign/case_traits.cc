#include "fuzz/campaign/case_traits.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <functional>

#include "fuzz/case/adjacency_list.h"

namespace temper::fuzz {
namespace {

// Below this many values, a difference in shape is more likely than a threshold on the count.
constexpr uint64_t kMinThresholdValueCount = 8;

struct NodeOperands {
  const CaseNode* node = nullptr;
  std::optional<TensorType> result;  // Empty for a malformed node.
  std::vector<TensorType> inputs;
};

bool is_view_op(const std::string& op) {
  return op == get_name(Op::permute) || op == get_name(Op::slice) || op == get_name(Op::reshape);
}

bool is_single_node_failure(const Result& failure) {
  return !failure.node.empty() && !failure.op.empty();
}

// Returns the indices of the nodes of `graph` that the traits of `failure` describe.
std::vector<size_t> select_relevant_nodes(const CaseGraph& graph, const AdjacencyList& adjacency,
                                          const Result& failure) {
  std::vector<size_t> selected;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const CaseNode& node = graph.nodes[index];
    if (!is_single_node_failure(failure)) {
      if (!node.inputs.empty() || adjacency.consumers[index].empty()) selected.push_back(index);
    } else if (node.id == failure.node && node.op == failure.op) {
      selected.push_back(index);
      std::ranges::copy_if(adjacency.inputs[index], std::back_inserter(selected),
                           [&](size_t input) { return is_view_op(graph.nodes[input].op); });
    }
  }
  return selected;
}

void for_each_relevant_node(const Case& test_case, const Result& failure,
                            const std::function<void(const NodeOperands&)>& visit) {
  for (const CaseGraph& graph : test_case.graphs) {
    const AdjacencyList adjacency(graph.nodes);
    const auto types = infer_types(graph.nodes, adjacency);
    for (const size_t index : select_relevant_nodes(graph, adjacency, failure)) {
      NodeOperands operands{&graph.nodes[index], types[index]};
      for (const size_t input : adjacency.inputs[index]) {
        if (types[input]) operands.inputs.push_back(*types[input]);
      }
      visit(operands);
    }
  }
}

std::vector<TensorType> list_tensors(const NodeOperands& operands) {
  std::vector<TensorType> tensors = operands.inputs;
  if (operands.result) tensors.push_back(*operands.result);
  return tensors;
}

class TraitsBuilder {
 public:
  void add_node(const NodeOperands& operands) {
    if (!operands.node->inputs.empty()) traits_.ops.insert(operands.node->op);
    for (const TensorType& tensor : list_tensors(operands)) add_tensor(tensor);
    // Input extents count only through the last axis, along which most ops reduce. Otherwise
    // swapping the operands of a commutative op would change the traits.
    for (const TensorType& input : operands.inputs) {
      if (!input.shape.empty()) raise_size("input axis -1", input.shape.back());
    }
    if (!operands.result) return;
    const Extents& shape = operands.result->shape;
    max_result_rank_ = std::max(max_result_rank_, shape.size());
    if (std::ranges::count(shape, 1) == 0) {
      max_dense_result_rank_ = std::max(max_dense_result_rank_, shape.size());
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      raise_size(fmt::format("axis -{}", shape.size() - axis), shape[axis]);
    }
  }

  template <std::integral Integer>
  void raise_size(const std::string& name, Integer value) {
    if (value <= 1) return;
    uint64_t& size = traits_.sizes[name];
    size = std::max(size, static_cast<uint64_t>(value));
  }

  void set_flag(const std::string& name, bool is_set) {
    if (is_set) traits_.sizes[name] = 1;
  }

  CaseTraits build() && {
    if (max_result_rank_ > std::max<size_t>(1, max_dense_result_rank_)) {
      traits_.forced_rank = max_result_rank_;
    }
    return std::move(traits_);
  }

 private:
  void add_tensor(const TensorType& tensor) {
    traits_.types.emplace(get_name(tensor.element));
    traits_.max_value_count =
        std::max(traits_.max_value_count, static_cast<uint64_t>(tensor.get_element_count()));
    set_flag("an empty tensor", tensor.get_element_count() == 0);
    raise_size("rank", tensor.shape.size());
  }

  CaseTraits traits_;
  size_t max_result_rank_ = 0;
  size_t max_dense_result_rank_ = 0;  // Of the results without an axis of extent 1.
};

// Returns whether the failure may depend on values that a normally distributed leaf does not have:
// another fill, or the result of a computation before the wrong node.
bool has_special_values(const Case& test_case, const Result& failure) {
  const auto is_special = [&](const CaseNode& node) {
    if (node.inputs.empty()) return node.fill != Fill::normal;
    return is_single_node_failure(failure) && node.id != failure.node && !is_view_op(node.op);
  };
  return std::ranges::any_of(test_case.graphs, [&](const CaseGraph& graph) {
    return std::ranges::any_of(graph.nodes, is_special);
  });
}

bool is_extent(const std::string& size_name) {
  return size_name == "rank" || size_name.find("axis") != std::string::npos;
}

}  // namespace

CaseTraits compute_traits(const Case& test_case, const Result& failure) {
  TraitsBuilder builder;
  uint64_t node_count = 0;
  for_each_relevant_node(test_case, failure, [&](const NodeOperands& operands) {
    builder.add_node(operands);
    node_count += operands.node->repeat;
  });
  builder.raise_size("nodes", node_count);
  builder.raise_size("graphs", test_case.graphs.size());
  builder.raise_size("threads", test_case.thread_count);
  builder.set_flag("a GPU", test_case.rig.kind != RigKind::cpu);
  builder.set_flag("special values", has_special_values(test_case, failure));
  return std::move(builder).build();
}

bool contains(const CaseTraits& outer, const CaseTraits& inner) {
  return std::ranges::includes(outer.ops, inner.ops) &&
         std::ranges::includes(outer.types, inner.types) &&
         std::ranges::all_of(inner.sizes, [&](const auto& size) {
           const auto found = outer.sizes.find(size.first);
           return found != outer.sizes.end() && found->second >= size.second;
         });
}

bool has_similar_value_count(const CaseTraits& left, const CaseTraits& right) {
  const auto [min_count, max_count] = std::minmax(left.max_value_count, right.max_value_count);
  const auto has_several_axes = [](const CaseTraits& traits) {
    return std::ranges::none_of(traits.sizes, [&](const auto& size) {
      return is_extent(size.first) && size.second == traits.max_value_count;
    });
  };
  return min_count >= kMinThresholdValueCount && max_count / 2 < min_count &&
         (has_several_axes(left) || has_several_axes(right));
}

std::string format_traits(const CaseTraits& traits) {
  std::vector<std::string> parts;
  for (const auto* names : {&traits.ops, &traits.types}) {
    if (!names->empty()) parts.push_back(fmt::to_string(fmt::join(*names, ", ")));
  }
  for (const auto& [name, size] : traits.sizes) {
    if (name == "rank") {
      parts.push_back(fmt::format("rank {}", size));
    } else {
      parts.push_back(size == 1 ? name : fmt::format("{} >= {}", name, std::bit_floor(size)));
    }
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

std::set<NodeClass> list_node_classes(const Case& test_case, const Result& failure) {
  std::set<NodeClass> classes;
  for_each_relevant_node(test_case, failure, [&](const NodeOperands& operands) {
    std::string types;
    size_t rank = 0;
    uint64_t max_extent = 0;
    for (const TensorType& tensor : list_tensors(operands)) {
      types.append(get_name(tensor.element)).append(" ");
      rank = std::max<size_t>(rank, tensor.shape.size());
      for (const int64_t extent : tensor.shape) {
        max_extent = std::max(max_extent, static_cast<uint64_t>(extent));
      }
    }
    classes.emplace(operands.node->op,
                    fmt::format("{}{} {}", types, rank, std::bit_width(max_extent) / 2));
  });
  return classes;
}

}  // namespace temper::fuzz

#include "fuzz/check/vacuity.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "fuzz/case/adjacency_list.h"
#include "fuzz/case/fill.h"

namespace temper::fuzz {
namespace {

using NodeTypes = std::vector<std::optional<TensorType>>;

// Builds graphs that apply one node of `graph` to exact inputs.
class ExactGraphBuilder {
 public:
  explicit ExactGraphBuilder(const CaseGraph& graph)
      : graph_(graph), edges_(graph.nodes), types_(infer_types(graph.nodes, edges_)) {}

  bool is_computed(size_t node) const { return types_[node] && !edges_.inputs[node].empty(); }
  bool is_matmul(size_t node) const { return get_op(node) == Op::dot || is_linear(get_op(node)); }
  bool has_consumers(size_t node) const { return !edges_.consumers[node].empty(); }

  // Returns a text that is equal for two nodes only if their exact graphs test the same.
  std::string describe_node(size_t node) const {
    const CaseNode& source = graph_.nodes[node];
    std::string text = fmt::format("{} {} {}", source.op, static_cast<int32_t>(source.device),
                                   source.precision ? get_name(*source.precision) : "");
    for (const size_t input : edges_.inputs[node]) {
      text += to_string(*types_[input]);
      if (get_definition(get_op(input)).kind == OpKind::view) text += graph_.nodes[input].id;
    }
    return text;
  }

  CaseGraph build_graph(size_t node) const {
    CaseGraph exact{.seed = graph_.seed};
    // The copies of a tensor that several inputs share may not fit a device.
    exact.permit_outcome({ErrorCode::out_of_memory});
    CaseNode root = copy_node(node, graph_.nodes[node].id);
    root.repeat = 1;
    for (size_t position = 0; position < root.inputs.size(); ++position) {
      root.inputs[position] = fmt::format("{}/{}", root.id, position);
      // Neither a mean nor a sum of quantized products is exact. With a probe among the signs,
      // the result is large beside its bound.
      const size_t input = edges_.inputs[node][position];
      const bool is_attention =
          get_op(node) == Op::attention || get_op(node) == Op::dense_attention;
      const bool needs_probe =
          (is_attention && position == 2) || types_[input]->element == ElementType::q8_activation;
      add_input(input, root.inputs[position], needs_probe ? Fill::probe : Fill::signs, exact.nodes);
    }
    exact.nodes.push_back(std::move(root));
    return exact;
  }

 private:
  Op get_op(size_t node) const { return *parse_op(graph_.nodes[node].op); }

  CaseNode copy_node(size_t node, std::string id) const {
    CaseNode copy = graph_.nodes[node];
    copy.id = std::move(id);
    copy.output = false;
    copy.expect = {};
    return copy;
  }

  // Views decide the strides, indices must stay valid, and only a cast can make q8_activation.
  bool is_copied(size_t node) const {
    const ElementType type = types_[node]->element;
    return get_definition(get_op(node)).kind == OpKind::view ||
           (get_op(node) == Op::cast && !is_scalar(type));
  }

  // Appends to `nodes` a node named `id` with the type and strides of `node`, and its ancestors.
  void add_input(size_t node, const std::string& id, Fill fill,
                 std::vector<CaseNode>& nodes) const {
    std::string next_id = id;
    for (size_t depth = 1; is_copied(node); node = edges_.inputs[node].front(), ++depth) {
      nodes.push_back(copy_node(node, next_id));
      nodes.back().inputs = {next_id = fmt::format("{}/{}", id, depth)};
    }
    while (get_op(node) == Op::cache_write) node = edges_.inputs[node].front();
    const Op op = edges_.inputs[node].empty() ? get_op(node) : Op::input;
    CaseNode& leaf = nodes.emplace_back(make_leaf_node(next_id, op, *types_[node], fill));
    leaf.device = graph_.nodes[node].device;
    if (types_[node]->element == ElementType::i32) leaf.fill = Fill::zeros;  // A valid index.
    if (types_[node]->element == ElementType::i32 && edges_.inputs[node].empty()) {
      leaf.values = reference::decode(fill_leaf(graph_.nodes[node], graph_.seed));
    }
  }

  const CaseGraph& graph_;
  AdjacencyList edges_;
  NodeTypes types_;
};

// Returns `graph` with inputs of +-1, so that its fused kernels get exact inputs too.
CaseGraph make_leaves_exact(CaseGraph graph) {
  for (CaseNode& node : graph.nodes) {
    if (!node.inputs.empty() || node.type == get_name(ElementType::i32)) continue;
    node.fill = Fill::signs;
    node.values.reset();
    node.data.reset();
  }
  graph.rerun_milliseconds = 0;
  return graph;
}

// Runs the vacuous nodes of a case on exact inputs, and adds what that checks to its result.
class ExactRerun {
 public:
  ExactRerun(const Case& test_case, const RunCase& run_case, Result& result)
      : exact_case_(test_case),
        run_case_(run_case),
        result_(result),
        vacuous_ids_(result.vacuous_nodes.begin(), result.vacuous_nodes.end()) {
    exact_case_.faults = {};
    exact_case_.faults.properties = test_case.faults.properties;
    exact_case_.limits = {};
    result.vacuous_nodes.clear();
  }

  // Adds to `vacuous_nodes` those of `graph` that exact inputs do not check either.
  void rerun_graph(const CaseGraph& graph) {
    const ExactGraphBuilder builder(graph);
    bool has_fusable_matmul = false;
    for (size_t node = 0; node < graph.nodes.size() && !result_.is_finding(); ++node) {
      const std::string& id = graph.nodes[node].id;
      if (!vacuous_ids_.contains(id) || !builder.is_computed(node)) continue;
      has_fusable_matmul |= builder.is_matmul(node) && builder.has_consumers(node);
      if (!descriptions_.insert(builder.describe_node(node)).second) continue;
      const Result exact = run_graph(builder.build_graph(node));
      const bool is_vacuous = std::ranges::count(exact.vacuous_nodes, id) > 0;
      if (is_vacuous || exact.checked_value_count == 0) result_.vacuous_nodes.push_back(id);
      has_vacuous_matmul_ |= is_vacuous && builder.is_matmul(node);
    }
    if (has_fusable_matmul && !result_.is_finding()) run_graph(make_leaves_exact(graph));
  }

  bool has_vacuous_matmul() const { return has_vacuous_matmul_; }

 private:
  Result run_graph(CaseGraph graph) {
    exact_case_.graphs = {std::move(graph)};
    Result exact = run_case_(exact_case_);
    if (exact.is_finding()) {
      exact.message = "on exact inputs of the same shapes: " + exact.message;
      exact.node_count = result_.node_count;
      return result_ = exact;
    }
    result_.checked_value_count += exact.checked_value_count;
    result_.vacuous_value_count += exact.vacuous_value_count;
    for (const auto& [gpu, seconds] : exact.gpu_seconds) result_.add_gpu_seconds(gpu, seconds);
    for (const CheckedOp& checked_op : exact.checked_ops) result_.record_checked_op(checked_op);
    return exact;
  }

  Case exact_case_;
  const RunCase& run_case_;
  Result& result_;
  std::set<std::string> vacuous_ids_;
  std::set<std::string> descriptions_;  // Of the nodes that have been rerun.
  bool has_vacuous_matmul_ = false;
};

bool has_only_empty_outputs(const CaseGraph& graph) {
  const AdjacencyList edges(graph.nodes);
  const NodeTypes types = infer_types(graph.nodes, edges);
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    const bool is_output = graph.nodes[node].output || edges.consumers[node].empty();
    if (is_output && (!types[node] || types[node]->get_element_count() > 0)) return false;
  }
  return true;
}

}  // namespace

void require_checked_values(const Case& test_case, const RunCase& run_case, Result& result) {
  if (result.verdict != Verdict::pass || !test_case.has_graphs()) return;
  bool has_vacuous_matmul = false;
  if (!result.vacuous_nodes.empty()) {
    ExactRerun rerun(test_case, run_case, result);
    for (const CaseGraph& graph : test_case.graphs) {
      if (graph.is_permitted(Outcome{})) rerun.rerun_graph(graph);
      if (result.is_finding()) return;
    }
    has_vacuous_matmul = rerun.has_vacuous_matmul();
  }
  if (!result.vacuous_nodes.empty()) {
    result.append_note(fmt::format("most bounds of node '{}' are vacuous, also on exact inputs",
                                   result.vacuous_nodes.front()));
  }
  // The checked values of the nodes around it must not make a matmul pass.
  if (has_vacuous_matmul) {
    result.set_inconclusive(SkipReason::vacuous_bounds, result.message);
    return;
  }
  const bool has_checked_value = result.checked_value_count > result.vacuous_value_count;
  const bool has_expected_error = result.outcome != Outcome{};
  if (has_checked_value || has_expected_error || result.compiled_node_count > 0 ||
      std::ranges::all_of(test_case.graphs, has_only_empty_outputs)) {
    return;
  }
  if (result.vacuous_value_count > 0) {
    result.set_inconclusive(SkipReason::vacuous_bounds,
                            "nothing was checked: every bound is vacuous, also on exact inputs");
  } else {
    result.set_inconclusive(SkipReason::no_values,
                            "nothing was checked: the case has no computed value to return");
  }
}

}  // namespace temper::fuzz

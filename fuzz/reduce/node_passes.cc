// Reduction passes that remove nodes and simplify the remaining ones.

#include <algorithm>

#include "fuzz/case/adjacency_list.h"
#include "fuzz/reduce/search.h"

namespace temper::fuzz {
namespace {

using Nodes = std::vector<CaseNode>;
using NodeMask = std::vector<bool>;

// Passes that try each node separately are skipped while the graph has more nodes than this.
constexpr size_t kMaxNodesForPerNodePasses = 48;

// Returns the fill of the leaf reached by following first inputs from `node`.
Fill find_inherited_fill(const Nodes& nodes, const AdjacencyList& adjacency, size_t node) {
  for (size_t steps = 0; steps < kMaxNodesForPerNodePasses && !adjacency.inputs[node].empty();
       ++steps) {
    node = adjacency.inputs[node].front();
  }
  return nodes[node].fill;
}

// Returns `nodes` without those marked in `is_removed`. A removed node that still has consumers
// becomes a leaf of its type, if a leaf can have that type. Leaves that lose their last consumer
// are removed too.
Nodes remove_nodes(Nodes nodes, NodeMask is_removed, std::optional<Fill> fill = std::nullopt) {
  const AdjacencyList adjacency(nodes);
  const auto types = infer_types(nodes, adjacency);
  std::vector<size_t> roots;
  for (size_t node = 0; node < nodes.size(); ++node) {
    const bool had_no_consumer = adjacency.consumers[node].empty();
    if (!is_removed[node] && (!nodes[node].inputs.empty() || had_no_consumer))
      roots.push_back(node);
    const std::optional<TensorType>& type = types[node];
    if (!is_removed[node] || nodes[node].inputs.empty() || !type ||
        type->element == ElementType::q8_activation) {
      continue;
    }
    const bool is_cache = nodes[node].op == get_name(Op::cache_write);
    const Pin pin = nodes[node].device;
    nodes[node] = make_leaf_node(nodes[node].id, is_cache ? Op::state : Op::input, *type,
                                 fill.value_or(find_inherited_fill(nodes, adjacency, node)));
    nodes[node].device = pin;
  }
  return select_nodes(nodes, AdjacencyList(nodes).mark_ancestors(std::move(roots)));
}

// Removes the node at index `from`, and redirects its consumers to the node with id `to`.
Nodes replace_node(Nodes nodes, size_t from, const std::string& to) {
  const std::string id = nodes[from].id;
  nodes.erase(nodes.begin() + static_cast<ptrdiff_t>(from));
  for (CaseNode& node : nodes) std::ranges::replace(node.inputs, id, to);
  return nodes;
}

class NodePasses {
 public:
  NodePasses(Search& search, size_t graph) : search_(search), graph_(graph) {}

  const Nodes& get_nodes() const { return search_.get_best_case().graphs[graph_].nodes; }

  bool try_nodes(const Nodes& proposed) {
    return search_.try_change_with_earlier_faults(
        [&](Case& candidate) { candidate.graphs[graph_].nodes = proposed; });
  }

  // Most mismatches reproduce with only the failing node.
  void isolate_failing_node() {
    const auto failing = std::ranges::find(get_nodes(), search_.get_failure().node, &CaseNode::id);
    if (failing == get_nodes().end()) return;
    const auto node = static_cast<size_t>(failing - get_nodes().begin());
    NodeMask others(get_nodes().size(), true);
    others[node] = false;
    if (!try_nodes(remove_nodes(get_nodes(), others)))
      try_nodes(select_nodes(get_nodes(), AdjacencyList(get_nodes()).mark_ancestors({node})));
  }

  // A table overflow depends only on the node count, so try one repeated node with the same count.
  void replace_with_chain() {
    if (get_nodes().size() <= 2) return;
    // In a small graph without an add, the chain would more likely hit another bug, in add itself.
    const bool has_add = std::ranges::count(get_nodes(), "add", &CaseNode::op) > 0;
    if (!has_add && search_.get_best_case().get_node_count() <= kMaxNodesForPerNodePasses) return;
    CaseNode chain = make_op_node("chain", Op::add, {"x", "x"});
    chain.repeat = search_.get_best_case().graphs[graph_].get_node_count() - 1;
    try_nodes({make_leaf_node("x", Op::input, {ElementType::f32, {1}}), chain});
  }

  // Replaces the node marked in `range` with a leaf of extreme values, like those that it may have
  // produced. The target is known to accept such values only if the graph already has some.
  void try_extreme_leaf(const NodeMask& range) {
    const auto is_extreme = [](const CaseNode& node) {
      return node.fill == Fill::special || node.fill == Fill::wide;
    };
    if (get_nodes().size() > kMaxNodesForPerNodePasses ||
        std::ranges::none_of(get_nodes(), is_extreme))
      return;
    for (const Fill fill : {Fill::special, Fill::wide}) {
      if (try_nodes(remove_nodes(get_nodes(), range, fill))) return;
    }
  }

  // Delta debugging: removes ranges of nodes, starting from the end, and halves the range length
  // each round.
  void drop_node_ranges() {
    for (size_t length = (get_nodes().size() + 1) / 2; length > 0; length /= 2) {
      for (size_t end = get_nodes().size(); end > 0 && !search_.is_stopped();) {
        const size_t begin = end - std::min(end, length);
        NodeMask range(get_nodes().size());
        std::fill(range.begin() + static_cast<ptrdiff_t>(begin),
                  range.begin() + static_cast<ptrdiff_t>(end), true);
        if (!try_nodes(remove_nodes(get_nodes(), range)) && length == 1) try_extreme_leaf(range);
        end = std::min(begin, get_nodes().size());
      }
    }
  }

  // Replaces each node with one of its inputs, and each leaf with another leaf of the same shape.
  void bypass_nodes() {
    for (size_t node = get_nodes().size();
         node-- > 0 && get_nodes().size() <= kMaxNodesForPerNodePasses;) {
      std::vector<std::string> others = get_nodes()[node].inputs;
      for (const CaseNode& other : get_nodes()) {
        const CaseNode& leaf = get_nodes()[node];
        if (leaf.inputs.empty() && other.id != leaf.id && other.inputs.empty() &&
            other.shape == leaf.shape) {
          others.push_back(other.id);
        }
      }
      for (const std::string& other : others) {
        if (try_nodes(replace_node(get_nodes(), node, other))) break;
      }
    }
  }

  // Tries `change` on all nodes at once, or else on each node separately.
  void simplify_each_node(const std::function<void(CaseNode&)>& change) {
    const auto change_all = [&](Case& candidate) {
      std::ranges::for_each(candidate.graphs[graph_].nodes, change);
    };
    if (search_.try_change(change_all) || get_nodes().size() > kMaxNodesForPerNodePasses) return;
    for (size_t node = 0; node < get_nodes().size(); ++node) {
      search_.try_change([&](Case& candidate) { change(candidate.graphs[graph_].nodes[node]); });
    }
  }

  void minimize_repeats() {
    Nodes unrepeated = get_nodes();
    for (CaseNode& node : unrepeated) node.repeat = 1;
    if (try_nodes(unrepeated)) return;
    for (size_t node = 0; node < get_nodes().size(); ++node) {
      search_.minimize_number(1, get_nodes()[node].repeat, [&](Case& candidate, uint64_t repeat) {
        candidate.graphs[graph_].nodes[node].repeat = repeat;
      });
    }
  }

  // Sets explicit values to 0, first from the end and then from the start.
  void clear_values() {
    for (size_t node = 0;
         node < get_nodes().size() && get_nodes().size() <= kMaxNodesForPerNodePasses; ++node) {
      if (!get_nodes()[node].values) continue;
      for (const bool is_from_back : {true, false}) {
        search_.minimize_number(
            0, get_nodes()[node].values->size(), [&](Case& candidate, uint64_t retained_count) {
              std::vector<double>& values = *candidate.graphs[graph_].nodes[node].values;
              const auto cleared = static_cast<ptrdiff_t>(values.size() - retained_count);
              std::fill_n(is_from_back ? values.end() - cleared : values.begin(), cleared, 0);
            });
      }
    }
  }

 private:
  Search& search_;
  size_t graph_;
};

}  // namespace

void drop_shared_nodes(Search& search) {
  const Nodes first = search.get_best_case().graphs.front().nodes;
  if (search.get_best_case().graphs.size() == 1 || first.size() > kMaxNodesForPerNodePasses) return;
  for (size_t node_index = first.size(); node_index-- > 0;) {
    search.try_change([&](Case& candidate) {
      for (CaseGraph& graph : candidate.graphs) {
        NodeMask is_removed;
        for (const CaseNode& node : graph.nodes)
          is_removed.push_back(node.id == first[node_index].id);
        graph.nodes = remove_nodes(graph.nodes, is_removed);
      }
    });
  }
}

void drop_nodes(Search& search, size_t graph) {
  NodePasses passes(search, graph);
  passes.isolate_failing_node();
  passes.replace_with_chain();
  passes.drop_node_ranges();
  passes.bypass_nodes();
}

void drop_nodes_unrelated_to_error(Search& search, size_t graph) {
  NodePasses passes(search, graph);
  const Nodes& nodes = passes.get_nodes();
  std::vector<size_t> error_nodes;
  for (size_t node = 0; node < nodes.size(); ++node) {
    if (nodes[node].id == search.get_best_case().graphs[graph].expected_error_node)
      error_nodes.push_back(node);
  }
  // The defect may involve another consumer of an input, as when a KV cache has two.
  const AdjacencyList adjacency(nodes);
  std::vector<size_t> roots = error_nodes;
  for (const size_t node : error_nodes) {
    for (const size_t input : adjacency.inputs[node]) {
      roots.insert(roots.end(), adjacency.consumers[input].begin(),
                   adjacency.consumers[input].end());
    }
  }
  if (!roots.empty()) passes.try_nodes(select_nodes(nodes, adjacency.mark_ancestors(roots)));
}

void simplify_nodes(Search& search, size_t graph) {
  NodePasses passes(search, graph);

  passes.minimize_repeats();
  passes.simplify_each_node([](CaseNode& node) { node.device = Pin::none; });
  passes.simplify_each_node(
      [](CaseNode& node) { node.device = std::min(node.device, pin_to_gpu(0)); });
  passes.simplify_each_node(
      [](CaseNode& node) { node.device = std::min(node.device, pin_to_gpu(1)); });
  passes.simplify_each_node([](CaseNode& node) { node.output = false; });
  // With a single inferred extent, a reshape stays valid while its input shrinks.
  for (const bool keeps_rank : {false, true}) {
    passes.simplify_each_node([keeps_rank](CaseNode& node) {
      if (node.op != get_name(Op::reshape) || !node.shape || node.shape->empty()) return;
      node.shape->assign(keeps_rank ? node.shape->size() : 1, 1);
      node.shape->back() = -1;
    });
  }
  passes.simplify_each_node([](CaseNode& node) { node.fill = Fill::normal; });
  passes.simplify_each_node([](CaseNode& node) { node.data.reset(); });
  passes.simplify_each_node([](CaseNode& node) {
    const std::optional<ElementType> type = parse_element_type(node.type.value_or(""));
    if (type && is_any_float(*type) && !node.data) node.type = "f32";
  });
  passes.simplify_each_node([](CaseNode& node) { node.softcap.reset(); });
  // A smaller `k` lets the row shrink.
  for (const int64_t k : {1, 2, 8}) {
    passes.simplify_each_node([k](CaseNode& node) {
      if (node.k) node.k = std::min(*node.k, k);
    });
  }
  for (size_t position = kMaxArity; position-- > 0;) {
    passes.simplify_each_node([position](CaseNode& node) {
      const std::optional<Op> op = parse_op(node.op);
      const auto offset = static_cast<ptrdiff_t>(position);
      if (op && position < node.inputs.size() && accepts_input_count(*op, node.inputs.size() - 1)) {
        node.inputs.erase(node.inputs.begin() + offset);
      }
      if (op != Op::permute && node.axes && position < node.axes->size()) {
        node.axes->erase(node.axes->begin() + offset);
      }
    });
  }
  passes.simplify_each_node([](CaseNode& node) {
    if (node.op == get_name(Op::state)) node.op = get_name(Op::input);
  });
  passes.clear_values();
  search.try_change([&](Case& candidate) { candidate.graphs[graph].seed = 0; });
}

}  // namespace temper::fuzz

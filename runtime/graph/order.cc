#include "runtime/graph/order.h"

#include <algorithm>

#include "runtime/base/error.h"

namespace temper {
namespace {

enum class Mark : uint8_t { unvisited, on_path, done };

struct Visit {
  NodeId node;
  uint32_t next_input;
};

[[noreturn]] void throw_cycle_error(const Graph& graph, std::span<const Visit> path,
                                    NodeId repeated) {
  constexpr size_t kMaxShownNodes = 5;
  const std::span cycle(std::ranges::find(path, repeated, &Visit::node), path.end());
  std::string chain;
  for (const Visit& visit : cycle.first(std::min(cycle.size(), kMaxShownNodes))) {
    chain += graph.get_names().describe(visit.node) + " reads ";
  }
  if (cycle.size() > kMaxShownNodes)
    chain += fmt::format("... ({} more) reads ", cycle.size() - kMaxShownNodes);
  fail(ErrorCode::invalid_graph, "{}: is part of a cycle: {}{}", graph.describe(repeated), chain,
       graph.get_names().describe(repeated));
}

}  // namespace

std::vector<NodeId> sort_topologically(const Graph& graph) {
  std::vector<NodeId> order;
  order.reserve(graph.size());
  std::vector<Mark> marks(graph.size(), Mark::unvisited);
  // Depth-first search with an explicit stack, because a chain may have millions of nodes.
  std::vector<Visit> path;
  for (uint32_t start = 0; start < graph.size(); ++start) {
    if (marks[start] == Mark::done) continue;
    const auto is_earlier = [start](NodeId input) { return to_index(input) < start; };
    if (!std::ranges::all_of(graph.get_inputs(NodeId{start}), is_earlier)) {
      marks[start] = Mark::on_path;
      path.push_back({NodeId{start}, 0});
    } else {
      marks[start] = Mark::done;
      order.push_back(NodeId{start});
    }
    while (!path.empty()) {
      Visit& visit = path.back();
      const auto inputs = graph.get_inputs(visit.node);
      if (visit.next_input == inputs.size()) {
        marks[to_index(visit.node)] = Mark::done;
        order.push_back(visit.node);
        path.pop_back();
        continue;
      }
      const NodeId input = inputs[visit.next_input++];
      if (to_index(input) >= graph.size()) {
        fail(ErrorCode::invalid_graph, "{}: dangling input: #{} is not among the graph's {} nodes",
             graph.describe(visit.node), to_index(input), graph.size());
      }
      Mark& mark = marks[to_index(input)];
      if (mark == Mark::on_path) throw_cycle_error(graph, path, input);
      if (mark == Mark::unvisited) {
        mark = Mark::on_path;
        path.push_back({input, 0});
      }
    }
  }
  return order;
}

}  // namespace temper

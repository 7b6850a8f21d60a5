// For tests: a target that runs nothing, and reports a mismatch for the cases that a predicate
// selects.
#pragma once

#include <algorithm>
#include <functional>

#include "fuzz/case/adjacency_list.h"
#include "fuzz/targets/target.h"

namespace temper::fuzz {

class FaultyTarget final : public Target {
 public:
  explicit FaultyTarget(std::function<bool(const Case&)> should_fail)
      : should_fail_(std::move(should_fail)) {}

  Result run(const Case& test_case, const std::stop_token& /*stop*/) override {
    Result result;
    result.verdict = should_fail_(test_case) ? Verdict::mismatch : Verdict::pass;
    result.outcome = Outcome{};
    result.node_count = test_case.get_node_count();
    result.fired_fault_count = 1;
    return result;
  }

 private:
  std::function<bool(const Case&)> should_fail_;
};

// Returns whether `test_case` has simulated GPUs and a dot whose first input has a batch extent
// above 1.
inline bool has_batched_gpu_dot(const Case& test_case) {
  const auto has_batched_dot = [](const CaseGraph& graph) {
    const AdjacencyList adjacency(graph.nodes);
    const auto types = infer_types(graph.nodes, adjacency);
    return !graph.expected_error_node &&
           std::ranges::any_of(adjacency.topological_order, [&](size_t node) {
             if (graph.nodes[node].op != "dot" || !types[node]) return false;
             const Extents& shape = types[adjacency.inputs[node][0]]->shape;
             return shape.size() >= 3 && shape[shape.size() - 3] > 1;
           });
  };
  return test_case.rig.kind == RigKind::simulated &&
         std::ranges::any_of(test_case.graphs, has_batched_dot);
}

}  // namespace temper::fuzz

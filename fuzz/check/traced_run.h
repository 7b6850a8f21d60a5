// Checks a traced run of Temper's own runtime: the values through NodeChecker, following the case's
// own edges, and in addition each launch's device and kernel.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "fuzz/case/adjacency_list.h"
#include "fuzz/case/case.h"
#include "fuzz/check/trace_result.h"
#include "runtime/schedule/run.h"

namespace temper::fuzz {

// A case's graph, with one node per entry of its list.
class CaseTraceGraph final : public TraceGraph {
 public:
  // `leaves` has an entry per node, which only leaves use. Throws Failure if `graph` is malformed.
  CaseTraceGraph(const CaseGraph& graph, std::vector<reference::Tensor> leaves,
                 Precision f32_default);

  Attributes get_attributes(size_t node) const override;
  Precision get_precision(size_t node) const override;
  LeafValue load_leaf(size_t node) const override;

  const CaseNode& get_case_node(size_t node) const { return case_nodes_[node]; }
  std::span<const size_t> get_topological_order() const { return adjacency_.topological_order; }
  bool is_output(size_t node) const;
  // Returns the last cache_write into the cache `node`, or `node` if there is none.
  size_t find_last_version(size_t node) const;

 private:
  bool is_overwritten(size_t cache) const;

  std::span<const CaseNode> case_nodes_;
  AdjacencyList adjacency_;
  std::vector<reference::Tensor> leaves_;
  Precision f32_default_;
};

// Every function throws Failure. A node is identified by its index in the case's list.
class TracedRunChecker {
 public:
  // `ids` maps each node to the runtime's id of its last repeat. Counts, kernels and coverage are
  // added to `result`.
  TracedRunChecker(const CaseTraceGraph& graph, std::span<const NodeId> ids,
                   std::span<Device* const> devices, const reference::SampleOptions& sample,
                   Result& result);

  void check_node(const TracedNode& traced);
  // Checks that every node was computed, unless it is a leaf or a view.
  void finish();
  // Checks that the `normal` run's value of the output or final cache version `node` is bitwise the
  // traced run's.
  void compare_output(size_t node, const reference::TensorRef& normal);

 private:
  void check_dot_precision(size_t node, const Launch& launch) const;
  void check_placement(size_t node, const Launch& launch) const;
  NodeDescription describe_node(size_t node, const Launch* launch) const;

  const CaseTraceGraph& graph_;
  std::span<const NodeId> ids_;
  std::span<Device* const> devices_;
  Result& result_;
  NodeChecker checker_;
  std::vector<std::string> capabilities_;  // By device.
  std::vector<const Launch*> launches_;    // By node. Null if it has not been launched.
};

}  // namespace temper::fuzz

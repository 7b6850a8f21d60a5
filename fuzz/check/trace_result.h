// Turns a NodeChecker's verdicts into a case's Result, for every target.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "fuzz/check/failure.h"
#include "fuzz/trace/node_checker.h"

namespace temper::fuzz {

// Returns how the large nodes of `test_case` are sampled.
inline reference::SampleOptions make_sample_options(const Case& test_case) {
  return {test_case.check_budget, test_case.graphs.front().seed};
}

// What a failure's message says about a node.
struct NodeDescription {
  std::string id;
  Op op;
  std::string text;  // "node 'c' (dot)"
  std::string device;
  std::string kernel;
};

// Returns the failure of `check` at `node`, with `cause` at the end of the message.
Failure make_node_failure(Check check, const NodeDescription& node, std::string_view cause);
Failure make_node_failure(const NodeViolation& violation, const NodeDescription& node);
// Returns the failure of a value that differs from that of the traced run.
Failure make_normal_run_failure(const reference::Mismatch& mismatch, const NodeDescription& node);
// Adds the error's size class and its first element to `result`.
void record_wrong_value(const reference::Mismatch& mismatch, Result& result);

// Adds an `entry` that passed with `stats` to the counts and the coverage of
// `result`. `inputs` are those that it was checked from.
void record_checked_entry(const TraceGraph& graph, const TraceEntry& entry,
                          std::span<const reference::TensorRef> inputs,
                          const reference::ComparisonStats& stats, Result& result);

// Adds `kernel`, unless it is empty, to the kernel names of `result`, and a `dot` with a known
// `precision` to its dots.
void record_kernel_name(Op op, const std::string& kernel, std::optional<Precision> precision,
                        Result& result);

// Whether so many of a node's bounds are vacuous that it should be run again on exact inputs.
bool is_mostly_vacuous(const reference::ComparisonStats& stats);
void record_vacuous_node(const std::string& id, Result& result);

}  // namespace temper::fuzz

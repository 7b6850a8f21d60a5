// Checks the values that an external target returns, as traces.
#pragma once

#include <string>

#include "fuzz/check/failure.h"
#include "fuzz/targets/response.h"
#include "fuzz/trace/node_checker.h"

namespace temper::fuzz {

// A wrong value, with the run and the accepted range that a reproducer needs to detect it.
struct ValueMismatch : Failure {
  ValueMismatch(Failure failure, Run failed_run, JsonObjectText value_check)
      : Failure(std::move(failure)), run(failed_run), check(std::move(value_check)) {}

  Run run;
  JsonObjectText check;
};

// Checks the runs of one request. The functions throw Failure, and ValueMismatch for a wrong value.
class ResponseChecker final : private TraceGraph {
 public:
  // Counts, kernels and coverage are added to `result`. All arguments must outlive the checker.
  ResponseChecker(const Request& request, const Description& target, const RigSpec& rig,
                  Result& result);

  // Checks a `response` that exposes every node, each against its op's own bound.
  void check_complete_run(const RunResponse& response, Run run);
  // Checks a `response` that exposes only some nodes. A value passes if it is bitwise that of
  // `traced`, which has been checked, or else, unless the target is `reproducible`, if it is within
  // its propagated bound. Returns whether any value differed from `traced`.
  bool check_fused_run(const RunResponse& response, Run run, const RunResponse& traced);

 private:
  Attributes get_attributes(size_t node) const override;
  Precision get_precision(size_t node) const override;
  LeafValue load_leaf(size_t node) const override;

  NodeChecker make_node_checker() const;
  KernelInfo infer_kernel(const NodeOutput& output) const;
  TraceEntry make_entry(const NodeOutput& output, const KernelInfo& kernel) const;
  void check_omitted_data(const NodeOutput& output) const;
  reference::ComparisonStats check_value(NodeChecker& checker, const TraceEntry& entry, Run run);
  bool is_traced_value(const NodeOutput& output, Run run, const RunResponse& traced) const;
  [[noreturn]] void throw_wrong_value(Failure failure, size_t node, Run run,
                                      const reference::Mismatch& mismatch) const;

  const Request& request_;
  const Contract& contract_;
  bool may_use_gpu_;
  bool may_omit_data_;
  Result& result_;
};

// Writes the leaves of `request`, and the values in `response`, to `directory`.
void dump_run(const std::string& directory, const Request& request, const RunResponse& response);

}  // namespace temper::fuzz

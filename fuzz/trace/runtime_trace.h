// Converts what Temper's executor reports in a traced run to trace entries.
#pragma once

#include "fuzz/trace/trace.h"
#include "runtime/schedule/run.h"

namespace temper::fuzz {

// Returns `traced` as repeat `repeat_index` of `node` in `graph`. It refers to the data of
// `traced`.
inline TraceEntry make_trace_entry(const TraceGraph& graph, size_t node, uint64_t repeat_index,
                                   const TracedNode& traced) {
  static const KernelInfo kNoKernel;  // An empty result has no kernel.
  const Launch& launch = traced.launch;
  TensorType type = launch.request.output;
  // A reshape is stored by a copy that keeps the shape of its input.
  if (graph.nodes[node].op == Op::reshape) {
    type = infer_result_type(Op::reshape, {&type, 1}, graph.get_attributes(node));
  }
  return {node,
          repeat_index,
          {type, traced.value},
          launch.kernel ? launch.kernel->get_info() : kNoKernel};
}

}  // namespace temper::fuzz

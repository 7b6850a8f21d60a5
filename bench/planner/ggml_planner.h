// Runs the benchmark's graphs through ggml's scheduler, for comparison.
#pragma once

#include "runtime/base/units.h"
#include "runtime/graph/graph.h"

namespace temper::bench {

struct GgmlReserve {
  Seconds time;
  uint64_t tensor_count;  // Some ops need two or three ggml tensors.
};

// Times ggml_backend_sched_reserve for `graph` on the CPU backend. ggml aborts on some valid
// graphs, so call this in a child process.
GgmlReserve reserve_with_ggml(const Graph& graph);

}  // namespace temper::bench

// A trace: the values of the nodes that a target exposed in one run of a graph. Temper's runtime,
// external targets and `verify` each yield one, and NodeChecker checks them all.
#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <vector>

#include "reference/tensor.h"
#include "runtime/base/file.h"
#include "runtime/graph/device.h"

namespace temper::fuzz {

struct TraceNode {
  Op op;
  boost::container::small_vector<size_t, 2> inputs;  // Indices into TraceGraph::nodes.
  // The op is applied this many times, each time with the previous result as its first input.
  uint64_t repeat = 1;
  bool is_retained = false;  // NodeChecker::get_value() is valid after the last consumer too.
};

struct LeafValue {
  TensorType type;
  SharedBytes bytes;
};

// The valid graph that a trace is of. Whatever is large is looked up on demand.
class TraceGraph {
 public:
  virtual ~TraceGraph() = default;

  virtual Attributes get_attributes(size_t node) const = 0;
  // Returns the precision that the graph permits for the `dot` at `node`.
  virtual Precision get_precision(size_t node) const = 0;
  // Returns the value that the leaf `node` had before the run. Called once per use.
  virtual LeafValue load_leaf(size_t node) const = 0;

  std::vector<TraceNode> nodes;
};

// One exposed value. The entries of a trace are in a topological order.
struct TraceEntry {
  size_t node = 0;
  uint64_t repeat_index = 0;
  reference::TensorRef value;
  const KernelInfo& kernel;  // The kernel that computed it.
};

}  // namespace temper::fuzz

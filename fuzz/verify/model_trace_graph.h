// One forward pass of a model, as the graph of a trace.
#pragma once

#include <map>

#include "fuzz/trace/trace.h"
#include "runtime/model/model_graph.h"
#include "runtime/schedule/run.h"

namespace temper::verify {

class ModelTraceGraph final : public fuzz::TraceGraph {
 public:
  // Must be constructed before the pass, since it copies the inputs and the caches.
  ModelTraceGraph(const ModelGraph& model, const Bindings& bindings);

  Attributes get_attributes(size_t node) const override;
  Precision get_precision(size_t node) const override;
  // A matrix is read from the model's file instead of the device, so that packing is checked too.
  fuzz::LeafValue load_leaf(size_t node) const override;

  // Returns the file's tensor for a `weights` node.
  const StoredTensor& get_matrix(NodeId node) const { return *matrices_.at(to_index(node)); }
  // Returns the nearest ancestor of `node`, or `node` itself, that is not a view or a cast.
  NodeId find_origin(NodeId node) const;

 private:
  const Graph& graph_;
  // Keyed by node.
  std::map<size_t, fuzz::LeafValue> leaves_;
  std::map<size_t, const StoredTensor*> matrices_;
};

}  // namespace temper::verify

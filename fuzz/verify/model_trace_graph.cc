#include "fuzz/verify/model_trace_graph.h"

namespace temper::verify {

ModelTraceGraph::ModelTraceGraph(const ModelGraph& model, const Bindings& bindings)
    : graph_(model.graph) {
  for (uint32_t index = 0; index < graph_.size(); ++index) {
    fuzz::TraceNode& node = nodes.emplace_back(fuzz::TraceNode{graph_.get_node(NodeId{index}).op});
    for (const NodeId input : graph_.get_inputs(NodeId{index})) {
      node.inputs.push_back(to_index(input));
    }
  }
  for (const auto& [node, bytes] : bindings.inputs) {
    const Attributes& leaf = graph_.get_attributes(node);
    leaves_[to_index(node)] = {
        {leaf.type, leaf.shape},
        SharedBytes::from_container(std::vector(bytes.begin(), bytes.end()))};
  }
  for (const auto& [node, tensor] : bindings.persistent_tensors) {
    if (tensor->get_op() != Op::state) continue;
    std::vector<std::byte> bytes(tensor->get_type().get_size_bytes());
    tensor->read(bytes);
    leaves_[to_index(node)] = {tensor->get_type(), SharedBytes::from_container(std::move(bytes))};
  }
  for (const Leaf& leaf : model.leaves) {
    if (leaf.kind == Leaf::Kind::matrix) matrices_[to_index(leaf.node)] = leaf.source;
  }
}

Attributes ModelTraceGraph::get_attributes(size_t node) const {
  return graph_.get_attributes(NodeId{static_cast<uint32_t>(node)});
}

Precision ModelTraceGraph::get_precision(size_t node) const {
  return graph_.get_precision(NodeId{static_cast<uint32_t>(node)}).value_or(Precision::ieee);
}

fuzz::LeafValue ModelTraceGraph::load_leaf(size_t node) const {
  const auto matrix = matrices_.find(node);
  if (matrix == matrices_.end()) return leaves_.at(node);
  return {matrix->second->type, matrix->second->read()};
}

NodeId ModelTraceGraph::find_origin(NodeId node) const {
  while (get_definition(graph_.get_node(node).op).kind == OpKind::view ||
         graph_.get_node(node).op == Op::cast) {
    node = graph_.get_inputs(node)[0];
  }
  return node;
}

}  // namespace temper::verify

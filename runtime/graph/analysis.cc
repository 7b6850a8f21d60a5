#include "runtime/graph/analysis.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/graph/interner.h"
#include "runtime/graph/order.h"
#include "runtime/graph/views.h"

namespace temper {
namespace {

// The fields that determine a NodeSignature.
struct SignatureKey {
  uint32_t attributes = 0;
  uint32_t traits = 0;  // The op, its precision, its arity and whether it is an output.
  std::array<uint32_t, kMaxArity> inputs{};  // Per input: its layout, and whether it is `weights`.

  bool operator==(const SignatureKey&) const = default;

  friend size_t hash_value(const SignatureKey& key) {
    uint64_t hash = uint64_t{key.attributes} << 32 | key.traits;
    for (const uint32_t input : key.inputs) hash = hash * 0x9e3779b97f4a7c15 + input;
    return hash;
  }
};

// A persistent tensor without a pin is placed on the first GPU.
Pin resolve_default_pin(Pin pin) { return pin == Pin::none ? pin_to_gpu(0) : pin; }

class Analyzer {
 public:
  explicit Analyzer(const Graph& graph) : graph_(graph), reader_counts_(graph.size()) {}

  Analysis run() && {
    analysis_.order = sort_topologically(graph_);
    analysis_.signature_index_by_node.resize(graph_.size());
    analysis_.owner_by_node.resize(graph_.size());
    for (const NodeId node : analysis_.order) {
      for (const NodeId input : graph_.get_inputs(node)) {
        uint8_t& count = reader_counts_[to_index(input)];
        count = count == 0 ? 1 : 2;
      }
    }
    for (const NodeId node : analysis_.order) {
      try {
        analyze_node(node);
      } catch (const Error& error) {
        fail(error.code(), "{}: {}", graph_.describe(node), error.what());
      }
    }
    return std::move(analysis_);
  }

 private:
  void analyze_node(NodeId node) {
    const auto [entry, is_new] =
        signatures_.try_emplace(make_key(node), static_cast<uint32_t>(analysis_.signatures.size()));
    if (is_new) analysis_.signatures.push_back(make_signature(node));
    analysis_.signature_index_by_node[to_index(node)] = entry->second;

    const NodeSignature& signature = analysis_.signatures[entry->second];
    const bool shares_memory = signature.is_view || signature.op == Op::cache_write;
    analysis_.owner_by_node[to_index(node)] =
        shares_memory ? analysis_.get_owner(graph_.get_inputs(node)[0]) : node;
    if (signature.op == Op::cache_write) check_written_cache(graph_.get_inputs(node)[0]);
    if (graph_.get_node(node).device != Pin::none) check_pin(node);
  }

  bool is_output(NodeId node) const {
    const Graph::Node& fields = graph_.get_node(node);
    return fields.is_output != 0 ||
           (reader_counts_[to_index(node)] == 0 && fields.op != Op::weights);
  }

  SignatureKey make_key(NodeId node) const {
    const Graph::Node& fields = graph_.get_node(node);
    const auto inputs = graph_.get_inputs(node);
    if (inputs.size() > kMaxArity) check_arity(fields.op, inputs.size());
    SignatureKey key{fields.attributes_index, static_cast<uint32_t>(fields.op) |
                                                  uint32_t{fields.precision} << 8 |
                                                  static_cast<uint32_t>(inputs.size()) << 16 |
                                                  (is_output(node) ? 1U << 24 : 0)};
    for (size_t position = 0; position < inputs.size(); ++position) {
      const NodeSignature& input = analysis_.get_signature(inputs[position]);
      key.inputs[position] = input.layout_index * 2 + (input.op == Op::weights ? 1 : 0);
    }
    return key;
  }

  NodeSignature make_signature(NodeId node) {
    const Op op = graph_.get_node(node).op;
    const auto inputs = graph_.get_inputs(node);
    std::array<TensorType, kMaxArity> types;
    for (size_t position = 0; position < inputs.size(); ++position) {
      const Layout& input = analysis_.get_layout(inputs[position]);
      types[position] = {input.element, input.shape};
    }
    const Attributes& attributes = graph_.get_attributes(node);
    Layout layout = Layout::make_contiguous(
        infer_result_type(op, std::span(types).first(inputs.size()), attributes));
    for (size_t position = 0; position < inputs.size(); ++position) {
      check_storage(op, position, inputs[position]);
    }
    if (op == Op::weights && is_output(node)) {
      fail(ErrorCode::invalid_graph,
           "cannot be an output: it is stored in its device's packed layout");
    }

    // An output is returned in row-major order, so it is materialized even if it could be a view.
    const bool is_view = get_definition(op).kind == OpKind::view && !is_output(node) &&
                         (op != Op::reshape || analysis_.get_layout(inputs[0]).is_contiguous());
    if (is_view) layout = get_view_layout(op, analysis_.get_layout(inputs[0]), attributes);
    const size_t hash = compute_hash(layout.element, layout.shape, layout.strides, layout.offset);
    return {op, is_view, is_output(node), node, layouts_.intern(layout, hash)};
  }

  void check_storage(Op op, size_t position, NodeId input) const {
    const bool is_weights = graph_.get_node(input).op == Op::weights;
    const bool needs_weights = is_linear(op) && position == 1;
    std::string_view violation;
    if (needs_weights && !is_weights) {
      violation = "is not `weights`; use dot for other matrices";
    } else if (is_weights && !needs_weights && (op != Op::gather || position != 0)) {
      violation =
          "is `weights`, which can only be the matrix of a linear, an indexed_linear or a gather";
    } else if (op == Op::gather && !is_weights && !is_scalar(analysis_.get_layout(input).element)) {
      violation = "is quantized, which only a table of `weights` may be";
    } else if (get_definition(op).kind == OpKind::contiguous &&
               !analysis_.get_layout(input).is_contiguous()) {
      violation = "is a view that is not contiguous; cast it to its own type first";
    }
    if (!violation.empty()) {
      fail(ErrorCode::invalid_graph, "input {} {}", graph_.get_names().describe(input), violation);
    }
  }

  void check_written_cache(NodeId cache) const {
    const Op op = graph_.get_node(cache).op;
    if (op != Op::state && op != Op::cache_write) {
      fail(ErrorCode::invalid_graph, "can only write a state or a cache_write, not {}",
           graph_.describe(cache));
    }
    if (reader_counts_[to_index(cache)] > 1 || is_output(cache)) {
      fail(ErrorCode::invalid_graph,
           "overwrites {}, which has another use; make that use read this node's result",
           graph_.describe(cache));
    }
  }

  void check_pin(NodeId node) const {
    const Pin pin = graph_.get_node(node).device;
    if (pin < Pin::host) {
      fail(ErrorCode::invalid_graph, "{} is not a device", static_cast<int32_t>(pin));
    }
    const auto colocated_input = find_colocated_input(graph_, node);
    if (!colocated_input) return;
    const NodeId owner = analysis_.get_owner(graph_.get_inputs(node)[*colocated_input]);
    if (pin != resolve_default_pin(graph_.get_node(owner).device)) {
      fail(ErrorCode::invalid_graph,
           "must run on the device of {}, but is pinned to another device", graph_.describe(owner));
    }
  }

  const Graph& graph_;
  Analysis analysis_;
  std::vector<uint8_t> reader_counts_;  // Saturates at 2.
  Interner<Layout> layouts_{analysis_.layouts};
  boost::unordered_flat_map<SignatureKey, uint32_t> signatures_;
};

}  // namespace

std::optional<size_t> find_colocated_input(const Graph& graph, NodeId node) {
  const Op op = graph.get_node(node).op;
  if (is_linear(op)) return 1;
  if (op == Op::cache_write) return 0;
  if (op == Op::gather && graph.get_node(graph.get_inputs(node)[0]).op == Op::weights) return 0;
  return std::nullopt;
}

Analysis analyze_graph(const Graph& graph) {
  return translate_bad_alloc([&] { return Analyzer(graph).run(); });
}

}  // namespace temper

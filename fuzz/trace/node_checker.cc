#include "fuzz/trace/node_checker.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/propagation.h"

namespace temper::fuzz {
namespace {

using Kind = NodeViolation::Kind;

bool is_view(const TraceNode& node) { return get_definition(node.op).kind == OpKind::view; }

// Returns the type of a matmul's right operand, which decides its precision.
ElementType get_operand_type(std::span<const reference::TensorRef> inputs) {
  return inputs[std::min<size_t>(inputs.size() - 1, 1)].type.element;
}

}  // namespace

std::optional<NodeViolation> find_precision_violation(size_t node, Precision used,
                                                      Precision permitted) {
  if (is_precision_permitted(used, permitted)) return std::nullopt;
  return NodeViolation{Kind::precision, node,
                       fmt::format("it was computed in {}, but only {} is permitted",
                                   get_name(used), get_name(permitted))};
}

NodeChecker::NodeChecker(const TraceGraph& graph, Options options)
    : graph_(graph), options_(std::move(options)), states_(graph.nodes.size()) {
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    for (const size_t input : graph.nodes[node].inputs) ++states_[input].pending_consumer_count;
    if (!graph.nodes[node].inputs.empty()) continue;
    states_[node].repeat_count = graph.nodes[node].repeat;
    if (!graph.nodes[node].is_retained) continue;
    const LeafValue leaf = graph.load_leaf(node);
    states_[node].value.center = {leaf.type, {leaf.bytes.span.begin(), leaf.bytes.span.end()}};
  }
}

NodeVerdict NodeChecker::check_entry(const TraceEntry& entry) {
  const size_t node = entry.node;
  const TraceNode& definition = graph_.nodes[node];
  for (const size_t input : definition.inputs) {
    if (auto violation = resolve_node(input)) return {std::move(violation)};
  }
  if (is_view(definition) || options_.allows_unexposed_nodes) {
    propagate_repeats(node, entry.repeat_index);
  }
  if (states_[node].repeat_count != entry.repeat_index) {
    return {NodeViolation{Kind::order, node, "it was computed twice, or before its input"}};
  }

  const Attributes attributes = graph_.get_attributes(node);
  const reference::Operation operation = load_operation(node, attributes, entry.kernel);
  if (auto violation =
          find_precision_violation(node, entry.kernel.precision, get_permitted_precision(node))) {
    return {std::move(violation)};
  }
  reference::Verdict verdict = reference::check_sample(operation, entry.value, options_.sample);
  if (verdict.passed()) return {.stats = verdict.stats};
  return {NodeViolation{Kind::value, node, verdict.mismatch->message, std::move(verdict.mismatch)},
          verdict.stats};
}

void NodeChecker::store_entry(const TraceEntry& entry) {
  const TraceNode& definition = graph_.nodes[entry.node];
  reference::BoundedTensor value{
      {entry.value.type, {entry.value.bytes.begin(), entry.value.bytes.end()}}};
  // A kernel that stores a 16-bit result may go on with the value before that rounding.
  const ElementType type = entry.value.type.element;
  if (options_.contract.relaxations.excess_precision && is_float(type) &&
      type != ElementType::f32) {
    const size_t source = definition.inputs.front();
    const bool is_view_of_exact_value =
        is_view(definition) && is_complete(source) && states_[source].value.uncertainty.is_exact();
    if (!is_view_of_exact_value) value.uncertainty = get_rounding_uncertainty(entry.value);
  }
  states_[entry.node].repeat_count = entry.repeat_index;
  store_value(entry.node, std::move(value));
}

// Iterative, since a chain of unexposed nodes may be longer than the stack allows.
std::optional<NodeViolation> NodeChecker::resolve_node(size_t node) {
  if (is_complete(node)) return std::nullopt;
  for (std::vector<size_t> pending = {node}; !pending.empty();) {
    const size_t next = pending.back();
    const TraceNode& definition = graph_.nodes[next];
    if (!is_view(definition) && !options_.allows_unexposed_nodes) {
      return NodeViolation{Kind::order, next, "its value was needed, but it was not computed"};
    }
    const auto input = std::ranges::find_if_not(definition.inputs,
                                                [&](size_t source) { return is_complete(source); });
    if (input != definition.inputs.end()) {
      pending.push_back(*input);
    } else {
      propagate_repeats(next, definition.repeat);
      pending.pop_back();
    }
  }
  return std::nullopt;
}

bool NodeChecker::is_complete(size_t node) const {
  return states_[node].repeat_count == graph_.nodes[node].repeat;
}

// Returns the next repeat of `node`, whose inputs must be complete.
reference::Operation NodeChecker::load_operation(size_t node, const Attributes& attributes,
                                                 const KernelInfo& kernel) {
  inputs_.clear();
  uncertainties_.clear();
  loaded_leaves_.clear();
  const TraceNode& definition = graph_.nodes[node];
  for (size_t input : definition.inputs) {
    if (inputs_.empty() && states_[node].repeat_count > 0) input = node;
    uncertainties_.push_back(&states_[input].value.uncertainty);
    if (graph_.nodes[input].inputs.empty()) {
      LeafValue leaf = graph_.load_leaf(input);
      inputs_.push_back({leaf.type, loaded_leaves_.emplace_back(std::move(leaf.bytes)).span});
    } else {
      inputs_.push_back(states_[input].value.center);
    }
  }
  return {.op = definition.op,
          .attributes = attributes,
          .inputs = inputs_,
          .kernel = kernel,
          .pool = options_.pool,
          .uncertainties = uncertainties_,
          .relaxations = options_.contract.get_relaxations(definition.op)};
}

// The operation of `node` must be the one that was loaded last.
Precision NodeChecker::get_permitted_precision(size_t node) const {
  const Op op = graph_.nodes[node].op;
  return options_.contract.get_permitted_precision(
      op, get_operand_type(inputs_), op == Op::dot ? graph_.get_precision(node) : Precision::ieee);
}

// Computes unexposed repeats of `node` until `repeat_count` are complete.
void NodeChecker::propagate_repeats(size_t node, uint64_t repeat_count) {
  if (states_[node].repeat_count >= repeat_count) return;
  const TraceNode& definition = graph_.nodes[node];
  const Attributes attributes = graph_.get_attributes(node);
  while (states_[node].repeat_count < repeat_count) {
    KernelInfo kernel;
    const reference::Operation operation = load_operation(node, attributes, kernel);
    kernel = options_.contract.infer_kernel(definition.op, get_operand_type(inputs_),
                                            get_permitted_precision(node), options_.may_use_gpu);
    store_value(node, propagate_bounds(operation));
  }
}

void NodeChecker::store_value(size_t node, reference::BoundedTensor value) {
  NodeState& state = states_[node];
  state.value = std::move(value);

  ++state.repeat_count;
  if (!is_complete(node)) return;
  for (const size_t input : graph_.nodes[node].inputs) {
    if (--states_[input].pending_consumer_count == 0 && !graph_.nodes[input].is_retained) {
      states_[input].value = {};
    }
  }
}

}  // namespace temper::fuzz

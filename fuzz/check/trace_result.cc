#include "fuzz/check/trace_result.h"

#include <fmt/format.h>

#include <algorithm>

namespace temper::fuzz {
namespace {

Check get_check(NodeViolation::Kind kind) {
  switch (kind) {
    case NodeViolation::Kind::order: return Check::node_order;
    case NodeViolation::Kind::precision: return Check::precision;
    case NodeViolation::Kind::value: break;
  }
  return Check::node_value;
}

template <class T>
void add_unique(std::vector<T>& items, const T& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

}  // namespace

Failure make_node_failure(Check check, const NodeDescription& node, std::string_view cause) {
  std::string location = node.text;
  if (!node.device.empty()) location += " on " + node.device;
  if (!node.kernel.empty()) location += fmt::format(", kernel '{}'", node.kernel);
  Failure failure(check, fmt::format("{}: {}", location, cause));
  Result& result = failure.result;
  result.outcome = Outcome{};
  result.node = node.id;
  result.device = node.device;
  // Any earlier node may have caused these two, so this one is not part of the signature.
  if (check == Check::fused_value || check == Check::normal_run) return failure;
  result.op = get_name(node.op);
  result.kernel = node.kernel;
  return failure;
}

Failure make_node_failure(const NodeViolation& violation, const NodeDescription& node) {
  Failure failure = make_node_failure(get_check(violation.kind), node, violation.message);
  if (violation.mismatch) record_wrong_value(*violation.mismatch, failure.result);
  return failure;
}

Failure make_normal_run_failure(const reference::Mismatch& mismatch, const NodeDescription& node) {
  return make_node_failure(Check::normal_run, node,
                           mismatch.message + ", which is its value when every node is exposed");
}

void record_wrong_value(const reference::Mismatch& mismatch, Result& result) {
  result.error_size = mismatch.size;
  result.wrong_value = {mismatch.position, mismatch.got, mismatch.expected, mismatch.wrong_count};
}

void record_checked_entry(const TraceGraph& graph, const TraceEntry& entry,
                          std::span<const reference::TensorRef> inputs,
                          const reference::ComparisonStats& stats, Result& result) {
  result.checked_value_count += static_cast<uint64_t>(stats.element_count);
  result.vacuous_value_count += static_cast<uint64_t>(stats.vacuous_count);
  result.unsampled_value_count += static_cast<uint64_t>(stats.unsampled_count);
  result.checksummed_value_count += static_cast<uint64_t>(stats.checksummed_count);
  if (stats.vacuous_count == stats.element_count || entry.repeat_index > 0) return;

  int64_t max_element_count = entry.value.type.get_element_count();
  for (const reference::TensorRef& input : inputs) {
    max_element_count = std::max(max_element_count, input.type.get_element_count());
  }
  const SizeClass size_class = get_size_class(max_element_count);
  const TraceNode& node = graph.nodes[entry.node];
  result.record_checked_op({node.op, entry.value.type.element, size_class});
  for (size_t position = 0; position < inputs.size(); ++position) {
    const TensorType& type = inputs[position].type;
    result.record_checked_op({node.op, type.element, size_class});
    // Leaves and strided views have no kernel, and are checked through their consumers.
    const Op producer = graph.nodes[node.inputs[position]].op;
    const OpKind kind = get_definition(producer).kind;
    if (kind == OpKind::leaf || kind == OpKind::view) {
      result.record_checked_op({producer, type.element, get_size_class(type.get_element_count())});
    }
  }
}

void record_kernel_name(Op op, const std::string& kernel, std::optional<Precision> precision,
                        Result& result) {
  if (!kernel.empty()) add_unique(result.kernels, kernel);
  if (op == Op::dot && precision) add_unique(result.dots, {kernel, *precision});
}

bool is_mostly_vacuous(const reference::ComparisonStats& stats) {
  return 2 * stats.vacuous_count > stats.element_count;
}

void record_vacuous_node(const std::string& id, Result& result) {
  // The repeats of a node share its id.
  if (result.vacuous_nodes.empty() || result.vacuous_nodes.back() != id) {
    result.vacuous_nodes.push_back(id);
  }
}

}  // namespace temper::fuzz

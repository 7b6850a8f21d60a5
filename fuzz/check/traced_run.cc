#include "fuzz/check/traced_run.h"

#include <fmt/format.h>

#include <algorithm>

#include "fuzz/trace/runtime_trace.h"
#include "runtime/gpu/gpu_device.h"

namespace temper::fuzz {
namespace {

std::string get_capability_name(const Device& device) {
  const auto* gpu = dynamic_cast<const gpu::GpuDevice*>(&device);
  return gpu == nullptr ? "cpu" : to_string(gpu->get_driver().get_properties().capability);
}

}  // namespace

CaseTraceGraph::CaseTraceGraph(const CaseGraph& graph, std::vector<reference::Tensor> leaves,
                               Precision f32_default)
    : case_nodes_(graph.nodes),
      adjacency_(case_nodes_),
      leaves_(std::move(leaves)),
      f32_default_(f32_default) {
  nodes.reserve(case_nodes_.size());
  for (size_t node = 0; node < case_nodes_.size(); ++node) {
    const std::optional<Op> op = parse_op(case_nodes_[node].op);
    const std::vector<size_t>& inputs = adjacency_.inputs[node];
    if (!op || !accepts_input_count(*op, inputs.size()) ||
        adjacency_.topological_order.size() != case_nodes_.size()) {
      throw Failure(Check::graph_validation, "a malformed graph was accepted");
    }
    nodes.push_back({*op, {inputs.begin(), inputs.end()}, case_nodes_[node].repeat});
  }
  for (size_t node = 0; node < nodes.size(); ++node) {
    const bool is_cache = nodes[node].op == Op::state || nodes[node].op == Op::cache_write;
    nodes[node].is_retained = is_output(node) || (is_cache && !is_overwritten(node));
  }
}

Attributes CaseTraceGraph::get_attributes(size_t node) const {
  return resolve_attributes(case_nodes_[node]);
}

Precision CaseTraceGraph::get_precision(size_t node) const {
  return case_nodes_[node].precision.value_or(f32_default_);
}

LeafValue CaseTraceGraph::load_leaf(size_t node) const {
  return {leaves_[node].type, {leaves_[node].bytes}};
}

bool CaseTraceGraph::is_output(size_t node) const {
  return case_nodes_[node].output ||
         (adjacency_.consumers[node].empty() && nodes[node].op != Op::weights);
}

size_t CaseTraceGraph::find_last_version(size_t node) const {
  while (is_overwritten(node)) node = adjacency_.consumers[node].front();
  return node;
}

bool CaseTraceGraph::is_overwritten(size_t cache) const {
  if (adjacency_.consumers[cache].empty()) return false;
  const TraceNode& consumer = nodes[adjacency_.consumers[cache].front()];
  return consumer.op == Op::cache_write && consumer.inputs.front() == cache;
}

TracedRunChecker::TracedRunChecker(const CaseTraceGraph& graph, std::span<const NodeId> ids,
                                   std::span<Device* const> devices,
                                   const reference::SampleOptions& sample, Result& result)
    : graph_(graph),
      ids_(ids),
      devices_(devices),
      result_(result),
      checker_(graph, {.sample = sample}),
      launches_(graph.nodes.size()) {
  for (const Device* device : devices) capabilities_.push_back(get_capability_name(*device));
}

void TracedRunChecker::check_node(const TracedNode& traced) {
  const auto last = std::ranges::lower_bound(ids_, traced.node);
  const auto node = static_cast<size_t>(last - ids_.begin());
  const uint64_t repeat_index =
      graph_.nodes.at(node).repeat - 1 - (to_index(*last) - to_index(traced.node));
  const Launch& launch = traced.launch;
  launches_[node] = &launch;
  check_placement(node, launch);
  check_dot_precision(node, launch);

  const TraceEntry entry = make_trace_entry(graph_, node, repeat_index, traced);
  const NodeVerdict verdict = checker_.check_entry(entry);
  if (const std::optional<NodeViolation>& violation = verdict.violation) {
    throw make_node_failure(
        *violation, describe_node(violation->node, violation->node == node ? &launch : nullptr));
  }
  record_checked_entry(graph_, entry, checker_.get_inputs(), verdict.stats, result_);
  if (is_mostly_vacuous(verdict.stats)) record_vacuous_node(graph_.get_case_node(node).id, result_);
  checker_.store_entry(entry);
  if (!launch.kernel) return;
  record_kernel_name(graph_.nodes[node].op, entry.kernel.name, entry.kernel.precision, result_);
  result_.record_kernel_use({entry.kernel.name, capabilities_[launch.device],
                             entry.kernel.precision, verdict.stats.worst_ratio,
                             std::string(entry.kernel.family)});
}

void TracedRunChecker::finish() {
  for (const size_t node : graph_.get_topological_order()) {
    if (const std::optional<NodeViolation> violation = checker_.resolve_node(node)) {
      throw make_node_failure(*violation, describe_node(violation->node, nullptr));
    }
    if (launches_[node] != nullptr) continue;
    if (graph_.get_case_node(node).expect != NodeExpectation{}) {
      throw make_node_failure(Check::node_expectation, describe_node(node, nullptr),
                              "the case expects a kernel, but none computes it");
    }
    // A leaf or a view that is an output has no launch; compare_output() checks its transfer.
    if (graph_.is_output(node)) {
      result_.checked_value_count +=
          static_cast<uint64_t>(checker_.get_value(node).type.get_element_count());
    }
  }
}

void TracedRunChecker::compare_output(size_t node, const reference::TensorRef& normal) {
  if (const auto mismatch = reference::find_difference(normal, checker_.get_value(node))) {
    NodeDescription description = describe_node(node, nullptr);
    if (launches_[node] != nullptr)
      description.device = devices_[launches_[node]->device]->get_name();
    throw make_normal_run_failure(*mismatch, description);
  }
}

// NodeChecker checks that the precision is permitted; this checks what the device was told.
void TracedRunChecker::check_dot_precision(size_t node, const Launch& launch) const {
  if (!launch.kernel || graph_.nodes[node].op != Op::dot ||
      launch.request.inputs.front().element != ElementType::f32) {
    return;
  }
  const Precision permitted = graph_.get_precision(node);
  const KernelInfo& kernel = launch.kernel->get_info();
  if (!is_precision_permitted(kernel.precision, permitted)) return;
  if (launch.request.precision != permitted) {
    throw make_node_failure(
        Check::precision, describe_node(node, &launch),
        fmt::format("its device was not told that {} is permitted", get_name(permitted)));
  }
  if (kernel.precision == Precision::ieee && kernel.uses_tensor_cores) {
    throw make_node_failure(Check::precision, describe_node(node, &launch),
                            "tensor cores cannot compute an f32 dot in ieee");
  }
}

void TracedRunChecker::check_placement(size_t node, const Launch& launch) const {
  const Pin pin = graph_.get_case_node(node).device;
  const size_t gpu_count = devices_.size() - 1;
  if (pin != Pin::none) {
    const size_t device =
        pin == Pin::host || gpu_count == 0 ? kHost : static_cast<size_t>(pin) % gpu_count + 1;
    if (launch.device != device) {
      throw make_node_failure(Check::pin, describe_node(node, &launch),
                              "it is pinned to " + devices_[device]->get_name());
    }
  }

  const NodeExpectation& expect = graph_.get_case_node(node).expect;
  const auto throw_unmet = [&](std::string_view expected) {
    throw make_node_failure(Check::node_expectation, describe_node(node, &launch),
                            fmt::format("the case expects {}", expected));
  };
  if (expect.device_kind &&
      (expect.device_kind == NodeExpectation::DeviceKind::cpu) != (launch.device == kHost)) {
    throw_unmet(fmt::format("it on a {}", get_name(*expect.device_kind)));
  }
  const Kernel* kernel = launch.kernel.get();
  if (expect.kernel &&
      (!kernel || kernel->get_info().name.find(*expect.kernel) == std::string::npos)) {
    throw_unmet(fmt::format("a kernel whose name contains '{}'", *expect.kernel));
  }
  if (expect.precision && (!kernel || kernel->get_info().precision != expect.precision)) {
    throw_unmet(fmt::format("it to be computed in {}", get_name(*expect.precision)));
  }
}

// `launch` is null if the failure does not concern one.
NodeDescription TracedRunChecker::describe_node(size_t node, const Launch* launch) const {
  const CaseNode& case_node = graph_.get_case_node(node);
  const uint64_t repeat = std::min(checker_.get_completed_repeat_count(node) + 1, case_node.repeat);
  NodeDescription description{
      case_node.id, graph_.nodes[node].op,
      fmt::format("node '{}' ({}{})", case_node.id, case_node.op,
                  case_node.repeat > 1 ? fmt::format(", repeat {}", repeat) : "")};
  if (launch == nullptr) return description;
  description.device = devices_[launch->device]->get_name();
  if (launch->kernel) description.kernel = launch->kernel->get_info().name;
  return description;
}

}  // namespace temper::fuzz

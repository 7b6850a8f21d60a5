#include "runtime/schedule/launch_table.h"

#include "runtime/base/error.h"
#include "runtime/graph/views.h"

namespace temper {
namespace {

uint32_t get_overwritable_input_mask(const KernelRequest& request) {
  if (get_definition(request.op).kind != OpKind::elementwise) return 0;
  uint32_t inputs = 0;
  for (size_t position = 0; position < request.inputs.size(); ++position) {
    const Layout& input = request.inputs[position];
    if (input.offset == 0 && input.element == request.output.element &&
        input.shape == request.output.shape && input.is_contiguous()) {
      inputs |= 1U << position;
    }
  }
  return inputs;
}

}  // namespace

LaunchTable::LaunchTable(const PlanRequest& request, const Analysis& analysis, Plan& plan)
    : request_(request),
      analysis_(analysis),
      plan_(plan),
      last_lookups_(analysis.signatures.size()) {}

uint32_t LaunchTable::find_or_create(NodeId node, DeviceIndex device) {
  const auto [entry, is_new] = by_signature_and_device_.try_emplace(
      {analysis_.signature_index_by_node[to_index(node)], device},
      static_cast<uint32_t>(plan_.launches.size()));
  if (!is_new) return entry->second;
  Launch launch{make_kernel_request(node), nullptr, device};
  launch.overwritable_input_mask = get_overwritable_input_mask(launch.request);
  try {
    if (launch.request.output.get_element_count() > 0) {
      launch.kernel = request_.devices[device]->prepare(launch.request);
    }
  } catch (const Error& error) {
    fail(error.code(), "{} on {}: {}", request_.graph.describe(node),
         request_.devices[device]->get_name(), error.what());
  }
  plan_.launches.push_back(std::move(launch));
  return entry->second;
}

KernelRequest LaunchTable::make_kernel_request(NodeId node) const {
  const Graph& graph = request_.graph;
  KernelRequest request{.op = graph.get_node(node).op,
                        .attributes = graph.get_attributes(node),
                        .output = analysis_.get_layout(node)};
  request.inputs.reserve(graph.get_inputs(node).size());
  for (const NodeId input : graph.get_inputs(node)) {
    request.inputs.push_back(analysis_.get_layout(input));
    request.reads_packed_weights |= graph.get_node(input).op == Op::weights;
  }
  if (request.op == Op::dot && request.inputs[0].element == ElementType::f32) {
    request.precision = graph.get_precision(node).value_or(request_.f32_default);
  }
  if (get_definition(request.op).kind == OpKind::view) {
    const Layout view = get_view_layout(request.op, request.inputs[0], request.attributes);
    return {.op = Op::cast,
            .attributes = {.type = view.element},
            .inputs = {view},
            .output = Layout::make_contiguous(view)};
  }
  return request;
}

void LaunchTable::remove_unused() {
  std::vector<uint32_t> new_index;
  uint32_t used_count = 0;
  for (const Launch& launch : plan_.launches) {
    new_index.push_back(used_count);
    used_count += launch.node_count > 0 ? 1 : 0;
  }
  if (used_count == plan_.launches.size()) return;
  std::erase_if(plan_.launches, [](const Launch& launch) { return launch.node_count == 0; });
  for (Step& step : plan_.steps) {
    if (step.kind == StepKind::launch) step.detail = new_index[step.detail];
  }
}

}  // namespace temper

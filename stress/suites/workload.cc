#include "stress/suites/workload.h"

#include <algorithm>
#include <cmath>

#include "fuzz/check/plan_checker.h"
#include "runtime/base/random.h"
#include "runtime/base/units.h"
#include "runtime/rig/rig.h"

namespace temper::stress {
namespace {

// The number of distinct offsets into the shared values at which a binding can start.
constexpr size_t kOffsetCount = 251;

}  // namespace

fuzz::Case make_case(const Graph& graph, std::string_view rig, std::string about, uint64_t seed) {
  const auto format_id = [](NodeId node) { return fmt::format("n{}", to_index(node)); };
  fuzz::Case test_case{.about = std::move(about), .rig = parse_rig(rig), .stream_order_seed = seed};
  test_case.graphs[0].seed = seed;
  for (uint32_t index = 0; index < graph.size(); ++index) {
    const NodeId id{index};
    const Op op = graph.get_node(id).op;

    fuzz::CaseNode& node =
        test_case.graphs[0].nodes.emplace_back(fuzz::make_op_node(format_id(id), op, {}));
    for (const NodeId input : graph.get_inputs(id)) node.inputs.push_back(format_id(input));
    set_attributes(node, op, graph.get_attributes(id));
    node.device = graph.get_node(id).device;
  }
  return test_case;
}

Workload::Workload(const Plan& plan, std::span<Device* const> devices) : plan_(plan) {
  int64_t max_value_count = 0;
  for (const TensorType& type : plan.types)
    max_value_count = std::max(max_value_count, type.get_element_count());
  Random random(1);
  values_.resize(static_cast<size_t>(max_value_count) + kOffsetCount);
  std::ranges::generate(values_, [&] { return static_cast<float>(random.next_normal()); });
  const auto get_data = [&](const GraphBinding& port) {
    return std::as_bytes(std::span(values_).subspan(to_index(port.node) % kOffsetCount))
        .first(plan.types[port.type_index].get_size_bytes());
  };

  for (const GraphBinding& port : plan.inputs)
    bindings_.inputs.push_back({port.node, get_data(port)});
  for (const PersistentBinding& port : plan.persistent_tensors) {
    const DeviceIndex owning_device = plan.buffers[port.buffer].device;
    const std::tuple key{port.op, port.type_index, owning_device};
    if (!persistent_tensors_.contains(key)) {
      const TensorType& type = plan.types[port.type_index];
      PersistentTensor tensor =
          port.op == Op::weights
              ? PersistentTensor::create_weights(*devices[owning_device], type, get_data(port))
              : PersistentTensor::create_state(*devices[owning_device], type);
      if (port.op == Op::state) tensor.write(get_data(port));
      persistent_tensors_.emplace(key, std::move(tensor));
    }
    bindings_.persistent_tensors.push_back({port.node, &persistent_tensors_.at(key)});
  }
}

std::vector<float> Workload::run(Scheduler& scheduler, const RunOptions& options) {
  size_t value_count = 0;
  for (const GraphBinding& port : plan_.outputs)
    value_count += plan_.types[port.type_index].get_size_bytes() / sizeof(float);
  std::vector<float> outputs(value_count);
  std::span<std::byte> rest = std::as_writable_bytes(std::span(outputs));
  bindings_.outputs.clear();
  for (const GraphBinding& port : plan_.outputs) {
    bindings_.outputs.push_back(
        {port.node, rest.first(plan_.types[port.type_index].get_size_bytes())});
    rest = rest.subspan(plan_.types[port.type_index].get_size_bytes());
  }
  scheduler.run(plan_, bindings_, options);
  return outputs;
}

void check_self_consistency(SuiteContext& context, const Graph& graph, std::string_view rig_text,
                            std::string_view about) {
  const Rig rig = open_rig(parse_rig(rig_text), {.stream_order_seed = context.get_seed()});
  Scheduler scheduler(rig.devices());
  const Stopwatch plan_stopwatch;
  const auto plan = scheduler.plan(graph);
  const Seconds plan_time = plan_stopwatch.get_elapsed();
  const auto violation = fuzz::find_memory_violation(*plan);
  context.expect(!violation, "plan_valid",
                 fmt::format("the plan of {} is valid ({})", about, violation.value_or("")));

  Workload workload(*plan, rig.devices());
  const Stopwatch run_stopwatch;
  const std::vector<float> untraced = workload.run(scheduler, {.poison = true});
  const Seconds run_time = run_stopwatch.get_elapsed();
  const std::vector<float> traced = workload.run(scheduler, {.trace = [](const TracedNode&) {}});
  context.expect(
      untraced == traced &&
          std::ranges::all_of(untraced, [](float value) { return std::isfinite(value); }),
      "self_consistent",
      fmt::format("the normal and the traced run of {} give the same finite values", about));
  context.record_note(
      fmt::format("{}: {} nodes ({} on GPUs) planned in {:.2f} s and ran in {:.2f} s", about,
                  plan->node_count, plan->count_gpu_nodes(), plan_time.count(), run_time.count()));
}

}  // namespace temper::stress

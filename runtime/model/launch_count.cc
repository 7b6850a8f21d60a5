#include "runtime/model/launch_count.h"

namespace temper {

std::vector<uint64_t> count_decode_launches(const ModelFile& file, std::span<Device* const> devices,
                                            const ModelOptions& options,
                                            const Placement& placement) {
  ModelSetup setup(file, devices, options);
  const OutputKind kind = setup.spec.config.is_encoder ? OutputKind::hidden : OutputKind::logits;
  const auto plan = setup.scheduler.plan(setup.make_graph(placement, {1, 1, kind}).graph);
  std::vector<uint64_t> counts(devices.size());
  for (StepIndex step = 0; step < plan->steps.size(); ++step) {
    const std::span<const Launch> nodes = plan->get_launches(step);
    if (nodes.empty() || !nodes.front().kernel) continue;
    counts[nodes.front().device] += nodes.front().kernel->get_info().launch_count;
  }
  return counts;
}

}  // namespace temper

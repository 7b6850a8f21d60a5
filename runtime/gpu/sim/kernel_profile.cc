#include "runtime/gpu/sim/kernel_profile.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "runtime/gpu/dispatch/fused_dispatch.h"
#include "runtime/gpu/dispatch/launch_plan.h"
#include "runtime/gpu/kernel_report.h"
#include "runtime/gpu/sim/access_profiler.h"
#include "runtime/gpu/sim/gemm.h"
#include "runtime/gpu/sim/machine.h"

namespace temper::gpu::sim {
namespace {

KernelProfile profile_plan(const GpuDevice& device, const KernelRequest& request,
                           const LaunchPlan& plan) {
  const Properties properties = device.get_driver().get_properties();
  const DeviceModel model{properties.model, properties.capability, properties.compiled_capability,
                          properties.memory_bytes,
                          static_cast<int>(properties.multiprocessor_count)};
  Machine machine({model}, std::nullopt);
  DriverStream* stream = machine.create_stream(0);
  OperandPointers pointers{
      .output = machine.allocate(0, request.output.get_size_bytes()),
      .workspace = plan.workspace_bytes == 0 ? nullptr : machine.allocate(0, plan.workspace_bytes)};
  for (size_t index = 0; index < request.inputs.size(); ++index) {
    const size_t bytes = get_input_bytes(request, index);
    pointers.inputs[index] = machine.allocate(0, bytes);
    machine.enqueue(stream, "an upload", [&](LaunchContext& context) {
      const std::vector<std::byte> pattern = make_input_pattern(request, index);
      std::byte* memory = context.memory.access_bytes(context.accessor, 0, pointers.inputs[index],
                                                      bytes, Access::write);
      for (size_t offset = 0; offset < bytes; offset += pattern.size())
        std::memcpy(memory + offset, pattern.data(), std::min(pattern.size(), bytes - offset));
    });
    machine.synchronize(stream);
  }

  AccessProfiler profiler;
  LoadCounters loads;
  int64_t block_count = 0;
  for (const LaunchPlan::Step& step : plan.steps) {
    const LaunchPlan::Work work = step(pointers);
    const auto* launch = std::get_if<KernelLaunch>(&work);
    machine.enqueue(stream, plan.name, [&](LaunchContext& context) {
      context.profiler = &profiler;
      launch != nullptr ? run_launch(context, *launch) : run_gemm(context, std::get<Gemm>(work));
    });
    machine.synchronize(stream);
    const LoadCounters earlier =
        std::exchange(loads, profiler.get_load_counters(pointers.inputs[1]));
    if (launch != nullptr && loads.requested_bytes > earlier.requested_bytes)
      block_count = launch->grid.block_count;
  }

  const auto divide = [](auto numerator, auto denominator) {
    return denominator == 0 ? 0 : static_cast<double>(numerator) / static_cast<double>(denominator);
  };
  return KernelProfile{plan.name, divide(loads.sector_bytes, request.inputs[1].get_size_bytes()),
                       divide(loads.narrow_bytes, loads.requested_bytes),
                       profiler.get_bank_conflict_count(),
                       divide(block_count, model.multiprocessor_count)};
}

}  // namespace

std::vector<KernelProfile> profile_kernels(const GpuDevice& device, const KernelRequest& request) {
  std::vector<KernelProfile> profiles;
  for (const LaunchPlan& plan :
       find_applicable_kernels(request, {device.get_features(), device.get_driver()})) {
    profiles.push_back(profile_plan(device, request, plan));
  }
  return profiles;
}

std::optional<KernelProfile> profile_fused_linear(const GpuDevice& device,
                                                  const KernelRequest& request) {
  const Fusion fusion{{{request, FusionRole::linear}}};
  std::optional<LaunchPlan> plan =
      select_fused_kernel(fusion, {device.get_features(), device.get_driver()});
  if (!plan) return std::nullopt;
  for (LaunchPlan::Step& step : plan->steps) {
    step = [fused_step = step](const OperandPointers& linear) {
      return fused_step({.workspace = linear.workspace, .nodes = {linear}});
    };
  }
  return profile_plan(device, request, *plan);
}

KernelProfile profile_kernel(const GpuDevice& device, const KernelRequest& request) {
  return profile_plan(device, request,
                      select_kernel(request, {device.get_features(), device.get_driver()}));
}

}  // namespace temper::gpu::sim

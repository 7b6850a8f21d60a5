#include "runtime/rig/rig.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/base/error.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/gpu/cuda/cuda_driver.h"
#include "runtime/gpu/fault_injector.h"
#include "runtime/gpu/gpu_device.h"
#include "runtime/gpu/sim/sim_driver.h"

namespace temper {
namespace {

using Drivers = std::vector<std::unique_ptr<gpu::Driver>>;

Drivers open_simulated_drivers(const RigSpec& spec, const RigOptions& options) {
  constexpr uint64_t kUnlimited = uint64_t{1} << 60;
  std::vector<gpu::sim::DeviceModel> device_models;
  for (const GpuGroup& group : spec.gpu_groups) {
    std::optional<gpu::sim::DeviceModel> device_model = gpu::sim::find_device_model(group.device);
    if (!device_model)
      fail(ErrorCode::invalid_argument, "there is no simulated GPU '{}'", group.device);
    device_model->memory_bytes = options.ignore_memory_limits
                                     ? kUnlimited
                                     : group.memory.value_or(device_model->memory_bytes);
    device_model->compiled_capability =
        std::min(device_model->compiled_capability,
                 options.compiled_capability.value_or(device_model->compiled_capability));
    device_model->detects_races = options.detects_races;
    device_models.insert(device_models.end(), group.count, *device_model);
  }
  return gpu::sim::open_simulated_drivers(std::move(device_models), options.stream_order_seed);
}

Drivers open_listed_drivers(const RigSpec& spec, const RigOptions& options) {
  Drivers drivers;
  for (const GpuGroup& group : spec.gpu_groups) {
    const CudaGpuSpec selector = parse_cuda_gpu(group.device);
    const std::optional<uint64_t> memory =
        options.ignore_memory_limits ? std::nullopt : group.memory;
    for (uint32_t copy_index = 0; copy_index < group.count; ++copy_index) {
      drivers.push_back(gpu::cuda::open_gpu(selector.ordinal, {selector.capability_limit, memory}));
    }
  }
  return drivers;
}

// Opens every usable CUDA GPU. Appends to `reasons` why each other GPU is unusable.
Drivers open_usable_drivers(std::vector<std::string>& reasons) {
  const auto run_or_record_reason = [&](const auto& work) {
    try {
      work();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found) throw;
      reasons.emplace_back(error.what());
    }
  };
  int count = 0;
  run_or_record_reason([&] { count = gpu::cuda::get_gpu_count(); });
  Drivers drivers;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    run_or_record_reason([&] { drivers.push_back(gpu::cuda::open_gpu(ordinal)); });
  }
  return drivers;
}

Drivers open_drivers(const RigSpec& spec, const RigOptions& options,
                     std::vector<std::string>& notices) {
  if (spec.kind == RigKind::cpu) return {};
  if (spec.kind == RigKind::simulated) return open_simulated_drivers(spec, options);
  if (spec.kind == RigKind::cuda && !spec.gpu_groups.empty())
    return open_listed_drivers(spec, options);
  Drivers drivers = open_usable_drivers(notices);
  if (drivers.empty()) {
    if (spec.kind == RigKind::cuda) fail(ErrorCode::not_found, "{}", notices.front());
    notices.back() += ". Using the CPU; `--rig cpu` skips this check";
  }
  return drivers;
}

// Reads TEMPER_PEER_COPIES, which lets users disable links that pass the probe but fail
// intermittently.
gpu::PeerCopyPolicy get_requested_peer_copy_policy() {
  const char* value = std::getenv("TEMPER_PEER_COPIES");
  const std::string_view text = value == nullptr ? "" : value;
  if (text == "off") return gpu::PeerCopyPolicy::never;
  if (text.empty() || text == "on") return gpu::PeerCopyPolicy::probed;
  fail(ErrorCode::invalid_argument, "TEMPER_PEER_COPIES is '{}'; use on or off", text);
}

}  // namespace

struct Rig::State {
  explicit State(const gpu::Faults& faults) : injector(faults) {}

  gpu::FaultInjector injector;
  std::unique_ptr<Device> host;
  std::vector<std::unique_ptr<gpu::GpuDevice>> gpus;
  std::vector<Device*> devices;
  std::vector<std::string> notices;
};

Rig::Rig(std::unique_ptr<State> state) : state_(std::move(state)) {}
Rig::Rig(Rig&&) noexcept = default;
Rig& Rig::operator=(Rig&&) noexcept = default;
Rig::~Rig() = default;

std::span<Device* const> Rig::devices() const { return state_->devices; }

gpu::DriverCounts Rig::get_driver_counts() const { return state_->injector.get_counts(); }

std::vector<std::string> Rig::get_notices() const {
  std::vector<std::string> all_notices = state_->notices;
  for (const auto& device : state_->gpus) {
    for (const std::string& notice : device->get_notices()) {
      if (std::ranges::find(all_notices, notice) == all_notices.end())
        all_notices.push_back(notice);
    }
  }
  return all_notices;
}

Rig open_rig(const RigSpec& spec, const RigOptions& options) {
  return translate_bad_alloc([&] {
    auto state = std::make_unique<Rig::State>(options.faults);
    state->host = open_cpu_device({options.thread_count, options.instruction_set});
    state->devices.push_back(state->host.get());
    const gpu::GpuOptions gpu_options{get_requested_peer_copy_policy(), options.is_deterministic,
                                      options.thresholds};
    for (std::unique_ptr<gpu::Driver>& driver : open_drivers(spec, options, state->notices)) {
      state->gpus.push_back(std::make_unique<gpu::GpuDevice>(
          state->injector.wrap(std::move(driver)), state->gpus.size(), gpu_options));
      state->devices.push_back(state->gpus.back().get());
    }
    return Rig(std::move(state));
  });
}

}  // namespace temper

// The Driver for simulated GPUs.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/gpu/driver.h"
#include "runtime/gpu/sim/device_model.h"

namespace temper::gpu::sim {

// Returns one driver for each of `device_models`, all in one system. See Machine for
// `stream_order_seed`.
std::vector<std::unique_ptr<Driver>> open_simulated_drivers(
    std::vector<DeviceModel> device_models, std::optional<uint64_t> stream_order_seed = {});

}  // namespace temper::gpu::sim

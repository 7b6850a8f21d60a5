// A CPU device for running a model once, to measure its activations.
#pragma once

#include <cstdint>
#include <memory>

#include "runtime/graph/device.h"

namespace temper {

// Returns a device that reads only unpacked weights and allocates no memory for them. It multiplies
// float weights with approximate_matmul().
std::unique_ptr<Device> open_calibration_device(uint64_t thread_count);

}  // namespace temper

// The properties of simulated GPUs. These tables are independent of kernel selection, so the
// simulator rejects a launch that is based on an incorrect assumption there.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/gpu/capability.h"

namespace temper::gpu::kernels {
enum class Intrinsic : uint8_t;
}

namespace temper::gpu::sim {

struct DeviceModel {
  std::string name;
  Capability capability;
  Capability compiled_capability;  // The PTX target of the kernels; at most `capability`.
  uint64_t memory_bytes;
  int multiprocessor_count;
  // Without it, reads of unwritten shared memory and missing waits go unreported too.
  bool detects_races = true;

  int get_max_shared_bytes() const;
};

// Returns the model for `device`, which is a capability such as "6.1" or a known model name, or
// nullopt.
std::optional<DeviceModel> find_device_model(std::string_view device);
std::vector<std::string_view> get_known_model_names();

struct Instruction {
  std::string_view ptx;  // The opcode in PTX syntax.
  int min_sm_version;    // The lowest target that assembles it: 80 for sm_80.
};
Instruction get_instruction(kernels::Intrinsic intrinsic);

}  // namespace temper::gpu::sim

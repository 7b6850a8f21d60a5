// The host processor as a Device.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "runtime/cpu/instruction_set.h"
#include "runtime/graph/device.h"

namespace temper {

// The CPU packs weights in independent blocks of this many rows.
inline constexpr int64_t kCpuPackingRowCount = 32;

struct CpuOptions {
  size_t threads = 0;  // 0 means one per usable core. Results do not depend on it.
  std::optional<InstructionSet> instruction_set;  // By default the fastest that is supported.
};

// Returns a device whose streams execute synchronously in the calling thread. Throws `unsupported`
// for an instruction set that is not in get_supported_instruction_sets().
std::unique_ptr<Device> open_cpu_device(const CpuOptions& options = {});

}  // namespace temper

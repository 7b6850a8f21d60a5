// Extracts the GPUs that a log names.
#pragma once

#include <string>

#include "fuzz/triage/log_text.h"
#include "runtime/rig/rig_spec.h"

namespace temper::fuzz {

struct LogDevices {
  RigSpec rig;               // Simulated GPUs like the log's NVIDIA GPUs, or only the CPU.
  bool is_inferred = false;  // The log gives only their shared memory limit.
  std::string other_gpu;     // A GPU of another vendor, which cannot be simulated.
};

LogDevices parse_log_devices(const LogText& log);

}  // namespace temper::fuzz

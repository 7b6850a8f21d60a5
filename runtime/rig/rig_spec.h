// The grammar of a device set ("rig"): `auto`, `cpu`, `cuda`, or `sim:` or `cuda:` followed by a
// comma-separated list of [Nx]DEVICE[@MEMORY].
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/gpu/capability.h"

namespace temper {

enum class RigKind : uint8_t {
  automatic,  // Every usable CUDA GPU, possibly none.
  cpu,
  cuda,  // The listed GPUs; without a list, every usable GPU (at least one).
  simulated,
};

struct GpuGroup {
  uint32_t count = 1;
  // Simulated: a capability ("6.1") or a known model ("gtx1660"). CUDA: an ordinal ("0"),
  // optionally with a capability limit ("0/7.5").
  std::string device;
  std::optional<uint64_t> memory;  // Bytes per GPU.

  bool operator==(const GpuGroup&) const = default;
};

struct RigSpec {
  static constexpr size_t kMaxGpuCount = 4096;

  RigKind kind = RigKind::cpu;
  std::vector<GpuGroup> gpu_groups;

  size_t get_gpu_count() const;

  bool operator==(const RigSpec&) const = default;
};

// Parses `text` without querying the machine. Throws `invalid_argument`.
RigSpec parse_rig(std::string_view text);
// Returns text that parse_rig() accepts. A simulated device set without GPUs is "cpu".
std::string to_string(const RigSpec& spec);

// The parsed `device` string of a `cuda:` group.
struct CudaGpuSpec {
  int ordinal = 0;
  std::optional<gpu::Capability> capability_limit;
};
CudaGpuSpec parse_cuda_gpu(std::string_view device);

// Returns the model names that `sim:` accepts in addition to capabilities.
std::vector<std::string_view> get_known_gpu_names();

}  // namespace temper

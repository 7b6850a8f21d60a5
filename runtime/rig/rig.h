// Opens the devices that a RigSpec names.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/cpu/instruction_set.h"
#include "runtime/gpu/capability.h"
#include "runtime/gpu/faults.h"
#include "runtime/gpu/thresholds.h"
#include "runtime/graph/device.h"
#include "runtime/rig/rig_spec.h"

namespace temper {

struct RigOptions {
  size_t thread_count = 0;  // CPU threads; 0 means one per core.
  // Of the CPU; the default is the fastest available.
  std::optional<InstructionSet> instruction_set;
  // Ignores the memory sizes of simulated GPUs and every @MEMORY. Device sets that differ only in
  // this option, in `stream_order_seed` or in faults other than `properties` select the same
  // kernels and can launch each other's kernels.
  bool ignore_memory_limits = false;
  gpu::Faults faults;

  // Whether GPUs select only kernels that give a token the same bits in any batch, as the CPU
  // always does. Prompts are then processed more slowly.
  bool is_deterministic = false;
  gpu::Thresholds thresholds;

  // The remaining options apply to simulated GPUs.

  // With a seed, queued work is deferred and runs in a random order that respects only the declared
  // waits. Without one, it runs in submission order. A missing wait throws `internal` in both
  // modes.
  std::optional<uint64_t> stream_order_seed;
  // Simulates a build that contains only PTX for this capability, so newer GPUs have only its
  // instructions. Older GPUs keep their own capability.
  std::optional<gpu::Capability> compiled_capability;
  // Race detection takes a third of a simulation's time.
  bool detects_races = true;
};

// A device set: the host CPU and any number of GPUs. It owns the devices, so it must outlive
// schedulers and persistent tensors. Moving it keeps device pointers valid.
class Rig {
 public:
  Rig(Rig&&) noexcept;
  Rig& operator=(Rig&&) noexcept;
  ~Rig();

  // Returns the host followed by the GPUs, as Scheduler expects them.
  std::span<Device* const> devices() const;
  Device& get_host() const { return *devices().front(); }
  std::span<Device* const> get_gpus() const { return devices().subspan(1); }

  // Returns distinct messages to show the user once: why `auto` skipped a GPU, an unknown
  // capability, or invalid properties that were replaced.
  std::vector<std::string> get_notices() const;

  // Returns the driver call counts of all GPUs since the devices were opened. Thread-safe.
  gpu::DriverCounts get_driver_counts() const;

 private:
  friend Rig open_rig(const RigSpec& spec, const RigOptions& options);

  struct State;
  explicit Rig(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

// Opens the devices of `spec`. Throws `not_found`, with the cause and a remedy, if and only if they
// are not on this machine. Only the `automatic` and `cuda` kinds initialise CUDA. A simulated GPU
// opens in about a microsecond.
Rig open_rig(const RigSpec& spec, const RigOptions& options = {});

}  // namespace temper

// The device groups of a campaign, and the detection of faulty GPUs.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <set>
#include <stop_token>
#include <string>
#include <vector>

#include "fuzz/campaign/campaign.h"

namespace temper::fuzz {

// A set of devices for which a campaign generates cases.
struct DeviceGroup {
  std::string name;
  std::optional<RigSpec> rig;  // If unset, the generator picks the CPU or simulated GPUs.
  // False in a `fuzz` campaign, whose jobs all use the rig as given and quarantine nothing.
  bool is_managed = true;

  bool is_real() const { return is_managed && rig && rig->kind == RigKind::cuda; }
  bool is_single_gpu() const { return is_managed && rig && rig->get_gpu_count() == 1; }
};

// For a `stress` campaign, returns one group for each GPU and one for all GPUs together. Without a
// rig in the overrides, the first group is the generator's choice and the GPUs are the real ones.
// GPUs are accessed only through `target`. Throws `not_found` for a listed GPU that is neither
// present nor in `quarantined_gpus`.
std::vector<DeviceGroup> find_device_groups(const Campaign& campaign, Target& target,
                                            const std::set<std::string>& quarantined_gpus,
                                            const std::stop_token& stop);

// Returns the rig of `group` without `quarantined_gpus`, or the CPU rig if that leaves fewer than
// two GPUs.
std::optional<RigSpec> get_active_rig(const DeviceGroup& group,
                                      const std::set<std::string>& quarantined_gpus);

// Detects a faulty GPU: a kernel bug fails one case in thousands, a faulty GPU consecutive cases.
class GpuHealth {
 public:
  static constexpr int kWindowSize = 32;
  static constexpr int kFailureThreshold = 8;

  // `failed_only_here` means that the case failed on this GPU and passed on another device.
  void record_result(bool failed_only_here) {
    recent_failures_ = recent_failures_ << 1 | (failed_only_here ? 1U : 0U);
  }
  bool is_faulty() const { return std::popcount(recent_failures_) >= kFailureThreshold; }

 private:
  uint32_t recent_failures_ = 0;
};

}  // namespace temper::fuzz

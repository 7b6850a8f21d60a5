// Derives features from device properties. Kernel selection uses features, never a compute
// capability.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/gpu/properties.h"
#include "runtime/gpu/thresholds.h"

namespace temper::gpu {

class Driver;

// A GPU has a feature if the instructions are fast on it and exist in the compiled architecture.
enum class Feature : uint8_t {
  warps,  // 32 lanes, with shuffle instructions.
  dp4a,
  volta_mma,   // m8n8k4 f16
  turing_mma,  // m16n8k8 f16, m8n8k16 s8
  ampere_mma,  // m16n8k16 f16, bf16 and s8, m16n8k8 tf32
  cublas,      // IEEE matmuls may use cuBLASLt on this GPU.
  wgmma,       // These two are reached through cuBLASLt.
  tcgen05,
};
inline constexpr Feature kLastFeature = Feature::tcgen05;

std::string_view get_name(Feature feature);

struct Features {
  // The shared memory per block that every GPU provides without opt-in.
  static constexpr int kGuaranteedSharedBytes = 48 * 1024;

  uint32_t bits = 0;
  int shared_bytes = kGuaranteedSharedBytes;
  int64_t max_block_count = 1;  // The grid size that saturates the GPU.
  int multiprocessor_count = 1;
  bool overlaps_launches = false;  // Whether a kernel can start before its predecessor ends.

  // Whether a token's results must have the same bits in any batch. The user's choice.
  bool is_deterministic = false;

  Thresholds thresholds;

  bool has(Feature feature) const { return (bits >> static_cast<int>(feature) & 1U) != 0; }
  void set(Feature feature, bool is_present) {
    if (is_present) bits |= 1U << static_cast<int>(feature);
  }
};

// Returns usable features for any properties that `driver` reports, including invalid ones. Appends
// a message to `notices` for an unknown capability and for each property that was replaced.
Features detect_features(const Driver& driver, std::vector<std::string>& notices);

}  // namespace temper::gpu

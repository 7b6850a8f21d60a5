#include "runtime/gpu/features.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "runtime/gpu/driver.h"

namespace temper::gpu {
namespace {

// Thor is 10.1 in CUDA 12.9 and 11.0 in CUDA 13.
constexpr std::array kKnownSmVersions = {50, 52, 53, 60, 61,  62,  70,  72,  75,  80,  86,
                                         87, 88, 89, 90, 100, 101, 103, 107, 110, 120, 121};

// These models report capability 7.5 and execute mma instructions, but several times slower than
// FMA.
bool is_turing_without_tensor_cores(const Properties& properties) {
  constexpr std::array<std::string_view, 9> kModels = {
      "GTX 16", "MX450", "MX550", " T400", " T500", " T600", " T1000", " T1200", " T2000"};
  return properties.capability.get_sm_version() == 75 &&
         std::ranges::any_of(kModels, [&](std::string_view model) {
           return properties.model.find(model) != std::string::npos;
         });
}

void set_instruction_features(const Properties& properties, bool is_known, Features& features) {
  const int device_sm_version = properties.capability.get_sm_version();
  const int usable_sm_version =
      std::min(device_sm_version, properties.compiled_capability.get_sm_version());
  const bool has_tensor_cores = !is_turing_without_tensor_cores(properties);
  features.set(Feature::warps, usable_sm_version >= 30);
  features.set(Feature::dp4a, usable_sm_version >= 61);
  // From 8.0 on, mma.m8n8k4 is emulated with FMAs.
  features.set(Feature::volta_mma,
               usable_sm_version >= 70 && device_sm_version < 80 && has_tensor_cores);
  features.set(Feature::turing_mma, usable_sm_version >= 75 && has_tensor_cores);
  features.set(Feature::ampere_mma, usable_sm_version >= 80);
  features.overlaps_launches = usable_sm_version >= 90;
  // cuBLASLt contains its own machine code. Later architectures drop these instructions, so they
  // are enabled only for listed capabilities.
  features.set(Feature::cublas, is_known);
  features.set(Feature::wgmma, device_sm_version == 90);
  features.set(Feature::tcgen05, is_known && device_sm_version >= 100 && device_sm_version <= 110);
}

}  // namespace

std::string_view get_name(Feature feature) {
  switch (feature) {
    case Feature::warps: return "warps";
    case Feature::dp4a: return "dp4a";
    case Feature::volta_mma: return "volta_mma";
    case Feature::turing_mma: return "turing_mma";
    case Feature::ampere_mma: return "ampere_mma";
    case Feature::cublas: return "cublas";
    case Feature::wgmma: return "wgmma";
    case Feature::tcgen05: return "tcgen05";
  }
  return "unknown";
}

Features detect_features(const Driver& driver, std::vector<std::string>& notices) {
  const Properties properties = driver.get_properties();
  const auto validate_property = [&](std::string_view property_name, int64_t value, bool is_valid,
                                     int64_t fallback) {
    if (is_valid) return value;
    notices.push_back(
        fmt::format("the driver reports the invalid value {} as the {} of {}; using {}", value,
                    property_name, properties.model, fallback));
    return fallback;
  };

  Features features;
  const bool is_known =
      std::ranges::find(kKnownSmVersions, properties.capability.get_sm_version()) !=
      kKnownSmVersions.end();
  set_instruction_features(properties, is_known, features);
  if (!is_known) {
    notices.push_back(fmt::format(
        "compute capability {} is not in Temper's tables. Using the {} kernels, which give the "
        "same results but may not use all features of the GPU",
        to_string(properties.capability),
        features.has(Feature::turing_mma) ? "mma.sync" : "portable"));
  }

  const bool is_shared_memory_valid =
      properties.max_shared_bytes >= Features::kGuaranteedSharedBytes &&
      properties.max_shared_bytes <= (16 << 20) &&
      driver.supports_shared_memory(static_cast<int>(properties.max_shared_bytes));
  features.shared_bytes =
      static_cast<int>(validate_property("shared memory", properties.max_shared_bytes,
                                         is_shared_memory_valid, Features::kGuaranteedSharedBytes));
  const bool is_multiprocessor_count_valid =
      properties.multiprocessor_count >= 1 && properties.multiprocessor_count <= 4096;
  features.multiprocessor_count = static_cast<int>(validate_property(
      "multiprocessor count", properties.multiprocessor_count, is_multiprocessor_count_valid, 64));
  features.max_block_count = int64_t{32} * features.multiprocessor_count;
  // These two values are the same on every CUDA GPU, and the kernels assume them.
  validate_property("warp size", properties.warp_size, properties.warp_size == 32, 32);
  validate_property("block size limit", properties.threads_per_block,
                    properties.threads_per_block == 1024, 1024);
  return features;
}

}  // namespace temper::gpu

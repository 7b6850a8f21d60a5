// Recognizes the product names of GPUs.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace temper::fuzz {

struct NamedGpu {
  std::string device;  // For GpuGroup: a known model, or else the capability.
  size_t start = 0;    // The name's range in the text.
  size_t end = 0;
};

// Returns the first NVIDIA GPU that `text` names.
std::optional<NamedGpu> find_gpu_name(std::string_view text);
// Returns the first AMD, Intel or Apple GPU that `text` names, or an empty string.
std::string find_other_vendor_gpu(std::string_view text);

}  // namespace temper::fuzz

// Converts CUDA status codes to Temper errors.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <string_view>

#include "runtime/base/error.h"

namespace temper::gpu::cuda {

// Returns `device_lost` for sticky errors, `out_of_memory` for a failed allocation, and otherwise
// `internal`.
ErrorCode get_error_code(cudaError_t status);

// Returns whether `status` is cudaSuccess. If it is not, clears CUDA's last-error state.
bool is_success(cudaError_t status);
// Throws an Error that starts with `operation` unless `status` is cudaSuccess.
void check_status(cudaError_t status, std::string_view operation);

// Returns why `status` makes CUDA or a GPU unusable, and a remedy. `driver_version` is from
// cudaDriverGetVersion.
std::string explain_unusable_gpu(cudaError_t status, int driver_version);

}  // namespace temper::gpu::cuda

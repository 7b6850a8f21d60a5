// The kernel table, which drives kernel selection, `temper devices`, the tests and the benchmarks.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/graph/device.h"

namespace temper::gpu {

struct LaunchPlan;
struct DeviceInfo;

// A kernel that was considered for a request, and the precondition that failed.
struct RejectedKernel {
  std::string_view kernel;
  std::string reason;  // "requires ampere_mma"
};

// Returns the plan of the first kernel in the table whose preconditions hold for `request` on
// `device`. The last kernel has no preconditions. Appends the kernels before it to
// `rejected_kernels` if that is not null.
LaunchPlan select_kernel(const KernelRequest& request, const DeviceInfo& device,
                         std::vector<RejectedKernel>* rejected_kernels = nullptr);

// Returns the plan of every kernel whose preconditions hold for `request` on `device`, in order of
// preference.
std::vector<LaunchPlan> find_applicable_kernels(const KernelRequest& request,
                                                const DeviceInfo& device);

// Returns the names in the kernel table, in order of preference.
std::vector<std::string_view> get_kernel_names();

// Returns the names of the kernel families. Each has its own kernel named "portable".
std::vector<std::string_view> get_family_names();

}  // namespace temper::gpu

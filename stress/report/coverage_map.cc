#include "stress/report/coverage_map.h"

#include <algorithm>
#include <tuple>

#include "fuzz/generate/rigs.h"
#include "runtime/gpu/dispatch/dispatch.h"
#include "runtime/gpu/kernel_report.h"
#include "runtime/rig/rig.h"

namespace temper::stress {
namespace {

using Cell = fuzz::Coverage::Cell;

constexpr gpu::Capability kFictionalCapability{999, 9};

gpu::Capability get_capability(std::string_view device) {
  return gpu::parse_capability(device.substr(device.find(':') + 1)).value_or(kFictionalCapability);
}

std::vector<std::string> list_devices(const fuzz::Coverage& coverage, CoverageScope scope) {
  std::set<std::string> names;
  for (const auto& [cell, stats] : coverage.cells) names.insert(cell.device);
  names.erase("cpu");
  if (scope == CoverageScope::all_gpus) {
    names.insert(fuzz::kFictionalDevice);
    for (const gpu::Capability real : fuzz::get_real_capabilities())
      names.insert("sim:" + to_string(real));
  }
  std::vector<std::string> devices(names.begin(), names.end());
  std::ranges::stable_sort(devices, {}, [](const std::string& device) {
    return std::tuple(!device.starts_with("sim:"), get_capability(device));
  });
  return devices;
}

// A kernel that some GPU selects for a sample is expected on the GPUs that select it, and every
// other kernel on every GPU.
std::set<Cell> find_reachable_cells(const std::vector<std::string>& devices) {
  std::vector<gpu::SampleMatmul> matmuls = gpu::make_small_sample_dots();
  for (const int64_t size : {256, 2048}) {
    std::ranges::move(gpu::make_sample_matmuls(size), std::back_inserter(matmuls));
    std::ranges::move(gpu::make_batch_samples(size), std::back_inserter(matmuls));
  }
  std::set<Cell> cells;
  std::vector<std::string_view> universal_kernels = gpu::get_kernel_names();
  const std::string fallback_kernel(universal_kernels.back());
  universal_kernels.pop_back();
  std::vector<std::string_view> fallback_families = gpu::get_family_names();
  std::erase(fallback_families, "quantized");  // Every real GPU has a faster kernel for any shape.
  for (const std::string& device : devices) {
    const Rig rig =
        open_rig(parse_rig("sim:" + to_string(get_capability(device))), {.thread_count = 1});
    for (const gpu::SampleMatmul& matmul : matmuls) {
      const KernelInfo kernel = rig.get_gpus().front()->prepare(matmul.request)->get_info();
      cells.insert({kernel.name, device, kernel.precision, std::string(kernel.family)});
      if (matmul.request.op != Op::attention || kernel.uses_tensor_cores)
        std::erase(universal_kernels, kernel.name);
    }
  }
  for (const std::string& device : devices) {
    for (const std::string_view kernel : universal_kernels)
      cells.insert({std::string(kernel), device});
    for (const std::string_view family : fallback_families) {
      cells.insert({fallback_kernel, device, Precision::ieee, std::string(family)});
    }
  }
  return cells;
}

}  // namespace

CoverageMap build_coverage_map(const fuzz::Coverage& coverage, CoverageScope scope) {
  CoverageMap map{.devices = list_devices(coverage, scope)};
  if (scope != CoverageScope::unknown) map.cells = map.gaps = find_reachable_cells(map.devices);
  for (const auto& [cell, stats] : coverage.cells) {
    if (cell.device != "cpu") map.cells.insert(cell);
    map.gaps.erase(cell);
  }
  return map;
}

}  // namespace temper::stress

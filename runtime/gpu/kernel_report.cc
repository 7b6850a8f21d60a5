#include "runtime/gpu/kernel_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "runtime/base/random.h"
#include "runtime/base/units.h"
#include "runtime/gpu/dispatch/kernel_selectors.h"
#include "runtime/gpu/gpu_stream.h"
#include "runtime/gpu/weight_packing.h"

namespace temper::gpu {
namespace {

using enum ElementType;

constexpr int64_t kPageSize = 32;

SampleMatmul make_linear(ElementType type, int64_t token_count, int64_t size) {
  return {std::string(get_name(type)),
          fmt::format("{}x{}x{}", token_count, size, size),
          {.op = Op::linear,
           .inputs = {Layout::make_contiguous(
                          {is_float(type) ? f32 : q8_activation, {token_count, size}}),
                      Layout::make_contiguous({type, {size, size}})},
           .output = Layout::make_contiguous({f32, {token_count, size}}),
           .reads_packed_weights = true}};
}

// Appends a dot of each type and precision. `extents` is the batch count, if any, then M, K and N.
void append_dots(const Extents& extents, std::vector<SampleMatmul>& samples) {
  const size_t rank = extents.size() - 1;
  const auto make_layout = [&](ElementType type, size_t row_axis, size_t column_axis) {
    Extents shape = extents.first(rank - 2);
    shape.push_back(extents[rank - 2 + row_axis]);
    shape.push_back(extents[rank - 2 + column_axis]);
    return Layout::make_contiguous({type, shape});
  };
  for (const auto& [type, precision] : {std::pair{f32, Precision::ieee},
                                        {f32, Precision::tf32},
                                        {f32, Precision::tf32x3},
                                        {f16, Precision::ieee},
                                        {bf16, Precision::ieee}}) {
    samples.push_back({std::string(get_name(type)),
                       fmt::format("{}", fmt::join(extents, "x")),
                       {.op = Op::dot,
                        .precision = precision,
                        .inputs = {make_layout(type, 0, 1), make_layout(type, 1, 2)},
                        .output = make_layout(f32, 0, 2)}});
  }
}

// Returns the causal attention of one prompt, with four query heads for each KV head.
SampleMatmul make_attention(int64_t token_count, int64_t kv_head_count, int64_t head_dim) {
  const int64_t page_count = divide_rounding_up(token_count, kPageSize);
  const Layout queries = Layout::make_contiguous({f32, {token_count, 4 * kv_head_count, head_dim}});
  const Layout cache =
      Layout::make_contiguous({f16, {page_count, kv_head_count, kPageSize, head_dim}});
  return {std::string(get_name(f16)),
          fmt::format("attention {}", fmt::join(queries.shape, "x")),
          {.op = Op::attention,
           .attributes = {.scale = 0.125F},
           .inputs = {queries, cache, cache, Layout::make_contiguous({i32, {1, page_count}}),
                      Layout::make_contiguous({i32, {token_count, 3}})},
           .output = queries}};
}

template <class T>
std::vector<std::byte> copy_bytes(const std::vector<T>& values) {
  const std::span bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

// The operands of a sample, in GPU memory.
class SampleOperands {
 public:
  SampleOperands(GpuDevice& device, const KernelRequest& request)
      : device_(device), output_(device, request.output.get_size_bytes()) {
    for (size_t index = 0; index < request.inputs.size(); ++index) {
      const DeviceMemory& memory = inputs_.emplace_back(device, get_input_bytes(request, index));
      pointers_.push_back(memory.get());
      const std::vector<std::byte> pattern = make_input_pattern(request, index);
      const std::unique_ptr<Stream> stream = device.open_stream();
      for (size_t offset = 0; offset < memory.size(); offset += pattern.size()) {
        stream->upload(memory.get() + offset, pattern.data(),
                       std::min(pattern.size(), memory.size() - offset));
      }
      stream->synchronize();
    }
  }

  double measure_seconds_per_launch(const GpuKernel& kernel) const {
    constexpr double kMinSeconds = 0.02;
    const DeviceMemory workspace(device_, kernel.get_info().workspace_bytes);
    const std::unique_ptr<Stream> stream = device_.open_stream();
    const auto time_launches = [&](int launch_count) {
      const Stopwatch stopwatch;
      for (int i = 0; i < launch_count; ++i)
        stream->launch(kernel, {pointers_, output_.get(), workspace.get()});
      stream->synchronize();
      return stopwatch.get_elapsed().count();
    };
    time_launches(1);
    int launch_count = 1;
    double seconds = time_launches(launch_count);
    while (seconds < kMinSeconds) seconds = time_launches(launch_count *= 4);
    // The second run of a batch of launches captures its graph, and the third only replays it.
    for (int run = 0; run < 2 && launch_count > 1; ++run)
      seconds = std::min(seconds, time_launches(launch_count));
    return seconds / launch_count;
  }

 private:
  GpuDevice& device_;
  DeviceMemory output_;
  std::vector<DeviceMemory> inputs_;
  std::vector<DevicePointer> pointers_;
};

double count_operations(const KernelRequest& request) {
  // A causal query has two products with half of the tokens, on average.
  const int64_t depth =
      request.op == Op::attention ? request.output.shape[0] : request.inputs[0].shape.back();
  return 2 * static_cast<double>(request.output.get_element_count()) * static_cast<double>(depth);
}

std::vector<LaunchPlan> find_benchmark_plans(const GpuDevice& device,
                                             const KernelRequest& request) {
  Features features = device.get_features();
  const DeviceInfo device_info{features, device.get_driver()};
  std::vector<LaunchPlan> plans = find_applicable_kernels(request, device_info);
  features.thresholds = Thresholds::make_permissive();
  for (LaunchPlan& plan : find_applicable_kernels(request, device_info)) {
    if (std::ranges::count(plans, plan.name, &LaunchPlan::name) == 0)
      plans.push_back(std::move(plan));
  }
  if (request.op == Op::dot && plans.front().uses_tensor_cores && !features.has(Feature::wgmma) &&
      !features.has(Feature::tcgen05)) {
    KernelSelection selection = selectors::select_cublaslt_tensor_core_dot(request, device_info);
    if (auto* cublaslt_plan = std::get_if<LaunchPlan>(&selection))
      plans.emplace_back(*cublaslt_plan).name = "(cublaslt)";
  }
  return plans;
}

}  // namespace

std::vector<SampleMatmul> make_small_sample_dots() {
  std::vector<SampleMatmul> samples;
  append_dots({32, 32, 32}, samples);
  return samples;
}

std::vector<SampleMatmul> make_sample_matmuls(int64_t size) {
  std::vector<SampleMatmul> samples;
  append_dots({size, size, size}, samples);
  samples.insert(samples.end(), {make_linear(q4_k, size, size), make_linear(q4_k, 32, size),
                                 make_linear(f16, 1, size), make_linear(q4_k, 1, size)});
  return samples;
}

std::vector<SampleMatmul> make_batch_samples(int64_t size) {
  std::vector<SampleMatmul> samples;
  append_dots({std::min<int64_t>(size * size / 8192, 512), 33, 47, 65}, samples);
  samples.insert(samples.end(), {make_linear(f16, 64, size), make_linear(bf16, 64, size),
                                 make_attention(std::min<int64_t>(size * size / 1024, 2048),
                                                std::min<int64_t>(size / 256, 8), 128)});
  return samples;
}

std::vector<SampleMatmul> make_threshold_samples(int64_t size) {
  std::vector<SampleMatmul> samples;
  for (const ElementType type : {q4_k, bf16}) {
    for (int64_t token_count = 16; token_count <= 1024; token_count *= 2)
      samples.push_back(make_linear(type, token_count, size));
  }
  for (const int64_t extent : {16, 64, 127, 256})
    append_dots({256, extent, extent, extent}, samples);
  samples.push_back(make_attention(32, 8, 128));
  return samples;
}

std::vector<std::byte> make_input_pattern(const KernelRequest& request, size_t index) {
  const Layout& input = request.inputs[index];
  if (input.element == i32) {
    std::vector<int32_t> values(input.get_element_count());
    for (int32_t entry = 0; index == 3 && entry < std::ssize(values); ++entry)
      values[entry] = static_cast<int32_t>(entry % request.inputs[1].shape[0]);
    for (int32_t token = 0; index == 4 && token < input.shape[0]; ++token)
      values[int64_t{3} * token + 2] = token + 1;
    return copy_bytes(values);
  }
  // Constant data draws less power, so a GPU would run faster on it.
  std::vector<uint16_t> halves(std::min<size_t>(get_input_bytes(request, index), kMiB) / 2);
  Random random(index);
  for (uint16_t& half : halves) half = static_cast<uint16_t>((random.next() & 0x83ffU) | 0x3800U);
  return copy_bytes(halves);
}

size_t get_input_bytes(const KernelRequest& request, size_t index) {
  const Layout& input = request.inputs[index];
  return request.op == Op::linear && index == 1 ? get_packed_bytes(input) : input.get_size_bytes();
}

std::string explain_selection(const GpuDevice& device, const KernelRequest& request) {
  const std::vector<RejectedKernel> rejected_kernels = device.get_rejected_kernels(request);
  const Features all_features{.bits = UINT32_MAX};
  const std::vector<LaunchPlan> applicable_plans =
      find_applicable_kernels(request, {all_features, device.get_driver()});
  for (const RejectedKernel& rejected : std::views::reverse(rejected_kernels)) {
    if (std::ranges::find(applicable_plans, rejected.kernel, &LaunchPlan::name) !=
        applicable_plans.end()) {
      return fmt::format("{} {}", rejected.kernel, rejected.reason);
    }
  }
  return "the preferred kernel for this matmul";
}

std::vector<KernelTiming> benchmark_kernels(GpuDevice& device, const KernelRequest& request) {
  const SampleOperands operands(device, request);
  std::vector<KernelTiming> timings;
  for (LaunchPlan& plan : find_benchmark_plans(device, request)) {
    const GpuKernel kernel(std::move(plan));
    const double seconds = operands.measure_seconds_per_launch(kernel);
    timings.push_back({kernel.get_info().name, seconds, count_operations(request) / seconds});
  }
  return timings;
}

}  // namespace temper::gpu

// Fuzzes what `temper devices` does with a GPU, for any capability, compiled architecture and
// reported properties. The input is a case file without nodes.

#include <algorithm>

#include "fuzz/case/case_file.h"
#include "fuzz/generate/rigs.h"
#include "fuzz/libfuzzer/expected_errors.h"
#include "runtime/gpu/kernel_report.h"
#include "runtime/gpu/sim/conformance.h"
#include "runtime/rig/rig.h"

namespace temper::fuzz {
namespace {

std::string make_device_seed(Random& random) {
  Case test_case{.rig = draw_simulated_rig(random, Features())};
  test_case.rig.gpu_groups = {{.device = test_case.rig.gpu_groups.front().device}};
  draw_gpu_quirks(random, Features(), test_case);
  test_case.graphs.front().seed = random.next_below(1000);
  return format_case(test_case);
}

void check_kernel_selection(gpu::GpuDevice& gpu, Random& random, InputResult& input_result) {
  const std::vector<std::string_view> kernel_list = gpu::get_kernel_names();
  for (const gpu::SampleMatmul& sample :
       gpu::make_sample_matmuls(256 * random.next_in_range(1, 256))) {
    const std::string kernel(gpu.prepare(sample.request)->get_info().name);
    check_invariant(std::ranges::count(kernel_list, kernel) == 1,
                    "every matmul selects a listed kernel");
    const std::string reason = gpu::explain_selection(gpu, sample.request);
    check_invariant(!reason.starts_with(kernel + ' '), "the selected kernel was not rejected");
    input_result.features.push_back(Random(0, kernel + reason).next());
  }
  // Each of these two checks costs as much as a hundred kernel selections.
  if (random.next_bool(0.1)) {
    for (const auto& probe :
         gpu::sim::compare_with_simulation(gpu.get_driver(), gpu.get_driver().get_properties())) {
      check_invariant(probe.mismatch_count == 0, "a simulated GPU agrees with an identical one");
    }
  } else if (random.next_bool(0.1)) {
    const KernelRequest call = random.choose(gpu::make_small_sample_dots()).request;
    check_invariant(
        gpu::benchmark_kernels(gpu, call).front().kernel == gpu.prepare(call)->get_info().name,
        "the first applicable kernel is selected");
  }
}

InputResult run_device_input(std::string_view text) {
  InputResult input_result;
  run_allowing_rejection([&] {
    const Case test_case = parse_case(text);
    if (test_case.rig.kind != RigKind::simulated) return;
    const Rig rig = open_rig(test_case.rig, {.thread_count = 1,
                                             .faults = {.properties = test_case.faults.properties},
                                             .stream_order_seed = test_case.stream_order_seed,
                                             .compiled_capability = test_case.compiled_capability});
    Random random(test_case.graphs.front().seed);
    check_kernel_selection(dynamic_cast<gpu::GpuDevice&>(*rig.get_gpus().front()), random,
                           input_result);
    input_result.is_accepted = true;
  });
  return input_result;
}

}  // namespace

const InputKind kDeviceInput{"card", make_device_seed, run_device_input};

}  // namespace temper::fuzz

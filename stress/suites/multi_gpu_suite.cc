// The `cards` suite: 1 to 128 simulated GPUs, with a split at every node, and with GPUs that are
// too small for the graph.
#include "runtime/base/random.h"
#include "stress/suites/graph_families.h"
#include "stress/suites/suites.h"
#include "stress/suites/workload.h"

namespace temper::stress {
namespace {

constexpr uint32_t kMaxGpuCount = 128;

void check_splits(SuiteContext& context, uint32_t gpu_count, Family family, bool is_staged) {
  const Graph graph = make_graph(family, {.node_count = 3 * gpu_count + 40,
                                          .row_count = 2,
                                          .width = 4,
                                          .seed = context.get_seed(),
                                          .gpu_count = gpu_count});
  fuzz::Case test_case =
      make_case(graph, fmt::format("sim:{}x6.1", gpu_count),
                fmt::format("{} split at every node over {} GPUs", get_name(family), gpu_count),
                context.get_seed() + gpu_count);
  test_case.faults.corrupt_peer_copies = is_staged;
  const fuzz::Result result = context.check_case(test_case);
  if (result.is_finding()) return;
  context.expect(result.gpu_node_count > 0, "gpu_used", test_case.about + " runs on the GPUs");
}

// Each GPU fits only a few tensors, so the first level of the sum fills all GPUs and spills to the
// host.
void check_spilling(SuiteContext& context, uint32_t gpu_count) {
  constexpr std::string_view kCapabilities[] = {"5.2", "6.1", "7.5", "8.6", "9.0", "12.0", "13.0"};
  Random random(context.get_seed(), gpu_count);
  std::string rig = "sim:";
  for (uint32_t gpu_index = 0; gpu_index < gpu_count; ++gpu_index) {
    rig += fmt::format("{}{}@{}KiB", gpu_index == 0 ? "" : ",", random.choose(kCapabilities),
                       random.next_in_range(3, 6));
  }
  const uint64_t term_count = 16 * uint64_t{gpu_count};
  const Graph graph =
      make_graph(Family::wide, {.node_count = 2 * term_count, .row_count = 4, .width = 64});
  const std::string about = fmt::format("a wide sum over {} small and unequal GPUs", gpu_count);
  const fuzz::Result result = context.check_case(make_case(graph, rig, about, context.get_seed()));
  if (result.is_finding()) return;
  const uint64_t gpu_node_count = result.gpu_node_count;
  context.expect(gpu_node_count >= gpu_count && gpu_node_count < term_count, "spills_to_host",
                 about + " uses both the GPUs and the host");
}

}  // namespace

void run_multi_gpu_suite(SuiteContext& context) {
  for (uint32_t gpu_count = 1; gpu_count <= kMaxGpuCount; ++gpu_count) {
    if (context.is_quick() && gpu_count > 3 && gpu_count != 17 && gpu_count != kMaxGpuCount)
      continue;
    for (const Family family : kFamilies) {
      check_splits(context, gpu_count, family, false);
      check_splits(context, gpu_count, family, true);
    }
    check_spilling(context, gpu_count);
  }
  const Graph chain =
      make_graph(Family::chain, {.node_count = context.select_size(20'000, 10'000'000),
                                 .row_count = 1,
                                 .gpu_count = kMaxGpuCount});
  check_self_consistency(context, chain, fmt::format("sim:{}x6.1", kMaxGpuCount),
                         "a chain split at every node over 128 GPUs");
}

}  // namespace temper::stress

// The `soak` suite: a million distinct graphs on one scheduler. Resident memory must not grow.
#include <unistd.h>

#include "runtime/base/random.h"
#include "runtime/base/resident_memory.h"
#include "runtime/base/units.h"
#include "runtime/rig/rig.h"
#include "stress/suites/suites.h"
#include "stress/suites/workload.h"

namespace temper::stress {
namespace {

// Heap fragmentation varies by this much. A leak of 16 bytes per graph is three times as much in
// the full suite.
constexpr uint64_t kMaxGrowthBytes = 4 * kMiB;

// Returns a graph with one tensor whose shape is unique to `graph_index`. That tensor is empty, so
// the run stays short.
Graph make_unique_graph(uint64_t graph_index, Random& random) {
  const auto pick_device = [&] {
    return NodeOptions{Pin{static_cast<int32_t>(random.next_in_range(-2, 1))}};
  };
  Graph graph;
  const NodeId unique =
      graph.add_leaf(Op::input, {ElementType::f32, {0, static_cast<int64_t>(graph_index)}});
  graph.add(Op::silu, {unique}, {}, pick_device());
  const Extents shape{random.next_in_range(1, 4), random.next_in_range(1, 4),
                      random.next_in_range(1, 24)};
  const NodeId input = graph.add_leaf(Op::input, {ElementType::f32, shape});
  NodeId value = input;
  for (int64_t count = random.next_in_range(1, 8); count > 0; --count) {
    value = graph.add(random.next_bool(0.5) ? Op::add : Op::mul, {value, input}, {}, pick_device());
  }
  return graph;
}

}  // namespace

void run_soak_suite(SuiteContext& context) {
  const Rig rig = open_rig(parse_rig("sim:6.1,12.0"), {.stream_order_seed = context.get_seed()});
  SchedulerOptions options;
  if (context.is_quick()) options.plan_cache_bytes = kMiB;
  Scheduler scheduler(rig.devices(), options);
  Random random(context.get_seed());
  const uint64_t graph_count = context.select_size(20'000, 1'000'000);
  uint64_t warm_bytes = 0;
  for (uint64_t graph_index = 0; graph_index < graph_count; ++graph_index) {
    // By this point the plan cache has been filled many times.
    if (graph_index == graph_count / 5) warm_bytes = get_resident_set_bytes(getpid());
    const auto plan = scheduler.plan(make_unique_graph(graph_index, random));
    Workload(*plan, rig.devices()).run(scheduler, {});
  }
  const uint64_t final_bytes = get_resident_set_bytes(getpid());
  const std::string measurements = fmt::format(
      "resident memory was {} after {} graphs, and {} after {}", format_bytes(warm_bytes),
      graph_count / 5, format_bytes(final_bytes), graph_count);
  context.expect(warm_bytes > 0 && final_bytes <= warm_bytes + kMaxGrowthBytes, "memory_growth",
                 "memory does not grow: " + measurements);
  context.record_note(measurements);
}

}  // namespace temper::stress

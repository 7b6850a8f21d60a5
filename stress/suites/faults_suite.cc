// The `faults` suite: injects a fault at each fault point of a multi-GPU graph in turn. Each case
// must give the expected error or the correct result, leak nothing, and run a subsequent graph.
#include "stress/suites/graph_families.h"
#include "stress/suites/suites.h"
#include "stress/suites/workload.h"

namespace temper::stress {
namespace {

struct FaultKind {
  std::string_view name;
  std::optional<uint64_t> fuzz::Faults::* point;
};

constexpr FaultKind kFaultKinds[] = {
    {"host allocation", &fuzz::Faults::fail_host_allocation},
    {"device allocation", &fuzz::Faults::fail_allocation},
    {"launch", &fuzz::Faults::fail_launch},
    {"copy", &fuzz::Faults::fail_copy},
    {"GPU loss", &fuzz::Faults::lose_device},
};

void sweep_fault_points(SuiteContext& context, const fuzz::Case& fault_free_case,
                        const FaultKind& kind) {
  fuzz::Case test_case = fault_free_case;
  uint64_t point_count = 0;
  uint64_t error_count = 0;
  for (;; ++point_count) {
    test_case.about =
        fmt::format("{}, with {} {} failed", fault_free_case.about, kind.name, point_count);
    test_case.faults.*kind.point = point_count;
    const fuzz::Result result = context.check_case(test_case);
    if (result.fired_fault_count == 0) break;
    error_count += result.outcome && result.outcome->is_ok() ? 0 : 1;
  }
  context.expect(
      error_count > 0, "fault_reported",
      fmt::format("with {}, some injected {} gives an error", fault_free_case.about, kind.name));
  context.record_note(fmt::format(
      "{}: {} points of {}; {} gave an error, and {} the correct result", fault_free_case.about,
      point_count, kind.name, error_count, point_count - error_count));
}

}  // namespace

void run_faults_suite(SuiteContext& context) {
  const Graph graph = make_graph(context.is_quick() ? Family::random : Family::transformer,
                                 {.node_count = context.select_size(12, 100),
                                  .row_count = 2,
                                  .width = 4,
                                  .seed = context.get_seed(),
                                  .gpu_count = 3,
                                  .nodes_per_split = 3});
  for (const bool is_staged : {false, true}) {
    fuzz::Case fault_free_case = make_case(
        graph, "sim:6.1,8.0,13.0", is_staged ? "staged copies" : "peer copies", context.get_seed());
    fault_free_case.graphs[0].nodes.push_back(
        fuzz::make_op_node("on_host", Op::softmax, {fault_free_case.graphs[0].nodes.back().id}));
    fault_free_case.graphs[0].nodes.back().device = Pin::host;
    fault_free_case.faults.corrupt_peer_copies = is_staged;
    for (const FaultKind& kind : kFaultKinds) sweep_fault_points(context, fault_free_case, kind);
  }
}

}  // namespace temper::stress

// Propagated bounds against real kernels: any part of a correct trace is a correct trace.
#include <gtest/gtest.h>

#include <deque>

#include "fuzz/case/fill.h"
#include "fuzz/check/traced_run.h"
#include "fuzz/generate/generate.h"
#include "fuzz/trace/runtime_trace.h"
#include "runtime/base/random.h"
#include "runtime/rig/rig.h"
#include "runtime/schedule/scheduler.h"

namespace temper::fuzz {
namespace {

// Runs `graph` on `rig`, and checks each node with probability `exposed_share`.
reference::ComparisonStats check_random_subset(const CaseGraph& graph, const Rig& rig,
                                               double exposed_share) {
  Scheduler scheduler(rig.devices());
  const NamedGraph named =
      resolve_names(std::vector<NamedNode>(graph.nodes.begin(), graph.nodes.end()));
  std::vector<reference::Tensor> leaves(graph.nodes.size());
  std::deque<PersistentTensor> persistent_tensors;
  Bindings bindings;
  for (size_t node = 0; node < leaves.size(); ++node) {
    if (!graph.nodes[node].inputs.empty()) continue;
    const reference::Tensor& leaf = leaves[node] = fill_leaf(graph.nodes[node], graph.seed);
    Device& device = scheduler.get_owning_device(graph.nodes[node].device);
    if (graph.nodes[node].op == "input") {
      bindings.inputs.push_back({named.ids[node], leaf.bytes});
      continue;
    }
    if (graph.nodes[node].op == "state") {
      persistent_tensors.emplace_back(PersistentTensor::create_state(device, leaf.type))
          .write(leaf.bytes);
    } else {
      persistent_tensors.push_back(PersistentTensor::create_weights(device, leaf.type, leaf.bytes));
    }
    bindings.persistent_tensors.push_back({named.ids[node], &persistent_tensors.back()});
  }

  const CaseTraceGraph trace_graph(graph, leaves, Precision::ieee);
  NodeChecker checker(trace_graph, {.contract = {.tensor_cores = true},
                                    .allows_unexposed_nodes = true,
                                    .may_use_gpu = !rig.get_gpus().empty()});
  Random random(graph.seed);
  reference::ComparisonStats stats;
  const auto check_node = [&](const TracedNode& traced) {
    const auto last = std::ranges::lower_bound(named.ids, traced.node);
    const auto node = static_cast<size_t>(last - named.ids.begin());
    const bool is_view = get_definition(trace_graph.nodes[node].op).kind == OpKind::view;
    if (*last != traced.node || is_view || !random.next_bool(exposed_share)) return;
    const TraceEntry entry =
        make_trace_entry(trace_graph, node, graph.nodes[node].repeat - 1, traced);
    const NodeVerdict verdict = checker.check_entry(entry);
    EXPECT_FALSE(verdict.violation) << graph.nodes[node].id << " (" << graph.nodes[node].op
                                    << "): " << verdict.violation->message;
    stats += verdict.stats;
    checker.store_entry(entry);
  };
  scheduler.run(*scheduler.plan(named.graph), bindings, {.trace = check_node});
  return stats;
}

class FusedTrace : public testing::TestWithParam<std::tuple<const char*, const char*, uint64_t>> {};

TEST_P(FusedTrace, RandomSubsetsOfCorrectValuesPass) {
  const auto [profile, rig_text, case_count] = GetParam();
  const GeneratorOptions options{.profile = find_profile(profile), .rig = parse_rig(rig_text)};
  const Rig rig = open_rig(*options.rig, {.thread_count = 1});
  // --gtest_repeat with --gtest_shuffle draws other cases.
  const auto first_seed = static_cast<uint64_t>(testing::UnitTest::GetInstance()->random_seed());
  reference::ComparisonStats stats;
  for (uint64_t index = 0; index < case_count; ++index) {
    const uint64_t seed = (GTEST_FLAG_GET(shuffle) ? first_seed << 32 : 0) + index;
    SCOPED_TRACE(seed);
    const CaseGraph graph = generate_case(seed, options).graphs.front();
    if (graph.expect != std::vector{Outcome{}} || graph.get_node_count() > 300) continue;
    stats += check_random_subset(graph, rig, 0.3);
  }
  EXPECT_LT(stats.vacuous_count, stats.element_count / 4);
}

INSTANTIATE_TEST_SUITE_P(Profiles, FusedTrace,
                         testing::Values(std::tuple("mixed", "cpu", 1500),
                                         std::tuple("layers", "cpu", 700),
                                         std::tuple("dots", "sim:8.0", 200)));

}  // namespace
}  // namespace temper::fuzz

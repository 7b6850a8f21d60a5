#include "runtime/schedule/scheduler.h"

#include <cstdlib>
#include <future>
#include <thread>

#include "runtime/base/error_testing.h"
#include "runtime/base/units.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

using testing::Each;
using testing::ElementsAre;

NodeId add_input(Graph& graph, int64_t element_count, Pin pin = Pin::none) {
  return graph.add_leaf(Op::input, {ElementType::f32, {element_count}}, pin);
}

NodeId add_sum(Graph& graph, NodeId left, NodeId right, Pin pin = Pin::none) {
  return graph.add(Op::add, {left, right}, {}, {.device = pin});
}

// Returns a graph that adds node 0 to a running sum once for each of `pins`.
Graph make_chain(int64_t element_count, const std::vector<Pin>& pins) {
  Graph graph;
  NodeId sum = add_input(graph, element_count);
  for (const Pin pin : pins) sum = add_sum(graph, sum, NodeId{0}, pin);
  return graph;
}

// Runs `plan` with all inputs set to 1, and returns its last output.
std::vector<float> run_plan(Scheduler& scheduler, const Plan& plan,
                            const RunOptions& options = {.poison = true}) {
  std::vector<std::vector<float>> inputs;
  Bindings bindings;
  for (const GraphBinding& binding : plan.inputs) {
    inputs.emplace_back(plan.types[binding.type_index].get_element_count(), 1.0F);
    bindings.inputs.push_back({binding.node, std::as_bytes(std::span(inputs.back()))});
  }
  std::vector<float> output(
      static_cast<size_t>(plan.types[plan.outputs.back().type_index].get_element_count()));
  bindings.outputs.push_back({plan.outputs.back().node, std::as_writable_bytes(std::span(output))});
  scheduler.run(plan, bindings, options);
  return output;
}

std::vector<DeviceIndex> get_launch_devices(const Plan& plan) {
  std::vector<DeviceIndex> devices;
  for (const Step& step : plan.steps) {
    if (step.kind == StepKind::launch) devices.push_back(get_stream_device(step.stream));
  }
  return devices;
}

std::vector<StreamIndex> get_copy_streams(const Plan& plan) {
  std::vector<StreamIndex> streams;
  for (const Step& step : plan.steps) {
    if (step.kind == StepKind::copy) streams.push_back(step.stream);
  }
  return streams;
}

struct Fixture {
  explicit Fixture(std::string_view device_set_text, const SchedulerOptions& options = {},
                   const gpu::Faults& faults = {})
      : rig(open_rig(parse_rig(device_set_text),
                     {.thread_count = 1, .faults = faults, .stream_order_seed = 1})),
        scheduler(rig.devices(), options) {}

  std::vector<float> compute(const Graph& graph) {
    return run_plan(scheduler, *scheduler.plan(graph));
  }

  Rig rig;
  Scheduler scheduler;
};

constexpr Pin kFirstGpu = pin_to_gpu(0);
constexpr Pin kSecondGpu = pin_to_gpu(1);

TEST(Scheduler, RecoversFromEachKindOfInvalidGraph) {
  Fixture fixture("sim:8.0");
  const auto expect_rejection = [&](const Graph& graph, const std::string& message) {
    EXPECT_THAT([&] { fixture.scheduler.plan(graph); },
                FailsWith(ErrorCode::invalid_graph, message));
    EXPECT_THAT(fixture.compute(make_chain(3, {kFirstGpu, Pin::host})), ElementsAre(3, 3, 3));
  };
  Graph cycle;
  add_sum(cycle, add_input(cycle, 3), NodeId{1});
  expect_rejection(cycle, "node #1 (add): is part of a cycle");
  Graph dangling;
  add_sum(dangling, add_input(dangling, 3), NodeId{9});
  expect_rejection(dangling, "node #1 (add): dangling input: #9");
  Graph mismatched = make_chain(3, {});
  add_sum(mismatched, NodeId{0}, add_input(mismatched, 4));
  expect_rejection(mismatched,
                   "node #2 (add): needs shapes that broadcast, but got f32[3] and f32[4]");
  expect_rejection(make_chain(INT64_MAX, {}),
                   "node #0 (input): the size of f32[9223372036854775807] overflows");
}

TEST(Scheduler, ReserveNodesIsNotALimit) {
  for (const uint64_t reserve : {uint64_t{1}, uint64_t{1000}, uint64_t{1001}, UINT64_MAX}) {
    Fixture fixture("cpu", {.reserve_nodes = reserve});
    EXPECT_THAT(fixture.compute(make_chain(2, std::vector(1000, Pin::none))),
                ElementsAre(1001, 1001));
  }
}

TEST(Scheduler, AChainRunsInPlace) {
  Fixture fixture("cpu");
  const auto plan = fixture.scheduler.plan(make_chain(1024, std::vector(50, Pin::none)));
  EXPECT_EQ(plan->footprints[kHost].arena_bytes, 2 * 4096U);
}

TEST(Scheduler, AnInputThatIsAlsoReadThroughAViewIsNotOverwritten) {
  Graph graph;
  const NodeId square = graph.add_leaf(Op::input, {ElementType::f32, {16, 16}});
  add_sum(graph, square, graph.add(Op::permute, {square}, {.axes = {1, 0}}));
  EXPECT_EQ(Fixture("cpu").scheduler.plan(graph)->footprints[kHost].arena_bytes, 2 * 1024U);
}

// Four values of 1 MiB are live together, and are then summed.
Graph make_high_pressure_graph(Pin last_pin) {
  Graph graph;
  std::vector<NodeId> values{add_input(graph, kMiB / 4)};
  while (values.size() < 4) values.push_back(add_sum(graph, values.back(), values.back()));
  NodeId sum = values.back();
  for (size_t index = 3; index-- > 0;) {
    sum = add_sum(graph, sum, values[index], index == 0 ? last_pin : Pin::none);
  }
  return graph;
}

TEST(Scheduler, UnpinnedNodesFillGpusInOrderThenSpillToHost) {
  const auto place = [](std::string_view rig) {
    Fixture fixture(rig);
    const auto plan = fixture.scheduler.plan(make_high_pressure_graph(Pin::none));
    EXPECT_THAT(run_plan(fixture.scheduler, *plan), Each(15));
    return get_launch_devices(*plan);
  };
  EXPECT_THAT(place("sim:8.0@4MiB"), Each(1));
  EXPECT_THAT(place("sim:8.0@3MiB,6.1@8MiB"), ElementsAre(1, 1, 2, 2, 2, 2));
  EXPECT_THAT(place("sim:8.0@1KiB"), Each(kHost));
}

TEST(Scheduler, UnpinnedNodesYieldMemoryToPinnedNodes) {
  Fixture fixture("sim:8.0@2MiB");
  const auto plan = fixture.scheduler.plan(make_high_pressure_graph(kFirstGpu));
  EXPECT_EQ(get_launch_devices(*plan).back(), 1U);
  EXPECT_THAT(run_plan(fixture.scheduler, *plan), Each(15));
}

TEST(Scheduler, APinnedNodeThatDoesNotFitIsOutOfMemory) {
  Fixture fixture("sim:8.0@1MiB");
  EXPECT_THAT([&] { fixture.scheduler.plan(make_chain(kMiB, {kFirstGpu})); },
              FailsWith(ErrorCode::out_of_memory,
                        "needs 4.00 MiB (4194304 bytes) for this graph and has 1.00 MiB"));
  EXPECT_THAT(fixture.compute(make_chain(kMiB / 4, {kFirstGpu})), Each(2));
}

TEST(Scheduler, ADryRunAllocatesNothingAndAgreesWithThePlan) {
  Fixture fixture("sim:8.0@3MiB");
  const Graph graph = make_high_pressure_graph(Pin::none);
  const auto footprints = fixture.scheduler.dry_run(graph, std::array{kGiB, 3 * kMiB});
  EXPECT_EQ(fixture.rig.get_driver_counts().allocation_count, 0U);
  EXPECT_EQ(footprints[1].arena_bytes, fixture.scheduler.plan(graph)->footprints[1].arena_bytes);
  EXPECT_THAT([&] { fixture.scheduler.dry_run(graph, std::array{kKiB, kKiB}); },
              FailsWith(ErrorCode::out_of_memory, "cpu needs"));
}

TEST(Scheduler, ACopyOverlapsTheKernelsBeforeItsReader) {
  Graph graph = make_chain(64, {kFirstGpu, kFirstGpu, kFirstGpu});
  add_sum(graph, NodeId{1}, NodeId{0}, kSecondGpu);
  Fixture fixture("sim:2x8.0");
  const auto plan = fixture.scheduler.plan(graph);
  EXPECT_THAT(get_copy_streams(*plan), ElementsAre(get_copy_stream(2)));
  const auto copy =
      std::ranges::find_if(plan->steps, [](Step step) { return step.kind == StepKind::copy; });
  EXPECT_EQ(std::next(copy)->node, NodeId{2});
  EXPECT_THAT(run_plan(fixture.scheduler, *plan), Each(3));
}

TEST(Scheduler, AnUntrustedPeerLinkIsStagedThroughTheHost) {
  Fixture fixture("sim:2x8.0", {}, {.corrupt_peer_copies = true});
  const auto plan = fixture.scheduler.plan(make_chain(64, {kFirstGpu, kSecondGpu}));
  EXPECT_THAT(get_copy_streams(*plan), ElementsAre(get_compute_stream(1), get_compute_stream(2)));
  EXPECT_THAT(run_plan(fixture.scheduler, *plan), Each(3));
}

TEST(Scheduler, RunsAfterReserveAllocateNoGpuMemory) {
  Fixture fixture("sim:8.0");
  fixture.scheduler.reserve(*fixture.scheduler.plan(make_chain(4096, {kFirstGpu})));
  const Device& gpu_device = *fixture.rig.get_gpus()[0];
  EXPECT_EQ(gpu_device.get_available_memory(), 8 * kGiB - 16 * kKiB);
  EXPECT_THAT(fixture.compute(make_chain(100, {kFirstGpu})), Each(2));
  EXPECT_EQ(gpu_device.get_available_memory(), 8 * kGiB - 16 * kKiB);
  fixture.scheduler.release_idle_memory();
  EXPECT_EQ(fixture.rig.get_driver_counts().live_bytes, 0U);
}

TEST(Scheduler, PlanCacheIsBoundedAndKeyedByPrecision) {
  Graph graph;
  const NodeId cube = graph.add_leaf(Op::input, {ElementType::f32, {2, 32, 32}});
  graph.add(Op::dot, {cube, cube});
  Fixture fixture("sim:8.0", {.plan_cache_bytes = 32 * kKiB});
  const auto plan = fixture.scheduler.plan(graph);
  EXPECT_EQ(plan->launches[0].kernel->get_info().precision, Precision::ieee);
  setenv("TEMPER_F32_DEFAULT", "tf32", 1);
  EXPECT_EQ(fixture.scheduler.plan(graph)->launches[0].kernel->get_info().precision,
            Precision::tf32);
  setenv("TEMPER_F32_DEFAULT", "fast", 1);
  EXPECT_THAT([&] { fixture.scheduler.plan(graph); },
              FailsWith(ErrorCode::invalid_argument, "'fast'"));
  unsetenv("TEMPER_F32_DEFAULT");
  EXPECT_EQ(fixture.scheduler.plan(graph), plan);
  for (int64_t element_count = 1; element_count < 100; ++element_count)
    fixture.scheduler.plan(make_chain(element_count, {kFirstGpu}));
  EXPECT_EQ(plan.use_count(), 1);
}

TEST(Scheduler, RejectsInvalidBindings) {
  Fixture fixture("cpu");
  const auto plan = fixture.scheduler.plan(make_chain(1, {Pin::none}));
  const std::array<std::byte, 4> value{};
  const auto expect_rejection = [&](const Bindings& bindings, const std::string& message) {
    EXPECT_THAT([&] { fixture.scheduler.run(*plan, bindings); },
                FailsWith(ErrorCode::invalid_argument, message));
  };
  expect_rejection({}, "node #0 is not bound");
  expect_rejection({{{NodeId{0}, {}}}}, "is f32[1], of 4 bytes, but is bound to 0");
  expect_rejection({{{NodeId{0}, value}, {NodeId{0}, value}}}, "bound twice");
  expect_rejection({{{NodeId{1}, value}}}, "node #1 is bound as an input, but is not one");
}

TEST(Scheduler, RunsWeightsWhetherOrNotTheDeviceDefersPacking) {
  Fixture fixture("sim:8.0");
  const TensorType type{ElementType::f32, {1, 1}};
  const std::array value{3.0F};
  const auto bytes = std::as_bytes(std::span(value));
  for (const Pin pin : {Pin::host, kFirstGpu}) {
    Graph graph;
    const NodeId input = graph.add_leaf(Op::input, type);
    const NodeId matrix = graph.add_leaf(Op::weights, type, pin);
    const NodeId output = graph.add(Op::linear, {input, matrix});
    const PersistentTensor weights = PersistentTensor::create_unpacked_weights(
        fixture.scheduler.get_owning_device(pin), type, bytes);
    EXPECT_EQ(weights.is_packed(), pin != Pin::host);
    std::array<float, 1> result{};
    fixture.scheduler.run(*fixture.scheduler.plan(graph),
                          {.inputs = {{input, bytes}},
                           .outputs = {{output, std::as_writable_bytes(std::span(result))}},
                           .persistent_tensors = {{matrix, &weights}}});
    EXPECT_EQ(result[0], 9);
  }
}

TEST(Scheduler, ACancelledRunStopsAtTheNextStep) {
  Fixture fixture("sim:2x8.0");
  const auto plan = fixture.scheduler.plan(make_chain(8, {kFirstGpu, kSecondGpu, kFirstGpu}));
  std::stop_source source;
  int traced = 0;
  const RunOptions options{.stop = source.get_token(), .trace = [&](const TracedNode&) {
                             ++traced;
                             source.request_stop();
                           }};
  EXPECT_THAT([&] { run_plan(fixture.scheduler, *plan, options); },
              FailsWith(ErrorCode::cancelled, "cancelled"));
  EXPECT_EQ(traced, 1);
  EXPECT_THAT(run_plan(fixture.scheduler, *plan), Each(4));
}

TEST(Scheduler, SerializesRunsThatDoNotFitTogether) {
  Fixture fixture("sim:8.0@12KiB");
  const Graph graph = make_chain(1024, std::vector(20, kFirstGpu));
  std::vector<std::future<void>> threads(4);
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      for (int round = 0; round < 20; ++round) EXPECT_THAT(fixture.compute(graph), Each(21));
    });
  }
  for (auto& thread : threads) thread.get();
}

}  // namespace
}  // namespace temper

// Tests of the GPU backend through the scheduler.
#include "runtime/rig/rig.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/schedule/scheduler.h"

namespace temper {
namespace {

using testing::Each;

Rig open_test_rig(std::string_view text, RigOptions options = {}) {
  options.thread_count = 1;
  return open_rig(parse_rig(text), options);
}

std::optional<ErrorCode> capture_error_code(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.code();
  }
  return std::nullopt;
}

// Runs `graph` with `count` copies of `value` as node 0. Returns the last node, which has the same
// size.
std::vector<float> run_graph(Scheduler& scheduler, const Graph& graph, size_t count, float value) {
  const std::vector<float> input(count, value);
  std::vector<float> output(count);
  const NodeId last{static_cast<uint32_t>(graph.size() - 1)};
  scheduler.run(*scheduler.plan(graph),
                {.inputs = {{NodeId{0}, std::as_bytes(std::span(input))}},
                 .outputs = {{last, std::as_writable_bytes(std::span(output))}}});
  return output;
}

// Returns a graph that computes 37 times its input, with twelve additions on each of three GPUs.
Graph make_add_chain(int64_t width = 32) {
  Graph graph;
  const NodeId x = graph.add_leaf(Op::input, {ElementType::f32, {width}});
  NodeId sum = x;
  for (int i = 0; i < 36; ++i)
    sum = graph.add(Op::add, {sum, x}, {}, {.device = pin_to_gpu(i / 12)});
  return graph;
}

TEST(Rig, MemoryIsAccountedButNotBacked) {
  const Rig rig = open_test_rig("sim:128x6.1@11GiB");
  std::vector<DeviceMemory> allocations;
  for (Device* gpu : rig.get_gpus()) allocations.emplace_back(*gpu, 11 * kGiB);
  EXPECT_EQ(rig.get_driver_counts().live_bytes, 128 * (11 * kGiB));
  EXPECT_EQ(capture_error_code([&] { rig.get_gpus()[0]->allocate(1); }), ErrorCode::out_of_memory);
  allocations.clear();
  EXPECT_EQ(rig.get_gpus()[0]->get_available_memory(), 11 * kGiB);
  EXPECT_GT(open_test_rig("sim:6.1@1KiB", {.ignore_memory_limits = true})
                .get_gpus()[0]
                ->get_available_memory(),
            kGiB);
}

TEST(Rig, MissingGpuIsNotFoundAndAutoFallsBackToTheCpu) {
  EXPECT_EQ(capture_error_code([] { open_test_rig("cuda:4000"); }), ErrorCode::not_found);
  const Rig rig = open_test_rig("auto");
  EXPECT_TRUE(!rig.get_gpus().empty() || rig.get_notices().size() == 1);
  EXPECT_EQ(open_test_rig("sim:4x13.0").get_notices().size(), 1);
}

TEST(Rig, PeerLinksAreProbedAndCanBeTurnedOff) {
  const auto can_use_peer_copies = [](const RigOptions& options) {
    const Rig rig = open_test_rig("sim:3x8.0", options);
    Scheduler scheduler(rig.devices());
    EXPECT_THAT(run_graph(scheduler, make_add_chain(), 32, 1), Each(37));
    return rig.get_gpus()[1]->can_copy_from(*rig.get_gpus()[0]);
  };
  EXPECT_TRUE(can_use_peer_copies({}));
  EXPECT_FALSE(can_use_peer_copies({.faults = {.corrupt_peer_copies = true}}));
  setenv("TEMPER_PEER_COPIES", "off", 1);
  EXPECT_FALSE(can_use_peer_copies({}));
  unsetenv("TEMPER_PEER_COPIES");
}

TEST(Rig, RepeatedLaunchesAreReplayedOnNewData) {
  const Rig rig = open_test_rig("sim:3x8.0", {.stream_order_seed = 7});
  Scheduler scheduler(rig.devices());
  EXPECT_THAT(run_graph(scheduler, make_add_chain(), 32, 1), Each(37));
  EXPECT_EQ(rig.get_driver_counts().launch_count, 36);
  for (const float value : {2.0F, 3.0F})
    EXPECT_THAT(run_graph(scheduler, make_add_chain(), 32, value), Each(37 * value));
  EXPECT_EQ(rig.get_driver_counts().launch_count, 36 + 2 * 3);
  // More batches than a stream caches.
  for (int64_t round = 0; round < 80; ++round)
    EXPECT_THAT(run_graph(scheduler, make_add_chain(round / 2 + 1), round / 2 + 1, 1), Each(37));
}

TEST(Rig, CopiesOfEverySizeArriveInOrder) {
  const Rig rig = open_test_rig("sim:8.0", {.stream_order_seed = 3});
  Device& gpu = *rig.get_gpus()[0];
  for (const size_t bytes : {size_t{1}, kMiB - 1, kMiB + 1}) {
    std::vector<std::byte> host(bytes);
    const DeviceMemory memory(gpu, 8 * bytes);
    const std::unique_ptr<Stream> stream = gpu.open_stream();
    stream->fill(memory.get(), std::byte{9}, bytes);
    stream->download(host.data(), memory.get(), bytes);
    for (size_t part = 1; part < 8; ++part)
      stream->upload(memory.get() + part * bytes, host.data(), bytes);
    std::vector<std::byte> all(8 * bytes);
    stream->download(all.data(), memory.get(), all.size());
    stream->synchronize();
    EXPECT_TRUE(all == std::vector(8 * bytes, std::byte{9})) << bytes;
  }
}

// Checks the errors, recovery and leaks of a run with `faults`. Returns whether a fault fired.
bool run_with_faults(const gpu::Faults& faults) {
  const Rig rig = open_test_rig("sim:6.1,7.5,12.0", {.faults = faults, .stream_order_seed = 1});
  {
    Scheduler scheduler(rig.devices());
    const auto run_and_check = [&] {
      EXPECT_THAT(run_graph(scheduler, make_add_chain(), 32, 1), Each(37));
    };
    for (int round = 0; round < 3; ++round) {
      const std::optional<ErrorCode> code = capture_error_code(run_and_check);
      if (code) {
        EXPECT_EQ(code, faults.lose_device ? ErrorCode::device_lost : ErrorCode::out_of_memory);
        EXPECT_EQ(capture_error_code(run_and_check), faults.lose_device ? code : std::nullopt);
      }
    }
  }
  const gpu::DriverCounts counts = rig.get_driver_counts();
  EXPECT_EQ(counts.live_allocation_count + counts.live_bytes + counts.live_stream_count, 0);
  return counts.fired_fault_count > 0;
}

TEST(Rig, EveryFaultPointGivesItsErrorAndLeaksNothing) {
  using gpu::Faults;
  for (const auto kind :
       {&Faults::fail_allocation, &Faults::fail_launch, &Faults::fail_copy, &Faults::lose_device}) {
    Faults faults;
    for (faults.*kind = 0; run_with_faults(faults);) ++*(faults.*kind);
    EXPECT_GT(*(faults.*kind), 5);
  }
}

Graph make_batched_dot(std::optional<Precision> precision) {
  Graph graph;
  const NodeId x = graph.add_leaf(Op::input, {ElementType::f32, {2, 8, 8}});
  graph.add(Op::dot, {x, x}, {}, {.precision = precision});
  return graph;
}

TEST(Rig, PrecisionComesFromTheNodeThenTheFlagThenTheEnvironment) {
  const Rig rig = open_test_rig("sim:8.0");
  Scheduler default_scheduler(rig.devices());
  Scheduler tf32x3_scheduler(rig.devices(), {.f32_default = Precision::tf32x3});
  const auto get_used_precision = [](Scheduler& scheduler, std::optional<Precision> node) {
    const Precision precision =
        scheduler.plan(make_batched_dot(node))->launches.at(0).kernel->get_info().precision;
    // TF32 rounds 1 + 2^-12 to 1.
    EXPECT_EQ(run_graph(scheduler, make_batched_dot(node), 128, 1 + 0x1p-12F).back() == 8,
              precision == Precision::tf32);
    return precision;
  };
  // The second round finds the plans in the cache.
  for (int round = 0; round < 2; ++round) {
    unsetenv("TEMPER_F32_DEFAULT");
    EXPECT_EQ(get_used_precision(default_scheduler, {}), Precision::ieee);
    setenv("TEMPER_F32_DEFAULT", "tf32", 1);
    EXPECT_EQ(get_used_precision(default_scheduler, {}), Precision::tf32);
    EXPECT_EQ(get_used_precision(tf32x3_scheduler, {}), Precision::tf32x3);
    EXPECT_EQ(get_used_precision(default_scheduler, Precision::ieee), Precision::ieee);
    EXPECT_EQ(get_used_precision(tf32x3_scheduler, Precision::ieee), Precision::ieee);
  }
  unsetenv("TEMPER_F32_DEFAULT");
}

TEST(Rig, HostThreadsShareTheGpus) {
  const Rig rig = open_test_rig("sim:3x8.0", {.stream_order_seed = 5});
  Scheduler scheduler(rig.devices());
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < 10; ++round) {
        EXPECT_THAT(run_graph(scheduler, make_add_chain(), 32, 1), Each(37));
        EXPECT_THAT(run_graph(scheduler, make_batched_dot(Precision::tf32), 128, 2), Each(32));
      }
    });
  }
}

}  // namespace
}  // namespace temper

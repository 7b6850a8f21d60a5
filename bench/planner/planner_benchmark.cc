// Measures planning time, planning memory, and the ratio of arena size to peak live bytes. When
// built with ggml, it also times ggml's `reserve` on each graph.
#include <benchmark/benchmark.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "bench/planner/ggml_planner.h"
#include "runtime/base/error.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/schedule/scheduler.h"
#include "stress/suites/graph_families.h"

namespace temper::bench {
namespace {

using stress::Family;
using stress::FamilyOptions;

// Returns the result of `work`, run in a child process so that page faults and peak memory are its
// own. Returns nullopt if the child aborts.
template <class Work>
auto run_in_child_process(Work work) {
  using Result = std::optional<decltype(work())>;
  void* shared =
      mmap(nullptr, sizeof(Result), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const pid_t child = shared == MAP_FAILED ? -1 : (new (shared) Result, fork());
  if (child < 0) fail(ErrorCode::out_of_memory, "cannot start a child process");
  if (child == 0) {
    *static_cast<Result*>(shared) = work();
    _exit(0);
  }
  waitpid(child, nullptr, 0);
  const Result result = *static_cast<Result*>(shared);
  munmap(shared, sizeof(Result));
  return result;
}

double get_peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) * kKiB;
}

struct Measurement {
  Seconds time;
  double node_count;
  double host_bytes;  // The growth of peak resident memory, the graph included.
  double arena_bytes;
  double live_bytes;
};

Measurement plan_once(Family family, const FamilyOptions& options) {
  const auto host = open_cpu_device({.threads = 1});
  Scheduler scheduler(std::array{host.get()});
  scheduler.plan(make_graph(family, {.node_count = 100}));  // Brings the code into memory.
  const double resident = get_peak_resident_bytes();
  const Graph graph = make_graph(family, options);
  const Stopwatch stopwatch;
  const auto plan = scheduler.plan(graph);
  return {stopwatch.get_elapsed(), static_cast<double>(graph.size()),
          get_peak_resident_bytes() - resident,
          static_cast<double>(plan->footprints[kHost].arena_bytes),
          static_cast<double>(plan->footprints[kHost].peak_live_bytes)};
}

std::optional<GgmlReserve> reserve_once([[maybe_unused]] Family family,
                                        [[maybe_unused]] const FamilyOptions& options) {
#ifdef TEMPER_WITH_GGML
  // Beyond this, ggml asks for more address space than most machines grant.
  if (options.get_nodes <= 1'000'000) {
    return run_in_child_process([&] { return reserve_with_ggml(make_graph(family, options)); });
  }
#endif
  return std::nullopt;
}

void benchmark_planning(benchmark::State& state, Family family) {
  const FamilyOptions options{
      .node_count = static_cast<uint64_t>(state.range()), .row_count = 8, .width = 32};
  while (state.KeepRunning()) {
    const Measurement measurement =
        run_in_child_process([&] { return plan_once(family, options); }).value();
    const double per_node = measurement.time.count() / measurement.node_count;
    state.SetIterationTime(measurement.time.count());
    state.counters["ns/node"] = per_node * 1e9;
    state.counters["bytes/node"] = measurement.host_bytes / measurement.node_count;
    state.counters["arena/live"] = measurement.arena_bytes / measurement.live_bytes;
    if (const auto peer = reserve_once(family, options)) {
      state.counters["ggml/temper"] =
          peer->time.count() / static_cast<double>(peer->tensor_count) / per_node;
    }
  }
}

void report_arena_overhead(benchmark::State& state, Family family,
                           std::span<const FamilyOptions> graphs) {
  std::vector<double> ratios;
  while (state.KeepRunning()) {
    for (const FamilyOptions& options : graphs) {
      const Measurement measurement = plan_once(family, options);
      ratios.push_back(measurement.arena_bytes / measurement.live_bytes);
    }
  }
  std::ranges::sort(ratios);
  state.counters["median"] = ratios[ratios.size() / 2];
  state.counters["worst"] = ratios.back();
}

void benchmark_transformer_arena(benchmark::State& state) {
  std::vector<FamilyOptions> graphs;
  for (const int64_t rows : {1, 7, 64, 512, 2048, 8192}) {
    for (const int64_t width : {576, 2048, 4096}) graphs.push_back({1200, rows, width});
  }
  report_arena_overhead(state, Family::transformer, graphs);
}

void benchmark_random_arena(benchmark::State& state) {
  constexpr uint64_t kGraphCount = 30;
  std::vector<FamilyOptions> graphs;
  graphs.reserve(kGraphCount);
  for (uint64_t seed = 0; seed < kGraphCount; ++seed) {
    graphs.push_back({.node_count = uint64_t{300} << seed % 5,
                      .width = 64,
                      .input_window = static_cast<uint64_t>(state.range()),
                      .seed = seed});
  }
  report_arena_overhead(state, Family::random, graphs);
}

}  // namespace
}  // namespace temper::bench

int main(int argc, char** argv) {
  using namespace temper::bench;
  setenv("GGML_NO_BACKTRACE", "1", 1);  // Or it starts a debugger each time it aborts.
  for (const Family family : temper::stress::kFamilies) {
    benchmark::RegisterBenchmark(fmt::format("speed/{}", get_name(family)).c_str(),
                                 benchmark_planning, family)
        ->Arg(100'000)
        ->Arg(1'000'000)
        ->Arg(10'000'000)
        ->Iterations(1)
        ->UseManualTime()
        ->Unit(benchmark::kMillisecond);
  }
  benchmark::RegisterBenchmark("arena/transformer", benchmark_transformer_arena)
      ->Iterations(1)
      ->Unit(benchmark::kMillisecond);
  benchmark::RegisterBenchmark("arena/random", benchmark_random_arena)
      ->ArgName("reach")
      ->RangeMultiplier(4)
      ->Range(4, 256)
      ->Iterations(1)
      ->Unit(benchmark::kMillisecond);
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
}

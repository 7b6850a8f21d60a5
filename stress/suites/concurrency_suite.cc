// The `concurrency` suite: threads plan, run, cancel and release memory on one scheduler
// concurrently. Build with the `tsan` preset to detect races that do not change a result.
#include <atomic>
#include <future>
#include <thread>

#include "runtime/base/random.h"
#include "runtime/base/units.h"
#include "runtime/rig/rig.h"
#include "stress/suites/graph_families.h"
#include "stress/suites/suites.h"
#include "stress/suites/workload.h"

namespace temper::stress {
namespace {

constexpr uint64_t kThreadCount = 8;

struct Job {
  Graph graph;
  std::vector<float> expected_output;  // From a run without concurrent activity.
};

struct RunCounts {
  std::atomic<uint64_t> correct_count = 0;
  std::atomic<uint64_t> wrong_count = 0;
  std::atomic<uint64_t> cancelled_count = 0;
};

std::vector<float> run_graph(const Rig& rig, Scheduler& scheduler, const Graph& graph,
                             const std::stop_token& stop = {}) {
  const auto plan = scheduler.plan(graph);
  return Workload(*plan, rig.devices()).run(scheduler, {.stop = stop, .poison = true});
}

void run_iteration(const Rig& rig, Scheduler& scheduler, const Job& job, Random& random,
                   RunCounts& counts) {
  if (random.next_bool(0.05)) scheduler.release_idle_memory();
  std::stop_source source;
  std::jthread canceller;
  if (random.next_bool(0.25)) {
    canceller = std::jthread([source, delay = std::chrono::microseconds(random.next_below(500))] {
      std::this_thread::sleep_for(delay);
      source.request_stop();
    });
  }
  try {
    ++(run_graph(rig, scheduler, job.graph, source.get_token()) == job.expected_output
           ? counts.correct_count
           : counts.wrong_count);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::cancelled || !source.stop_requested()) throw;
    ++counts.cancelled_count;
  }
}

void check_rig(SuiteContext& context, std::string_view rig_text, int64_t row_count,
               int64_t column_count) {
  const Rig rig =
      open_rig(parse_rig(rig_text), {.thread_count = 3, .stream_order_seed = context.get_seed()});
  RunCounts counts;
  {
    // The cache is too small for all the plans, so plans are evicted while they run.
    Scheduler scheduler(rig.devices(), {.plan_cache_bytes = 256 * kKiB});
    std::vector<Job> jobs;
    for (uint64_t node_count = 20; node_count <= 80; node_count += 30) {
      for (const Family family : kFamilies) {
        Graph graph = make_graph(family, {node_count, row_count, column_count, 8,
                                          context.get_seed(), 3, node_count / 10});
        std::vector<float> expected_output = run_graph(rig, scheduler, graph);
        jobs.push_back({std::move(graph), std::move(expected_output)});
      }
    }
    std::vector<std::future<void>> threads;
    threads.reserve(kThreadCount);
    for (uint64_t thread_index = 0; thread_index < kThreadCount; ++thread_index) {
      threads.push_back(std::async(std::launch::async, [&, thread_index] {
        Random random(context.get_seed(), thread_index);
        for (uint64_t iteration = 0; iteration < context.select_size(20, 1000); ++iteration) {
          run_iteration(rig, scheduler, jobs[random.next_below(jobs.size())], random, counts);
        }
      }));
    }
    for (std::future<void>& thread : threads) thread.get();
  }
  context.expect(counts.wrong_count == 0 && counts.correct_count > 0, "concurrent_results",
                 fmt::format("every finished run on {} is correct ({} are not)", rig_text,
                             counts.wrong_count.load()));
  context.expect(rig.get_driver_counts().live_allocation_count == 0 &&
                     rig.get_driver_counts().live_stream_count == 0,
                 "device_leak", fmt::format("no allocation or stream remains on {}", rig_text));
  context.record_note(fmt::format("{}: {} threads finished {} runs and cancelled {}", rig_text,
                                  kThreadCount, counts.correct_count.load(),
                                  counts.cancelled_count.load()));
}

}  // namespace

void run_concurrency_suite(SuiteContext& context) {
  check_rig(context, "sim:6.1,8.0,12.0", 2, 4);
  // Large enough for the CPU kernels to use several threads.
  check_rig(context, "cpu", 64, 16);
}

}  // namespace temper::stress

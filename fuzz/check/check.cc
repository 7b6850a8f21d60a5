#include "fuzz/check/check.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "fuzz/check/dump.h"
#include "fuzz/check/failure.h"
#include "fuzz/check/graph_check.h"
#include "fuzz/check/model_check.h"
#include "fuzz/check/sampler_check.h"
#include "fuzz/check/tokenizer_check.h"
#include "fuzz/check/vacuity.h"
#include "runtime/base/units.h"

namespace temper::fuzz {
namespace {

constexpr Outcome kOk;
constexpr Outcome kOutOfMemory{ErrorCode::out_of_memory};
constexpr Outcome kDeviceLost{ErrorCode::device_lost};

std::string format_outcomes(std::span<const Outcome> outcomes) {
  std::string text;
  for (const Outcome outcome : outcomes) {
    text.append(text.empty() ? "" : " or ").append(get_name(outcome));
  }
  return text;
}

// Returns a graph that any device set can run, on the CPU if necessary.
CaseGraph make_recovery_graph(const Limits& limits) {
  CaseGraph graph{.nodes = {make_leaf_node("x", Op::input, {ElementType::f32, {3}}),
                            make_op_node("sum", Op::add, {"x", "x"})}};
  if (limits.nodes < graph.nodes.size() || limits.bytes < 4 * kKiB) {
    graph.expect.push_back({ErrorCode::limit_exceeded});
  }
  return graph;
}

// Throws Failure unless `graph` permits `outcome` and `message` names the expected node.
void check_outcome(const CaseGraph& graph, Outcome outcome, std::string_view message) {
  std::string cause;
  if (!graph.is_permitted(outcome) || outcome.error == ErrorCode::internal) {
    cause =
        fmt::format("expected {}, but got {}", format_outcomes(graph.expect), get_name(outcome));
  } else if (outcome.error == ErrorCode::invalid_graph && graph.expected_error_node &&
             message.find('\'' + *graph.expected_error_node + '\'') == std::string_view::npos) {
    cause = fmt::format("the error does not name node '{}'", *graph.expected_error_node);
  } else {
    return;
  }
  if (!message.empty()) cause.append(": ").append(message);
  Failure failure = outcome.is_ok()
                        ? Failure(Check::missing_error, cause)
                        : Failure(Check::unexpected_error, normalize_message(message), cause);
  failure.result.outcome = outcome;
  throw std::move(failure);
}

// Runs a case's graphs in order, and checks that each outcome is permitted.
class GraphSequenceRunner {
 public:
  GraphSequenceRunner(const Case& test_case, const Rig& rig, const Rig& fault_free_devices,
                      Result& result)
      : fixture_{test_case, rig,
                 Scheduler(rig.devices(), {.reserve_nodes = test_case.reserved_node_count,
                                           .limits = test_case.limits,
                                           .f32_default = test_case.f32_default}),
                 Scheduler(fault_free_devices.devices()),
                 HostAllocationFault(test_case.faults.fail_host_allocation)},
        result_(result) {}

  void run(const std::string& dump_directory) {
    const std::vector<CaseGraph>& graphs = fixture_.test_case.graphs;
    for (size_t index = 0; index < graphs.size() && !is_gpu_lost_; ++index) {
      DumpValue dump;
      if (!dump_directory.empty()) dump = std::bind_front(dump_tensor, dump_directory, index);
      context_ = graphs.size() == 1 ? "" : fmt::format("graph {}: ", index + 1);
      const Outcome outcome = run_with_retries(graphs[index], result_, dump);
      if (outcome.is_ok() || is_gpu_lost_) continue;
      context_ += fmt::format("after {}, a valid graph: ", get_name(outcome));
      Result discarded_counts;
      run_with_retries(make_recovery_graph(fixture_.test_case.limits), discarded_counts, {});
    }
  }

  const std::string& get_context() const { return context_; }

  uint64_t get_fired_fault_count() const {
    return fixture_.rig.get_driver_counts().fired_fault_count +
           (fixture_.host_fault.has_fired() ? 1 : 0);
  }

 private:
  // Checks `graph`. A fault fires once, so a graph that it stopped is rerun and must then succeed.
  Outcome run_with_retries(const CaseGraph& graph, Result& counts, const DumpValue& dump) {
    for (size_t attempt = 0;; ++attempt) {
      const uint64_t previous_fault_count = get_fired_fault_count();
      const std::optional<Error> error = check_graph(fixture_, graph, counts, dump);
      const Outcome outcome = error ? Outcome{error->code()} : kOk;
      if (error && result_.outcome == kOk) {
        result_.outcome = outcome;
        result_.message = error->what();
      }
      if (outcome == kOutOfMemory && get_fired_fault_count() > previous_fault_count &&
          attempt < std::size(kNumberedFaults)) {
        continue;
      }
      is_gpu_lost_ = outcome == kDeviceLost && fixture_.test_case.faults.lose_device &&
                     get_fired_fault_count() > 0;
      const bool has_recovered = attempt > 0 && outcome.is_ok() && graph.is_permitted(kOutOfMemory);
      if (!is_gpu_lost_ && !has_recovered)
        check_outcome(graph, outcome, error ? error->what() : "");
      return outcome;
    }
  }

  GraphFixture fixture_;
  Result& result_;
  std::string context_;
  bool is_gpu_lost_ = false;
};

void record_failure(const Result& failure_result, const std::string& context, Result& result) {
  static_cast<Signature&>(result) = failure_result.get_signature();
  result.outcome = failure_result.outcome.value_or(kOk);
  result.message = context + failure_result.message;
  result.node = failure_result.node;
  result.device = failure_result.device;
  result.wrong_value = failure_result.wrong_value;
}

void record_device_leak(const Rig& rig, Result& result) {
  const gpu::DriverCounts counts = rig.get_driver_counts();
  if (result.is_finding() || (counts.live_allocation_count == 0 && counts.live_stream_count == 0))
    return;
  result.set_failure(Check::device_leak,
                     fmt::format("{} allocations ({}) and {} streams were never released",
                                 counts.live_allocation_count, format_bytes(counts.live_bytes),
                                 counts.live_stream_count));
}

InstructionSet select_instruction_set(const Case& test_case) {
  const std::span<const InstructionSet> sets = get_supported_instruction_sets();
  const auto fastest = std::ranges::find_if(
      sets, [&](InstructionSet set) { return set <= test_case.max_instruction_set.value_or(set); });
  return fastest == sets.end() ? sets.back() : *fastest;
}

RigOptions make_rig_options(const Case& test_case) {
  return {
      .thread_count = test_case.thread_count,
      .instruction_set = select_instruction_set(test_case),
      .faults = test_case.faults,
      .thresholds = gpu::Thresholds::make_scaled(static_cast<int64_t>(test_case.threshold_divisor)),
      .stream_order_seed = test_case.stream_order_seed,
      .compiled_capability = test_case.compiled_capability};
}

void run_graphs(const Case& test_case, const Rig& rig, const std::string& dump_directory,
                Result& result) {
  RigOptions fault_free_options = make_rig_options(test_case);
  fault_free_options.ignore_memory_limits = true;
  fault_free_options.faults = {.properties = test_case.faults.properties};
  fault_free_options.stream_order_seed.reset();
  // A traced run repeats the accesses of a normal run that had no race.
  fault_free_options.detects_races = false;
  const Rig fault_free_devices = open_rig(test_case.rig, fault_free_options);
  {
    GraphSequenceRunner runner(test_case, rig, fault_free_devices, result);
    try {
      runner.run(dump_directory);
    } catch (const Failure& failure) {
      record_failure(failure.result, runner.get_context(), result);
    }
    result.fired_fault_count = runner.get_fired_fault_count();
  }
  record_device_leak(fault_free_devices, result);
}

void run_without_graphs(const Case& test_case, const Rig& rig, Result& result) {
  try {
    const CaseGraph& expected = test_case.graphs.front();
    if (test_case.model) check_model(test_case, rig, make_rig_options(test_case), result);
    if (test_case.sampler) check_sampler(*test_case.sampler, expected.seed, result);
    if (test_case.tokenizer) check_tokenizer(*test_case.tokenizer, expected.seed, result);
    if (!expected.is_permitted(*result.outcome)) check_outcome(expected, kOk, "");
  } catch (const Failure& failure) {
    record_failure(failure.result, "", result);
  }
}

Result check_once(const Case& test_case, const std::string& dump_directory) {
  Result result;
  result.node_count = test_case.get_node_count();
  if (test_case.faults.fail_host_allocation && !is_operator_new_replaced()) {
    result.set_inconclusive(SkipReason::unsupported,
                            "host allocations cannot be failed under ThreadSanitizer");
    return result;
  }
  std::optional<Rig> rig;
  try {
    rig = open_rig(test_case.rig, make_rig_options(test_case));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found) throw;
    result.set_inconclusive(SkipReason::devices_absent, error.what());
    return result;
  }
  result.outcome = kOk;
  test_case.has_graphs() ? run_graphs(test_case, *rig, dump_directory, result)
                         : run_without_graphs(test_case, *rig, result);
  record_device_leak(*rig, result);
  return result;
}

// An error from opening the devices or the scheduler counts as the outcome of the first graph.
Result check_including_setup(const Case& test_case, const std::string& dump_directory) {
  try {
    return check_once(test_case, dump_directory);
  } catch (const Error& error) {
    Result result;
    result.node_count = test_case.get_node_count();
    result.outcome = Outcome{error.code()};
    result.message = error.what();
    if (!test_case.graphs.front().is_permitted(*result.outcome) ||
        error.code() == ErrorCode::internal) {
      result.set_failure(Check::unexpected_error, error.what());
      result.frames = {normalize_message(error.what())};
    }
    return result;
  }
}

// Returns the number of host allocations that the check leaked, excluding those owned by `result`.
int64_t check_and_count_leaks(const Case& test_case, const std::string& dump_directory,
                              Result& result) {
  int64_t leaked_count = -get_live_host_allocation_count();
  {
    const Result counted = check_including_setup(test_case, dump_directory);
    leaked_count += get_live_host_allocation_count();
    result = counted;
    leaked_count -= get_live_host_allocation_count();
  }
  return leaked_count + get_live_host_allocation_count();
}

Result check_including_leaks(const Case& test_case, const CheckOptions& options) {
  if (!options.detect_host_leaks) return check_including_setup(test_case, options.dump_directory);

  // Lazily initialized tables and pools also remain allocated, but only a leak does so on every
  // run. A slow case is not rerun.
  constexpr int kRunCount = 3;
  constexpr Seconds kMaxRerunDuration{0.5};
  Result result;
  int64_t leaked_count = 0;
  for (int run = 0; run < kRunCount; ++run) {
    const Stopwatch stopwatch;
    leaked_count = check_and_count_leaks(test_case, options.dump_directory, result);
    if (leaked_count <= 0 || result.verdict != Verdict::pass ||
        stopwatch.get_elapsed() > kMaxRerunDuration)
      return result;
  }
  result.set_failure(Check::host_leak,
                     fmt::format("each run leaks {} host allocations", leaked_count));
  return result;
}

// A fault whose call index is never reached has tested nothing, though the values were checked.
void record_unfired_faults(const Faults& faults, Result& result) {
  std::vector<std::string> injected;
  for (const NumberedFault& fault : kNumberedFaults) {
    if (const std::optional<uint64_t> call_index = faults.*fault.call_index) {
      injected.push_back(fmt::format("{} {}", fault.name, *call_index));
    }
  }
  if (result.verdict != Verdict::pass || result.fired_fault_count >= injected.size()) return;
  result.unfired_fault_count = injected.size() - result.fired_fault_count;
  result.append_note(
      fmt::format("{} of the injected faults ({}) never fired: the case makes too few calls",
                  result.unfired_fault_count, fmt::join(injected, ", ")));
}

}  // namespace

Result check_case(const Case& test_case, const CheckOptions& options) {
  Result result = check_including_leaks(test_case, options);
  require_checked_values(
      test_case, [](const Case& exact_case) { return check_including_setup(exact_case, ""); },
      result);
  record_unfired_faults(test_case.faults, result);
  return result;
}

}  // namespace temper::fuzz

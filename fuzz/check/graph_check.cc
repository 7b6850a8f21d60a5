#include "fuzz/check/graph_check.h"

#include <algorithm>
#include <deque>
#include <set>

#include "fuzz/case/fill.h"
#include "fuzz/check/kernel_choice.h"
#include "fuzz/check/plan_checker.h"
#include "fuzz/check/plan_invariants.h"
#include "fuzz/check/small_stack.h"
#include "fuzz/check/traced_run.h"
#include "runtime/base/units.h"
#include "runtime/graph/analysis.h"

namespace temper::fuzz {
namespace {

using reference::Tensor;

constexpr std::byte kUnwritten{0xa5};
// For a larger graph only the plan's memory safety is checked, so that the graph can be freed.
constexpr size_t kMaxRetainedNodeCount = 100'000;
// Recursion over fewer nodes cannot overflow even a small stack, and starting a thread takes time.
constexpr uint64_t kMinSmallStackNodeCount = 500;
// A graph with more data than this is not run twice if one run exposes every node.
constexpr uint64_t kMaxAlwaysTracedBytes = 128 * kKiB;

bool is_valid(const Graph& graph) {
  try {
    analyze_graph(graph);
    return true;
  } catch (const Error&) {
    return false;
  }
}

// Whether `plan` is cheap to rerun and has enough consecutive GPU launches to be captured as a
// graph.
bool has_capturable_batch(const Plan& plan) {
  constexpr size_t kMinLaunchCount = 8;
  constexpr size_t kMaxStepCount = 1200;
  const auto is_on_gpu = [](const Step& step, bool /*true*/) {
    return (step.kind == StepKind::launch || step.kind == StepKind::fused_launch) &&
           get_stream_device(step.stream) != kHost;
  };
  return plan.steps.size() <= kMaxStepCount &&
         std::search_n(plan.steps.begin(), plan.steps.end(), kMinLaunchCount, true, is_on_gpu) !=
             plan.steps.end();
}

std::set<DeviceIndex> list_used_gpus(const Plan& plan) {
  std::set<DeviceIndex> gpus;
  for (StepIndex step = 0; step < plan.steps.size(); ++step) {
    for (const Launch& launch : plan.get_launches(step)) gpus.insert(launch.device);
  }
  gpus.erase(kHost);
  return gpus;
}

// The `weights` and `state` tensors of a graph, on one device set.
struct PersistentTensors {
  std::deque<PersistentTensor> owned;
  std::vector<Bindings::Persistent> bindings;
};

class GraphChecker {
 public:
  GraphChecker(GraphFixture& fixture, const CaseGraph& graph, Result& result)
      : fixture_(fixture), graph_(graph), result_(result), leaves_(graph.nodes.size()) {}

  // Throws Error if that is the graph's outcome.
  void plan_and_run() {
    PersistentTensors persistent_tensors;
    const auto make_plan = [&] { persistent_tensors = build_plan(); };
    graph_.get_node_count() < kMinSmallStackNodeCount ? make_plan() : run_on_small_stack(make_plan);
    check_plan();
    if (graph_.is_plan_only) {
      result_.compiled_node_count += plan_->node_count;
      return;
    }

    for (const size_t node : find_nodes(Op::input)) fill_leaf_node(node);
    Bindings bindings = bind_inputs(persistent_tensors);
    outputs_.reserve(plan_->outputs.size());
    for (const GraphBinding& binding : plan_->outputs) {
      const TensorType& type = plan_->types[binding.type_index];
      outputs_.push_back({type, std::vector<std::byte>(type.get_size_bytes(), kUnwritten)});
      bindings.outputs.push_back({binding.node, outputs_.back().bytes});
    }
    run_normally(bindings);

    for (const PersistentTensor& persistent_tensor : persistent_tensors.owned) {
      if (persistent_tensor.get_op() != Op::state) continue;
      states_.push_back({persistent_tensor.get_type(),
                         std::vector<std::byte>(persistent_tensor.get_type().get_size_bytes())});
      call_with_faults([&] { persistent_tensor.read(states_.back().bytes); });
    }
    if (states_.empty()) rerun(bindings, has_capturable_batch(*plan_) ? 2 : 0);
    result_.gpu_node_count += plan_->count_gpu_nodes();
  }

  void dump_values(const DumpValue& dump) const {
    for (const Op op : {Op::input, Op::weights, Op::state}) {
      for (const size_t node : find_nodes(op)) dump(graph_.nodes[node].id, leaves_[node]);
    }
    for (size_t output = 0; output < outputs_.size(); ++output) {
      dump(graph_.nodes[get_case_index(plan_->outputs[output].node)].id, outputs_[output]);
    }
  }

  void run_traced() {
    const bool is_run_needed = !is_normal_run_a_trace();
    const Precision f32_default = fixture_.test_case.f32_default
                                      ? *fixture_.test_case.f32_default
                                      : read_default_precision().value_or(Precision::ieee);
    // The checker has its own copy of the leaves, in case a kernel overwrites its input.
    const CaseTraceGraph trace_graph(graph_, is_run_needed ? leaves_ : std::move(leaves_),
                                     f32_default);
    TracedRunChecker checker(trace_graph, ids_, fixture_.rig.devices(),
                             make_sample_options(fixture_.test_case), result_);
    is_run_needed ? check_traced_run(checker) : check_normal_run(checker);
    checker.finish();

    std::vector<NodeId> expected;
    for (size_t node = 0; node < ids_.size(); ++node) {
      if (trace_graph.is_output(node)) expected.push_back(ids_[node]);
    }
    if (!std::ranges::equal(expected, plan_->outputs, {}, {}, &GraphBinding::node)) {
      throw Failure(Check::graph_outputs, "the plan's outputs are not those of the graph");
    }
    for (size_t output = 0; output < outputs_.size(); ++output) {
      checker.compare_output(get_case_index(expected[output]), outputs_[output]);
      if (!rerun_outputs_.empty()) {
        checker.compare_output(get_case_index(expected[output]), rerun_outputs_[output]);
      }
    }
    const std::vector<size_t> states = find_nodes(Op::state);
    for (size_t state = 0; state < states.size(); ++state) {
      checker.compare_output(trace_graph.find_last_version(states[state]), states_[state]);
    }
  }

 private:
  void check_traced_run(TracedRunChecker& checker) {
    const PersistentTensors persistent_tensors = make_persistent_tensors(
        fixture_.fault_free_scheduler, std::nullopt, [](const auto& work) { work(); });
    fixture_.fault_free_scheduler.run(
        *plan_, bind_inputs(persistent_tensors),
        {.trace = [&](const TracedNode& traced) { checker.check_node(traced); }});
  }

  // Returns the index in `outputs_` of the node that `step` computes, or their count.
  size_t find_output(const Step& step) const {
    const auto output = std::ranges::find(plan_->outputs, step.node, &GraphBinding::node);
    return static_cast<size_t>(output - plan_->outputs.begin());
  }

  // Whether the graph is large, and every kernel computes one node that is an output.
  bool is_normal_run_a_trace() const {
    constexpr size_t kMaxOutputCount = 16;
    uint64_t bytes = 0;
    for (const Tensor& tensor : leaves_) bytes += tensor.bytes.size();
    for (const Tensor& tensor : outputs_) bytes += tensor.bytes.size();
    if (bytes <= kMaxAlwaysTracedBytes || outputs_.size() > kMaxOutputCount) return false;
    std::set<size_t> computed_outputs;
    return std::ranges::all_of(plan_->steps, [&](const Step& step) {
      if (step.kind != StepKind::launch) return step.kind != StepKind::fused_launch;
      return find_output(step) < outputs_.size() &&
             computed_outputs.insert(find_output(step)).second;
    });
  }

  void check_normal_run(TracedRunChecker& checker) const {
    for (const Step& step : plan_->steps) {
      if (step.kind != StepKind::launch) continue;
      checker.check_node(
          {step.node, plan_->launches[step.detail], outputs_[find_output(step)].bytes});
    }
  }

  void run_and_time(const Bindings& bindings, const RunOptions& options) {
    const Stopwatch stopwatch;
    call_with_faults([&] { fixture_.scheduler.run(*plan_, bindings, options); });
    const double seconds = stopwatch.get_elapsed().count();
    const RigKind kind = fixture_.test_case.rig.kind;
    if (kind == RigKind::cpu || kind == RigKind::simulated) return;
    for (const DeviceIndex gpu : list_used_gpus(*plan_)) {
      result_.add_gpu_seconds(fixture_.rig.devices()[gpu]->get_name(), seconds);
    }
  }

  // Calls `work` with host allocation faults armed. Only calls into the runtime go through here.
  template <class Work>
  void call_with_faults(const Work& work) {
    try {
      fixture_.host_fault.run_armed(work);
    } catch (const Error&) {
      throw;
    } catch (const std::exception& error) {
      fail(ErrorCode::internal, "the runtime let an exception escape: {}", error.what());
    }
  }

  PersistentTensors build_plan() {
    const std::vector<NamedNode> nodes(graph_.nodes.begin(), graph_.nodes.end());
    std::optional<NamedGraph> named;
    call_with_faults([&] { named.emplace(resolve_names(nodes, fixture_.test_case.limits)); });
    ids_ = std::move(named->ids);
    for (size_t node = 0; node < nodes.size(); ++node) {
      if (graph_.nodes[node].output) named->graph.mark_as_output(ids_[node]);
    }

    // Persistent tensors are allocated first, since they use memory; plan() must reject a malformed
    // graph.
    PersistentTensors persistent_tensors;
    const bool has_persistent_tensors =
        !find_nodes(Op::weights).empty() || !find_nodes(Op::state).empty();
    if (has_persistent_tensors && is_valid(named->graph)) {
      for (const Op op : {Op::weights, Op::state}) {
        for (const size_t node : find_nodes(op)) fill_leaf_node(node);
      }
      persistent_tensors =
          make_persistent_tensors(fixture_.scheduler, fixture_.test_case.packed_row_count,
                                  [&](const auto& work) { call_with_faults(work); });
    }
    const Stopwatch stopwatch;
    call_with_faults([&] { plan_ = fixture_.scheduler.plan(named->graph); });
    result_.plan_seconds += stopwatch.get_elapsed().count();
    if (named->graph.size() <= kMaxRetainedNodeCount) planned_graph_ = std::move(named->graph);
    return persistent_tensors;
  }

  void check_plan() const {
    const auto report_violation = [](Check check, const std::optional<std::string>& violation) {
      if (!violation) return;
      throw Failure(check, "plan: " + normalize_message(*violation),
                    "the plan is wrong: " + *violation);
    };
    report_violation(Check::plan_memory, find_memory_violation(*plan_));
    // The free memory of a real GPU varies with other processes.
    const RigKind kind = fixture_.test_case.rig.kind;
    if (!planned_graph_ || (kind != RigKind::cpu && kind != RigKind::simulated)) return;
    report_violation(Check::plan_invariant,
                     find_invariant_violation(*planned_graph_, *plan_, fixture_.rig.devices()));
    // The kernel table is that of the default thresholds.
    if (fixture_.test_case.threshold_divisor == 1)
      check_kernel_choices(*plan_, fixture_.rig.devices());
    const bool fits_cache = plan_->get_host_bytes() <= SchedulerOptions().plan_cache_bytes;
    if (fits_cache && fixture_.scheduler.plan(*planned_graph_) != plan_) {
      throw Failure(Check::plan_cache, "the plan of an unchanged graph was not cached");
    }
  }

  // A plan fits by construction, so only a fault or another process can make its run exceed memory.
  void run_normally(const Bindings& bindings) {
    try {
      run_and_time(bindings, {.poison = true});
    } catch (const Error& error) {
      const bool has_fired =
          fixture_.rig.get_driver_counts().fired_fault_count > 0 || fixture_.host_fault.has_fired();
      if (error.code() != ErrorCode::out_of_memory || has_fired ||
          fixture_.test_case.rig.kind != RigKind::simulated)
        throw;
      throw Failure(Check::plan_capacity, fmt::format("the plan does not fit: {}", error.what()));
    }
  }

  // Runs the plan at least `min_run_count` more times, and for the graph's rerun time, but stops at
  // a run with other outputs. Without poisoning between launches, a stream captures them on the
  // second run and then replays them.
  void rerun(Bindings bindings, int64_t min_run_count) {
    const Seconds duration{static_cast<double>(graph_.rerun_milliseconds) / 1000};
    const Stopwatch stopwatch;
    for (int64_t run = 0; run < min_run_count || stopwatch.get_elapsed() < duration; ++run) {
      if (run == 0) rerun_outputs_ = outputs_;
      for (size_t output = 0; output < outputs_.size(); ++output) {
        std::ranges::fill(rerun_outputs_[output].bytes, kUnwritten);
        bindings.outputs[output].bytes = rerun_outputs_[output].bytes;
      }
      run_and_time(bindings, {});
      const auto is_same = [](const Tensor& left, const Tensor& right) {
        return !reference::find_difference(left, right);
      };
      if (!std::ranges::equal(rerun_outputs_, outputs_, is_same)) return;
    }
  }

  void fill_leaf_node(size_t node) {
    const CaseNode& leaf = graph_.nodes[node];
    const Attributes attributes = resolve_attributes(leaf);
    const size_t bytes = TensorType{attributes.type, attributes.shape}.get_size_bytes();
    if (bytes > 64 * kMiB && bytes > fixture_.rig.get_host().get_available_memory()) {
      fail(ErrorCode::out_of_memory, "node '{}' needs {}, which is more than the host has free",
           leaf.id, format_bytes(bytes));
    }
    leaves_[node] = fill_leaf(leaf, graph_.seed);
  }

  template <class Call>
  PersistentTensors make_persistent_tensors(const Scheduler& scheduler,
                                            std::optional<uint64_t> packed_row_count,
                                            const Call& call) const {
    PersistentTensors persistent_tensors;
    for (const Op op : {Op::weights, Op::state}) {
      for (const size_t node : find_nodes(op)) {
        Device& owning_device = scheduler.get_owning_device(graph_.nodes[node].device);
        const Tensor& leaf = leaves_[node];
        std::optional<PersistentTensor> persistent_tensor;
        call([&] {
          if (op == Op::state) {
            persistent_tensor.emplace(PersistentTensor::create_state(owning_device, leaf.type))
                .write(leaf.bytes);
          } else if (packed_row_count &&
                     &owning_device == &scheduler.get_owning_device(Pin::host)) {
            persistent_tensor
                .emplace(
                    PersistentTensor::create_unpacked_weights(owning_device, leaf.type, leaf.bytes))
                .pack_rows(static_cast<int64_t>(std::min<uint64_t>(*packed_row_count, INT64_MAX)));
          } else {
            persistent_tensor.emplace(
                PersistentTensor::create_weights(owning_device, leaf.type, leaf.bytes));
          }
        });
        persistent_tensors.bindings.push_back(
            {ids_[node], &persistent_tensors.owned.emplace_back(*std::move(persistent_tensor))});
      }
    }
    return persistent_tensors;
  }

  Bindings bind_inputs(const PersistentTensors& persistent_tensors) const {
    Bindings bindings{.persistent_tensors = persistent_tensors.bindings};
    for (const size_t node : find_nodes(Op::input)) {
      bindings.inputs.push_back({ids_[node], leaves_[node].bytes});
    }
    return bindings;
  }

  std::vector<size_t> find_nodes(Op op) const {
    const std::string_view name = get_name(op);
    std::vector<size_t> nodes;
    for (size_t node = 0; node < graph_.nodes.size(); ++node) {
      if (graph_.nodes[node].op == name) nodes.push_back(node);
    }
    return nodes;
  }

  size_t get_case_index(NodeId node) const {
    return static_cast<size_t>(std::ranges::lower_bound(ids_, node) - ids_.begin());
  }

  GraphFixture& fixture_;
  const CaseGraph& graph_;
  Result& result_;
  std::optional<Graph> planned_graph_;
  std::shared_ptr<const Plan> plan_;
  // Indexed like the case's node list.
  std::vector<NodeId> ids_;
  std::vector<Tensor> leaves_;
  // From the normal run.
  std::vector<Tensor> outputs_;
  std::vector<Tensor> states_;
  std::vector<Tensor> rerun_outputs_;  // Empty unless the plan was run again.
};

}  // namespace

std::optional<Error> check_graph(GraphFixture& fixture, const CaseGraph& graph, Result& result,
                                 const DumpValue& dump) {
  GraphChecker checker(fixture, graph, result);
  try {
    translate_bad_alloc([&] { checker.plan_and_run(); });
  } catch (const Error& error) {
    return error;
  }
  if (graph.is_plan_only) return std::nullopt;
  if (dump) checker.dump_values(dump);
  try {
    translate_bad_alloc([&] { checker.run_traced(); });
  } catch (const Error& error) {
    Failure failure(Check::traced_run, "traced run: " + normalize_message(error.what()),
                    fmt::format("the traced run failed: {}", error.what()));
    failure.result.outcome = Outcome{error.code()};
    throw std::move(failure);
  }
  return std::nullopt;
}

std::string normalize_message(std::string_view message) {
  constexpr size_t kMaxWordCount = 8;
  std::string normalized;
  size_t word_count = 0;
  while (!message.empty() && word_count < kMaxWordCount) {
    // Skips quoted names and bracketed text, and keeps only lowercase alphabetic words.
    const size_t opener = std::string_view("'([").find(message.front());
    const size_t end = opener != std::string_view::npos ? message.find("')]"[opener], 1)
                                                        : message.find_first_of(" ([:;,");
    const std::string_view word = message.substr(0, end);
    const auto is_lower = [](char letter) { return letter >= 'a' && letter <= 'z'; };
    if (!word.empty() && std::ranges::all_of(word, is_lower)) {
      normalized.append(word_count++ == 0 ? "" : " ").append(word);
    }
    const bool is_bracket = end < message.size() && (message[end] == '(' || message[end] == '[');
    message.remove_prefix(end < message.size() ? end + (is_bracket ? 0 : 1) : message.size());
  }
  return normalized;
}

}  // namespace temper::fuzz

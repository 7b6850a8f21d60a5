#include "fuzz/campaign/reproduction.h"

#include <algorithm>

#include "fuzz/campaign/identity.h"
#include "fuzz/case/adjacency_list.h"
#include "fuzz/targets/worker.h"

namespace temper::fuzz {
namespace {

// The reduction budget is at least this many times the run time of the failing case.
constexpr double kMinReductionRunCount = 4;
// A hang is reduced with this fraction of the timeout, since each failing candidate takes all of
// it.
constexpr double kHangTimeoutFraction = 1.0 / 16;
constexpr Seconds kMinHangTimeout{0.5};
// A case that fails in one of five runs passes this many with a probability of 0.01%.
constexpr int kFlakyReplayCount = 40;
constexpr size_t kMaxProbeNodeCount = 64;

// Forwards to `target`, and requests `stop_source` once a run reaches the goal.
class GoalWatcher final : public Target {
 public:
  GoalWatcher(Target& target, ReductionGoal is_goal, std::stop_source stop_source)
      : target_(target), is_goal_(std::move(is_goal)), stop_source_(std::move(stop_source)) {}

  Result run(const Case& test_case, const std::stop_token& stop) override {
    if (stop.stop_requested()) fail(ErrorCode::cancelled, "the reduction has ended");
    Result result = target_.run(test_case, stop);
    if (is_goal_ && result.is_finding() && is_goal_(test_case, result)) stop_source_.request_stop();
    return result;
  }

  void set_restart_after_mismatch(bool is_enabled) override {
    target_.set_restart_after_mismatch(is_enabled);
  }

 private:
  Target& target_;
  ReductionGoal is_goal_;
  std::stop_source stop_source_;
};

void reduce_within_budget(Finding& finding, Target& target, Seconds budget,
                          const ReductionGoal& is_goal, const std::stop_token& stop) {
  std::stop_source stop_source;
  const std::stop_callback forward(stop, [&] { stop_source.request_stop(); });
  GoalWatcher watcher(target, is_goal, stop_source);
  finding.reduced = reduce_case(watcher, finding.reduced.test_case, finding.reduced.result, budget,
                                stop_source.get_token());
  if (stop_source.stop_requested()) finding.reduced.is_complete = !stop.stop_requested();
}

// Returns false, with `finding` unchanged, if the reduced case is slow but does not hang.
bool try_reduce_with_short_timeout(Finding& finding, Target& target, Seconds budget,
                                   const ReductionGoal& is_goal, const std::stop_token& stop) {
  ResourceLimits limits = finding.limits;
  limits.timeout = std::max(limits.timeout * kHangTimeoutFraction, kMinHangTimeout);
  if (limits.timeout >= finding.limits.timeout) return false;
  Finding candidate = finding;
  reduce_within_budget(candidate, *find_target(finding.target, limits)(), budget, is_goal, stop);
  candidate.reduced.result = target.run(candidate.reduced.test_case, stop);
  if (!is_same_failure(finding.reduced.result, candidate.reduced.result)) return false;
  finding = std::move(candidate);
  return true;
}

// Returns `reduced` with every extent of 1 doubled, a separate leaf for each operand, and canonical
// ids. Most bugs of an op give the same wrong result for one element, but not for this case.
Case make_enlarged_case(const Case& reduced) {
  Case enlarged = reduced;
  enlarged.about.clear();
  for (CaseGraph& graph : enlarged.graphs) {
    const std::vector<CaseNode> nodes = std::exchange(graph.nodes, {});
    const AdjacencyList adjacency(nodes);
    std::vector<std::string> ids(nodes.size());
    const auto append_node = [&](CaseNode node) {
      node.id = fmt::format("n{}", graph.nodes.size());
      if (node.shape && !node.values) {
        if (node.shape->empty()) node.shape->push_back(1);
        std::ranges::replace(*node.shape, 1, 2);
      }
      return graph.nodes.emplace_back(std::move(node)).id;
    };
    for (const size_t index : adjacency.topological_order) {
      if (nodes[index].inputs.empty()) continue;
      CaseNode node = nodes[index];
      node.inputs.clear();
      for (const size_t input : adjacency.inputs[index]) {
        node.inputs.push_back(nodes[input].inputs.empty() ? append_node(nodes[input]) : ids[input]);
      }
      ids[index] = append_node(std::move(node));
    }
    graph.seed = 0;
  }
  return enlarged;
}

bool has_same_wrong_value(const Result& left, const Result& right) {
  return left.wrong_value && right.wrong_value &&
         is_same_wrong_value(*left.wrong_value, *right.wrong_value);
}

std::vector<std::string> remove_line_numbers(std::vector<std::string> frames) {
  for (std::string& frame : frames) {
    std::erase_if(frame, [](char character) { return character >= '0' && character <= '9'; });
  }
  return frames;
}

// Returns whether `actual` is the failure `stored` of `finding`, from the same case.
bool is_reproduction(const Finding& finding, const Result& stored, const Result& actual) {
  if (actual.verdict != stored.verdict || actual.outcome != stored.outcome ||
      actual.op != stored.op || (stored.check != Check::none && actual.check != stored.check)) {
    return false;
  }
  if (stored.wrong_value) return has_same_wrong_value(stored, actual);
  if (stored.check != Check::none && actual.error_size != stored.error_size) return false;
  // Another build of Temper has other function names and messages.
  if (finding.target_name == kOwnTarget && finding.commit != get_build_commit()) return true;
  return stored.verdict == Verdict::mismatch ||
         remove_line_numbers(actual.frames) == remove_line_numbers(stored.frames);
}

// Runs the probe of `finding`. Returns false if its node is now correct, or wrong in another way.
bool replay_probe(Finding& finding, Target& target, const std::stop_token& stop) {
  if (!finding.probe) return true;
  const Result& stored = finding.probe->result;
  const Result actual = target.run(finding.probe->test_case, stop);
  // A failure at another node says nothing about this one.
  if (actual.verdict != Verdict::pass && actual.node != stored.node) return true;
  return is_reproduction(finding, stored, actual);
}

}  // namespace

void reduce_finding(Finding& finding, Target& target, Seconds run_time,
                    const ReductionGoal& is_goal, const std::stop_token& stop) {
  const Seconds budget = std::max(target.get_reduction_budget(), kMinReductionRunCount * run_time);
  if (finding.reduced.result.verdict == Verdict::hang &&
      try_reduce_with_short_timeout(finding, target, budget, is_goal, stop)) {
    return;
  }
  reduce_within_budget(finding, target, budget, is_goal, stop);
}

void record_symptoms(Finding& finding, Target& target, const std::stop_token& stop) {
  Result& failure = finding.reduced.result;
  if (!failure.wrong_value) return;
  if (!has_same_wrong_value(failure, target.run(finding.reduced.test_case, stop))) {
    failure.wrong_value.reset();
    return;
  }
  const auto try_probe = [&](const Case& test_case) {
    if (!test_case.has_graphs() || count_case_nodes(test_case) > kMaxProbeNodeCount) return false;
    Result result = target.run(test_case, stop);
    if (!is_same_check(failure, result) ||
        !has_same_wrong_value(result, target.run(test_case, stop))) {
      return false;
    }
    result.log.clear();
    finding.probe = {test_case, std::move(result)};
    return true;
  };
  if (!try_probe(make_enlarged_case(finding.reduced.test_case))) try_probe(finding.original);
}

ReplayOutcome replay_finding(Finding& finding, Target& target, const std::stop_token& stop) {
  Reduction& reduced = finding.reduced;
  const int max_run_count = is_flaky(finding) ? kFlakyReplayCount : 1;
  Result actual = target.run(reduced.test_case, stop);
  for (int run = 1; run < max_run_count && actual.verdict == Verdict::pass; ++run) {
    actual = target.run(reduced.test_case, stop);
  }
  if (actual.is_inconclusive()) return ReplayOutcome::unchecked;
  if (!actual.is_finding()) {
    const bool has_ever_reproduced = !is_flaky(finding) || reduced.reproduced_count > 0;
    return has_ever_reproduced ? ReplayOutcome::passed : ReplayOutcome::unchecked;
  }

  const bool is_same =
      is_reproduction(finding, reduced.result, actual) && replay_probe(finding, target, stop);
  if (is_same && !reduced.result.wrong_value) actual.wrong_value.reset();
  if (!is_same) finding.probe.reset();
  reduced.result = std::move(actual);
  finding.commit = get_build_commit();
  return is_same ? ReplayOutcome::reproduced : ReplayOutcome::changed;
}

bool can_reduce_further(const Finding& finding, Target& target, const std::stop_token& stop) {
  const CaseTraits traits = Identity(finding).traits;
  bool has_other_traits = false;
  Finding copy = finding;
  reduce_finding(
      copy, target, Seconds{0},
      [&](const Case& candidate, const Result& result) {
        has_other_traits |= is_same_failure(finding.reduced.result, result) &&
                            compute_traits(candidate, result) != traits;
        return has_other_traits;
      },
      stop);
  return has_other_traits;
}

}  // namespace temper::fuzz

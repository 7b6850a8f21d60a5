// The state of a reduction (the smallest failing case so far), and the passes that propose smaller
// cases.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <unordered_set>

#include "fuzz/reduce/reduce.h"

namespace temper::fuzz {

class Search {
 public:
  Search(Target& target, Reduction& best, Seconds budget, std::stop_token stop)
      : target_(target), best_(best), budget_(budget), stop_(std::move(stop)) {}

  // A successful change invalidates the references that these return.
  const Case& get_best_case() const { return best_.test_case; }
  const Result& get_failure() const { return best_.result; }
  uint64_t get_success_count() const { return success_count_; }

  bool is_stopped() const { return stop_.stop_requested() || stopwatch_.get_elapsed() > budget_; }

  // Applies `change` to a copy of the best case. If the copy reproduces the failure, it becomes the
  // best case and the result is true.
  bool try_change(const std::function<void(Case&)>& change);
  // Like try_change(), for a change that removes driver calls: it also tries earlier call indices
  // for each injected fault.
  bool try_change_with_earlier_faults(const std::function<void(Case&)>& change);
  // Binary-searches [`minimum`, `current`] for the smallest number that preserves the failure.
  // `set_number` stores a number in a candidate.
  void minimize_number(uint64_t minimum, uint64_t current,
                       const std::function<void(Case&, uint64_t)>& set_number);

  // Runs the best case again, and returns whether the failure reproduced.
  bool replay_best_case();
  // A flaky failure needs more than one run per candidate.
  void set_runs_per_attempt(int run_count) { runs_per_attempt_ = run_count; }

 private:
  bool should_run(const Case& candidate);
  bool adopt_if_failing(const Case& candidate);

  Target& target_;
  Reduction& best_;
  Seconds budget_;
  std::stop_token stop_;
  Stopwatch stopwatch_;
  std::unordered_set<size_t> tried_hashes_;
  uint64_t success_count_ = 0;
  int runs_per_attempt_ = 1;
  uint64_t last_faults_fired_ = 0;
};

void drop_graphs(Search& search);
// Removes each node from all graphs at once, because a wrongly reused plan reproduces only while
// the graphs stay similar.
void drop_shared_nodes(Search& search);
// Simplifies the devices, faults, hints and limits.
void simplify_settings(Search& search);
void shrink_model(Search& search);
void shrink_sampler(Search& search);
void shrink_tokenizer(Search& search);
// Resets each of the settings that `get_settings` returns for a case.
void simplify_sampler_settings(
    Search& search, const std::function<reference::SamplerSettings&(Case&)>& get_settings);

// These reduce the graph at index `graph`.
void drop_nodes(Search& search, size_t graph);
void drop_nodes_unrelated_to_error(Search& search, size_t graph);
void simplify_nodes(Search& search, size_t graph);
void shrink_shapes(Search& search, size_t graph);

}  // namespace temper::fuzz

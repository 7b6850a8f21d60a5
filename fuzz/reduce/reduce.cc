#include "fuzz/reduce/reduce.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "fuzz/reduce/search.h"

namespace temper::fuzz {
namespace {

constexpr uint64_t kReplayCount = 5;

// Every smaller valid graph would also lack the expected error, so only unrelated nodes may be
// removed.
void shrink_missing_error_case(Search& search) {
  drop_graphs(search);
  if (search.get_best_case().graphs.size() > 1 ||
      !search.get_best_case().graphs.front().expected_error_node)
    return;
  drop_nodes_unrelated_to_error(search, 0);
  simplify_settings(search);
}

// Returns whether `failure` is that an error expected by `test_case` was not raised, or that
// another error was.
bool is_expected_error_missing(const Case& test_case, const Result& failure) {
  if (failure.verdict != Verdict::wrong_error || failure.outcome == Outcome{ErrorCode::internal}) {
    return false;
  }
  const bool expects_error = std::ranges::any_of(
      test_case.graphs, [](const CaseGraph& graph) { return !graph.is_permitted({}); });
  // A model's corruptions and prompts imply their own expected errors.
  return expects_error || (failure.outcome == Outcome{} && test_case.has_graphs());
}

void run_passes(Search& search) {
  if (is_expected_error_missing(search.get_best_case(), search.get_failure())) {
    shrink_missing_error_case(search);
    return;
  }
  uint64_t success_count = 0;
  do {
    success_count = search.get_success_count();
    drop_graphs(search);
    simplify_settings(search);
    drop_shared_nodes(search);
    if (search.get_best_case().model) shrink_model(search);
    if (search.get_best_case().sampler) shrink_sampler(search);
    if (search.get_best_case().tokenizer) shrink_tokenizer(search);
    for (size_t graph = 0; graph < search.get_best_case().graphs.size(); ++graph) {
      drop_nodes(search, graph);
      simplify_nodes(search, graph);
      shrink_shapes(search, graph);
    }
  } while (search.get_success_count() > success_count);
}

// A stop token that fires when `budget` expires or `stop` fires, so that a hanging candidate cannot
// exceed the budget.
class Deadline {
 public:
  Deadline(Seconds budget, const std::stop_token& stop)
      : forward_(stop, [this] { source_.request_stop(); }),
        timer_([this, budget](const std::stop_token& done) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any().wait_for(lock, done, budget, [] { return false; });
          source_.request_stop();
        }) {}

  std::stop_token get_token() const { return source_.get_token(); }

 private:
  std::stop_source source_;
  std::stop_callback<std::function<void()>> forward_;
  std::jthread timer_;
};

void run_until_cancelled(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::cancelled) throw;
  }
}

}  // namespace

Reduction reduce_case(Target& target, const Case& test_case, const Result& failure, Seconds budget,
                      const std::stop_token& stop) {
  const Stopwatch stopwatch;
  Reduction best{test_case, failure};
  // Each replay of a hang takes the full timeout.
  const bool is_slow = failure.verdict == Verdict::hang;
  target.set_restart_after_mismatch(false);
  run_until_cancelled([&] {
    const Deadline deadline(budget, stop);
    Search search(target, best, budget, deadline.get_token());
    if (!is_slow && !(search.replay_best_case() && search.replay_best_case()))
      search.set_runs_per_attempt(4);
    run_passes(search);
    best.is_complete = !search.is_stopped();
  });
  // The replays share one new process, which the candidates cannot have corrupted.
  target.set_restart_after_mismatch(true);
  target.set_restart_after_mismatch(false);
  run_until_cancelled([&] {
    Search search(target, best, budget, stop);
    while (best.replay_count < (is_slow ? 1 : kReplayCount)) {
      best.reproduced_count += search.replay_best_case() ? 1 : 0;
      ++best.replay_count;
    }
  });
  target.set_restart_after_mismatch(true);
  best.elapsed = stopwatch.get_elapsed();
  return best;
}

size_t count_case_nodes(const Case& test_case) {
  size_t count = test_case.model ? 1 + test_case.model->requests.size() : 0;
  for (const CaseGraph& graph : test_case.graphs) count += graph.nodes.size();
  return count;
}

}  // namespace temper::fuzz

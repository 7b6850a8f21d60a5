#include "fuzz/reduce/search.h"

#include <algorithm>

#include "fuzz/case/adjacency_list.h"
#include "fuzz/case/case_file.h"

namespace temper::fuzz {
namespace {

bool has_unexpected_invalid_graph(const Case& test_case) {
  return std::ranges::any_of(test_case.graphs, [](const CaseGraph& graph) {
    if (!graph.is_permitted(Outcome{}) || graph.is_permitted({ErrorCode::invalid_graph}))
      return false;
    const auto types = infer_types(graph.nodes, AdjacencyList(graph.nodes));
    return std::ranges::count(types, std::optional<TensorType>()) > 0;
  });
}

}  // namespace

bool Search::try_change(const std::function<void(Case&)>& change) {
  if (is_stopped()) return false;
  Case candidate = get_best_case();
  change(candidate);
  return should_run(candidate) && adopt_if_failing(candidate);
}

bool Search::try_change_with_earlier_faults(const std::function<void(Case&)>& change) {
  if (is_stopped()) return false;
  Case candidate = get_best_case();
  change(candidate);
  if (!should_run(candidate)) return false;
  if (adopt_if_failing(candidate)) return true;
  for (const NumberedFault& fault : kNumberedFaults) {
    std::optional<uint64_t>& number = candidate.faults.*fault.call_index;
    const uint64_t original = number.value_or(0);
    for (uint64_t earlier = 0; earlier < original && !is_stopped(); ++earlier) {
      number = earlier;
      if (adopt_if_failing(candidate)) return true;
      if (last_faults_fired_ == 0) break;
    }
    number = get_best_case().faults.*fault.call_index;
  }
  return false;
}

void Search::minimize_number(uint64_t minimum, uint64_t current,
                             const std::function<void(Case&, uint64_t)>& set_number) {
  for (uint64_t guess = minimum; minimum < current && !is_stopped();
       guess = minimum + (current - minimum) / 2) {
    if (try_change([&](Case& candidate) { set_number(candidate, guess); })) {
      current = guess;
    } else {
      minimum = guess + 1;
    }
  }
}

bool Search::replay_best_case() {
  return is_same_failure(get_failure(), target_.run(get_best_case(), stop_));
}

// Returns false for a candidate that was already tried, or that the change made invalid: its
// rejection would be correct.
bool Search::should_run(const Case& candidate) {
  const auto hash_case = [](const Case& test_case) {
    return std::hash<std::string>()(format_case(test_case));
  };
  if (tried_hashes_.empty()) tried_hashes_.insert(hash_case(get_best_case()));
  return tried_hashes_.insert(hash_case(candidate)).second &&
         (!has_unexpected_invalid_graph(candidate) ||
          has_unexpected_invalid_graph(get_best_case()));
}

bool Search::adopt_if_failing(const Case& candidate) {
  ++best_.attempt_count;
  for (int run = 0; run < runs_per_attempt_; ++run) {
    Result result = target_.run(candidate, stop_);
    last_faults_fired_ = result.outcome ? result.fired_fault_count : 1;
    if (!is_same_failure(get_failure(), result)) continue;
    best_.test_case = candidate;
    best_.result = std::move(result);
    ++success_count_;
    return true;
  }
  return false;
}

}  // namespace temper::fuzz

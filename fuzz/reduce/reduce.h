// Minimizes a failing case while preserving its failure.
#pragma once

#include <cstdint>
#include <stop_token>

#include "fuzz/case/case.h"
#include "fuzz/check/result.h"
#include "fuzz/targets/target.h"

namespace temper::fuzz {

struct Reduction {
  Case test_case;
  Result result;  // With the signature of the original failure.
  uint64_t attempt_count = 0;
  Seconds elapsed{0};
  bool is_complete = false;  // No pass could shrink it further, and the budget did not run out.
  // Flakiness: the reduced case reproduced the failure in `reproduced_count` of `replay_count`
  // further runs.
  uint64_t reproduced_count = 0;
  uint64_t replay_count = 0;
};

// Minimizes `test_case`, whose result on `target` is `failure`. Returns the smallest case found so
// far when `budget` expires or `stop` is requested.
Reduction reduce_case(Target& target, const Case& test_case, const Result& failure, Seconds budget,
                      const std::stop_token& stop = {});

// Returns the number of nodes in the case file; a node with `repeat` counts once.
size_t count_case_nodes(const Case& test_case);

}  // namespace temper::fuzz

// Two ways to check a `Graph`: as a case or, if it is too large for that, by self-consistency.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "fuzz/case/case.h"
#include "runtime/schedule/scheduler.h"
#include "stress/suites/suite_context.h"

namespace temper::stress {

// Converts `graph` to a case that runs on `rig`, with inputs generated from `seed`.
fuzz::Case make_case(const Graph& graph, std::string_view rig, std::string about, uint64_t seed);

// Provides data for every binding of a plan whose leaves are f32. Bindings share their data, so
// millions of them need little memory.
class Workload {
 public:
  Workload(const Plan& plan, std::span<Device* const> devices);

  // Runs the plan and returns all outputs, concatenated.
  std::vector<float> run(Scheduler& scheduler, const RunOptions& options);

 private:
  const Plan& plan_;
  std::vector<float> values_;
  std::map<std::tuple<Op, uint32_t, DeviceIndex>, PersistentTensor> persistent_tensors_;
  Bindings bindings_;
};

// Checks the plan of `graph`, and that a run with buffer reuse and poisoning gives the same finite
// values as a traced run.
void check_self_consistency(SuiteContext& context, const Graph& graph, std::string_view rig,
                            std::string_view about);

}  // namespace temper::stress

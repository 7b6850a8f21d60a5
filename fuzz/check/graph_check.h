// Checks one graph: its plan, its normal run and its traced run.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "fuzz/case/case.h"
#include "fuzz/check/host_memory.h"
#include "fuzz/check/result.h"
#include "reference/tensor.h"
#include "runtime/rig/rig.h"
#include "runtime/schedule/scheduler.h"

namespace temper::fuzz {

// The state that the graphs of one case share.
struct GraphFixture {
  const Case& test_case;
  const Rig& rig;
  Scheduler scheduler;
  Scheduler fault_free_scheduler;  // On the same devices, without memory limits or faults.
  HostAllocationFault host_fault;
};

using DumpValue = std::function<void(const std::string& id, const reference::TensorRef& value)>;

// Returns the error from planning or from the normal run, if any; the caller decides whether it is
// permitted. Throws Failure for every other problem. Adds counts to `result`. If `dump` is set, it
// is called for each leaf and output.
std::optional<Error> check_graph(GraphFixture& fixture, const CaseGraph& graph, Result& result,
                                 const DumpValue& dump = {});

// Returns the first words of `message` without names, shapes and numbers, which vary between cases.
std::string normalize_message(std::string_view message);

}  // namespace temper::fuzz

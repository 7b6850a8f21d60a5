// Runs a case in this process and checks it.
//
// Each graph is planned once, and the plan is checked. The normal run is what a user gets, with the
// case's faults and memory limits, and with dead memory poisoned. The traced run executes the same
// plan on fault-free devices without memory limits, and the reference checks each node against its
// actual inputs. The outputs of the two runs must be bitwise equal. After an error the same
// scheduler must run a valid graph, and at the end no device memory may remain allocated.
#pragma once

#include <string>

#include "fuzz/case/case.h"
#include "fuzz/check/result.h"

namespace temper::fuzz {

struct CheckOptions {
  // Also detects host memory leaks. No other thread of the process may be allocating.
  bool detect_host_leaks = false;
  // If not empty, each leaf and each output of the normal run is written there as ID.npy.
  std::string dump_directory;
};

// Runs and checks `test_case`. Thread-safe. An exception from the runtime becomes part of the
// result.
Result check_case(const Case& test_case, const CheckOptions& options = {});

}  // namespace temper::fuzz

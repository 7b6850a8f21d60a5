// The state that the checks of one model share.
#pragma once

#include "fuzz/case/case.h"
#include "fuzz/check/host_memory.h"
#include "fuzz/check/model_source.h"
#include "fuzz/check/result.h"
#include "runtime/base/random.h"
#include "runtime/rig/rig.h"

namespace temper::fuzz {

inline std::vector<int32_t> generate_tokens(Random& random, size_t count,
                                            uint64_t vocabulary_size) {
  std::vector<int32_t> tokens(count);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random.next_below(vocabulary_size));
  return tokens;
}

struct ModelFixture {
  const Case& test_case;
  const ModelCase& model;
  const Rig& rig;
  Result& result;
  ModelSource source;
  HostAllocationFault host_fault;

  uint64_t get_fired_fault_count() const {
    return rig.get_driver_counts().fired_fault_count + (host_fault.has_fired() ? 1 : 0);
  }

  // Whether a fault that fired after the count was `previous_fault_count` explains the error
  // `code`.
  bool is_caused_by_fault(ErrorCode code, uint64_t previous_fault_count) const {
    if (code == ErrorCode::device_lost)
      return test_case.faults.lose_device && get_fired_fault_count() > 0;
    return code == ErrorCode::out_of_memory && get_fired_fault_count() > previous_fault_count;
  }

  // Whether `error` reports NaN weights, which may be detected at load or in the logits.
  bool is_caused_by_corruption(const Error& error) const {
    return model.corruption == ModelCorruption::nan_weights &&
           error.code() == ErrorCode::invalid_model;
  }

  // Makes `error` the result's outcome, unless an earlier error is recorded.
  void record_expected_error(const Error& error) const {
    if (result.outcome != Outcome{}) return;
    result.outcome = Outcome{error.code()};
    result.message = error.what();
  }
};

}  // namespace temper::fuzz

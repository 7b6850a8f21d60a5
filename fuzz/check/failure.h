// The exception with which a check fails a case.
#pragma once

#include <exception>
#include <string>
#include <utility>

#include "fuzz/check/result.h"

namespace temper::fuzz {

// Not an Error, so that it propagates through the runtime and is not mistaken for a graph's
// outcome.
struct Failure : std::exception {
  Failure(Check check, std::string message) { result.set_failure(check, std::move(message)); }
  // For a check whose frame comes from the failure itself. `frame` must not depend on the case.
  Failure(Check check, std::string frame, std::string message)
      : Failure(check, std::move(message)) {
    result.frames = {std::move(frame)};
  }
  // Ends the case as `skipped`.
  Failure(SkipReason reason, std::string message) {
    result.set_inconclusive(reason, std::move(message));
  }

  const char* what() const noexcept override { return result.message.c_str(); }

  Result result;
};

}  // namespace temper::fuzz

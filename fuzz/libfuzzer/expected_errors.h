// Error handling shared by the libFuzzer targets.
#pragma once

#include <stdexcept>
#include <string>

#include "fuzz/libfuzzer/input_kind.h"
#include "runtime/base/error.h"

namespace temper::fuzz {

inline void check_invariant(bool condition, const char* invariant) {
  if (!condition) throw std::logic_error(std::string("invariant violated: ") + invariant);
}

// Calls `work` and returns whether it accepted the input. An Error is a valid rejection, unless its
// code is `internal`.
template <class Work>
InputResult run_allowing_rejection(const Work& work) {
  try {
    work();
    return {.is_accepted = true};
  } catch (const Error& error) {
    if (error.code() == ErrorCode::internal) throw;
    return {};
  }
}

}  // namespace temper::fuzz

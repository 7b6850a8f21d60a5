// Converts a crash log of ggml, Triton, PyTorch or ONNX Runtime into a case that recreates its
// conditions.
#pragma once

#include <optional>
#include <string_view>

#include "fuzz/case/case.h"
#include "fuzz/triage/log_facts.h"

namespace temper::fuzz {

struct TriageMatch {
  // True if the case triggers the logged assertion, false if it is the nearest one of its family.
  bool is_exact = false;
  std::string_view family;
  Case test_case;            // On the GPUs that the log names, or else on a default GPU.
  std::string target;        // The `--target` for the case. Only Temper can run injected faults.
  std::string_view profile;  // The `fuzz` profile that generates similar cases.
};

struct TriageResult {
  LogFacts facts;
  std::optional<TriageMatch> match;  // Unset if the failure is of no known family.
};

TriageResult triage_log(std::string_view log);

}  // namespace temper::fuzz

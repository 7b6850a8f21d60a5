// Verifies a model against the reference, layer by layer.
//
// Each node has been checked against its op's bound, which shows that the kernels compute the
// graph. This file checks that the graph is the model: the reference's forward pass runs in
// lockstep with the recording, and the two are compared at each recorded activation.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fuzz/verify/recording.h"

namespace temper::verify {

// The maximum L2 distance between the runtime's and the reference's row for one token, relative to
// the row's norm. The reference adopts the runtime's values after every matmul, attention and cache
// write, so only a norm and a few elementwise f32 ops lie between two comparisons: about ten
// roundings. This allows 1,024, since a residual sum may cancel. Weight and cache formats add no
// error.
inline constexpr double kTolerance = 0x1p-14;

inline constexpr std::string_view kDefaultPrompt =
    "Steel that has been quenched is hard but brittle, so a smith warms it again, slowly, and "
    "watches its colour pass from straw to blue.";

struct StageReport {
  std::string name;  // "layer 3" or "output"
  reference::ComparisonStats stats;
  double distance = 0;  // The maximum; compare with kTolerance.
  std::optional<Violation> violation;
};

struct Report {
  std::vector<StageReport> stages;  // Up to and including the first stage with a violation.

  bool has_passed() const { return !stages.back().violation; }
};

// Returns the L2 distance of `got` from `expected`, relative to the norm of `expected`.
double compute_relative_distance(std::span<const float> got, std::span<const double> expected);

// Runs the reference's forward pass of `file` in lockstep with `recording`.
Report compare_layers(const ModelFile& file, const Recording& recording);

// The reference run independently from the tokens, so that the runtime's rounding errors
// accumulate. It follows only the runtime's choice of experts.
struct EndToEndComparison {
  std::vector<float> reference;
  double relative_error = 0;  // RMS
};

EndToEndComparison compare_end_to_end(const ModelFile& file, const Recording& recording,
                                      ThreadPool* pool = nullptr);

// Returns the tokens of `prompt`, or of a default text. A model without a tokenizer gets fixed ids.
std::vector<Token> get_verification_tokens(const ModelFile& file,
                                           const std::optional<std::string>& prompt);

}  // namespace temper::verify

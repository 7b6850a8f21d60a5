// The settings of speculative decoding. docs/models.md describes the method.
#pragma once

#include <cstdint>
#include <optional>

namespace temper {

class DraftModel;

// The ModelOptions::logit_row_count that leaves enough rows to verify drafts.
inline constexpr int64_t kSpeculationRowCount = 32;

// An engine speculates only if its model has more logit rows than there are decoding requests.
struct SpeculationOptions {
  // Drafts where n-gram lookup finds no good match. If set, it must outlive the engine.
  DraftModel* draft_model = nullptr;
  // The time that one more token adds to a pass, relative to a pass of one token. If set, draft
  // lengths depend on no clock, and 0 verifies every draft in full. By default it is measured on
  // the CPU. On GPUs it is a constant, since there the batch can affect rounding.
  std::optional<double> token_cost;
};

}  // namespace temper

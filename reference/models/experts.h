// The mixture-of-experts feed-forward block.
#pragma once

#include <functional>

#include "reference/models/reference_model.h"

namespace temper::reference {

struct Experts {
  FormatNames router;
  int64_t default_used_count;
  bool normalizes_weights = true;  // Over the selected experts, instead of all.
  // Combines the results of the gate and up matrices. If empty, silu(gate) * up.
  std::function<Array(const Array& gate, const Array& up)> activate;

  Array run(const ReferenceModel& layer, const Array& x) const;
};

}  // namespace temper::reference

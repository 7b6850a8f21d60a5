// The error of each OperandRounding in runtime/graph/device.h.
#pragma once

#include <utility>

#include "reference/array.h"

namespace temper::reference {

struct RoundedOperand {
  Array error;  // The largest distance of each rounded entry from the entry.
  // At least the sum of the magnitudes of each entry's 16-bit terms. Tensor cores align by exponent
  // fields, so a subnormal term counts as the smallest normal number.
  Array magnitude;
};

// In each function, `magnitude` is the finite magnitude of each entry plus its `radius`, which is
// empty if all entries are exact. An exact entry that the format represents has no error.

RoundedOperand round_to_f16(const Array& magnitude, const Array& radius);
RoundedOperand round_rows_to_scaled_f16(const Array& magnitude, const Array& radius);
RoundedOperand split_into_bf16_pairs(const Array& magnitude, const Array& radius);

// The errors that f16 tensor cores add to those of IEEE attention over one head.
class F16Attention {
 public:
  // `keys` is [positions, head_dim], and `values` is [head_dim, positions].
  F16Attention(RoundedOperand keys, RoundedOperand values)
      : keys_(std::move(keys)), values_(std::move(values)) {}

  // Returns the added error of each score of one query.
  Array get_score_errors(const Array& query_magnitude, const Array& query_radius,
                         double scale) const;
  // Returns the added error of each output, given an upper bound of each softmax weight.
  Array get_output_errors(const Array& max_weights) const;

 private:
  RoundedOperand keys_;
  RoundedOperand values_;
};

}  // namespace temper::reference

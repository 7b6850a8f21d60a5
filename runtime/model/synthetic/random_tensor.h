// Seeded random contents for a tensor in any format of weights.
#pragma once

#include "runtime/base/file.h"
#include "runtime/base/random.h"
#include "runtime/graph/tensor.h"

namespace temper {

struct NormalDistribution {
  double mean = 0;  // Must be 0 for a quantized type.
  double deviation = 1;
};

// Returns random bytes of `type`. Quantized blocks are random bits with a matching scale, so they
// use every code and need no quantizer. A large tensor is assembled from chunks of its first 2^17
// values.
SharedBytes make_random_tensor(const TensorType& type, NormalDistribution distribution,
                               Random random);

}  // namespace temper

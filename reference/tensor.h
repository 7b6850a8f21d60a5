// The reference's tensors: a type, and row-major bytes at any alignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/graph/tensor.h"

namespace temper::reference {

// Does not own its bytes. Weights are row-major blocks, as in a model file.
struct TensorRef {
  TensorType type;
  std::span<const std::byte> bytes;
};

struct Tensor {
  TensorType type;
  std::vector<std::byte> bytes;

  operator TensorRef() const { return {type, bytes}; }
};

// Returns the exact values of `tensor`, which may have any type, block formats included.
std::vector<double> decode(const TensorRef& tensor);
// Decodes `values.size()` elements from element `first`. Both must be multiples of the block size.
void decode(const TensorRef& tensor, int64_t first, std::span<double> values);

// Rounds each of `values` to f32 and then to `type`: a scalar type, q8_0 or q8_activation.
Tensor encode(const TensorType& type, std::span<const double> values);

}  // namespace temper::reference

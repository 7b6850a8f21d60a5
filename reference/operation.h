// One application of an op, with inputs that are known exactly or only to within a bound.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "reference/tensor.h"
#include "runtime/graph/device.h"
#include "runtime/graph/op.h"

namespace temper {
class ThreadPool;
}

namespace temper::reference {

// How far a target's value of a tensor may be from the reference's. The default is "not at all".
struct Uncertainty {
  // The maximum distance of each element, row-major, or empty if all are 0. NaN marks an element
  // that may be anything, infinities and NaNs included: it propagates through the bounds'
  // arithmetic to every result that depends on the element.
  std::vector<double> radius;
  bool has_signed_zeros = true;  // False if a zero may have either sign.
  // For the result of an unexposed matmul: the relative error that an addend suffers if a fused
  // kernel uses it as the initial accumulator.
  double accumulation_error = 0;

  bool is_exact() const { return radius.empty() && has_signed_zeros && accumulation_error == 0; }
};

// The set of values that a target may have for a tensor.
struct BoundedTensor {
  Tensor center;
  Uncertainty uncertainty;
};

// An additional error that an external library documents. Temper's own kernels have none.
struct Tolerance {
  double relative = 0;  // Relative to the expected value.
  double absolute = 0;
};

// Departures from runtime/graph/op.h that a target declares. docs/protocol.md describes them.
struct Relaxations {
  bool rounds_activations = false;
  bool rounds_products = false;
  bool excess_precision = false;
  bool finite_only = false;
  bool quantizes_activations = false;
  bool f16_attention = false;
  double rotation_error = 0;
  Tolerance tolerance;
};

// The inputs must satisfy the op's shape rule, and the op must not be a leaf.
struct Operation {
  Op op;
  const Attributes& attributes;
  std::span<const TensorRef> inputs;
  const KernelInfo& kernel;
  ThreadPool* pool = nullptr;  // Parallelizes `linear` and `attention` without changing any result.
  // One per input, or none if every input is exact.
  std::span<const Uncertainty* const> uncertainties;
  Relaxations relaxations;

  bool has_radius(size_t input) const {
    return !uncertainties.empty() && !uncertainties[input]->radius.empty();
  }
  bool has_uncertain_input() const {
    return !std::ranges::all_of(uncertainties, &Uncertainty::is_exact);
  }
};

}  // namespace temper::reference

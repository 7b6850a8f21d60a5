// The inputs that a library may really compute with, if it declares that it rounds or quantizes
// them inside an op. docs/reference.md derives their radii.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "reference/operation.h"

namespace temper::reference {

// Returns how many variants the declared relaxations of `operation` allow, or 0 if none applies. A
// result is correct if it is within the bounds of any one variant.
size_t count_input_variants(const Operation& operation);

// An operation without those relaxations, whose inputs have their effect instead.
class InputVariant {
 public:
  // Without an `index`, the radii cover every variant. The inputs of `operation` must outlive this.
  InputVariant(const Operation& operation, std::optional<size_t> index);
  InputVariant(const InputVariant&) = delete;
  InputVariant& operator=(const InputVariant&) = delete;

  const Operation& get_operation() const { return operation_; }

 private:
  void relax_activations(std::optional<size_t> index);
  void relax_to_f16_attention();
  void relax_rotation(double error);
  void relax_cache_rows();
  // Returns a modifiable radius for each element of input `input`.
  std::vector<double>& get_mutable_radius(size_t input);

  Operation operation_;
  Tensor activations_;
  std::vector<TensorRef> inputs_;
  std::deque<Uncertainty> own_uncertainties_;
  std::vector<const Uncertainty*> uncertainties_;
};

// Returns the distance from `value` of the farthest number that one within `bound` of it can be,
// rounded to `type` or not; or NaN if the rounding may overflow.
double widen_by_rounding(ElementType type, double value, double bound);

}  // namespace temper::reference

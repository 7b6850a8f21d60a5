// rms_norm, and layer_norm as rms_norm after centering.
#include <algorithm>
#include <cmath>

#include "reference/expectation.h"
#include "reference/rounding.h"

namespace temper::reference {
namespace {

// Returns the relative error of 1 / sqrt(mean_square + epsilon), before the root is rounded, when
// all `width` values are off by the same `shift`. Centered values sum to 0, so a shift only adds
// its square.
double get_scale_error(double mean_square, double epsilon, double shift, double width) {
  const double variance = mean_square + epsilon;
  if (!std::isfinite(variance)) return 0;
  // Roundings: centering (twice, as it is squared), the sum of squares, 1 / width, its product,
  // epsilon.
  const double relative = get_rounding_error(width + 5);
  const double underflow = 2 * kUnderflowError * (1 + relative);
  const double lowest = variance * (1 - relative) - underflow;
  if (lowest <= 0) return kInfinity;
  const double squares = (mean_square + shift * shift) * width;
  // A sum that overflows makes the scale 0.
  const double highest = (squares + epsilon) * (1 + relative) > kMaxFloat
                             ? kInfinity
                             : (variance + shift * shift) * (1 + relative) + underflow;
  return std::max(std::sqrt(variance / lowest) - 1, 1 - std::sqrt(variance / highest));
}

// Like get_scale_error(), for a row that may also differ by a vector whose RMS is `radius`. By the
// triangle inequality the row's own RMS moves by at most that.
double get_propagated_scale_error(double mean_square, double epsilon, double shift, double width,
                                  double radius) {
  if (radius == 0) return get_scale_error(mean_square, epsilon, shift, width);
  if (std::isnan(radius)) return kInfinity;
  if (!std::isfinite(mean_square)) return 0;
  const double lowest = std::pow(std::max(std::sqrt(mean_square) - radius, 0.0), 2);
  const double highest = std::pow(std::sqrt(mean_square) + radius, 2);
  const double rounding_error = std::max(get_scale_error(lowest, epsilon, shift, width),
                                         get_scale_error(highest, epsilon, shift, width));
  if (std::isinf(rounding_error)) return kInfinity;
  const double variance = mean_square + epsilon;
  const double ratio = std::max(variance / (lowest + epsilon), (highest + epsilon) / variance);
  return std::sqrt(ratio) * (1 + rounding_error) - 1;
}

// Expects x / sqrt(mean(x^2) + epsilon) * weight, where each element of `x` may be off by its entry
// in `radius`, and each row by its entry in `shifts`.
Expectation expect_normalized(const Array& x, const Array& radius, const Array& shifts,
                              const Operation& operation) {
  const Array weight = to_array(operation.inputs[1]);
  const Array weight_radius = get_radius(operation, 1);
  const Array weight_magnitude = get_finite_magnitude(weight);
  const Array magnitude = get_finite_magnitude(x);
  const double epsilon = operation.attributes.epsilon;
  Expectation expected(Array(x.rows(), x.cols()));
  for (Index row = 0; row < x.rows(); ++row) {
    const double mean_square = x.row(row).square().mean();
    const double scale = 1 / std::sqrt(mean_square + epsilon);
    expected.value.row(row) = x.row(row) * scale * weight;

    const double scale_error =
        get_propagated_scale_error(mean_square, epsilon, shifts(row), static_cast<double>(x.cols()),
                                   std::sqrt(radius.row(row).square().mean()));
    if (std::isinf(scale_error)) {
      expected.bound.row(row) = kInfinity;
      expected.may_overflow.row(row) = true;
      continue;
    }
    // Roundings: centering, the root, its reciprocal and two products.
    const double growth = (1 + scale_error) * (1 + get_rounding_error(5));
    const Array max_magnitude =
        (magnitude.row(row) + radius.row(row) + shifts(row)) * growth * scale + 2 * kUnderflowError;
    expected.bound.row(row) = (max_magnitude - magnitude.row(row) * scale) * weight_magnitude +
                              max_magnitude * weight_radius + kUnderflowError;
    // An infinite weight may be multiplied by a value that has underflowed to 0.
    expected.may_overflow.row(row) = max_magnitude * (weight.abs() + weight_radius) > kMaxFloat;
  }
  return expected;
}

}  // namespace

Expectation expect_rms_norm(const Operation& operation) {
  const Array x = to_array(operation.inputs[0]);
  return expect_normalized(x, get_radius(operation, 0), Array::Zero(x.rows(), 1), operation);
}

Expectation expect_layer_norm(const Operation& operation) {
  Array x = to_array(operation.inputs[0]);
  Array radius = get_radius(operation, 0);
  const auto width = static_cast<double>(x.cols());
  const Array totals = (get_finite_magnitude(x) + radius).rowwise().sum();
  // The sum, 1 / width and their product.
  const double relative = get_rounding_error(width + 1);
  for (Index row = 0; row < x.rows(); ++row) {
    x.row(row) -= x.row(row).mean();
    radius.row(row) += radius.row(row).mean();
  }
  Expectation expected =
      expect_normalized(x, radius, totals * (relative / width) + kUnderflowError, operation);

  const Array bias = to_array(operation.inputs[2]);
  const Array bias_radius = get_radius(operation, 2);
  for (Index row = 0; row < x.rows(); ++row) {
    expected.value.row(row) += bias;
    expected.bound.row(row) += bias_radius;
    if (totals(row) * (1 + relative) > kMaxFloat) expected.may_overflow.row(row) = true;
  }
  // Every comparison allows for the rounding of the last sum, but the reference rounds that sum
  // too.
  expected.bound += get_finite_magnitude(expected.value) * 0x1p-53;
  return expected;
}

}  // namespace temper::reference

#include "reference/propagation.h"

#include <algorithm>
#include <cmath>

#include "reference/blocks.h"
#include "reference/expectation.h"
#include "reference/rounding.h"
#include "reference/scalars.h"
#include "reference/views.h"

namespace temper::reference {
namespace {

struct Interval {
  double center = 0;
  double radius = 0;
};
constexpr Interval kAnyValue{0, kNan};

// Returns the stored values that a result within `bound` of `value` can have in `type`.
Interval round_interval(ElementType type, double value, double bound, bool may_skip_rounding) {
  if (!std::isfinite(value)) return {value, 0};
  const double center = round_to(type, value);
  const double lowest = round_to(type, value - bound);
  const double highest = round_to(type, value + bound);
  if (!std::isfinite(lowest) || !std::isfinite(highest)) {
    return lowest == highest && !may_skip_rounding ? Interval{center, 0} : kAnyValue;
  }
  const double radius = std::max(center - lowest, highest - center);
  if (!may_skip_rounding) return {center, radius};
  return {center, std::max({radius, std::abs(value - center) + bound,
                            center - round_to(ElementType::f32, value - bound),
                            round_to(ElementType::f32, value + bound) - center})};
}

BoundedTensor round_scalars(const Expectation& expected, const TensorType& type,
                            bool excess_precision) {
  const bool may_skip_rounding =
      type.element == ElementType::f32 || (excess_precision && is_float(type.element));
  std::vector<double> centers(expected.value.size());
  std::vector<double> radii(centers.size());
  for (Index index = 0; index < expected.value.size(); ++index) {
    const Interval interval = expected.may_overflow(index)
                                  ? kAnyValue
                                  : round_interval(type.element, expected.value(index),
                                                   expected.bound(index), may_skip_rounding);
    centers[index] = interval.center;
    radii[index] = interval.radius;
  }
  return {encode(type, centers), {std::move(radii), expected.has_signed_zeros}};
}

// Sets `radii` to the distances from `centers` at which one block of `type` may decode, if it is
// quantized from values within `bounds` of `values`.
void bound_block(ElementType type, std::span<const double> values, std::span<const double> bounds,
                 std::span<const double> centers, std::span<double> radii) {
  double min_peak = 0;
  double max_peak = 0;
  bool is_finite = true;
  for (size_t index = 0; index < values.size(); ++index) {
    is_finite &= std::isfinite(values[index] + bounds[index]);
    min_peak = std::max(min_peak, std::abs(values[index]) - bounds[index]);
    max_peak = std::max(max_peak, std::abs(values[index]) + bounds[index]);
  }
  const ElementType scale_type = get_q8_scale_type(type);
  const double min_scale = round_to(scale_type, min_peak / kQ8MaxCode * (1 - kQ8ScaleError));
  const double max_scale = round_to(scale_type, max_peak / kQ8MaxCode * (1 + kQ8ScaleError));
  for (size_t index = 0; index < values.size(); ++index) {
    if (!is_finite || std::isinf(max_scale)) {
      radii[index] = kNan;
    } else if (min_scale < kMinNormal) {
      radii[index] = std::abs(centers[index]) + kQ8MaxCode * max_scale;
    } else {
      // In magnitudes: both the code and the decoded value grow with the source.
      const double magnitude = std::abs(values[index]);
      const double slack = bounds[index] + get_q8_code_slack(magnitude + bounds[index]);
      const double lowest = magnitude - slack;
      const double min_code = std::ceil(lowest / (lowest < 0 ? min_scale : max_scale) - 0.5);
      const double max_code = std::floor((magnitude + slack) / min_scale + 0.5);
      const double center = std::abs(centers[index]);
      radii[index] = std::max(
          center - std::min<double>(min_code, kQ8MaxCode) * (min_code < 0 ? max_scale : min_scale),
          std::min<double>(max_code, kQ8MaxCode) * max_scale - center);
    }
  }
}

BoundedTensor quantize_blocks(const Expectation& expected, const TensorType& type) {
  const std::span<const double> values = get_values(expected.value);
  BoundedTensor result{encode(type, values), {std::vector<double>(values.size()), false}};
  const std::vector<double> centers = decode(result.center);
  for (size_t first = 0; first < values.size(); first += kQ8BlockSize) {
    bound_block(type.element, values.subspan(first, kQ8BlockSize),
                get_values(expected.bound).subspan(first, kQ8BlockSize),
                std::span(centers).subspan(first, kQ8BlockSize),
                std::span(result.uncertainty.radius).subspan(first, kQ8BlockSize));
  }
  return result;
}

// Returns the cache of a cache_write with `rows` replaced by `written`.
BoundedTensor merge_written_rows(const Operation& operation, std::span<const int64_t> rows,
                                 const BoundedTensor& written) {
  BoundedTensor cache{replace_rows(operation.inputs[0], rows, written.center)};
  if (!operation.uncertainties.empty()) cache.uncertainty = *operation.uncertainties[0];
  cache.uncertainty.has_signed_zeros &= written.uncertainty.has_signed_zeros;
  cache.uncertainty.radius.resize(cache.center.type.get_element_count());
  const int64_t column_count = get_column_count(cache.center.type);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    std::copy_n(written.uncertainty.radius.begin() + row * column_count, column_count,
                cache.uncertainty.radius.begin() + rows[row] * column_count);
  }
  return cache;
}

BoundedTensor propagate_view(const Operation& operation) {
  BoundedTensor view{copy_view(operation.op, operation.attributes, operation.inputs[0])};
  if (operation.uncertainties.empty()) return view;
  view.uncertainty = *operation.uncertainties[0];
  if (!operation.has_radius(0) || operation.op == Op::reshape) return view;
  view.uncertainty.radius.clear();
  for (const int64_t source :
       get_view_sources(operation.op, operation.attributes, operation.inputs[0].type.shape)) {
    view.uncertainty.radius.push_back(operation.uncertainties[0]->radius[source]);
  }
  return view;
}

// A matmul starts an accumulation, and a cast or a further addend continues it.
double get_accumulation_error(const Operation& operation) {
  if (operation.op == Op::dot || is_linear(operation.op)) {
    return get_addend_error(operation.inputs[0].type.shape.back(), operation.kernel);
  }
  double error = 0;
  if (operation.op == Op::add || operation.op == Op::sub || operation.op == Op::cast) {
    for (const Uncertainty* input : operation.uncertainties) error += input->accumulation_error;
  }
  return error;
}

BoundedTensor propagate_computation(const Operation& operation) {
  const TensorType type = get_result_type(operation);
  if (type.get_element_count() == 0) return {{type}};
  Expectation expected = compute_expectation(operation);
  if (is_unspecified(operation)) {
    expected.bound = kInfinity;
    expected.may_overflow = true;
  }
  const TensorType computed_type =
      expected.replaced_rows
          ? TensorType{type.element, {expected.value.rows(), expected.value.cols()}}
          : type;
  BoundedTensor result =
      is_scalar(type.element)
          ? round_scalars(expected, computed_type, operation.relaxations.excess_precision)
          : quantize_blocks(expected, computed_type);
  if (expected.replaced_rows) {
    // The next write checks its other rows bytewise only if this is exact, and a NaN's sign and
    // payload are not.
    result.uncertainty.has_signed_zeros &= !expected.value.hasNaN();
    return merge_written_rows(operation, *expected.replaced_rows, result);
  }
  result.uncertainty.accumulation_error = get_accumulation_error(operation);
  return result;
}

}  // namespace

BoundedTensor propagate_bounds(const Operation& operation) {
  BoundedTensor result =
      is_view(operation.op) ? propagate_view(operation) : propagate_computation(operation);
  std::vector<double>& radii = result.uncertainty.radius;
  if (std::ranges::all_of(radii, [](double radius) { return radius == 0; })) radii = {};
  return result;
}

Uncertainty get_rounding_uncertainty(const TensorRef& tensor) {
  Uncertainty uncertainty{decode(tensor)};
  for (double& entry : uncertainty.radius) {
    // An infinity may be the rounding of any large value; a NaN comes only from a NaN.
    const double non_finite_radius = std::isinf(entry) ? kNan : 0;
    const double half_ulp = get_half_ulp(tensor.type.element, entry);
    // The value is rounded to f32 first.
    entry = std::isfinite(entry) ? half_ulp + get_half_ulp(ElementType::f32, entry + half_ulp) * 2
                                 : non_finite_radius;
  }
  return uncertainty;
}

}  // namespace temper::reference

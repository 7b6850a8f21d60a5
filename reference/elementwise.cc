// Copies, arithmetic and activation functions.
#include <algorithm>
#include <cmath>

#include "reference/expectation.h"
#include "reference/rounding.h"
#include "reference/scalars.h"
#include "reference/views.h"
#include "runtime/base/error.h"

namespace temper::reference {
namespace {

// The maximum slopes: 1.0999 for SiLU, and 1.129 for both forms of GELU.
constexpr double kMaxSiluSlope = 1.1;
constexpr double kMaxGeluSlope = 1.13;

// A copy or a single IEEE operation has one correct result. Computing it in double first changes
// nothing, since a double has more than twice the significand bits.
Expectation expect_correctly_rounded(Array values) {
  Expectation expected(std::move(values));
  expected.has_signed_zeros = true;
  return expected;
}

// Broadcasts `values`, which has the shape of input `input`, to the shape of the result.
Array broadcast_input(const Operation& operation, size_t input, Array values) {
  const Extents& shape = operation.inputs[input].type.shape;
  const TensorType result = get_elementwise_type(operation);
  if (shape == result.shape) return values;
  const std::vector<int64_t> sources = get_broadcast_sources(shape, result.shape);
  Array repeated(get_row_count(result), get_column_count(result));
  for (Index index = 0; index < repeated.size(); ++index) repeated(index) = values(sources[index]);
  return repeated;
}

Array broadcast_values(const Operation& operation, size_t input) {
  return broadcast_input(operation, input, to_array(operation.inputs[input]));
}

Array broadcast_radius(const Operation& operation, size_t input) {
  return broadcast_input(operation, input, get_radius(operation, input));
}

// `add`, `sub` and `mul` of i32 or bool.
Expectation expect_integer_arithmetic(const Operation& operation) {
  const bool is_boolean = operation.inputs[0].type.element == ElementType::boolean;
  const auto apply = [&](double left, double right) {
    const auto x = static_cast<int64_t>(left);
    const auto y = static_cast<int64_t>(right);
    if (operation.op == Op::mul) return wrap_to_i32(x * y);
    if (operation.op == Op::sub) return wrap_to_i32(x - y);
    return is_boolean ? std::max(left, right) : wrap_to_i32(x + y);
  };
  return {broadcast_values(operation, 0).binaryExpr(broadcast_values(operation, 1), apply),
          broadcast_radius(operation, 0) + broadcast_radius(operation, 1)};
}

Expectation expect_arithmetic(const Operation& operation) {
  if (is_integral(operation.inputs[0].type.element)) return expect_integer_arithmetic(operation);
  const Array left = broadcast_values(operation, 0);
  const Array right = broadcast_values(operation, 1) * (operation.op == Op::sub ? -1 : 1);
  const bool is_add = operation.op != Op::mul;
  Expectation expected = expect_correctly_rounded(is_add ? Array(left + right) : left * right);
  if (!operation.has_uncertain_input()) return expected;

  const Array left_radius = broadcast_radius(operation, 0);
  const Array right_radius = broadcast_radius(operation, 1);
  const Array left_magnitude = get_finite_magnitude(left);
  const Array max_right = get_finite_magnitude(right) + right_radius;
  if (is_add) {
    // A fused matmul may take the other input as its initial accumulator.
    expected.bound =
        left_radius + right_radius + operation.uncertainties[0]->accumulation_error * max_right +
        operation.uncertainties[1]->accumulation_error * (left_magnitude + left_radius);
  } else {
    expected.bound = left_radius * max_right + left_magnitude * right_radius;
    // An infinity times a value of unknown sign may be either infinity, or NaN.
    expected.may_overflow = (left.isInf() && right_radius > 0 && right_radius >= right.abs()) ||
                            (right.isInf() && left_radius > 0 && left_radius >= left.abs());
  }
  return expected;
}

Expectation expect_quotient(const Operation& operation) {
  const Array left = broadcast_input(operation, 0, get_f32_values(operation, 0));
  const Array right = broadcast_input(operation, 1, get_f32_values(operation, 1));
  Expectation expected = expect_correctly_rounded(left / right);
  if (!operation.has_uncertain_input()) return expected;

  const Array left_radius = broadcast_radius(operation, 0);
  const Array right_radius = broadcast_radius(operation, 1);
  const Array min_divisor = right.abs() - right_radius;
  const Array shift = left_radius + get_finite_magnitude(expected.value) * right_radius;
  // A divisor that may be 0 may also have either sign.
  expected.bound = (min_divisor > 0).select(shift / min_divisor, kNan);
  return expected;
}

// `maximum`, `minimum` and `relu`. Each is monotonic in each input.
Expectation expect_extremum(const Operation& operation) {
  const bool is_relu = operation.op == Op::relu;
  const auto choose = [&](double left, double right) {
    if (std::isnan(left) || std::isnan(right)) return kNan;
    return operation.op == Op::minimum ? std::min(left, right) : std::max(left, right);
  };
  const Array left = broadcast_values(operation, 0);
  const Array zeros = Array::Zero(left.rows(), left.cols());
  const Array right = is_relu ? zeros : broadcast_values(operation, 1);
  Expectation expected(left.binaryExpr(right, choose));
  if (!operation.has_uncertain_input()) return expected;

  const Array left_radius = broadcast_radius(operation, 0);
  const Array right_radius = is_relu ? zeros : broadcast_radius(operation, 1);
  for (Index index = 0; index < left.size(); ++index) {
    const double value = expected.value(index);
    const double low = choose(left(index) - left_radius(index), right(index) - right_radius(index));
    const double high =
        choose(left(index) + left_radius(index), right(index) + right_radius(index));
    expected.bound(index) = std::isfinite(value) ? std::max(value - low, high - value)
                                                 : 0 * (left_radius(index) + right_radius(index));
  }
  return expected;
}

Expectation expect_less(const Operation& operation) {
  const Array left = broadcast_values(operation, 0);
  const Array right = broadcast_values(operation, 1);
  Expectation expected((left < right).cast<double>());
  if (!operation.has_uncertain_input()) return expected;
  const Array radius = broadcast_radius(operation, 0) + broadcast_radius(operation, 1);
  const Mask is_undecided = radius.isNaN() || (radius > 0 && (left - right).abs() <= radius);
  expected.bound = is_undecided.cast<double>();
  return expected;
}

Expectation expect_where(const Operation& operation) {
  const Mask condition = broadcast_values(operation, 0) != 0;
  const Array if_true = broadcast_values(operation, 1);
  const Array if_false = broadcast_values(operation, 2);
  Expectation expected = expect_correctly_rounded(condition.select(if_true, if_false));
  if (!operation.has_uncertain_input()) return expected;

  const Array true_radius = broadcast_radius(operation, 1);
  const Array false_radius = broadcast_radius(operation, 2);
  // If the condition is unknown, the bound covers both choices.
  const Array span = (if_true - if_false).abs() + true_radius + false_radius;
  expected.bound =
      (broadcast_radius(operation, 0) == 0)
          .select(condition.select(true_radius, false_radius), span.isFinite().select(span, kNan));
  return expected;
}

// A function that is monotonic wherever it is defined, and the accuracy of a kernel's version of
// it.
struct MonotonicFunction {
  double (*evaluate)(double);
  double rounding_count;
  bool may_flush = false;  // Whether a subnormal result may be 0.
};

// Over an interval of inputs, the function's extremes are at the ends.
Expectation expect_monotonic(const Operation& operation, const MonotonicFunction& function) {
  const Array x = get_f32_values(operation, 0);
  const Array radius = get_radius(operation, 0);
  const double relative = get_rounding_error(function.rounding_count);
  Expectation expected(x.unaryExpr(function.evaluate));
  expected.has_signed_zeros = function.rounding_count == 0;
  for (Index index = 0; index < x.size(); ++index) {
    const double value = expected.value(index);
    double shift = 0;
    if (radius(index) != 0) {
      const double down = std::abs(function.evaluate(x(index) - radius(index)) - value);
      const double up = std::abs(function.evaluate(x(index) + radius(index)) - value);
      shift = std::isfinite(down + up) ? std::max(down, up) : kNan;
    } else if (!std::isfinite(value) || value == 0) {
      // The sign of a zero input decides that of rsqrt's infinity.
      expected.may_overflow(index) =
          std::isinf(value) && operation.op == Op::rsqrt && operation.has_uncertain_input();
      continue;
    }
    const double max_magnitude = std::abs(value) + shift;
    // Below the smallest normal number, an ulp is the spacing of the subnormals.
    double error = relative * std::max(max_magnitude, kMinNormal);
    if (function.may_flush && std::abs(value) - shift - error < kMinNormal) {
      error += std::min(max_magnitude, kMinNormal * (1 + relative));
    }
    expected.bound(index) = shift + error;
  }
  return expected;
}

// The bound of x / 2 * (1 + f(z)), where f is tanh or erf, accurate to `ulps`, and z has
// `z_roundings` roundings. Both have |z f'(z)| < 1/2, which turns the relative error of z into an
// absolute error of f.
Expectation expect_gelu(const Operation& operation, Array (*gelu)(const Array&), double z_roundings,
                        double ulps) {
  const Array x = to_array(operation.inputs[0]);
  const Array radius = get_radius(operation, 0);
  const Array value = gelu(x);
  const double f_error = get_rounding_error(z_roundings) / 2 + ulps * 0x1p-23;
  // One rounding is relative to x / 2 if the product is multiplied out, and two to the result.
  const double x_error = (f_error + kUnitRoundoff) * (1 + get_rounding_error(2)) / 2;
  return {value, kMaxGeluSlope * radius + (x.abs() + radius) * x_error +
                     get_rounding_error(2) * (value.abs() + kMaxGeluSlope * radius) +
                     3 * kUnderflowError};
}

Expectation expect_silu(const Operation& operation) {
  const Array x = to_array(operation.inputs[0]);
  const Array value = silu(x);
  // After exp come a sum, a reciprocal and a product.
  const double relative = get_rounding_error(kExpRoundingCount + 3);
  // A subnormal sigmoid may be flushed to zero.
  const double max_flushed_sigmoid = kMinNormal * (1 + relative);
  if (!operation.has_radius(0)) {
    const Mask may_flush = value.abs() <= x.abs() * max_flushed_sigmoid;
    return {value, value.abs() * (relative + may_flush.cast<double>()) + kUnderflowError};
  }
  const Array radius = get_radius(operation, 0);
  // For x <= 0 the slope's magnitude is at most (1 - x) exp(x), which increases with x.
  const Array highest = x + radius;
  const Array slope = (highest < -1).select((1 - highest) * compute_exp(highest), kMaxSiluSlope);
  const Array shift = slope * radius;
  return {value, shift + (value.abs() + shift) * relative +
                     (x.abs() + radius) * max_flushed_sigmoid + kUnderflowError};
}

}  // namespace

TensorType get_cast_type(const Operation& operation) {
  return {operation.attributes.type, operation.inputs[0].type.shape};
}

TensorType get_elementwise_type(const Operation& operation) {
  TensorType result = operation.inputs.back().type;
  for (const TensorRef& input : operation.inputs) {
    result.shape = get_broadcast_shape(result.shape, input.type.shape);
  }
  if (operation.op == Op::less) result.element = ElementType::boolean;
  if (operation.op >= Op::div && is_integral(result.element)) result.element = ElementType::f32;
  return result;
}

Expectation expect_cast(const Operation& operation) {
  Expectation expected = expect_correctly_rounded(to_array(operation.inputs[0]));
  if (operation.has_radius(0)) expected.bound = get_radius(operation, 0);
  const ElementType type = operation.attributes.type;
  for (Index index = 0; is_integral(type) && index < expected.value.size(); ++index) {
    double& value = expected.value(index);
    double& bound = expected.bound(index);
    const bool is_decided = type == ElementType::boolean
                                ? !(std::abs(value) <= bound)
                                : round_to(type, value - bound) == round_to(type, value + bound);
    if (is_decided && !std::isnan(bound)) bound = 0;
    value = round_to(type, value);
  }
  return expected;
}

Expectation expect_elementwise(const Operation& operation) {
  switch (operation.op) {
    case Op::add:
    case Op::sub:
    case Op::mul: return expect_arithmetic(operation);
    case Op::maximum:
    case Op::minimum:
    case Op::relu: return expect_extremum(operation);
    case Op::less: return expect_less(operation);
    case Op::where: return expect_where(operation);
    case Op::div: return expect_quotient(operation);
    // One ulp is at most two roundings.
    case Op::exp:
      return expect_monotonic(operation,
                              {[](double x) { return std::exp(x); }, kExpRoundingCount, true});
    case Op::log:
      return expect_monotonic(operation, {[](double x) { return std::log(x); }, 2 * kLogUlps});
    case Op::sqrt: return expect_monotonic(operation, {[](double x) { return std::sqrt(x); }, 0});
    case Op::rsqrt:
      return expect_monotonic(operation,
                              {[](double x) { return 1 / std::sqrt(x); }, 2 * kRsqrtUlps});
    case Op::tanh:
      return expect_monotonic(operation, {[](double x) { return std::tanh(x); }, 2 * kTanhUlps});
    // After exp come a sum, a reciprocal and, in the form exp(x) / (1 + exp(x)), a product.
    case Op::sigmoid:
      return expect_monotonic(operation, {[](double x) { return 1 / (1 + std::exp(-x)); },
                                          kExpRoundingCount + 3, true});
    case Op::silu: return expect_silu(operation);
    // z has two constants, four products and a sum of terms with one sign.
    case Op::gelu_tanh: return expect_gelu(operation, gelu_tanh, 7, kTanhUlps);
    // z has a constant and a product.
    case Op::gelu_erf: return expect_gelu(operation, gelu_erf, 2, kErfUlps);
    case Op::input... Op::cast:
    case Op::softmax... kLastOp: break;
  }
  fail(ErrorCode::internal, "{} is not elementwise", get_name(operation.op));
}

}  // namespace temper::reference

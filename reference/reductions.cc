// sum, mean, max and cumsum.
#include <algorithm>
#include <bit>
#include <cmath>

#include "reference/expectation.h"
#include "reference/quantum.h"
#include "reference/rounding.h"
#include "reference/views.h"

namespace temper::reference {
namespace {

// A sum that a kernel may take in any order.
class Sum {
 public:
  explicit Sum(bool is_integer) : is_integer_(is_integer) {}

  void add(double value, double radius) {
    value_ += value;
    if (is_integer_) value_ = wrap_to_i32(static_cast<int64_t>(value_));
    radius_ += radius;
    if (value == 0 && radius == 0) return;
    ++nonzero_count_;
    total_ += (std::isfinite(value) ? std::abs(value) : 0) + radius;
    quantum_ = radius == 0 ? std::min(quantum_, get_quantum(value)) : 0;
  }

  void store(Index index, Expectation& expected) const {
    expected.value(index) = value_;
    expected.bound(index) = radius_;
    if (is_integer_ || nonzero_count_ <= 1) return;
    // Adding a zero is exact, and so is a sum that underflows.
    if (!is_sum_exact(total_, quantum_)) {
      expected.bound(index) += get_rounding_error(nonzero_count_ - 1) * total_;
    }
    expected.may_overflow(index) =
        total_ + expected.bound(index) > kMaxFloat && !std::isnan(value_);
  }

 private:
  bool is_integer_;
  double value_ = 0;
  double radius_ = 0;
  double total_ = 0;  // Of the largest magnitudes that the terms may have.
  double nonzero_count_ = 0;
  double quantum_ = kInfinity;
};

// A maximum is monotonic in each term, so its extremes are the maxima of the terms' extremes.
class Maximum {
 public:
  void add(double value, double radius) {
    has_nan_ |= std::isnan(value);
    is_unknown_ |= std::isnan(radius);
    value_ = std::max(value_, value);
    low_ = std::max(low_, value - radius);
    high_ = std::max(high_, value + radius);
  }

  void store(Index index, Expectation& expected) const {
    expected.value(index) = has_nan_ ? kNan : value_;
    if (std::isfinite(value_)) expected.bound(index) = std::max(value_ - low_, high_ - value_);
    if (is_unknown_) expected.bound(index) = kNan;
  }

 private:
  bool has_nan_ = false;
  bool is_unknown_ = false;
  double value_ = -kInfinity;
  double low_ = -kInfinity;
  double high_ = -kInfinity;
};

// Reduces the input `x` of `operation` with a copy of `empty` for each output.
template <class Accumulator>
Expectation reduce(const Operation& operation, const Array& x, const Accumulator& empty) {
  const TensorType type = get_reduction_type(operation);
  const Array radius = get_radius(operation, 0);
  std::vector<Accumulator> accumulators(type.get_element_count(), empty);
  const std::vector<int64_t> targets =
      get_broadcast_sources(type.shape, operation.inputs[0].type.shape);
  for (Index index = 0; index < x.size(); ++index) {
    accumulators[targets[index]].add(x(index), radius(index));
  }
  Expectation expected(Array(get_row_count(type), get_column_count(type)));
  for (Index index = 0; index < expected.value.size(); ++index) {
    accumulators[index].store(index, expected);
  }
  return expected;
}

// The sum is divided by the count, or multiplied by its reciprocal.
Expectation expect_mean(const Operation& operation) {
  const Array x = get_f32_values(operation, 0);
  Expectation expected = reduce(operation, x, Sum(false));
  const Index count = x.size() / expected.value.size();
  expected.value /= static_cast<double>(count);
  if (count == 0) return expected;
  expected.bound /= static_cast<double>(count);
  // Roundings: the count, its reciprocal and a product. A power of two has none.
  const bool is_exact_scaling = std::has_single_bit(static_cast<uint64_t>(count));
  const Array max_magnitude = get_finite_magnitude(expected.value) + expected.bound;
  if (!is_exact_scaling) expected.bound += get_rounding_error(3) * max_magnitude;
  expected.bound += (expected.bound > 0).cast<double>() * kUnderflowError;
  return expected;
}

}  // namespace

TensorType get_reduction_type(const Operation& operation) {
  TensorType type = operation.inputs[0].type;
  if (operation.op == Op::mean && is_integral(type.element)) type.element = ElementType::f32;
  if (operation.op != Op::max && type.element == ElementType::boolean)
    type.element = ElementType::i32;
  if (operation.op == Op::cumsum) return type;
  for (const int64_t axis : operation.attributes.axes)
    type.shape[AxisSplit(type.shape, axis).axis] = 1;
  return type;
}

Expectation expect_reduction(const Operation& operation) {
  if (operation.op == Op::mean) return expect_mean(operation);
  const TensorRef& x = operation.inputs[0];
  if (operation.op == Op::max) return reduce(operation, to_array(x), Maximum());
  return reduce(operation, to_array(x), Sum(is_integral(x.type.element)));
}

Expectation expect_cumsum(const Operation& operation) {
  const TensorType& type = operation.inputs[0].type;
  const Array x = to_array(operation.inputs[0]);
  const Array radius = get_radius(operation, 0);
  const AxisSplit split(type.shape, operation.attributes.axis);
  Expectation expected(x);
  for (int64_t line = 0; line < split.outer_count * split.inner_count; ++line) {
    Sum sum(is_integral(type.element));
    for (int64_t index = 0; index < split.extent; ++index) {
      const Index position =
          split.get_position(line / split.inner_count, index, line % split.inner_count);
      sum.add(x(position), radius(position));
      sum.store(position, expected);
    }
  }
  return expected;
}

}  // namespace temper::reference

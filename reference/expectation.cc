// Selects each op's rule, and applies what all ops share: uncertain inputs and declared
// relaxations.
#include "reference/expectation.h"

#include <algorithm>
#include <cmath>

#include "reference/input_variants.h"
#include "reference/rounding.h"
#include "reference/scalars.h"
#include "runtime/base/error.h"

namespace temper::reference {
namespace {

struct Rule {
  TensorType (*get_type)(const Operation&);
  Expectation (*expect)(const Operation&);
};

TensorType get_first_input_type(const Operation& operation) { return operation.inputs[0].type; }

Rule get_rule(Op op) {
  switch (op) {
    case Op::input:
    case Op::weights:
    case Op::state:
    case Op::permute:
    case Op::slice:
    case Op::reshape: break;
    case Op::cast: return {get_cast_type, expect_cast};
    case Op::add... Op::gelu_erf: return {get_elementwise_type, expect_elementwise};
    case Op::softmax: return {get_first_input_type, expect_softmax};
    case Op::sum:
    case Op::mean:
    case Op::max: return {get_reduction_type, expect_reduction};
    case Op::cumsum: return {get_reduction_type, expect_cumsum};
    case Op::concat: return {get_concat_type, expect_concat};
    case Op::top_k: return {get_top_k_type, expect_top_k};
    case Op::take_along_axis: return {get_take_along_axis_type, expect_take_along_axis};
    case Op::dense_attention: return {get_dense_attention_type, expect_dense_attention};
    case Op::indexed_linear: return {get_indexed_linear_type, expect_indexed_linear};
    case Op::dot: return {get_dot_type, expect_dot};
    case Op::rms_norm: return {get_first_input_type, expect_rms_norm};
    case Op::layer_norm: return {get_first_input_type, expect_layer_norm};
    case Op::rope: return {get_first_input_type, expect_rope};
    case Op::gather: return {get_gather_type, expect_gather};
    case Op::linear: return {get_linear_type, expect_linear};
    case Op::cache_write: return {get_first_input_type, expect_cache_write};
    case Op::attention: return {get_first_input_type, expect_attention};
  }
  fail(ErrorCode::internal, "{} is a leaf or a view, and has no rule", get_name(op));
}

bool has_16_bit_operand(const Operation& operation) {
  if (operation.op != Op::dot && operation.op != Op::linear) return false;
  const ElementType type = operation.inputs[1].type.element;
  return is_float(type) && type != ElementType::f32;
}

void allow_rounded_product(ElementType type, Expectation& expected) {
  for (Index index = 0; index < expected.value.size(); ++index) {
    double& bound = expected.bound(index);
    const double widened = widen_by_rounding(type, expected.value(index), bound);
    if (std::isnan(widened) && std::isfinite(expected.value(index))) {
      // Whatever does not overflow is still within half an ulp.
      expected.may_overflow(index) = true;
      bound += get_half_ulp(type, std::abs(expected.value(index)) + bound);
    } else {
      bound = widened;
    }
  }
}

void finish_propagated_bounds(Expectation& expected) {
  for (Index index = 0; index < expected.value.size(); ++index) {
    double& bound = expected.bound(index);
    if (std::isnan(bound)) {
      bound = kInfinity;
      expected.may_overflow(index) = true;
    } else if (bound > 0 && std::isfinite(expected.value(index))) {
      // The radii, and a target's unrounded intermediates, have double roundings of their own.
      bound += (bound * 0x1p20 + std::abs(expected.value(index))) * 0x1p-50;
    }
  }
  expected.has_signed_zeros = false;
}

// Returns whether `operation` addresses a cache with indices that are not known exactly.
bool has_uncertain_cache_index(const Operation& operation) {
  if (operation.op == Op::cache_write) return operation.has_radius(2);
  return operation.op == Op::attention && (operation.has_radius(3) || operation.has_radius(4));
}

Expectation expect_anything(const TensorType& type) {
  return {Array::Zero(get_row_count(type), get_column_count(type)),
          Array::Constant(get_row_count(type), get_column_count(type), kNan)};
}

}  // namespace

Expectation::Expectation(Array values)
    : value(std::move(values)),
      bound(Array::Zero(value.rows(), value.cols())),
      may_overflow(Mask::Zero(value.rows(), value.cols())) {}

Expectation::Expectation(Array values, Array bounds) : Expectation(std::move(values)) {
  bound = std::move(bounds);
}

bool is_view(Op op) { return op == Op::permute || op == Op::slice || op == Op::reshape; }

TensorType get_result_type(const Operation& operation) {
  return get_rule(operation.op).get_type(operation);
}

bool may_round_activations(const Operation& operation) {
  return operation.relaxations.rounds_activations && is_linear(operation.op) &&
         get_traits(operation.inputs[1].type.element).bits == 16;
}

bool is_unspecified(const Operation& operation) {
  if (!operation.relaxations.finite_only) return false;
  for (size_t input = 0; input < operation.inputs.size(); ++input) {
    const Array values = to_array(operation.inputs[input]);
    const bool is_mask = operation.op == Op::dense_attention && input == 3;
    if (!(is_mask ? (values < kInfinity).all() : values.allFinite())) return true;
    if (operation.has_radius(input) && get_radius(operation, input).hasNaN()) return true;
  }
  return false;
}

Expectation compute_expectation(const Operation& operation) {
  if (count_input_variants(operation) > 0) {
    return compute_expectation(InputVariant(operation, std::nullopt).get_operation());
  }
  const TensorType type = get_result_type(operation);
  Expectation expected = has_uncertain_cache_index(operation)
                             ? expect_anything(type)
                             : get_rule(operation.op).expect(operation);
  if (is_integral(type.element))
    expected.bound = (expected.bound == 0).select(expected.bound, kNan);
  if (operation.has_uncertain_input()) finish_propagated_bounds(expected);
  if (is_integral(type.element)) {
    // No relaxation applies to an integer, whose zero has no sign.
    expected.value += 0.0;
    expected.has_signed_zeros = true;
    return expected;
  }
  if (operation.relaxations.rounds_products && has_16_bit_operand(operation)) {
    allow_rounded_product(operation.inputs[1].type.element, expected);
  }
  const auto [relative, absolute] = operation.relaxations.tolerance;
  if (relative > 0 || absolute > 0) {
    // The tolerance is relative to the result for the target's own inputs.
    if (operation.has_uncertain_input()) expected.bound *= 1 + relative;
    expected.bound += get_finite_magnitude(expected.value) * relative + absolute;
    expected.has_signed_zeros = false;
  }
  return expected;
}

void allow_any_non_finite(const Operation& operation, Expectation& expected) {
  if (!operation.has_radius(0) && !operation.has_radius(1)) return;
  expected.may_overflow = expected.may_overflow || !expected.value.isFinite();
}

Array get_f32_values(const Operation& operation, size_t input) {
  Array values = to_array(operation.inputs[input]);
  if (operation.inputs[input].type.element != ElementType::i32) return values;
  return values.unaryExpr([](double value) { return round_to(ElementType::f32, value); });
}

Array get_radius(const Operation& operation, size_t input, int64_t first, Index row_count,
                 Index column_count) {
  if (!operation.has_radius(input)) return Array::Zero(row_count, column_count);
  return Eigen::Map<const Array>(operation.uncertainties[input]->radius.data() + first, row_count,
                                 column_count);
}

Array get_radius(const Operation& operation, size_t input) {
  const TensorType& type = operation.inputs[input].type;
  return get_radius(operation, input, 0, get_row_count(type), get_column_count(type));
}

Array get_radius_rows(const Operation& operation, size_t input, std::span<const int64_t> rows) {
  const Index column_count = get_column_count(operation.inputs[input].type);
  Array radius = Array::Zero(std::ssize(rows), column_count);
  for (Index row = 0; row < radius.rows() && operation.has_radius(input); ++row) {
    radius.row(row) = get_radius(operation, input, rows[row] * column_count, 1, column_count);
  }
  return radius;
}

}  // namespace temper::reference

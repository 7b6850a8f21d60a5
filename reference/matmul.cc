// Matrix multiplications: `dot` and `linear`. Both operands are stored as rows of length K.
#include <algorithm>
#include <cmath>

#include "reference/blocks.h"
#include "reference/expectation.h"
#include "reference/operand_rounding.h"
#include "reference/quantum.h"
#include "reference/rounding.h"
#include "reference/scalars.h"
#include "reference/views.h"

namespace temper::reference {
namespace {

struct RowSummary {
  double quantum = kInfinity;  // A power of two that divides every entry.
  double nonzero_count = 0;
  double max_scale = 0;  // Over the row's blocks.
  // The row contains a value that a kernel may turn into either an infinity or a NaN.
  bool may_be_non_finite = false;
};

// One operand of a matmul.
struct Operand {
  Array value;
  Array radius;     // Empty if `value` is exact.
  Array magnitude;  // At least the sum of the magnitudes of the parts that a kernel multiplies.
  Array conversion_error;  // What rounding to TF32 or 16 bits may lose. Empty if there is none.
  Array low;               // The low part of a 3xTF32 split. Empty otherwise.
  std::vector<RowSummary> rows;
};

// Floats

// TF32 is f32 without the low 13 bits.
double get_tf32_spacing(double magnitude) {
  return 2 * get_half_ulp(ElementType::f32, magnitude) * 0x1p13;
}

// Returns the error of truncating `magnitude` to TF32, which no rounding to nearest exceeds.
double get_tf32_error(double magnitude) {
  const double spacing = get_tf32_spacing(magnitude);
  return magnitude - std::floor(magnitude / spacing) * spacing;
}

// Returns the conversion error of the low part, for either rounding direction of the high part.
double get_tf32x3_error(double magnitude) {
  const double down = get_tf32_error(magnitude);
  return std::max(get_tf32_error(down),
                  get_tf32_error(std::min(down, get_tf32_spacing(magnitude) - down)));
}

// Sets the TF32 errors of `operand`. An uncertain entry may have any low bits.
void set_tf32_errors(Operand& operand, Precision precision) {
  const bool is_split = precision == Precision::tf32x3;
  operand.conversion_error =
      operand.magnitude.unaryExpr(is_split ? &get_tf32x3_error : &get_tf32_error);
  if (is_split) operand.low = operand.magnitude.unaryExpr(&get_tf32_error);
  for (Index index = 0; index < operand.radius.size(); ++index) {
    if (operand.radius(index) == 0) continue;
    const double spacing = get_tf32_spacing(operand.magnitude(index));
    operand.conversion_error(index) = is_split ? get_tf32_spacing(spacing) : spacing;
    if (is_split) operand.low(index) = spacing;
  }
}

// An uncertain entry may be nonzero, and a multiple of no particular power of two.
void add_radius_to_summaries(Operand& operand) {
  for (Index row = 0; row < operand.radius.rows(); ++row) {
    const auto radius = operand.radius.row(row);
    RowSummary& summary = operand.rows[row];
    if ((radius == 0).all()) continue;
    summary.quantum = 0;
    summary.nonzero_count =
        static_cast<double>((operand.value.row(row) != 0 || radius != 0).count());
    summary.max_scale += radius.maxCoeff();
  }
}

// `radius` is empty if `value` is exact.
Operand make_float_operand(Array value, Array radius, ElementType type, const KernelInfo& kernel) {
  Operand operand{.value = std::move(value), .radius = std::move(radius)};
  operand.magnitude = get_finite_magnitude(operand.value);
  if (operand.radius.size() > 0) operand.magnitude += operand.radius;
  // Tensor cores align by exponent fields, in which a subnormal counts as the smallest normal.
  const double smallest_normal = std::ldexp(1.0, get_traits(type).min_exponent);
  const auto get_aligned_magnitude = [&](double part) {
    return kernel.uses_tensor_cores && part > 0 ? std::max(part, smallest_normal) : part;
  };
  if (kernel.precision != Precision::ieee) set_tf32_errors(operand, kernel.precision);

  const bool is_ieee_fma = kernel.precision == Precision::ieee && !kernel.uses_tensor_cores;
  operand.rows.resize(operand.value.rows());
  for (Index row = 0; row < operand.value.rows(); ++row) {
    RowSummary summary;
    for (Index k = 0; k < operand.value.cols(); ++k) {
      const double entry = operand.value(row, k);
      summary.quantum = std::min(summary.quantum, get_quantum(entry));
      summary.nonzero_count += entry != 0 ? 1 : 0;
      if (is_ieee_fma) continue;
      double& magnitude = operand.magnitude(row, k);
      double low = 0;
      if (kernel.precision != Precision::ieee) {
        const bool is_split = kernel.precision == Precision::tf32x3;
        magnitude += is_split ? operand.low(row, k) : operand.conversion_error(row, k);
        if (is_split) low = operand.low(row, k) + operand.conversion_error(row, k);
        summary.may_be_non_finite |= !std::isfinite(entry) || magnitude >= 0x1p128;
      }
      magnitude = get_aligned_magnitude(magnitude) + get_aligned_magnitude(low);
    }
    operand.rows[row] = summary;
  }
  add_radius_to_summaries(operand);
  return operand;
}

// Returns an operand of a `linear` whose kernel declares `rounding`. `type` may be a block format.
Operand make_rounded_operand(Array value, Array radius, ElementType type,
                             OperandRounding rounding) {
  const bool is_f16 = rounding == OperandRounding::scaled_f16;
  const bool is_unchanged = type == (is_f16 ? ElementType::f16 : ElementType::bf16);
  Operand operand = make_float_operand(std::move(value), std::move(radius), type,
                                       {.uses_tensor_cores = is_unchanged});
  if (!is_unchanged) {
    RoundedOperand rounded = is_f16 ? round_rows_to_scaled_f16(operand.magnitude, operand.radius)
                                    : split_into_bf16_pairs(operand.magnitude, operand.radius);
    operand.conversion_error = std::move(rounded.error);
    operand.magnitude = std::move(rounded.magnitude);
  }
  // An infinity may be multiplied by a term that was rounded to 0, and a block may decode to one.
  for (Index row = 0; row < operand.value.rows(); ++row) {
    operand.rows[row].may_be_non_finite = !(operand.value.row(row).abs() <= kMaxFloat).all();
  }
  return operand;
}

// Returns the number of terms that `kernel` sums for each product of two entries.
double get_terms_per_product(const KernelInfo& kernel) {
  if (kernel.precision == Precision::tf32x3) return 3;
  return kernel.operand_rounding == OperandRounding::bf16_pair ? 2 : 1;
}

// Returns the error from converting the operands, before any summation.
Array get_conversion_error(const Operand& left, const Operand& right, Precision precision) {
  Array error = Array::Zero(left.value.rows(), right.value.rows());
  if (left.conversion_error.size() > 0)
    error += multiply_transposed(left.conversion_error, right.magnitude);
  if (right.conversion_error.size() > 0)
    error += multiply_transposed(left.magnitude, right.conversion_error);
  if (precision == Precision::tf32x3) error += multiply_transposed(left.low, right.low);
  return error;
}

// Returns the rounding error of one dot product. `total` is the sum of the products' magnitudes,
// and `min_magnitude` is a lower bound of the result's magnitude.
double get_summation_error(double total, double min_magnitude, const RowSummary& left,
                           const RowSummary& right, const KernelInfo& kernel) {
  if (total == 0 || is_sum_exact(total, left.quantum * right.quantum)) return 0;
  // Products with a zero are zero, and adding them is exact.
  const double term_count =
      std::min(left.nonzero_count, right.nonzero_count) * get_terms_per_product(kernel);
  if (!kernel.uses_tensor_cores) {
    if (term_count == 1) return 0;
    return get_rounding_error(term_count) * total +
           (1 + get_rounding_error(term_count)) * term_count * kUnderflowError;
  }
  // A single product of 11-bit numbers fits an f32.
  if (term_count == 1 && min_magnitude >= kMinNormal) return 0;
  // Each term may cause one truncation when it is aligned and one of the sum, and a truncation
  // counts as two roundings.
  return get_rounding_error(4 * term_count) * total +
         (1 + get_rounding_error(4 * term_count)) * 4 * term_count * kUnderflowError;
}

Expectation multiply_floats(const Operand& left, const Operand& right, const KernelInfo& kernel) {
  Expectation expected(multiply_transposed(left.value, right.value),
                       get_conversion_error(left, right, kernel.precision));
  if (left.radius.size() > 0) expected.bound += multiply_transposed(left.radius, right.magnitude);
  if (right.radius.size() > 0) expected.bound += multiply_transposed(left.magnitude, right.radius);
  const Array total = multiply_transposed(left.magnitude, right.magnitude);
  for (Index i = 0; i < total.rows(); ++i) {
    for (Index j = 0; j < total.cols(); ++j) {
      const double value = expected.value(i, j);
      double& bound = expected.bound(i, j);
      bound += get_summation_error(total(i, j), std::abs(value) - bound, left.rows[i],
                                   right.rows[j], kernel);
      expected.may_overflow(i, j) = (total(i, j) + bound > kMaxFloat && !std::isnan(value)) ||
                                    left.rows[i].may_be_non_finite ||
                                    right.rows[j].may_be_non_finite;
    }
  }
  return expected;
}

// Blocks

Operand make_block_operand(const TensorRef& tensor, Index first_row, Index row_count,
                           Array radius) {
  const ElementType type = tensor.type.element;
  const Index width = get_column_count(tensor.type);
  const int64_t stride = get_block_bytes(type);
  Operand operand{.value = Array(row_count, width),
                  .radius = std::move(radius),
                  .magnitude = Array(row_count, width)};
  operand.rows.resize(row_count);
  const std::byte* bytes = tensor.bytes.data() + first_row * width / get_block_size(type) * stride;
  Block block;
  for (Index row = 0; row < row_count; ++row) {
    RowSummary& summary = operand.rows[row];
    for (Index k = 0; k < width; k += block.size, bytes += stride) {
      unpack_block(type, bytes, block);
      summary.quantum =
          std::min({summary.quantum, get_quantum(block.scale), get_quantum(block.minimum)});
      summary.max_scale =
          std::max({summary.max_scale, std::abs(block.scale), std::abs(block.minimum)});
      block.get_values(&operand.value(row, k));
      block.get_magnitudes(&operand.magnitude(row, k));
    }
  }
  if (!std::isfinite(operand.magnitude.sum()))
    operand.magnitude = get_finite_magnitude(operand.magnitude);
  if (operand.radius.size() > 0) operand.magnitude += operand.radius;
  add_radius_to_summaries(operand);
  return operand;
}

// The activations are floats only in an InputVariant. Then each product may be a term, and their
// radius also stands for errors in the sums that a bias or a minimum multiplies.
Expectation multiply_blocks(const Operand& activations, const Operand& weights,
                            bool has_float_activations) {
  const auto width = static_cast<double>(weights.value.cols());
  // Every 16 values give at most two terms: the codes, and the bias or the minimum. A term is an
  // integer, converted and multiplied by a sub-block's multiplier and by two scales.
  const double relative = get_rounding_error((has_float_activations ? width : width / 8) + 4);
  // The product of the two scales may be computed first, and underflow or overflow before the
  // integers multiply it. Their sum is below this: 127 * 128 * (63 + 32) per value, in q6_k.
  const double max_integer_sum = width * 0x1p21;

  Expectation expected(multiply_transposed(activations.value, weights.value));
  const Array total = multiply_transposed(activations.magnitude, weights.magnitude);
  for (Index i = 0; i < total.rows(); ++i) {
    const RowSummary& x = activations.rows[i];
    const double max_x_scale =
        has_float_activations && width > 0 ? activations.magnitude.row(i).maxCoeff() : x.max_scale;
    for (Index j = 0; j < total.cols(); ++j) {
      const RowSummary& w = weights.rows[j];
      if (!is_sum_exact(total(i, j), x.quantum * w.quantum)) {
        expected.bound(i, j) =
            relative * total(i, j) + (1 + relative) * max_integer_sum * kUnderflowError;
      }
      const double max_magnitude =
          std::max(max_x_scale, 1.0) * std::max(w.max_scale, 1.0) * max_integer_sum;
      expected.may_overflow(i, j) = max_magnitude > kMaxFloat || std::isinf(w.max_scale);
    }
  }
  if (activations.radius.size() > 0) {
    expected.bound += multiply_transposed(
        activations.radius,
        has_float_activations ? weights.magnitude : get_finite_magnitude(weights.value));
  }
  return expected;
}

// Like get_radius(), but empty for an exact input.
Array find_radius(const Operation& operation, size_t input, int64_t first, Index row_count,
                  Index column_count) {
  if (!operation.has_radius(input)) return {};
  return get_radius(operation, input, first, row_count, column_count);
}

// Copies `block` into `result`, with its first element at (`row`, `column`).
void copy_block(const Expectation& block, Index row, Index column, Expectation& result) {
  const Index row_count = block.value.rows();
  const Index column_count = block.value.cols();
  result.value.block(row, column, row_count, column_count) = block.value;
  result.bound.block(row, column, row_count, column_count) = block.bound;
  result.may_overflow.block(row, column, row_count, column_count) = block.may_overflow;
}

// The dimensions of a dot. A vector counts as one row on the left, and as one column on the right.
struct DotShape {
  explicit DotShape(const Operation& operation) {
    const Extents& left = operation.inputs[0].type.shape;
    const Extents& right = operation.inputs[1].type.shape;
    depth = left.back();
    if (left.size() > 1) left_batch = left.first(left.size() - 2);
    if (right.size() > 1) right_batch = right.first(right.size() - 2);
    result = batch = get_broadcast_shape(left_batch, right_batch);
    if (left.size() > 1) result.push_back(row_count = left[left.size() - 2]);
    if (right.size() > 1) result.push_back(column_count = right.back());
  }

  Extents left_batch;
  Extents right_batch;
  Extents batch;
  Extents result;
  int64_t row_count = 1;
  int64_t column_count = 1;
  int64_t depth;
};

}  // namespace

TensorType get_dot_type(const Operation& operation) {
  return {ElementType::f32, DotShape(operation).result};
}

TensorType get_linear_type(const Operation& operation) {
  Extents shape = operation.inputs[0].type.shape;
  shape.back() = operation.inputs[1].type.shape[0];
  return {ElementType::f32, shape};
}

Expectation expect_dot(const Operation& operation) {
  const DotShape shape(operation);
  const std::vector<int64_t> left_indices = get_broadcast_sources(shape.left_batch, shape.batch);
  const std::vector<int64_t> right_indices = get_broadcast_sources(shape.right_batch, shape.batch);
  const ElementType type = operation.inputs[0].type.element;

  Expectation expected(Array(std::ssize(left_indices) * shape.row_count, shape.column_count));
  for (Index item = 0; item < std::ssize(left_indices); ++item) {
    const Index left_first = left_indices[item] * shape.row_count * shape.depth;
    const Index right_first = right_indices[item] * shape.depth * shape.column_count;
    const Operand left =
        make_float_operand(to_array(operation.inputs[0], left_first, shape.row_count, shape.depth),
                           find_radius(operation, 0, left_first, shape.row_count, shape.depth),
                           type, operation.kernel);
    const Operand right = make_float_operand(
        to_array(operation.inputs[1], right_first, shape.depth, shape.column_count).transpose(),
        find_radius(operation, 1, right_first, shape.depth, shape.column_count).transpose(), type,
        operation.kernel);
    copy_block(multiply_floats(left, right, operation.kernel), item * shape.row_count, 0, expected);
  }
  allow_any_non_finite(operation, expected);
  return expected;
}

Expectation expect_linear(const Operation& operation) {
  const TensorRef& weights = operation.inputs[1];
  const OperandRounding rounding = operation.kernel.operand_rounding;
  const bool is_quantized = !is_float(weights.type.element) && rounding == OperandRounding::none;
  const auto make_operand = [&](size_t input, Index first_row, Index row_count) {
    const TensorRef& tensor = operation.inputs[input];
    const Index width = get_column_count(tensor.type);
    Array radius = find_radius(operation, input, first_row * width, row_count, width);
    if (is_quantized && !is_float(tensor.type.element)) {
      return make_block_operand(tensor, first_row, row_count, std::move(radius));
    }
    Array value = to_array(tensor, first_row * width, row_count, width);
    const ElementType type = tensor.type.element;
    return rounding == OperandRounding::none
               ? make_float_operand(std::move(value), std::move(radius), type, operation.kernel)
               : make_rounded_operand(std::move(value), std::move(radius), type, rounding);
  };

  const Operand x = make_operand(0, 0, get_row_count(operation.inputs[0].type));
  const Index weight_row_count = get_row_count(weights.type);
  Expectation expected(Array(x.value.rows(), weight_row_count));
  for_each_chunk(operation.pool, weight_row_count, kChunkRowCount, [&](Index first, Index count) {
    const Operand chunk = make_operand(1, first, count);
    copy_block(is_quantized ? multiply_blocks(x, chunk, is_float(operation.inputs[0].type.element))
                            : multiply_floats(x, chunk, operation.kernel),
               0, first, expected);
  });
  allow_any_non_finite(operation, expected);
  return expected;
}

double get_addend_error(int64_t depth, const KernelInfo& kernel) {
  const double term_count = static_cast<double>(depth) * get_terms_per_product(kernel);
  return get_rounding_error(term_count * (kernel.uses_tensor_cores ? 4 : 1));
}

}  // namespace temper::reference

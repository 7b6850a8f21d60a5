// The expected value and error bound of one operation, and the rule that computes them for each op.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "reference/array.h"
#include "reference/operation.h"

namespace temper::reference {

// The arrays have one shape, whichever suits the op, and list the result in row-major order.
//
// A result passes if it is the rounding of some number within `bound` of `value`. Where `value` is
// an infinity or a NaN, the result must be the same. For a block format, `value` is the input of
// the quantization.
struct Expectation {
  // Expects exactly `values`, after rounding.
  explicit Expectation(Array values);
  Expectation(Array values, Array bounds);

  Array value;
  Array bound;
  // Where set, any infinity or NaN also passes. With an infinite bound, every value does.
  Mask may_overflow;
  // Whether the sign of a zero is specified, as it is for a copy or one operation but not for a
  // sum.
  bool has_signed_zeros = false;
  // If set, the result is the first input with these rows, in ascending order, replaced by `value`.
  std::optional<std::vector<int64_t>> replaced_rows;
};

bool is_view(Op op);

// These take an op that is neither a leaf nor a view.
TensorType get_result_type(const Operation& operation);
// The result must not be empty. The bounds cover every value that the inputs may have, and the
// declared relaxations.
Expectation compute_expectation(const Operation& operation);
// Whether `rounds_activations` applies to `operation`.
bool may_round_activations(const Operation& operation);
// Whether `finite_only` leaves the result of `operation` unspecified.
bool is_unspecified(const Operation& operation);

// These return the radii of input `input` in the layouts of to_array() and decode_rows(). They are
// zeros for an exact input.
Array get_radius(const Operation& operation, size_t input);
Array get_radius(const Operation& operation, size_t input, int64_t first, Index row_count,
                 Index column_count);
Array get_radius_rows(const Operation& operation, size_t input, std::span<const int64_t> rows);

// Returns the values of input `input` that an op which computes in f32 works on: i32 values are
// rounded.
Array get_f32_values(const Operation& operation, size_t input);

// Returns the i32 that is congruent to `value`.
inline double wrap_to_i32(int64_t value) { return static_cast<int32_t>(value); }

// For a sum of products: an infinity times an uncertain value may be either infinity, or NaN.
void allow_any_non_finite(const Operation& operation, Expectation& expected);

// Each op has a function for its result type, and one for its expectation. The expectation's bound
// includes the effect of the inputs' radii, and is NaN where an input that may be anything has an
// effect. An i32 or bool result is either exact, or may be anything.

// elementwise.cc
TensorType get_cast_type(const Operation& operation);
TensorType get_elementwise_type(const Operation& operation);
Expectation expect_cast(const Operation& operation);
Expectation expect_elementwise(const Operation& operation);

// reductions.cc
TensorType get_reduction_type(const Operation& operation);  // Also of `cumsum`.
Expectation expect_reduction(const Operation& operation);
Expectation expect_cumsum(const Operation& operation);

// selection.cc
TensorType get_concat_type(const Operation& operation);
TensorType get_top_k_type(const Operation& operation);
TensorType get_take_along_axis_type(const Operation& operation);
Expectation expect_concat(const Operation& operation);
Expectation expect_top_k(const Operation& operation);
Expectation expect_take_along_axis(const Operation& operation);

// indexed_linear.cc
TensorType get_indexed_linear_type(const Operation& operation);
Expectation expect_indexed_linear(const Operation& operation);

// matmul.cc
TensorType get_dot_type(const Operation& operation);
TensorType get_linear_type(const Operation& operation);
Expectation expect_dot(const Operation& operation);
Expectation expect_linear(const Operation& operation);
// Returns the relative error of a value that `kernel` uses as the initial accumulator of a sum of
// `depth` products.
double get_addend_error(int64_t depth, const KernelInfo& kernel);

// normalization.cc
Expectation expect_rms_norm(const Operation& operation);
Expectation expect_layer_norm(const Operation& operation);

// lookup.cc
TensorType get_gather_type(const Operation& operation);
Expectation expect_gather(const Operation& operation);
Expectation expect_cache_write(const Operation& operation);
// Returns `cache` with the rows at the indices `rows` replaced by those of `written`.
Tensor replace_rows(const TensorRef& cache, std::span<const int64_t> rows, const Tensor& written);

// attention.cc
Expectation expect_rope(const Operation& operation);
Expectation expect_softmax(const Operation& operation);
Expectation expect_attention(const Operation& operation);
TensorType get_dense_attention_type(const Operation& operation);
Expectation expect_dense_attention(const Operation& operation);

}  // namespace temper::reference

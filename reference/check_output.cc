#include "reference/check_output.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/compare.h"
#include "reference/expectation.h"
#include "reference/input_variants.h"
#include "reference/propagation.h"
#include "reference/rounding.h"
#include "reference/views.h"

namespace temper::reference {
namespace {

// Comparing these is a memcmp, which comparing spans of std::byte is not.
std::string_view as_text(const TensorRef& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()};
}

Tensor convert_to_f32(const TensorRef& tensor) {
  return encode({ElementType::f32, tensor.type.shape}, decode(tensor));
}

// Checks that `output`, which has the type of `allowed`, is one of its values.
Verdict check_membership(const BoundedTensor& allowed, const TensorRef& output) {
  Expectation expected(to_array(allowed.center));
  expected.has_signed_zeros = allowed.uncertainty.has_signed_zeros;
  std::ranges::copy(allowed.uncertainty.radius, expected.bound.data());
  expected.may_overflow = expected.bound.isNaN();
  expected.bound = expected.may_overflow.select(kInfinity, expected.bound);
  return is_scalar(output.type.element)
             ? compare_with_expectation(expected, {}, output)
             : compare_with_expectation(expected, {}, convert_to_f32(output));
}

std::optional<Mismatch> find_type_mismatch(const TensorType& type, const TensorRef& output) {
  if (output.type == type && output.bytes.size() == type.get_size_bytes()) return std::nullopt;
  return Mismatch{.message = fmt::format("the result is {} in {} bytes, expected {} in {}",
                                         to_string(output.type), output.bytes.size(),
                                         to_string(type), type.get_size_bytes())};
}

Verdict check_bounded_tensor(const BoundedTensor& allowed, const TensorRef& output) {
  if (auto mismatch = find_type_mismatch(allowed.center.type, output)) return {std::move(mismatch)};
  return output.bytes.empty() ? Verdict{} : check_membership(allowed, output);
}

Verdict check_computation(const Operation& operation, const TensorRef& output) {
  const TensorType type = get_result_type(operation);
  if (auto mismatch = find_type_mismatch(type, output)) return {std::move(mismatch)};
  if (type.get_element_count() == 0) return {};
  // The rules for block scales and for unchanged cache rows need the exact inputs.
  const bool needs_exact_inputs = !is_scalar(type.element) || operation.op == Op::cache_write;
  if (needs_exact_inputs && operation.has_uncertain_input()) {
    return check_membership(propagate_bounds(operation), output);
  }
  return compare_with_expectation(compute_expectation(operation), operation.inputs[0], output);
}

// Each variant has a tighter bound than their union. A failure is that of the closest variant.
Verdict check_input_variants(const Operation& operation, const TensorRef& output) {
  const size_t variant_count = count_input_variants(operation);
  if (variant_count == 0) return check_computation(operation, output);
  Verdict closest;
  for (size_t index = 0; index < variant_count; ++index) {
    Verdict verdict = check_computation(InputVariant(operation, index).get_operation(), output);
    if (!verdict.mismatch) return verdict;
    if (!closest.mismatch || verdict.mismatch->wrong_count <= closest.mismatch->wrong_count) {
      closest = std::move(verdict);
    }
  }
  return closest;
}

}  // namespace

ComparisonStats& ComparisonStats::operator+=(const ComparisonStats& other) {
  element_count += other.element_count;
  exact_count += other.exact_count;
  vacuous_count += other.vacuous_count;
  unsampled_count += other.unsampled_count;
  checksummed_count += other.checksummed_count;
  worst_ratio = std::max(worst_ratio, other.worst_ratio);
  return *this;
}

Verdict check_output(const Operation& operation, const TensorRef& output) {
  if (is_view(operation.op)) return check_bounded_tensor(propagate_bounds(operation), output);
  Verdict verdict = check_input_variants(operation, output);
  if (verdict.passed() || !is_unspecified(operation)) return verdict;
  const int64_t element_count = verdict.stats.element_count;
  return {.stats = {.element_count = element_count, .vacuous_count = element_count}};
}

Verdict check_output(Op op, const Attributes& attributes, std::span<const TensorRef> inputs,
                     const KernelInfo& kernel, const TensorRef& output) {
  return check_output({op, attributes, inputs, kernel}, output);
}

std::optional<Mismatch> find_difference(const TensorRef& actual, const TensorRef& expected) {
  if (actual.type == expected.type && as_text(actual) == as_text(expected)) {
    return std::nullopt;
  }
  return check_bounded_tensor({{expected.type, {expected.bytes.begin(), expected.bytes.end()}}},
                              actual)
      .mismatch;
}

Tensor evaluate(Op op, const Attributes& attributes, std::span<const TensorRef> inputs,
                ThreadPool* pool) {
  if (is_view(op)) return copy_view(op, attributes, inputs[0]);
  const KernelInfo default_kernel;
  const Operation operation{op, attributes, inputs, default_kernel, pool};
  const TensorType type = get_result_type(operation);
  if (type.get_element_count() == 0) return {type};
  const Expectation expected = compute_expectation(operation);
  const std::span<const double> values = get_values(expected.value);
  if (!expected.replaced_rows) return encode(type, values);
  return replace_rows(
      inputs[0], *expected.replaced_rows,
      encode({type.element, {expected.value.rows(), expected.value.cols()}}, values));
}

}  // namespace temper::reference

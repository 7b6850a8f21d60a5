// indexed_linear, as one `linear` for each expert.
#include <map>

#include "reference/expectation.h"
#include "reference/rounding.h"

namespace temper::reference {
namespace {

// Returns the `linear` of the rows `x_rows` of the activations with `expert`.
Expectation expect_expert(Operation operation, int64_t expert, std::span<const int64_t> x_rows) {
  const TensorRef& x = operation.inputs[0];
  const TensorRef& experts = operation.inputs[1];
  const int64_t width = get_column_count(x.type);
  const size_t row_bytes = TensorType{x.type.element, {width}}.get_size_bytes();
  Tensor rows{{x.type.element, {std::ssize(x_rows), width}}};
  for (const int64_t row : x_rows) {
    const auto bytes = x.bytes.subspan(row * row_bytes, row_bytes);
    rows.bytes.insert(rows.bytes.end(), bytes.begin(), bytes.end());
  }
  Uncertainty row_uncertainty;
  if (operation.has_radius(0)) {
    const Array radius = get_radius_rows(operation, 0, x_rows);
    row_uncertainty.radius.assign(radius.data(), radius.data() + radius.size());
  }
  const TensorType matrix{experts.type.element, {experts.type.shape[1], width}};
  const size_t matrix_bytes = matrix.get_size_bytes();
  const TensorRef inputs[] = {rows,
                              {matrix, experts.bytes.subspan(expert * matrix_bytes, matrix_bytes)}};
  const Uncertainty exact;
  const Uncertainty* const uncertainties[] = {&row_uncertainty, &exact};
  operation.op = Op::linear;
  operation.inputs = inputs;
  operation.uncertainties = uncertainties;
  operation.relaxations.tolerance = {};  // The caller applies it.
  return compute_expectation(operation);
}

}  // namespace

TensorType get_indexed_linear_type(const Operation& operation) {
  Extents shape = operation.inputs[2].type.shape;
  shape.push_back(operation.inputs[1].type.shape[1]);
  return {ElementType::f32, shape};
}

Expectation expect_indexed_linear(const Operation& operation) {
  const Extents& experts = operation.inputs[1].type.shape;
  const Array ids = to_array(operation.inputs[2]);
  const Array id_radius = get_radius(operation, 2);
  Expectation expected(Array::Constant(ids.size(), experts[1], kNan));
  std::map<int64_t, std::vector<int64_t>> output_rows_by_expert;
  for (Index row = 0; row < ids.size(); ++row) {
    const auto expert = static_cast<int64_t>(ids(row));
    if (id_radius(row) != 0) {
      expected.bound.row(row) = kNan;
    } else if (expert >= 0 && expert < experts[0]) {
      output_rows_by_expert[expert].push_back(row);
    }
  }
  const bool has_row_per_id = get_row_count(operation.inputs[0].type) == ids.size();
  for (const auto& [expert, output_rows] : output_rows_by_expert) {
    std::vector<int64_t> x_rows = output_rows;
    for (int64_t& row : x_rows) row /= has_row_per_id ? 1 : ids.cols();
    const Expectation product = expect_expert(operation, expert, x_rows);
    for (Index index = 0; index < std::ssize(output_rows); ++index) {
      expected.value.row(output_rows[index]) = product.value.row(index);
      expected.bound.row(output_rows[index]) = product.bound.row(index);
      expected.may_overflow.row(output_rows[index]) = product.may_overflow.row(index);
    }
  }
  return expected;
}

}  // namespace temper::reference

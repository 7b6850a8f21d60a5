// For C = A B^T and random weights w, w^T C must equal (w^T A) B^T. That gives a residual for each
// line of B. The products of the worst line are then computed, to find its worst element.
#include "reference/checksum.h"

#include <algorithm>
#include <cmath>

#include "reference/array.h"
#include "reference/quantum.h"
#include "reference/rounding.h"
#include "reference/views.h"

namespace temper::reference {
namespace {

// With exact inputs, the weighted sums of 2^21 lines are still exact in a double.
constexpr int64_t kMaxWeight = 256;
constexpr int64_t kChunkValueCount = 8192;

// A row-major matrix inside a tensor. Its lines are its rows, or its columns if it is transposed.
struct Matrix {
  const TensorRef* tensor;
  int64_t first;
  int64_t row_count;
  int64_t column_count;
  bool is_transposed;

  int64_t get_line_count() const { return is_transposed ? column_count : row_count; }
  Matrix transpose() const { return {tensor, first, row_count, column_count, !is_transposed}; }
  int64_t get_position(int64_t line, int64_t index) const {
    return first + (is_transposed ? index * column_count + line : line * column_count + index);
  }

  Array read_line(int64_t line) const {
    if (!is_transposed) return to_array(*tensor, get_position(line, 0), 1, column_count);
    Array values(1, row_count);
    for (Index row = 0; row < row_count; ++row) {
      decode(*tensor, get_position(line, row), {&values(row), 1});
    }
    return values;
  }

  // Returns the dot product of each line with `vector`. Both are single rows.
  Array multiply_lines(const Array& vector) const {
    Array result = Array::Zero(1, get_line_count());
    const int64_t chunk_size = std::max<int64_t>(kChunkValueCount / column_count, 1);
    for (int64_t row = 0; row < row_count; row += chunk_size) {
      const Array chunk = to_array(*tensor, first + row * column_count,
                                   std::min(chunk_size, row_count - row), column_count);
      for (Index index = 0; index < chunk.rows(); ++index) {
        if (is_transposed) {
          result.row(0) += chunk.row(index) * vector(row + index);
        } else {
          result(row + index) = (chunk.row(index) * vector.row(0)).sum();
        }
      }
    }
    return result;
  }
};

// Element i of line j of `output` is the product of line j of `large` and line i of `small`.
struct Product {
  Matrix large;
  Matrix small;
  Matrix output;
};

Product make_product(const Matrix& left, const Matrix& right, const Matrix& output) {
  if (left.get_line_count() > right.get_line_count()) return {left, right, output};
  return {right, left, output.transpose()};
}

std::vector<Product> list_products(const Operation& operation, const TensorRef& output) {
  const TensorRef& left = operation.inputs[0];
  const TensorRef& right = operation.inputs[1];
  const int64_t depth = get_column_count(left.type);
  if (operation.op == Op::linear) {
    const int64_t token_count = get_row_count(left.type);
    const int64_t row_count = get_row_count(right.type);
    return {make_product({&left, 0, token_count, depth, false},
                         {&right, 0, row_count, depth, false},
                         {&output, 0, token_count, row_count, false})};
  }
  const auto get_batch = [](const Extents& shape) {
    return shape.first(std::max<size_t>(shape.size(), 2) - 2);
  };
  const Extents left_batch = get_batch(left.type.shape);
  const Extents right_batch = get_batch(right.type.shape);
  const Extents batch = get_broadcast_shape(left_batch, right_batch);
  const std::vector<int64_t> left_items = get_broadcast_sources(left_batch, batch);
  const std::vector<int64_t> right_items = get_broadcast_sources(right_batch, batch);
  const int64_t m = left.type.get_rank() > 1 ? left.type.shape[left_batch.size()] : 1;
  const int64_t n = right.type.get_rank() > 1 ? right.type.shape.back() : 1;
  std::vector<Product> products;
  products.reserve(left_items.size());
  for (int64_t item = 0; item < std::ssize(left_items); ++item) {
    products.push_back(make_product({&left, left_items[item] * m * depth, m, depth, false},
                                    {&right, right_items[item] * depth * n, depth, n, true},
                                    {&output, item * m * n, m, n, false}));
  }
  return products;
}

struct Residual {
  double magnitude = -1;
  int64_t index = 0;
};

// Ignores the entries whose expected value is not finite.
Residual find_largest_residual(const Array& actual, const Array& expected) {
  Residual largest;
  for (Index index = 0; index < actual.size(); ++index) {
    if (!std::isfinite(expected(index))) continue;
    const double magnitude =
        std::isnan(actual(index)) ? kInfinity : std::abs(actual(index) - expected(index));
    if (magnitude > largest.magnitude) largest = {magnitude, index};
  }
  return largest;
}

// A wrong element with bits below those of every correct one may be lost in a checksum's rounding.
int64_t find_smallest_quantum(const TensorRef& output) {
  const int64_t count = output.type.get_element_count();
  double smallest = kInfinity;
  int64_t position = 0;
  for (int64_t first = 0; first < count; first += kChunkValueCount) {
    const Array chunk = to_array(output, first, 1, std::min(kChunkValueCount, count - first));
    for (Index index = 0; index < chunk.size(); ++index) {
      if (get_quantum(chunk(index)) >= smallest) continue;
      smallest = get_quantum(chunk(index));
      position = first + index;
    }
  }
  return position;
}

}  // namespace

ChecksumResult find_suspect_elements(const Operation& operation, const TensorRef& output,
                                     Random& random) {
  if (get_column_count(operation.inputs[0].type) == 0) return {};
  const std::vector<Product> products = list_products(operation, output);
  Array weights(1, products.front().small.get_line_count());
  for (Index index = 0; index < weights.size(); ++index) {
    const double sign = random.next_bool(0.5) ? 1 : -1;
    weights(index) = sign * static_cast<double>(random.next_in_range(kMaxWeight / 2, kMaxWeight));
  }

  ChecksumResult result{{find_smallest_quantum(output)}};
  const Product* worst_product = &products.front();
  Residual worst_line;
  for (const Product& product : products) {
    const Array expected =
        product.large.multiply_lines(product.small.transpose().multiply_lines(weights));
    result.covered_count += expected.isFinite().count() * weights.size();
    const Residual line = find_largest_residual(product.output.multiply_lines(weights), expected);
    if (line.magnitude <= worst_line.magnitude) continue;
    worst_line = line;
    worst_product = &product;
  }
  const auto& [large, small, actual] = *worst_product;
  const Residual element = find_largest_residual(
      actual.read_line(worst_line.index), small.multiply_lines(large.read_line(worst_line.index)));
  result.positions.push_back(actual.get_position(worst_line.index, element.index));
  return result;
}

}  // namespace temper::reference

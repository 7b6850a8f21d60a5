// Ops that copy rows by index: gather and cache_write.
#include <algorithm>
#include <map>

#include "reference/expectation.h"
#include "reference/rounding.h"

namespace temper::reference {

TensorType get_gather_type(const Operation& operation) {
  return {ElementType::f32, {operation.inputs[1].type.shape[0], operation.inputs[0].type.shape[1]}};
}

// Exact for every format: a scale, a sub-block's multiplier and a code have 24 bits in total, so
// only adding a minimum rounds.
Expectation expect_gather(const Operation& operation) {
  const TensorRef& table = operation.inputs[0];
  const Index column_count = get_column_count(table.type);
  const std::vector<double> ids = decode(operation.inputs[1]);
  Array rows = Array::Constant(std::ssize(ids), column_count, kNan);
  Array radius = Array::Zero(rows.rows(), column_count);
  Mask may_overflow = Mask::Zero(rows.rows(), column_count);
  for (Index row = 0; row < rows.rows(); ++row) {
    const auto id = static_cast<int64_t>(ids[row]);
    if (operation.has_radius(1) && operation.uncertainties[1]->radius[row] != 0) {
      radius.row(row) = kNan;
      continue;
    }
    if (id < 0 || id >= get_row_count(table.type)) continue;
    rows.row(row) = to_array(table, id * column_count, 1, column_count);
    if (operation.has_radius(0)) radius.row(row) = get_radius_rows(operation, 0, {&id, 1});
    // An infinite scale gives NaN if the bias is multiplied out, and an infinity if not.
    if (!is_float(table.type.element)) may_overflow.row(row) = rows.row(row).isInf();
  }
  Expectation expected(std::move(rows), std::move(radius));
  expected.may_overflow = std::move(may_overflow);
  expected.has_signed_zeros = is_float(table.type.element);
  return expected;
}

Expectation expect_cache_write(const Operation& operation) {
  const Extents& cache = operation.inputs[0].type.shape;
  const int64_t page_count = cache[0];
  const int64_t head_count = cache[1];
  const int64_t page_size = cache[2];
  const std::vector<double> slots = decode(operation.inputs[2]);

  std::map<int64_t, int64_t> source_of_row;
  for (int64_t token = 0; token < std::ssize(slots); ++token) {
    const auto slot = static_cast<int64_t>(slots[token]);
    if (slot < 0 || slot >= page_count * page_size) continue;
    for (int64_t head = 0; head < head_count; ++head) {
      const int64_t row = (slot / page_size * head_count + head) * page_size + slot % page_size;
      source_of_row[row] = token * head_count + head;
    }
  }

  std::vector<int64_t> rows;
  std::vector<int64_t> sources;
  for (const auto& [row, source] : source_of_row) {
    rows.push_back(row);
    sources.push_back(source);
  }
  Expectation expected(decode_rows(operation.inputs[1], sources),
                       get_radius_rows(operation, 1, sources));
  expected.has_signed_zeros = true;
  expected.replaced_rows = std::move(rows);
  return expected;
}

Tensor replace_rows(const TensorRef& cache, std::span<const int64_t> rows, const Tensor& written) {
  Tensor result{cache.type, {cache.bytes.begin(), cache.bytes.end()}};
  const int64_t row_bytes = std::ssize(cache.bytes) / get_row_count(cache.type);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    std::copy_n(written.bytes.begin() + row * row_bytes, row_bytes,
                result.bytes.begin() + rows[row] * row_bytes);
  }
  return result;
}

}  // namespace temper::reference

#include "reference/array.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/gemm/gemm.h"

namespace temper::reference {
namespace {

auto* select_gemm() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return &gemm_avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &gemm_avx2;
#endif
  return &gemm_portable;
}

}  // namespace

int64_t get_column_count(const TensorType& type) {
  return type.get_rank() == 0 ? 1 : type.shape.back();
}

int64_t get_row_count(const TensorType& type) {
  return type.get_rank() == 0 ? 1 : type.shape.first(type.get_rank() - 1).get_product();
}

Array to_array(const TensorRef& tensor) {
  return to_array(tensor, 0, get_row_count(tensor.type), get_column_count(tensor.type));
}

Array to_array(const TensorRef& tensor, int64_t first, Index row_count, Index column_count) {
  Array array(row_count, column_count);
  decode(tensor, first, {array.data(), static_cast<size_t>(array.size())});
  return array;
}

Array decode_rows(const TensorRef& tensor, std::span<const int64_t> rows) {
  const int64_t column_count = get_column_count(tensor.type);
  Array array(std::ssize(rows), column_count);
  for (Index row = 0; row < array.rows(); ++row) {
    decode(tensor, rows[row] * column_count,
           {array.data() + row * column_count, static_cast<size_t>(column_count)});
  }
  return array;
}

Array multiply_transposed(const Array& left, const Array& right) {
  Array products(left.rows(), right.rows());
  select_gemm()(
      {left.data(), right.data(), products.data(), left.rows(), right.rows(), left.cols()});
  return products;
}

void for_each_chunk(ThreadPool* pool, Index total, Index chunk_size,
                    const std::function<void(Index first, Index count)>& visit) {
  const auto visit_range = [&](Index first, Index end) {
    for (; first < end; first += chunk_size) visit(first, std::min(chunk_size, end - first));
  };
  pool != nullptr ? pool->parallel_for(total, chunk_size, visit_range) : visit_range(0, total);
}

Array get_finite_magnitude(const Array& x) {
  return x.unaryExpr([](double value) { return std::isfinite(value) ? std::abs(value) : 0.0; });
}

Array compute_exp(const Array& x) {
  return x.unaryExpr([](double value) { return std::exp(value); });
}

Array silu(const Array& x) { return x / (1 + compute_exp(-x)); }

Array gelu_tanh(const Array& x) {
  return x / 2 * (1 + (std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x.cube())).tanh());
}

Array gelu_erf(const Array& x) {
  return x / 2 * (1 + (x / std::numbers::sqrt2).unaryExpr([](double z) { return std::erf(z); }));
}

}  // namespace temper::reference

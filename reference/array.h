// The Eigen array type in which the reference computes. Only the reference's sources include this.
#pragma once

#include <Eigen/Core>
#include <cstdint>
#include <functional>
#include <span>

#include "reference/tensor.h"
#include "runtime/base/thread_pool.h"

namespace temper::reference {

using Eigen::Index;
// A tensor's last axis forms the columns, and all its other axes are flattened into the rows.
using Array = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Mask = Eigen::Array<bool, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

inline std::span<const double> get_values(const Array& array) {
  return {array.data(), static_cast<size_t>(array.size())};
}

int64_t get_column_count(const TensorType& type);
int64_t get_row_count(const TensorType& type);

Array to_array(const TensorRef& tensor);
// Decodes `row_count` x `column_count` consecutive values of `tensor`, starting at element `first`.
Array to_array(const TensorRef& tensor, int64_t first, Index row_count, Index column_count);
// Decodes the rows of `tensor` with the indices `rows`.
Array decode_rows(const TensorRef& tensor, std::span<const int64_t> rows);

// Entry (i, j) is the dot product of row i of `left` and row j of `right`.
Array multiply_transposed(const Array& left, const Array& right);

// Calls visit(first, count) for consecutive chunks of [0, total), on `pool` if it is not null. The
// chunks, and therefore the results, do not depend on the thread count.
void for_each_chunk(ThreadPool* pool, Index total, Index chunk_size,
                    const std::function<void(Index first, Index count)>& visit);

// A weight matrix is decoded this many rows at a time: a multiple of Eigen's GEMM tile that fits
// the CPU cache.
inline constexpr Index kChunkRowCount = 48;

// Returns |x|, or 0 where x is not finite: infinities and NaNs decide a result's class, not its
// error.
Array get_finite_magnitude(const Array& x);

// Elementwise std::exp. Eigen's own exp clamps its argument, and so never returns 0.
Array compute_exp(const Array& x);

Array silu(const Array& x);
Array gelu_tanh(const Array& x);
Array gelu_erf(const Array& x);

}  // namespace temper::reference

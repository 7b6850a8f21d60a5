#include "reference/gemm/gemm.h"

#include <Eigen/Core>

namespace temper::reference {

void TEMPER_GEMM(const Gemm& gemm) {
  using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const Eigen::Map<const Matrix> left(gemm.left, gemm.row_count, gemm.depth);
  const Eigen::Map<const Matrix> right(gemm.right, gemm.column_count, gemm.depth);
  Eigen::Map<Matrix>(gemm.result, gemm.row_count, gemm.column_count).noalias() =
      left * right.transpose();
}

}  // namespace temper::reference

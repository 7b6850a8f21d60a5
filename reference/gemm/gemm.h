// Eigen's matrix multiplication, where `verify` spends most of its time. Eigen selects its vector
// width at compile time, so gemm.cc is compiled once per width.
#pragma once

#include <cstddef>

namespace temper::reference {

// products = left * transpose(right). All are row-major.
struct Gemm {
  const double* left;
  const double* right;
  double* result;
  ptrdiff_t row_count;
  ptrdiff_t column_count;
  ptrdiff_t depth;
};

void gemm_portable(const Gemm& gemm);
// Only on x86-64.
void gemm_avx2(const Gemm& gemm);
void gemm_avx512(const Gemm& gemm);

}  // namespace temper::reference

#include "reference/gemm/gemm.h"

#include <gmock/gmock.h>

#include <numeric>
#include <vector>

namespace temper::reference {
namespace {

// The other tests use only the widest vector width.
TEST(Gemm, IsExactOnIntegersAtEveryWidth) {
  std::vector versions = {&gemm_portable};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    versions.push_back(&gemm_avx2);
  if (__builtin_cpu_supports("avx512f")) versions.push_back(&gemm_avx512);
#endif
  constexpr ptrdiff_t kRowCount = 7;
  constexpr ptrdiff_t kColumnCount = 45;
  constexpr ptrdiff_t kDepth = 37;
  std::vector<double> values((kRowCount + kColumnCount) * kDepth);
  for (size_t index = 0; index < values.size(); ++index)
    values[index] = static_cast<double>(index * index % 101);
  const double* left = values.data();
  const double* right = left + kRowCount * kDepth;
  std::vector<double> expected;
  for (ptrdiff_t index = 0; index < kRowCount * kColumnCount; ++index) {
    const double* row = left + index / kColumnCount * kDepth;
    expected.push_back(
        std::inner_product(row, row + kDepth, right + index % kColumnCount * kDepth, 0.0));
  }
  for (auto* gemm : versions) {
    std::vector<double> products(expected.size());
    gemm({left, right, products.data(), kRowCount, kColumnCount, kDepth});
    EXPECT_EQ(products, expected);
  }
}

}  // namespace
}  // namespace temper::reference

#include "runtime/quantize/approximate_matmul.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "runtime/base/random.h"
#include "runtime/quantize/codec.h"

namespace temper {
namespace {

using enum ElementType;

// Returns normally distributed rows of differing magnitudes.
std::vector<float> make_random_rows(int64_t row_count, int64_t column_count, Random& random) {
  std::vector<float> values;
  for (int64_t row = 0; row < row_count; ++row) {
    const double size = std::exp2(static_cast<double>(row % 9 - 4));
    for (int64_t index = 0; index < column_count; ++index)
      values.push_back(static_cast<float>(size * random.next_normal()));
  }
  return values;
}

// Rounding moves a row by at most sqrt(column_count) / 2, relative to kApproximateRowNorm. The
// tolerance doubles that for float rounding.
void expect_near_dot(float actual, const float* left, const float* right, int64_t column_count) {
  double dot = 0;
  double left_squares = 0;
  double right_squares = 0;
  for (int64_t index = 0; index < column_count; ++index) {
    dot += double{left[index]} * right[index];
    left_squares += double{left[index]} * left[index];
    right_squares += double{right[index]} * right[index];
  }
  ASSERT_NEAR(actual, dot,
              2 * std::sqrt(left_squares * right_squares * column_count) / kApproximateRowNorm);
}

TEST(ApproximateMatmul, IsWithinItsRoundingAtRaggedSizes) {
  Random random(1);
  ThreadPool pool(3);
  for (const InstructionSet set : get_supported_instruction_sets()) {
    for (const auto& [type, token_count, row_count, column_count] :
         {std::tuple(f32, 1, 1, 1), {f16, 67, 103, 33}, {bf16, 5, 13, 576}}) {
      SCOPED_TRACE(fmt::format("{} on {}", get_name(type), get_name(set)));
      const std::vector<float> left = make_random_rows(token_count, column_count, random);
      std::vector<float> right = make_random_rows(row_count, column_count, random);
      const TensorType matrix{type, {row_count, column_count}};
      std::vector<std::byte> bytes(matrix.get_size_bytes());
      ASSERT_TRUE(WeightEncoder(type).encode(right, bytes.data()));
      decode_weights(type, bytes.data(), right);
      std::vector<float> outputs(size_t{1} * token_count * row_count, NAN);
      approximate_matmul(set, left, matrix, bytes.data(), outputs.data(), pool);
      for (int64_t index = 0; index < std::ssize(outputs) && !HasFailure(); ++index) {
        expect_near_dot(outputs[index], &left[index / row_count * column_count],
                        &right[index % row_count * column_count], column_count);
      }
    }
  }
}

TEST(ApproximateMatmul, HandlesParallelZeroAndNanRows) {
  constexpr int64_t kColumnCount = 4096;
  ThreadPool pool(1);
  // A flat row, a spike, zeros and a NaN.
  std::vector<float> rows(4 * kColumnCount);
  std::fill_n(rows.begin(), kColumnCount, -3);
  rows[kColumnCount + 7] = 1e6;
  rows.back() = NAN;
  for (const InstructionSet set : get_supported_instruction_sets()) {
    std::vector<float> outputs(16);
    approximate_matmul(set, rows, {f32, {4, kColumnCount}}, std::as_bytes(std::span(rows)).data(),
                       outputs.data(), pool);
    for (int64_t row = 0; row < 3; ++row) {
      expect_near_dot(outputs[5 * row], &rows[row * kColumnCount], &rows[row * kColumnCount],
                      kColumnCount);
      EXPECT_TRUE(std::isnan(outputs[4 * row + 3]) && std::isnan(outputs[12 + row]));
    }
  }
}

}  // namespace
}  // namespace temper

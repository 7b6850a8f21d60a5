#include <bit>
#include <cmath>

#include "reference/scalars.h"
#include "reference/testing.h"

namespace temper::reference {
namespace {

using enum ElementType;

const KernelInfo kScaledF16{.uses_tensor_cores = true,
                            .operand_rounding = OperandRounding::scaled_f16};
const KernelInfo kBf16Pair{.uses_tensor_cores = true,
                           .operand_rounding = OperandRounding::bf16_pair};

// Returns the product of one token `x` and one row of weights of `type` that selects x[index].
OperationTestCase make_selection(const Floats& x, size_t index, ElementType type,
                                 const KernelInfo& kernel) {
  Floats weights(x.size());
  weights[index] = 1;
  const Extents shape{1, std::ssize(x)};
  return {Op::linear, {make_tensor(shape, x), make_tensor(shape, weights, type)}, {}, kernel};
}

float round_scaled(ElementType type, float value, int exponent) {
  return std::ldexp(static_cast<float>(round_to(type, std::ldexp(value, -exponent))), exponent);
}

TEST(OperandRounding, ScaledF16AcceptsElevenBitsAtEveryScale) {
  for (const int exponent : {-120, -30, 0, 20, 120}) {
    const float x = std::ldexp(1.2345678F, exponent);
    const OperationTestCase test_case = make_selection({x, x / 2}, 0, f16, kScaledF16);
    EXPECT_TRUE(test_case.accepts({round_scaled(f16, x, exponent)}));
    EXPECT_FALSE(test_case.accepts({round_scaled(bf16, x, exponent) * (1 + 0x1p-10F)}));
    EXPECT_FALSE(make_selection({x, x / 2}, 0, f16, {}).accepts({round_scaled(f16, x, exponent)}));
  }
}

TEST(OperandRounding, ScaledF16RejectsOverflowAndUnderflowOfAnUnscaledRow) {
  EXPECT_FALSE(make_selection({1e5F, 1}, 0, f16, kScaledF16).accepts({HUGE_VALF}));
  EXPECT_FALSE(make_selection({1e5F, 1}, 0, f16, kScaledF16).accepts({65504}));
  EXPECT_FALSE(make_selection({1e-9F, 0}, 0, f16, kScaledF16).accepts({0}));
  // An entry far below the largest of its row may underflow.
  EXPECT_TRUE(make_selection({1e-9F, 1}, 0, f16, kScaledF16).accepts({0}));
}

TEST(OperandRounding, RepresentableOperandsStayExact) {
  for (const auto& [type, kernel] : {std::pair(f16, kScaledF16), {bf16, kBf16Pair}}) {
    const OperationTestCase test_case{
        Op::linear,
        {make_tensor({1, 3}, {2047, -3, 1}), make_tensor({1, 3}, {1, 1, 5}, type)},
        {},
        kernel};
    EXPECT_EQ(test_case.check(Floats{2049}).stats.exact_count, 1);
    EXPECT_FALSE(test_case.accepts({std::nextafter(2049.0F, 0.0F)}));
  }
}

TEST(OperandRounding, Bf16PairRejectsAMissingLowTerm) {
  const float x = 1.2345678F;
  const auto high = std::bit_cast<float>(std::bit_cast<uint32_t>(x) & 0xffff0000U);
  const OperationTestCase test_case = make_selection({x, 3}, 0, bf16, kBf16Pair);
  EXPECT_TRUE(test_case.accepts({high + round_scaled(bf16, x - high, 0)}));
  EXPECT_FALSE(test_case.accepts({high}));
  EXPECT_FALSE(test_case.accepts({round_scaled(f16, x, 0)}));
}

TEST(OperandRounding, DoesNotApplyToADot) {
  const float x = 1.2345678F;
  const OperationTestCase test_case{
      Op::dot, {make_tensor({1}, {x}), make_tensor({1}, {1})}, {}, kScaledF16};
  EXPECT_FALSE(test_case.accepts({round_scaled(f16, x, 0)}));
}

TEST(OperandRounding, AttentionAcceptsF16TermsButNotBf16Terms) {
  // The scores are 0 and -0.5, and only the second position has a non-zero value.
  OperationTestCase test_case{
      Op::attention,
      {make_tensor({1, 1, 1}, {1}), make_tensor({1, 1, 2, 1}, {0, -0.5F}, f16),
       make_tensor({1, 1, 2, 1}, {0, 1}, f16), make_tensor({1, 1}, {0}, i32),
       make_tensor({1, 3}, {0, 0, 2}, i32)}};
  const float term = std::exp(-0.5F);
  EXPECT_FALSE(test_case.accepts({round_scaled(f16, term, 0) / (1 + term)}));
  test_case.kernel = kScaledF16;
  EXPECT_TRUE(test_case.accepts({round_scaled(f16, term, 0) / (1 + term)}));
  EXPECT_FALSE(test_case.accepts({round_scaled(bf16, term, 0) / (1 + term)}));
}

}  // namespace
}  // namespace temper::reference

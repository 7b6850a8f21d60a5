// The elementwise ops, reductions and selections, against values worked out from their contracts.
#include <gmock/gmock.h>

#include <cmath>

#include "reference/propagation.h"
#include "reference/testing.h"

namespace temper::reference {
namespace {

using enum ElementType;
using testing::ElementsAre;
using testing::IsNan;

Tensor make_integers(const Extents& shape, const std::vector<double>& values) {
  return encode({i32, shape}, values);
}

std::vector<double> compute(Op op, std::vector<Tensor> inputs, const Attributes& attributes = {}) {
  return decode(OperationTestCase{op, std::move(inputs), attributes}.compute_expected());
}

std::vector<double> cast(const Floats& values, ElementType type) {
  return compute(Op::cast, {make_tensor({std::ssize(values)}, values)}, {.type = type});
}

TEST(Cast, RoundsToFloat8WithoutSaturating) {
  EXPECT_THAT(cast({17, 19, 464, 465, -INFINITY, 0x1p-10F, 0x1.8p-10F}, f8_e4m3),
              ElementsAre(16, 20, 448, IsNan(), IsNan(), 0, 0x1p-9));
  EXPECT_THAT(cast({9, 11, 61439, -61440, NAN, 0x1.8p-16F}, f8_e5m2),
              ElementsAre(8, 12, 57344, -INFINITY, IsNan(), 0x1p-15));
  const OperationTestCase overflow{Op::cast, {make_tensor({1}, {500})}, {.type = f8_e4m3}};
  EXPECT_TRUE(overflow.accepts({NAN}));
  EXPECT_FALSE(overflow.accepts({448}));
  EXPECT_FALSE(
      (OperationTestCase{Op::cast, {make_tensor({1}, {448})}, {.type = f8_e4m3}}.accepts({NAN})));
}

TEST(Cast, TruncatesAndSaturatesToIntegers) {
  EXPECT_THAT(cast({-1.9F, 2.9F, 3e9F, -INFINITY, NAN}, i32),
              ElementsAre(-1, 2, INT32_MAX, INT32_MIN, 0));
  EXPECT_THAT(cast({-0.0F, 1e-45F, NAN}, boolean), ElementsAre(0, 1, 1));
}

TEST(Elementwise, IntegersWrapAndAreNotRoundedToF32) {
  const Tensor large = make_integers({2}, {INT32_MAX, 16'777'217});
  EXPECT_THAT(compute(Op::add, {large, make_integers({}, {2})}),
              ElementsAre(INT32_MIN + 1, 16'777'219));
  EXPECT_THAT(compute(Op::mul, {large, large}), ElementsAre(1, 33'554'433));
  EXPECT_THAT(compute(Op::less, {make_integers({}, {16'777'216}), large}), ElementsAre(1, 1));
  EXPECT_THAT(compute(Op::div, {make_integers({2}, {7, -1}), make_integers({2}, {2, 0})}),
              ElementsAre(3.5, -INFINITY));
}

TEST(Elementwise, MaximumPropagatesNanFromEitherSide) {
  const Tensor left = make_tensor({3}, {NAN, 1, 2});
  const Tensor right = make_tensor({3}, {1, NAN, -INFINITY});
  EXPECT_THAT(compute(Op::maximum, {left, right}), ElementsAre(IsNan(), IsNan(), 2));
  EXPECT_THAT(compute(Op::minimum, {left, right}), ElementsAre(IsNan(), IsNan(), -INFINITY));
  EXPECT_THAT(compute(Op::less, {right, left}), ElementsAre(0, 0, 1));
  EXPECT_FALSE((OperationTestCase{Op::relu, {left}}.accepts({0, 1, 2})));
}

TEST(Elementwise, FunctionsAreBoundedRelativeToTheirResult) {
  for (const Op op : {Op::exp, Op::log, Op::sqrt, Op::rsqrt, Op::tanh, Op::sigmoid}) {
    for (const float x : {1e-9F, 1.0001F, 30.0F}) {
      const OperationTestCase test_case{op, {make_tensor({1}, {x})}};
      const float expected = decode_floats(test_case.compute_expected())[0];
      EXPECT_EQ(test_case.accepts({expected * (1 + 0x1p-23F)}), op != Op::sqrt) << get_name(op);
      EXPECT_FALSE(test_case.accepts({expected * (1 + 0x1p-19F)})) << get_name(op) << ' ' << x;
    }
  }
}

TEST(Reductions, FollowNumPy) {
  const Tensor x = make_tensor({2, 3}, {1, 2, 3, 4, NAN, 6});
  EXPECT_THAT(compute(Op::sum, {x}, {.axes = {0}}), ElementsAre(5, IsNan(), 9));
  EXPECT_THAT(compute(Op::max, {x}, {.axes = {-1}}), ElementsAre(3, IsNan()));
  EXPECT_THAT(compute(Op::cumsum, {x}, {.axis = 1}), ElementsAre(1, 3, 6, 4, IsNan(), IsNan()));
  const Tensor flags = make_tensor({4}, {1, 0, 1, 1}, boolean);
  EXPECT_THAT(compute(Op::sum, {flags}, {.axes = {0}}), ElementsAre(3));
  EXPECT_THAT(compute(Op::mean, {flags}, {.axes = {0}}), ElementsAre(0.75));
  EXPECT_THAT(compute(Op::sum, {make_tensor({0}, {})}, {.axes = {0}}), ElementsAre(0));
  EXPECT_THAT(compute(Op::mean, {make_tensor({0}, {})}, {.axes = {0}}), ElementsAre(IsNan()));
}

TEST(Reductions, AcceptEveryOrderButNotAnF16Accumulator) {
  Random random(1);
  const Floats terms = make_normals(random, 300, 1, 1);
  const OperationTestCase test_case{Op::sum, {make_tensor({300}, terms)}, {.axes = {0}}};
  for (const SummationOrder order : kSummationOrders) {
    EXPECT_TRUE(test_case.accepts({sum_in_order(terms, order)}));
  }
  float total = 0;
  for (const float term : terms) total = decode_floats(make_tensor({}, {total + term}, f16))[0];
  EXPECT_FALSE(test_case.accepts({total}));
}

TEST(Selection, TopKOrdersNanFirstAndTiesByIndex) {
  const Tensor x = make_tensor({7}, {-0.0F, 2, NAN, 0, INFINITY, 2, -NAN});
  EXPECT_THAT(compute(Op::top_k, {x}, {.k = 7}), ElementsAre(2, 6, 4, 1, 5, 0, 3));
  EXPECT_FALSE((OperationTestCase{Op::top_k, {x}, {.k = 4}}.accepts({2, 6, 4, 5})));
}

TEST(Selection, TakesAndConcatenatesAlongAnAxis) {
  const Tensor x = make_tensor({2, 3}, {1, 2, 3, 4, 5, 6});
  EXPECT_THAT(compute(Op::take_along_axis, {x, make_integers({1, 3}, {-3, 2, 3})}, {.axis = 1}),
              ElementsAre(1, 3, IsNan(), 4, 6, IsNan()));
  EXPECT_THAT(compute(Op::concat, {make_tensor({2, 1}, {8, 9}), x}, {.axis = -1}),
              ElementsAre(8, 1, 2, 3, 9, 4, 5, 6));
}

TEST(Selection, AnUncertainIndexMayGiveAnyValue) {
  const Tensor table = make_tensor({2, 1}, {1, 2});
  const Tensor ids = make_integers({2}, {0, 0});
  const TensorRef inputs[] = {table, ids};
  const Uncertainty exact;
  const Uncertainty first_unknown{{NAN, 0}};
  const Uncertainty* const uncertainties[] = {&exact, &first_unknown};
  const BoundedTensor rows = propagate_bounds({Op::gather, {}, inputs, {}, nullptr, uncertainties});
  EXPECT_THAT(rows.uncertainty.radius, ElementsAre(IsNan(), 0));
}

// One query of 1, so that the scores are the keys. Only the second key has a value.
OperationTestCase make_two_key_attention(const Floats& keys, const Floats& mask) {
  return {Op::dense_attention,
          {make_tensor({1, 1}, {1}), make_tensor({2, 1}, keys), make_tensor({2, 1}, {0, 1}),
           make_tensor({2}, mask)}};
}

TEST(DenseAttention, CapsScoresBeforeTheMaskAndNotTheSink) {
  OperationTestCase test_case = make_two_key_attention({0, 3}, {0, 1});
  test_case.attributes.softcap = 2;
  test_case.inputs.push_back(make_tensor({1}, {4}));
  const auto compute_weight = [](float score, float sink) {
    return std::exp(score) / (1 + std::exp(score) + std::exp(sink));
  };
  EXPECT_TRUE(test_case.accepts({compute_weight(2 * std::tanh(1.5F) + 1, 4)}));
  EXPECT_FALSE(test_case.accepts({compute_weight(2 * std::tanh(2.0F), 4)}));
  EXPECT_FALSE(test_case.accepts({compute_weight(2 * std::tanh(1.5F) + 1, 2 * std::tanh(2.0F))}));
}

TEST(DenseAttention, MasksKeepTheBoundTight) {
  for (const float mask : {-INFINITY, -1e30F, -3.4028235e38F}) {
    EXPECT_TRUE(make_two_key_attention({5, 0}, {mask, 0}).accepts({1}));
    EXPECT_FALSE(make_two_key_attention({5, 0}, {mask, 0}).accepts({1.0001F})) << mask;
  }
  const OperationTestCase fully_masked = make_two_key_attention({5, 0}, {-INFINITY, -INFINITY});
  EXPECT_TRUE(fully_masked.accepts({0}));
  EXPECT_FALSE(fully_masked.accepts({NAN}));
}

TEST(IndexedLinear, MultipliesEachRowByItsExpert) {
  const Tensor experts = make_tensor({2, 1, 2}, {1, 0, 0, 10});
  const Tensor ids = make_integers({2, 2}, {1, 0, 2, 1});
  EXPECT_THAT(compute(Op::indexed_linear, {make_tensor({2, 2}, {1, 2, 3, 4}), experts, ids}),
              ElementsAre(20, 1, IsNan(), 40));
  EXPECT_THAT(
      compute(Op::indexed_linear, {make_tensor({2, 2, 2}, {1, 2, 3, 4, 5, 6, 7, 8}), experts, ids}),
      ElementsAre(20, 3, IsNan(), 80));
}

}  // namespace
}  // namespace temper::reference

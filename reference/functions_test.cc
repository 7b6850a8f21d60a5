// The ops whose bounds depend on library functions: activations, norms, softmax and attention.
#include <cmath>
#include <numbers>

#include "reference/testing.h"

namespace temper::reference {
namespace {

using enum ElementType;

template <class Function>
Floats map_values(Floats values, Function function) {
  for (float& value : values) value = function(value);
  return values;
}

Floats make_sweep() {
  Floats x = {0, 1e-44F, -1e-38F, 3e38F, -3e38F, INFINITY, -INFINITY, NAN};
  for (int step_index = -1000; step_index <= 1000; ++step_index)
    x.push_back(static_cast<float>(step_index) * 0.1003F);
  return x;
}

OperationTestCase make_unary_case(Op op, const Floats& x, ElementType type = f32) {
  return {op, {make_tensor({std::ssize(x)}, x, type)}};
}

// An exp that is three ulps too small, in addition to the library's own half ulp.
float inexact_exp(float x) {
  float result = std::exp(x);
  for (int unit = 0; unit < 3 && std::isnormal(result) && x != 0; ++unit) {
    result = std::nextafter(result, 0.0F);
  }
  return std::isnormal(result) || !std::isfinite(result) ? result : 0;
}

float gelu_tanh(float x) {
  return x / 2 * (1 + std::tanh(0.7978845608F * (x + 0.044715F * x * x * x)));
}
float gelu_erf(float x) { return x / 2 * (1 + std::erf(x / std::numbers::sqrt2_v<float>)); }

TEST(Activation, AcceptsOnlyErrorsWithinTheBound) {
  const Floats x = make_sweep();
  const OperationTestCase silu = make_unary_case(Op::silu, x);
  EXPECT_TRUE(silu.accepts(map_values(x, [](float v) { return v / (1 + std::exp(-v)); })));
  EXPECT_TRUE(silu.accepts(map_values(x, [](float v) { return v * (1 / (1 + inexact_exp(-v))); })));
  EXPECT_FALSE(
      silu.accepts(map_values(x, [](float v) { return v / (1 + 1.000002F * std::exp(-v)); })));

  EXPECT_TRUE(make_unary_case(Op::gelu_tanh, x).accepts(map_values(x, gelu_tanh)));
  EXPECT_TRUE(make_unary_case(Op::gelu_erf, x).accepts(map_values(x, gelu_erf)));
  EXPECT_FALSE(make_unary_case(Op::gelu_tanh, x).accepts(map_values(x, gelu_erf)));
  EXPECT_FALSE(make_unary_case(Op::gelu_erf, x).accepts(map_values(x, gelu_tanh)));
}

TEST(Activation, RoundsASixteenBitResultOnce) {
  const OperationTestCase silu = make_unary_case(Op::silu, {1}, f16);
  EXPECT_TRUE(silu.accepts({0.73105858F}));
  EXPECT_FALSE(silu.accepts({0.73105858F + 0x1p-11F}));
}

float compute_mean(const Floats& x, SummationOrder order) {
  return sum_in_order(x, order) * (1 / static_cast<float>(x.size()));
}

Floats rms_norm(const Floats& x, float epsilon, SummationOrder order) {
  const float scale =
      1 / std::sqrt(compute_mean(map_values(x, [](float v) { return v * v; }), order) + epsilon);
  return map_values(x, [&](float v) { return v * scale * 3; });
}

Floats layer_norm(const Floats& x, float epsilon, SummationOrder order) {
  const float center = compute_mean(x, order);
  return map_values(rms_norm(map_values(x, [&](float v) { return v - center; }), epsilon, order),
                    [](float v) { return v + 0.5F; });
}

OperationTestCase make_norm_case(Op op, const Floats& x, float epsilon) {
  const Extents shape{std::ssize(x)};
  OperationTestCase test_case{
      op, {make_tensor(shape, x), make_tensor(shape, Floats(x.size(), 3))}, {.epsilon = epsilon}};
  if (op == Op::layer_norm) test_case.inputs.push_back(make_tensor(shape, Floats(x.size(), 0.5F)));
  return test_case;
}

TEST(Norm, AcceptsEverySummationOrderAtEveryScale) {
  Random random(1);
  for (const int64_t width : {1, 2, 7, 500}) {
    for (const double scale : {0.0, 1e-43, 1e-22, 1e-19, 1.0, 1e18, 1e20, 1e35}) {
      for (const double offset : {0.0, 1000.0}) {
        const Floats x = make_normals(random, width, scale, offset * scale);
        for (const float epsilon : {0.0F, 1e-5F}) {
          for (const SummationOrder order : kSummationOrders) {
            EXPECT_TRUE(
                make_norm_case(Op::rms_norm, x, epsilon).accepts(rms_norm(x, epsilon, order)));
            EXPECT_TRUE(
                make_norm_case(Op::layer_norm, x, epsilon).accepts(layer_norm(x, epsilon, order)));
          }
        }
      }
    }
  }
}

TEST(Norm, RejectsAWrongEpsilon) {
  Random random(2);
  const Floats x = make_normals(random, 64, 0.2);
  EXPECT_FALSE(
      make_norm_case(Op::rms_norm, x, 1e-5F).accepts(rms_norm(x, 1e-6F, SummationOrder::forwards)));
  EXPECT_FALSE(make_norm_case(Op::layer_norm, x, 1e-5F)
                   .accepts(layer_norm(x, 1e-6F, SummationOrder::forwards)));
}

TEST(Rope, RotatesTheSelectedPairs) {
  OperationTestCase rope{
      Op::rope,
      {make_tensor({1, 1, 5}, {1, 2, 3, 4, 5}), make_tensor({1, 2, 2}, {0, 1, 0.5F, 0.25F})}};
  EXPECT_TRUE(rope.accepts({-2, 1, 0.5F, 2.75F, 5}));
  rope.attributes.pairing = RopePairing::halves;
  EXPECT_FALSE(rope.accepts({-2, 1, 0.5F, 2.75F, 5}));
  EXPECT_TRUE(rope.accepts({-3, 0, 1, 2.5F, 5}));
}

Floats softmax(const Floats& x, SummationOrder order) {
  const float max_score = *std::ranges::max_element(x);
  const Floats terms = map_values(x, [&](float v) { return inexact_exp(v - max_score); });
  const float reciprocal = 1 / sum_in_order(terms, order);
  return map_values(terms, [&](float v) { return v * reciprocal; });
}

// Returns the softmax-weighted mean of `values`, rescaled at every step.
float compute_online_mean(const Floats& scores, const Floats& values) {
  float max_score = scores[0];
  float total = 0;
  float weighted = 0;
  for (size_t index = 0; index < scores.size(); ++index) {
    const float next = std::max(max_score, scores[index]);
    const float rescale = inexact_exp(max_score - next);
    const float term = inexact_exp(scores[index] - next);
    total = total * rescale + term;
    weighted = weighted * rescale + term * values[index];
    max_score = next;
  }
  return weighted * (1 / total);
}

TEST(Softmax, AcceptsTwoPassAndOnlineForms) {
  Random random(3);
  for (const int64_t width : {1, 2, 33, 200}) {
    for (const double scale : {0.01, 1.0, 40.0, 9e37}) {
      Floats x = make_normals(random, width, scale);
      // Rising scores rescale most often.
      std::ranges::sort(x);
      for (const SummationOrder order : kSummationOrders)
        EXPECT_TRUE(make_unary_case(Op::softmax, x).accepts(softmax(x, order)));
      Floats online;
      for (int64_t index = 0; index < width; ++index) {
        Floats one_hot(width);
        one_hot[index] = 1;
        online.push_back(compute_online_mean(x, one_hot));
      }
      EXPECT_TRUE(make_unary_case(Op::softmax, x).accepts(online));
    }
  }
}

TEST(Softmax, RejectsAMissingTermAndMisplacedNans) {
  Random random(4);
  const Floats x = make_normals(random, 500);
  const Floats correct = softmax(x, SummationOrder::forwards);
  EXPECT_FALSE(make_unary_case(Op::softmax, x).accepts(map_values(correct, [&](float p) {
    return p / (1 - correct[0]);
  })));
  EXPECT_TRUE(make_unary_case(Op::softmax, {-INFINITY, 2}).accepts({0, 1}));
  EXPECT_FALSE(make_unary_case(Op::softmax, {-INFINITY, 2}).accepts({NAN, NAN}));
  for (const Floats& poisoned : {Floats{1, NAN}, {NAN, 1}, {INFINITY, 1}, {-INFINITY, -INFINITY}}) {
    EXPECT_TRUE(make_unary_case(Op::softmax, poisoned).accepts({NAN, NAN}));
    EXPECT_FALSE(make_unary_case(Op::softmax, poisoned).accepts({1, 0}));
  }
}

// Four query heads over two KV heads, and a sequence stored in pages 2 and 0.
class Attention : public testing::Test {
 protected:
  static constexpr int64_t kHeadDim = 32;
  static constexpr int64_t kPageSize = 16;

  OperationTestCase make_case(ElementType type, double scale, const Floats& range) {
    const Extents cache{3, 2, kPageSize, kHeadDim};
    return {Op::attention,
            {make_tensor({1, 4, kHeadDim}, make_normals(random_, 4 * kHeadDim, scale)),
             make_tensor(cache, make_normals(random_, cache.get_product()), type),
             make_tensor(cache, make_normals(random_, cache.get_product()), type),
             make_tensor({1, 3}, {2, 0, 3}, i32), make_tensor({1, 3}, range, i32)},
            {.scale = 0.17F}};
  }

  static Floats compute_flash_attention(const OperationTestCase& test_case, int64_t first,
                                        int64_t end, SummationOrder order) {
    const Floats queries = decode_floats(test_case.inputs[0]);
    const Floats keys = decode_floats(test_case.inputs[1]);
    const Floats values = decode_floats(test_case.inputs[2]);
    Floats result;
    for (int64_t head = 0; head < 4; ++head) {
      Floats scores;
      std::vector<Floats> columns(kHeadDim);
      for (int64_t p = first; p < end; ++p) {
        const int64_t row =
            (((p < kPageSize ? 4 : 0) + head / 2) * kPageSize + p % kPageSize) * kHeadDim;
        Floats terms;
        for (int64_t k = 0; k < kHeadDim; ++k) {
          terms.push_back(queries[head * kHeadDim + k] * 0.17F * keys[row + k]);
          columns[k].push_back(values[row + k]);
        }
        scores.push_back(sum_in_order(terms, order));
      }
      for (const Floats& column : columns) result.push_back(compute_online_mean(scores, column));
    }
    return result;
  }

  Random random_{5};
};

TEST_F(Attention, AcceptsAFlashKernel) {
  for (const ElementType type : {f32, f16, bf16, q8_0}) {
    for (const double scale : {1e-40, 1.0, 100.0, 1e7, 5e37}) {
      const OperationTestCase test_case = make_case(type, scale, {0, 3, 29});
      for (const SummationOrder order : kSummationOrders)
        EXPECT_TRUE(test_case.accepts(compute_flash_attention(test_case, 3, 29, order)));
    }
  }
}

TEST_F(Attention, RejectsARangeOffByOneAndHalfPrecision) {
  const OperationTestCase test_case = make_case(f16, 1, {0, 3, 29});
  EXPECT_FALSE(
      test_case.accepts(compute_flash_attention(test_case, 2, 29, SummationOrder::forwards)));
  EXPECT_FALSE(
      test_case.accepts(compute_flash_attention(test_case, 3, 28, SummationOrder::forwards)));
  EXPECT_FALSE(test_case.accepts(decode_floats(make_tensor(
      {4 * kHeadDim}, compute_flash_attention(test_case, 3, 29, SummationOrder::forwards), f16))));
}

TEST_F(Attention, YieldsZerosOrNanForEmptyOrInvalidRanges) {
  EXPECT_TRUE(make_case(f16, 1, {7, 5, 5}).accepts(Floats(4 * kHeadDim)));
  for (const Floats& range : {Floats{1, 0, 4}, {0, -1, 4}, {0, 0, 33}, {0, 0, 2e9F}}) {
    EXPECT_TRUE(make_case(f16, 1, range).accepts(Floats(4 * kHeadDim, NAN)));
    EXPECT_FALSE(make_case(f16, 1, range).accepts(Floats(4 * kHeadDim)));
  }
}

}  // namespace
}  // namespace temper::reference

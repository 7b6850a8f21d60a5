#include "reference/propagation.h"

#include <gtest/gtest.h>

#include <cmath>

#include "reference/testing.h"

namespace temper::reference {
namespace {

using enum ElementType;

// An operation whose inputs are known to within a radius.
struct UncertainCase {
  // Gives each input that is neither i32 nor `weights` a radius of `relative_radius` times its
  // magnitude.
  UncertainCase(OperationTestCase exact, double relative_radius, Relaxations declared = {})
      : center(std::move(exact)), relaxations(declared), uncertainties(center.inputs.size()) {
    for (size_t input = 0; input < center.inputs.size(); ++input) {
      input_refs.push_back(center.inputs[input]);
      uncertainty_pointers.push_back(&uncertainties[input]);
      if (is_integral(center.inputs[input].type.element) || (is_linear(center.op) && input == 1)) {
        continue;
      }
      for (const double value : decode(center.inputs[input])) {
        uncertainties[input].radius.push_back(std::abs(value) * relative_radius);
      }
    }
  }

  Operation get_operation() const {
    return {center.op, center.attributes,    input_refs, center.kernel,
            nullptr,   uncertainty_pointers, relaxations};
  }

  // Returns the exact result for inputs that are `scale` radii from their centers, each in a random
  // direction, or else all upwards.
  Tensor evaluate_at(double scale, Random* random) const {
    OperationTestCase moved = center;
    for (size_t input = 0; input < moved.inputs.size(); ++input) {
      if (uncertainties[input].radius.empty()) continue;
      std::vector<double> values = decode(moved.inputs[input]);
      for (size_t index = 0; index < values.size(); ++index) {
        const double sign = random != nullptr && random->next_bool(0.5) ? -1 : 1;
        values[index] += sign * scale * uncertainties[input].radius[index];
      }
      moved.inputs[input] = encode(moved.inputs[input].type, values);
    }
    return moved.compute_expected();
  }

  OperationTestCase center;
  Relaxations relaxations;
  std::vector<Uncertainty> uncertainties;
  std::vector<TensorRef> input_refs;
  std::vector<const Uncertainty*> uncertainty_pointers;
};

// One case per op, and per direction of a cast to blocks.
std::vector<OperationTestCase> make_cases(Random& random, double scale) {
  const auto draw = [&](const Extents& shape) {
    return make_tensor(shape, make_normals(random, shape.get_product(), scale));
  };
  const Tensor slots = make_tensor({2}, {3, 0}, i32);
  Floats magnitudes = make_normals(random, 64, scale);
  for (float& value : magnitudes) value = std::abs(value);
  const Tensor positive = make_tensor({64}, magnitudes);
  return {{Op::permute, {draw({2, 3})}, {.axes = {1, 0}}},
          {Op::slice, {draw({2, 3})}, {.start = {0, 1}, .stop = {2, 3}}},
          {Op::reshape, {draw({2, 3})}, {.shape = {6}}},
          {Op::cast, {draw({64})}, {.type = f16}},
          {Op::cast, {draw({64})}, {.type = q8_activation}},
          {Op::add, {draw({2, 3}), draw({3})}},
          {Op::mul, {draw({2, 1}), draw({3})}},
          {Op::cast, {make_tensor({64}, make_normals(random, 64, 100))}, {.type = i32}},
          {Op::sub, {draw({2, 3}), draw({3})}},
          {Op::maximum, {draw({8, 1}), draw({8})}},
          {Op::minimum, {draw({8, 1}), draw({8})}},
          {Op::less, {draw({48, 1}), draw({48})}},
          {Op::where, {make_tensor({2, 1}, {0, 1}, boolean), draw({3}), draw({2, 3})}},
          {Op::relu, {draw({64})}},
          {Op::div, {draw({4, 1}), draw({8})}},
          {Op::exp, {draw({64})}},
          {Op::log, {positive}},
          {Op::sqrt, {positive}},
          {Op::rsqrt, {positive}},
          {Op::tanh, {draw({64})}},
          {Op::sigmoid, {draw({64})}},
          {Op::sum, {draw({3, 8})}, {.axes = {0}}},
          {Op::mean, {draw({8, 3})}, {.axes = {-1}}},
          {Op::max, {draw({2, 4, 3})}, {.axes = {0, 2}}},
          {Op::cumsum, {draw({3, 4})}, {.axis = 0}},
          {Op::concat, {draw({2, 1}), draw({2, 3})}, {.axis = 1}},
          {Op::top_k, {draw({8, 32})}, {.k = 24}},
          {Op::take_along_axis, {draw({4}), slots}},
          {Op::dense_attention,
           {draw({2, 3, 2}), draw({1, 3, 2}), draw({1, 3, 4}), draw({3, 3}), draw({2})},
           {.softcap = 2}},
          {Op::indexed_linear, {draw({1, 2}), draw({4, 3, 2}), make_tensor({1, 2}, {3, 0}, i32)}},
          {Op::silu, {draw({64})}},
          {Op::gelu_tanh, {draw({64})}},
          {Op::gelu_erf, {draw({64})}},
          {Op::softmax, {draw({4, 3})}},
          {Op::dot, {draw({2, 3, 2}), draw({2, 4})}},
          {Op::rms_norm, {draw({3, 2}), draw({2})}, {.epsilon = 1e-5F}},
          {Op::layer_norm, {draw({3, 3}), draw({3}), draw({3})}, {.epsilon = 1e-5F}},
          {Op::rope, {draw({2, 2, 5}), draw({2, 2, 2})}},
          {Op::gather, {draw({4, 3}), slots}},
          {Op::linear, {draw({3, 2}), draw({4, 2})}},
          {Op::cache_write, {draw({2, 1, 2, 3}), draw({2, 1, 3}), slots}},
          {Op::attention,
           {draw({1, 2, 2}), draw({1, 1, 3, 2}), draw({1, 1, 3, 2}), make_tensor({1, 1}, {0}, i32),
            make_tensor({1, 3}, {0, 0, 3}, i32)}}};
}

// Whether each element of `value` is in `allowed`.
bool is_member(const Tensor& value, const BoundedTensor& allowed) {
  const std::vector<double> values = decode(value);
  const std::vector<double> centers = decode(allowed.center);
  const std::vector<double>& radii = allowed.uncertainty.radius;
  for (size_t index = 0; index < values.size(); ++index) {
    if (std::abs(values[index] - centers[index]) > (radii.empty() ? 0 : radii[index])) return false;
  }
  return true;
}

TEST(Propagation, HasATestCaseForEveryOp) {
  Random random(0);
  const std::vector<OperationTestCase> cases = make_cases(random, 1);
  for (uint8_t index = 0; index <= static_cast<uint8_t>(kLastOp); ++index) {
    if (get_definition(Op{index}).kind == OpKind::leaf) continue;
    EXPECT_GT(std::ranges::count(cases, Op{index}, &OperationTestCase::op), 0)
        << get_name(Op{index});
  }
}

TEST(Propagation, BoundsContainTheResultForAnyInputsWithinTheRadii) {
  Random random(1);
  for (const double scale : {1e-3, 1.0, 8.0}) {
    for (const double radius : {1e-4, 0.05, 2.0}) {
      for (const OperationTestCase& exact : make_cases(random, scale)) {
        const UncertainCase test_case(exact, radius);
        const BoundedTensor allowed = propagate_bounds(test_case.get_operation());
        for (int sample = 0; sample < 50; ++sample) {
          // Not quite a corner, since the moved inputs are rounded.
          const Tensor output = test_case.evaluate_at(0.999, &random);
          const Verdict verdict = check_output(test_case.get_operation(), output);
          ASSERT_TRUE(verdict.passed()) << get_name(exact.op) << ": " << verdict.mismatch->message;
          ASSERT_TRUE(is_member(output, allowed)) << get_name(exact.op) << ' ' << radius;
        }
      }
    }
  }
}

TEST(Propagation, BoundsRejectInputsThatAreFarOutsideTheRadii) {
  Random random(2);
  for (const OperationTestCase& exact : make_cases(random, 1)) {
    const UncertainCase test_case(exact, 1e-3);
    const Verdict verdict =
        check_output(test_case.get_operation(), test_case.evaluate_at(20, &random));
    EXPECT_FALSE(verdict.passed()) << get_name(exact.op);
  }
}

TEST(Propagation, AnUnknownElementAffectsOnlyTheResultsThatDependOnIt) {
  UncertainCase dot({Op::dot, {make_tensor({2, 1}, {0, 2}), make_tensor({1, 1}, {3})}}, 0);
  dot.uncertainties[0].radius[0] = NAN;
  const Verdict verdict = check_output(dot.get_operation(), make_tensor({2, 1}, {NAN, 6}));
  EXPECT_TRUE(verdict.passed());
  EXPECT_EQ(verdict.stats.vacuous_count, 1);
  EXPECT_FALSE(check_output(dot.get_operation(), make_tensor({2, 1}, {0, NAN})).passed());
}

TEST(Propagation, AMaskStaysInfiniteThroughAnAdd) {
  UncertainCase add({Op::add, {make_tensor({2}, {1, 2}), make_tensor({2}, {0, -INFINITY})}}, 1e-6);
  add.uncertainties[1] = {};
  const BoundedTensor masked = propagate_bounds(add.get_operation());
  EXPECT_EQ(decode(masked.center)[1], -INFINITY);
  EXPECT_EQ(masked.uncertainty.radius[1], 0);
}

TEST(Propagation, AnUnexposedCacheWriteMayStoreAnyNan) {
  const Tensor row = make_tensor({1, 1, 1}, {NAN});
  const Tensor cache = make_tensor({1, 1, 2, 1}, {0, 0});
  const UncertainCase first({Op::cache_write, {cache, row, make_tensor({1}, {0}, i32)}}, 0);
  const BoundedTensor written = propagate_bounds(
      {Op::cache_write, first.center.attributes, first.input_refs, first.center.kernel});
  UncertainCase second({Op::cache_write, {written.center, row, make_tensor({1}, {1}, i32)}}, 0);
  second.uncertainties[0] = written.uncertainty;
  second.uncertainties[1] = {};
  EXPECT_TRUE(
      check_output(second.get_operation(), make_tensor({1, 1, 2, 1}, {-NAN, NAN})).passed());
  EXPECT_FALSE(check_output(second.get_operation(), make_tensor({1, 1, 2, 1}, {0, NAN})).passed());
}

TEST(Propagation, OnlyAnF32ValueOrExcessPrecisionMaySkipItsRounding) {
  const auto get_radii = [](ElementType type, const Relaxations& relaxations) {
    const Tensor x = make_tensor({1}, {1.0F / 3}, type);
    return propagate_bounds(UncertainCase({Op::mul, {x, x}}, 0, relaxations).get_operation())
        .uncertainty.radius;
  };
  EXPECT_NEAR(get_radii(f32, {}).at(0), 0x1p-29, 0x1p-29);
  EXPECT_TRUE(get_radii(f16, {}).empty());
  EXPECT_NEAR(get_radii(f16, {.excess_precision = true}).at(0), 0x1p-16, 0x1p-16);
}

TEST(RoundsProducts, AllowsOneRoundingToTheOperandsType) {
  const auto accepts = [](ElementType type, bool rounds_products, float output) {
    const OperationTestCase dot{Op::dot,
                                {make_tensor({2}, {256, 1}, type), make_tensor({2}, {1, 1}, type)}};
    const UncertainCase test_case(dot, 0, {.rounds_products = rounds_products});
    return check_output(test_case.get_operation(), make_tensor({}, {output})).passed();
  };
  EXPECT_TRUE(accepts(bf16, true, 257));
  EXPECT_TRUE(accepts(bf16, true, 256));
  EXPECT_FALSE(accepts(bf16, true, 254));
  EXPECT_FALSE(accepts(bf16, false, 256));
  EXPECT_FALSE(accepts(f16, true, 256));
  EXPECT_FALSE(accepts(f32, true, 256));
}

TEST(ErrorSize, IsThatOfTheWorstFiniteElement) {
  const OperationTestCase copy{Op::cast, {make_tensor({3}, {1, 2, 0})}};
  const auto get_size = [&](const Floats& output) { return copy.check(output).mismatch->size; };
  EXPECT_EQ(get_size({1.0000001F, 2, 1e-45F}), ErrorSize::rounding);
  EXPECT_EQ(get_size({1.0000001F, 2.01F, 0.01F}), ErrorSize::small);
  EXPECT_EQ(get_size({NAN, 0, 0}), ErrorSize::large);
  EXPECT_EQ(get_size({NAN, 2, INFINITY}), ErrorSize::non_finite);
}

}  // namespace
}  // namespace temper::reference

#include "reference/sample.h"

#include <cmath>

#include "reference/scalars.h"
#include "reference/testing.h"

namespace temper::reference {
namespace {

using enum ElementType;

constexpr SampleOptions kSmallSample{.budget = 20'000, .seed = 1};

Tensor make_integers(Random& random, const Extents& shape, ElementType type = f32) {
  Floats values(shape.get_product());
  for (float& value : values) value = static_cast<float>(random.next_in_range(-3, 3));
  return make_tensor(shape, values, type);
}

Tensor make_normal_tensor(Random& random, const Extents& shape) {
  return make_tensor(shape, make_normals(random, shape.get_product()));
}

Verdict check_small_sample(const OperationTestCase& test, const Tensor& output) {
  const std::vector<TensorRef> inputs(test.inputs.begin(), test.inputs.end());
  return check_sample({test.op, test.attributes, inputs, test.kernel}, output, kSmallSample);
}

// Expects that changing only the element at `position` is found, and reported there.
void expect_found(const OperationTestCase& test, Tensor output, int64_t position,
                  float (*change)(float)) {
  std::byte* element = &output.bytes[position * sizeof(float)];
  write_bytes(element, change(read_bytes<float>(element)));
  const Verdict verdict = check_small_sample(test, output);
  ASSERT_FALSE(verdict.passed()) << get_name(test.op) << " at " << position;
  EXPECT_EQ(verdict.mismatch->position, position);
  EXPECT_NE(verdict.mismatch->message.find(to_string(verdict.mismatch->index)), std::string::npos);
}

TEST(Sample, FindsOneUlpAnywhereInAnExactProduct) {
  Random random(1);
  const std::pair<Extents, Extents> shapes[] = {{{24, 64}, {64, 90}},
                                                {{90, 64}, {64, 24}},
                                                {{3, 1, 20, 32}, {2, 32, 21}},
                                                {{64}, {3, 64, 70}},
                                                {{200, 64}, {64}}};
  std::vector<OperationTestCase> tests = {
      {Op::linear, {make_integers(random, {2, 12, 64}), make_integers(random, {90, 64}, f16)}}};
  for (const auto& [left, right] : shapes) {
    tests.push_back({Op::dot, {make_integers(random, left), make_integers(random, right)}});
  }
  for (const OperationTestCase& test : tests) {
    const Tensor output = test.compute_expected();
    const int64_t count = output.type.get_element_count();
    const Verdict verdict = check_small_sample(test, output);
    ASSERT_TRUE(verdict.passed()) << verdict.mismatch->message;
    EXPECT_LT(verdict.stats.element_count, count / 4);
    EXPECT_EQ(verdict.stats.element_count + verdict.stats.checksummed_count, count);
    for (int64_t position = 0; position < count; position += 7) {
      expect_found(test, output, position, [](float x) { return std::nextafter(x, INFINITY); });
      expect_found(test, output, position, [](float x) { return x + 1; });
    }
  }
}

TEST(Sample, FindsOneWrongElementOfAnInexactProduct) {
  Random random(2);
  const OperationTestCase test{
      Op::dot, {make_normal_tensor(random, {40, 64}), make_normal_tensor(random, {64, 50})}};
  const Tensor output = test.compute_expected();
  for (int64_t position = 0; position < 2000; position += 13) {
    expect_found(test, output, position, [](float x) { return x + 0.01F; });
  }
}

TEST(Sample, AcceptsCorrectResultsAndFindsAnUnwrittenElement) {
  Random random(3);
  const auto make = [&](const Extents& shape) { return make_normal_tensor(random, shape); };
  Floats ranges;
  for (int token = 0; token < 20; ++token) {
    ranges.insert(ranges.end(), {0, 2, static_cast<float>(10 + token)});
  }
  const OperationTestCase tests[] = {
      {Op::add, {make({30, 1, 40}), make({7, 40})}},
      {Op::softmax, {make({9, 11, 20})}},
      {Op::rms_norm, {make({100, 20}), make({20})}},
      {Op::rope, {make({30, 9, 8}), make({30, 4, 2})}},
      {Op::gather, {make({5, 90}), make_tensor({60}, Floats(60, 3), i32)}},
      {Op::attention,
       {make({20, 12, 8}), make({2, 4, 16, 8}), make({2, 4, 16, 8}),
        make_tensor({1, 2}, {1, 0}, i32), make_tensor({20, 3}, ranges, i32)}}};
  for (const OperationTestCase& test : tests) {
    const Tensor output = test.compute_expected();
    const int64_t count = output.type.get_element_count();
    const Verdict verdict = check_small_sample(test, output);
    ASSERT_TRUE(verdict.passed()) << verdict.mismatch->message;
    EXPECT_GT(verdict.stats.unsampled_count, count / 2) << get_name(test.op);
    EXPECT_EQ(verdict.stats.element_count + verdict.stats.unsampled_count, count);
    EXPECT_EQ(verdict.stats.checksummed_count, 0);
    for (int64_t position = 0; position < count; position += 97) {
      expect_found(test, output, position, [](float) { return NAN; });
    }
  }
}

TEST(Sample, IncludesTheLastElement) {
  Random random(4);
  const OperationTestCase test{Op::silu, {make_normal_tensor(random, {70, 300})}};
  expect_found(test, test.compute_expected(), 70 * 300 - 1, [](float x) { return x + 1; });
}

}  // namespace
}  // namespace temper::reference

#include "reference/input_variants.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "reference/scalars.h"
#include "reference/testing.h"

namespace temper::reference {
namespace {

using enum ElementType;

bool accepts(Op op, const std::vector<Tensor>& inputs, const Relaxations& relaxations,
             const Tensor& output, const KernelInfo& kernel = {}) {
  const std::vector<TensorRef> references(inputs.begin(), inputs.end());
  const Attributes attributes;
  return check_output({.op = op,
                       .attributes = attributes,
                       .inputs = references,
                       .kernel = kernel,
                       .relaxations = relaxations},
                      output)
      .passed();
}

// Returns the dot of `weights` with `x`, quantized in groups of 32 with scales of f16.
float multiply_quantized(const Floats& x, const Floats& weights) {
  float sum = 0;
  for (size_t first = 0; first < x.size(); first += 32) {
    float scale = 0;
    for (size_t k = first; k < first + 32; ++k) scale = std::max(scale, std::abs(x[k]) / 127);
    const auto stored_scale = static_cast<float>(round_to(f16, scale));
    for (size_t k = first; k < first + 32; ++k)
      sum += std::round(x[k] / scale) * stored_scale * weights[k];
  }
  return sum;
}

TEST(InputVariants, AQuantizedProductIsCloseToOneVariant) {
  Random random(1, "product");
  const Floats x = make_normals(random, 256);
  const std::vector inputs = {make_tensor({256}, x),
                              make_tensor({1, 256}, make_normals(random, 256), q8_0)};
  const Floats weights = decode_floats(inputs[1]);
  const float exact = std::inner_product(x.begin(), x.end(), weights.begin(), 0.0F);
  const float quantized = multiply_quantized(x, weights);
  const auto is_accepted = [&](float output, bool is_on_gpu = false) {
    return accepts(Op::linear, inputs, {.quantizes_activations = true}, make_tensor({1}, {output}),
                   {.uses_tensor_cores = is_on_gpu});
  };
  EXPECT_TRUE(is_accepted(exact));
  EXPECT_TRUE(is_accepted(quantized));
  // The worst case of quantizing is about 2.
  EXPECT_FALSE(is_accepted(std::max(exact, quantized) + 0.02F));
  EXPECT_TRUE(is_accepted(quantized + 0.1F, true));
  EXPECT_FALSE(is_accepted(quantized + 2, true));

  const std::vector<TensorRef> references(inputs.begin(), inputs.end());
  const Attributes attributes;
  const KernelInfo kernel;
  const InputVariant hull({.op = Op::linear,
                           .attributes = attributes,
                           .inputs = references,
                           .kernel = kernel,
                           .relaxations = {.quantizes_activations = true}},
                          std::nullopt);
  EXPECT_TRUE(check_output(hull.get_operation(), make_tensor({1}, {quantized})).passed());
}

TEST(InputVariants, ARotationErrorIsRelativeToTheTable) {
  const std::vector inputs = {make_tensor({1, 1, 2}, {1, 0}), make_tensor({1, 1, 2}, {8, 0})};
  const Relaxations relaxations{.rotation_error = 0.001};
  EXPECT_FALSE(accepts(Op::rope, inputs, {}, make_tensor({1, 1, 2}, {8, 0.007F})));
  EXPECT_TRUE(accepts(Op::rope, inputs, relaxations, make_tensor({1, 1, 2}, {8, 0.007F})));
  EXPECT_FALSE(accepts(Op::rope, inputs, relaxations, make_tensor({1, 1, 2}, {8, 0.009F})));
}

TEST(InputVariants, AttentionMaySumInF16) {
  const std::vector inputs = {make_tensor({1, 1}, {0}), make_tensor({2, 1}, {0, 0}, f16),
                              make_tensor({2, 1}, {2048, 1}, f16)};
  const Relaxations relaxations{.f16_attention = true};
  EXPECT_FALSE(accepts(Op::dense_attention, inputs, {}, make_tensor({1, 1}, {1024})));
  EXPECT_TRUE(accepts(Op::dense_attention, inputs, relaxations, make_tensor({1, 1}, {1024})));
  EXPECT_FALSE(accepts(Op::dense_attention, inputs, relaxations, make_tensor({1, 1}, {1016})));
}

TEST(InputVariants, AnInfiniteMaskLeavesAttentionSpecified) {
  const std::vector inputs = {make_tensor({1, 1}, {0}), make_tensor({2, 1}, {0, 0}),
                              make_tensor({2, 1}, {3, 5}), make_tensor({1, 2}, {0, -INFINITY})};
  EXPECT_TRUE(
      accepts(Op::dense_attention, inputs, {.finite_only = true}, make_tensor({1, 1}, {3})));
  EXPECT_FALSE(
      accepts(Op::dense_attention, inputs, {.finite_only = true}, make_tensor({1, 1}, {4})));
}

}  // namespace
}  // namespace temper::reference

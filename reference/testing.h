// Helpers for the reference's tests.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "reference/check_output.h"
#include "runtime/base/random.h"

namespace temper::reference {

using Floats = std::vector<float>;

inline Tensor make_tensor(const Extents& shape, const Floats& values,
                          ElementType type = ElementType::f32) {
  return encode({type, shape}, std::vector<double>(values.begin(), values.end()));
}

inline Floats decode_floats(const TensorRef& tensor) {
  const std::vector<double> values = decode(tensor);
  return {values.begin(), values.end()};
}

inline Floats make_normals(Random& random, int64_t count, double scale = 1, double mean = 0) {
  Floats values(count);
  for (float& value : values) value = static_cast<float>(mean + scale * random.next_normal());
  return values;
}

// One operation, against which a test checks candidate outputs.
struct OperationTestCase {
  Op op;
  std::vector<Tensor> inputs;
  Attributes attributes;
  KernelInfo kernel;

  Tensor compute_expected() const { return evaluate(op, attributes, get_input_refs()); }
  Verdict check(const Tensor& output) const {
    return check_output(op, attributes, get_input_refs(), kernel, output);
  }
  Verdict check(const Floats& output) const {
    const TensorType type = compute_expected().type;
    return check(make_tensor(type.shape, output, type.element));
  }

  template <class Output>
  testing::AssertionResult accepts(const Output& output) const {
    const Verdict result = check(output);
    if (result.passed()) return testing::AssertionSuccess();
    return testing::AssertionFailure() << result.mismatch->message;
  }
  testing::AssertionResult accepts(std::initializer_list<float> output) const {
    return accepts(Floats(output));
  }

 private:
  std::vector<TensorRef> get_input_refs() const { return {inputs.begin(), inputs.end()}; }
};

enum class SummationOrder { forwards, backwards, pairwise };
inline constexpr SummationOrder kSummationOrders[] = {
    SummationOrder::forwards, SummationOrder::backwards, SummationOrder::pairwise};

inline float sum_in_order(Floats terms, SummationOrder order) {
  if (order == SummationOrder::backwards) std::ranges::reverse(terms);
  for (size_t stride = 1; order == SummationOrder::pairwise && stride < terms.size(); stride *= 2) {
    for (size_t index = 0; index + stride < terms.size(); index += 2 * stride) {
      terms[index] += terms[index + stride];
      terms[index + stride] = 0;
    }
  }
  float total = 0;
  for (const float term : terms) total += term;
  return total;
}

}  // namespace temper::reference

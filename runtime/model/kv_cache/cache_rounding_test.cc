// A deep, narrow model amplifies the rounding of an f16 KV cache until single rows of logits differ
// from the reference by more than 0.01. This test shows that the rounding is the only cause.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "reference/models/forward.h"
#include "runtime/base/float16.h"
#include "runtime/model/model_testing.h"
#include "runtime/model/parameter.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

// Makes the reference round its keys and values to f16, and nothing else.
class HalfCacheHook : public reference::ForwardHook {
 public:
  explicit HalfCacheHook(const ModelFile& file) : file_(file) {}

 private:
  void on_derived_matrix(const StoredTensor& /*matrix*/) override {}

  void on_matmul(std::string_view matrix, std::span<const double> input,
                 std::span<double> output) override {
    const StoredTensor& tensor = file_.get_tensor(matrix);
    const std::vector<float> weights = read_parameter(tensor);
    const size_t row_count = tensor.type.shape[0];
    const size_t column_count = tensor.type.shape[1];
    for (size_t index = 0; index < output.size(); ++index) {
      const double* token = &input[index / row_count * column_count];
      output[index] = std::inner_product(token, token + column_count,
                                         &weights[index % row_count * column_count], 0.0);
    }
  }
  void on_attention_inputs(std::span<double> /*queries*/, std::span<double> keys,
                           std::span<double> values) override {
    for (const std::span<double> stored : {keys, values}) {
      for (double& value : stored) value = to_float(from_float<Float16>(static_cast<float>(value)));
    }
  }
  void on_attention_output(std::span<double> /*output*/) override {}
  void on_layer_output(std::span<double> /*output*/) override {}

  const ModelFile& file_;
};

template <class Actual>
double compute_max_row_error(const Actual& actual, std::span<const double> expected,
                             size_t row_size) {
  double max_error = 0;
  for (size_t first = 0; first < expected.size(); first += row_size) {
    max_error =
        std::max(max_error, compute_relative_error(std::span(actual).subspan(first, row_size),
                                                   expected.subspan(first, row_size)));
  }
  return max_error;
}

TEST(CacheRounding, AffectsTheReferenceAndTheRuntimeEqually) {
  const Rig rig = open_rig(parse_rig("sim:8x6.1@11GiB"));
  const ModelFile file = make_synthetic_model("tiny-gemma3-48", "f16");
  Model model(file, rig.devices(), {.context_length = 24, .logit_row_count = 24});
  const size_t row_size = model.get_row_size(OutputKind::logits);
  HalfCacheHook half_cache(file);
  // The three most sensitive of the first thirty texts.
  for (const uint64_t seed : {4, 15, 29}) {
    const std::vector<Token> tokens = make_random_tokens(24, seed);
    const std::vector<double> rounded = reference::run_forward_pass(file, tokens, &half_cache);
    EXPECT_GT(compute_max_row_error(rounded, reference::run_forward_pass(file, tokens), row_size),
              2 * kFloatTolerance);
    model.get_cache().clear(0);
    const std::vector<float> rows = compute_all_rows(model, tokens);
    EXPECT_LE(compute_relative_error(rows, rounded), kFloatTolerance);
    EXPECT_LE(compute_max_row_error(rows, rounded, row_size), kFloatTolerance);
  }
}

}  // namespace
}  // namespace temper

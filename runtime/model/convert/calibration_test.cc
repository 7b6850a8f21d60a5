#include "runtime/model/convert/calibration.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/error_testing.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

// Returns `file` with weights of `norm` that make one activation in 32 an outlier, as in a trained
// model.
ModelFile add_outliers(const ModelFile& file, const std::string& norm) {
  std::vector<float> norm_weights(256, 0.2F);
  for (size_t column = 7; column < norm_weights.size(); column += 32) norm_weights[column] = 5;
  return replace_tensor(file, {norm, {ElementType::f32, {256}}, [=] {
                                 return SharedBytes::from_container(norm_weights);
                               }});
}

TEST(Calibration, CoversEveryMultipliedMatrix) {
  for (const auto& [shape, type] : {std::pair("tiny-llama", "q4_0"),
                                    {"tiny-gemma3", "bf16"},
                                    {"tiny-qwen2", "f16"},
                                    {"tiny-phi3", "f16"},
                                    {"tiny-mixtral", "f16"},
                                    {"tiny-bert", "f32"}}) {
    const ModelFile file = make_synthetic_model(shape, type);
    const Importance importance = calibrate(file, 1);
    EXPECT_EQ(calibrate(file, 3), importance);
    const bool is_tied =
        !file.has_tensor("output.weight") && !file.has_tensor("token_types.weight");
    for (const StoredTensor& tensor : file.get_tensors()) {
      const bool is_multiplied = tensor.name == "token_embd.weight"
                                     ? is_tied
                                     : is_quantizable(tensor.name, tensor.type.shape);
      if (tensor.name.ends_with("ffn_gate_inp.weight")) continue;  // Multiplied, but stays f32.
      ASSERT_EQ(importance.contains(tensor.name), is_multiplied) << shape << " " << tensor.name;
      if (!is_multiplied) continue;
      const std::vector<float>& columns = importance.at(tensor.name);
      EXPECT_EQ(columns.size(), tensor.type.shape.back());
      EXPECT_NEAR(std::reduce(columns.begin(), columns.end()) / columns.size(), 1, 1e-3);
    }
  }
}

TEST(Calibration, FindsOutlierColumns) {
  const Importance importance = calibrate(
      add_outliers(make_synthetic_model("tiny-gemma3", "f16"), "blk.3.attn_norm.weight"), 1);
  for (const char* name : {"blk.3.attn_q.weight", "blk.3.attn_k.weight", "blk.3.attn_v.weight"}) {
    EXPECT_GT(importance.at(name)[39], 10 * importance.at(name)[40]) << name;
  }
  EXPECT_LT(std::ranges::max(importance.at("blk.2.attn_q.weight")), 10);
}

TEST(Calibration, ReducesTheLogitError) {
  ModelFile file = make_synthetic_model("tiny-llama", "f32");
  for (const char* norm :
       {"blk.0.attn_norm", "blk.0.ffn_norm", "blk.1.attn_norm", "blk.1.ffn_norm"}) {
    file = add_outliers(file, fmt::format("{}.weight", norm));
  }
  const Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
  const auto compute_logits = [&](const ModelFile& weights) {
    Model model(weights, rig.devices(), {.context_length = 32, .logit_row_count = 32});
    return compute_all_rows(model, make_random_tokens(32));
  };
  ThreadPool pool(1);
  const std::vector<float> exact = compute_logits(file);
  const Importance importance = calibrate(file, 1);
  for (const char* name : {"q4_0", "q4_1", "q3_k_s", "q4_k_s"}) {
    const Mix& mix = find_mix(name);
    EXPECT_LT(compute_relative_error(compute_logits(quantize(file, mix, pool, importance)), exact),
              0.9 * compute_relative_error(compute_logits(quantize(file, mix, pool)), exact))
        << name;
  }
}

TEST(Calibration, IsSkippedForAnUnsupportedArchitecture) {
  const ModelFile file = make_synthetic_model("tiny-llama", "f16");
  EXPECT_TRUE(calibrate(replace_key(file, "general.architecture", std::string("new")), 1).empty());
}

}  // namespace
}  // namespace temper

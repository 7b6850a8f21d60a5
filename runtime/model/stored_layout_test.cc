// Tests of the layouts in which files store experts and fused matrices.
#include <fmt/core.h>

#include "reference/models/forward.h"
#include "reference/tensor.h"
#include "runtime/base/error_testing.h"
#include "runtime/model/convert/gguf_conversion.h"
#include "runtime/model/hugging_face_testing.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

using enum ErrorCode;

constexpr int64_t kLayerCount = 3;  // That of TestModelDirectory.
constexpr int64_t kExpertCount = 3;
constexpr std::string_view kExpertKeys = R"("num_local_experts": 3, "num_experts_per_tok": 2)";

// Checks that the runtime agrees with the reference on `file`, and on its conversion to GGUF.
void expect_agreement(const ModelFile& file) {
  const Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
  const std::vector<Token> tokens = make_random_tokens(12);
  const std::vector<double> expected = reference::run_forward_pass(file, tokens);
  for (const ModelFile& source : {file, convert_to_gguf(file)}) {
    Model model(source, rig.devices(), {.context_length = 12, .cache_type = ElementType::f32});
    EXPECT_LT(compute_relative_error(compute_all_rows(model, tokens), expected), 1e-4);
  }
}

// Returns `file` without the tensors that have one of `substrings` in their names, and with the
// tensors `added` in each layer.
ModelFile replace_layer_tensors(const ModelFile& file, const std::vector<std::string>& substrings,
                                const std::map<std::string, Extents>& added,
                                std::string_view layer_prefix = "model.layers.") {
  return edit_model(file, [&](Metadata&, std::vector<StoredTensor>& tensors) {
    for (const std::string& substring : substrings) {
      std::erase_if(tensors, [&](const StoredTensor& tensor) {
        return tensor.name.find(substring) != std::string::npos;
      });
    }
    for (int64_t layer = 0; layer < kLayerCount; ++layer) {
      for (const auto& [name, shape] : added) {
        tensors.push_back(TestModelDirectory::make_tensor(
            fmt::format("{}{}.{}", layer_prefix, layer, name), shape));
      }
    }
  });
}

ModelFile make_model_with_experts(std::string_view model_type) {
  return TestModelDirectory(fmt::format(R"("model_type": "{}", "moe_intermediate_size": 64, {})",
                                        model_type, kExpertKeys))
      .open_with_weights();
}

// Returns a tensor for each expert and each of `matrices`.
std::map<std::string, Extents> list_expert_tensors(std::string_view list,
                                                   const std::vector<std::string>& matrices) {
  std::map<std::string, Extents> tensors;
  for (int64_t expert = 0; expert < kExpertCount; ++expert) {
    for (const std::string& matrix : matrices) {
      tensors[fmt::format("{}.{}.{}.weight", list, expert, matrix)] = {64, 64};
    }
  }
  return tensors;
}

ModelFile make_published_mixtral() {
  return replace_layer_tensors(make_model_with_experts("mixtral"), {".experts."},
                               list_expert_tensors("block_sparse_moe.experts", {"w1", "w2", "w3"}));
}

ModelFile make_gpt_oss(const std::map<std::string, Extents>& matrices) {
  std::map<std::string, Extents> added = matrices;
  added["self_attn.sinks"] = {2};
  added["mlp.experts.gate_up_proj_bias"] = {kExpertCount, 128};
  added["mlp.experts.down_proj_bias"] = {kExpertCount, 64};
  const TestModelDirectory directory(fmt::format(
      R"("model_type": "gpt_oss", "sliding_window": 4, "swiglu_limit": 1.5, {})", kExpertKeys));
  return replace_layer_tensors(directory.open_with_weights(), {".experts.", ".sinks"}, added);
}

ModelFile make_float_gpt_oss() {
  return make_gpt_oss({{"mlp.experts.gate_up_proj", {kExpertCount, 64, 128}},
                       {"mlp.experts.down_proj", {kExpertCount, 64, 64}}});
}

TEST(StoredLayout, ExpertsStoredOneByOne) {
  expect_agreement(make_published_mixtral());
  expect_agreement(replace_layer_tensors(
      make_model_with_experts("qwen3_moe"), {".experts."},
      list_expert_tensors("mlp.experts", {"gate_proj", "up_proj", "down_proj"})));
}

TEST(StoredLayout, ExpertsWithConcatenatedGateAndUpMatrices) {
  expect_agreement(replace_layer_tensors(make_model_with_experts("mixtral"),
                                         {".experts.", ".block_sparse_moe."},
                                         {{"mlp.gate.weight", {kExpertCount, 64}},
                                          {"mlp.experts.gate_up_proj", {kExpertCount, 128, 64}},
                                          {"mlp.experts.down_proj", {kExpertCount, 64, 64}}}));
}

TEST(StoredLayout, TransposedAndInterleavedExperts) { expect_agreement(make_float_gpt_oss()); }

TEST(StoredLayout, Mxfp4CodesAndScalesBecomeGgufBlocks) {
  ModelFile file = make_gpt_oss({});
  for (int64_t layer = 0; layer < kLayerCount; ++layer) {
    for (const auto& [matrix, row_count] : {std::pair("gate_up", 128), {"down", 64}}) {
      // In row r, value i of each block has the code (i / 3 + r) % 16, and the scale is 2^(r % 4).
      std::string codes;
      std::string scales;
      for (int64_t block = 0; block < kExpertCount * row_count * 2; ++block) {
        const int64_t row = block / 2;
        scales += static_cast<char>(127 + row % 4);
        for (int index = 0; index < 32; index += 2) {
          codes += static_cast<char>((index / 3 + row) % 16 | ((index + 1) / 3 + row) % 16 << 4);
        }
      }
      const std::string name = fmt::format("model.layers.{}.mlp.experts.{}_proj", layer, matrix);
      file.add_unsupported_tensor(
          name + "_blocks", "U8",
          {{kExpertCount, row_count, 2, 16}, SharedBytes::from_container(codes)});
      file.add_unsupported_tensor(
          name + "_scales", "U8",
          {{kExpertCount, row_count, 2}, SharedBytes::from_container(scales)});
    }
  }
  const StoredTensor up = convert_to_gguf(file).get_tensor("blk.1.ffn_up_exps.weight");
  ASSERT_EQ(up.type, (TensorType{ElementType::mxfp4, {kExpertCount, 64, 64}}));
  const std::vector<double> values = reference::decode({up.type, up.read().span});
  constexpr std::array kMagnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  for (size_t index = 0; index < values.size(); ++index) {
    const size_t row = index / 64 * 2 + 1;
    const size_t code = (index % 32 / 3 + row) % 16;
    ASSERT_EQ(values[index], kMagnitudes[code % 8] * (code < 8 ? 1 : -1) * (1 << row % 4)) << index;
  }
}

TEST(StoredLayout, OllamasGptOssEqualsLlamaCpps) {
  const ModelFile file = make_synthetic_model("tiny-gpt-oss", "f16");
  const ModelFile ollama = edit_model(file, [&](Metadata& keys,
                                                std::vector<StoredTensor>& tensors) {
    keys.set<std::string>("general.architecture", "gptoss");
    for (const auto& [key, value] : file.get_metadata().get_entries()) {
      if (key.starts_with("gpt-oss.")) keys.set_encoded("gptoss" + key.substr(7), value);
    }
    keys.erase("gptoss.expert_feed_forward_length");
    keys.set("gptoss.rope.scaling.factor", 4.0F);
    for (StoredTensor& tensor : tensors) {
      for (const auto& [from, to] : {std::pair<std::string, std::string>("attn_output", "attn_out"),
                                     {"sinks.weight", "sinks"},
                                     {"post_attention_norm", "ffn_norm"}}) {
        const size_t start = tensor.name.find(from);
        if (start != std::string::npos) tensor.name.replace(start, from.size(), to);
      }
    }
  });
  expect_agreement(ollama);
  const ModelFile scaled = replace_key(replace_key(file, "gpt-oss.rope.scaling.factor", 4.0F),
                                       "gpt-oss.rope.scaling.type", std::string("yarn"));
  const std::vector<Token> tokens = make_random_tokens(12);
  EXPECT_EQ(reference::run_forward_pass(ollama, tokens),
            reference::run_forward_pass(scaled, tokens));
}

TEST(StoredLayout, OllamasFusedGptOssMatrices) {
  const ModelFile separate = convert_to_gguf(make_float_gpt_oss());
  expect_agreement(replace_layer_tensors(
      separate, {".attn_q.", ".attn_k.", ".attn_v.", ".ffn_gate_exps.", ".ffn_up_exps."},
      {{"attn_qkv.weight", {192, 64}},
       {"attn_qkv.bias", {192}},
       {"ffn_gate_up_exps.weight", {kExpertCount, 128, 64}},
       {"ffn_gate_up_exps.bias", {kExpertCount, 128}}},
      "blk."));
}

TEST(StoredLayout, FusedMatricesStayFusedInGguf) {
  const ModelFile file = TestModelDirectory(R"("model_type": "phi3")").open_with_weights();
  expect_agreement(file);
  EXPECT_EQ(convert_to_gguf(file).get_tensor("blk.2.ffn_up.weight").read().as_text(),
            file.get_tensor("model.layers.2.mlp.gate_up_proj.weight").read().as_text());
}

TEST(StoredLayout, NamesTheInvalidTensor) {
  const auto expect_rejection = [](const ModelFile& file, ErrorCode code, const std::string& text) {
    EXPECT_THAT([&] { return ModelSpec(file); }, FailsWith(code, text));
  };
  const ModelFile mixtral = make_published_mixtral();
  const std::string prefix = "model.layers.1.block_sparse_moe.experts.";
  expect_rejection(replace_layer_tensors(mixtral, {prefix + "2.w3"}, {}), invalid_model,
                   prefix + "2.w3.weight' is missing");
  expect_rejection(replace_tensor(mixtral, make_filled_tensor(prefix + "1.w2.weight", {64, 32}, 0)),
                   invalid_model, prefix + "1.w2.weight' has the shape");
  expect_rejection(replace_tensor(mixtral, make_filled_tensor(prefix + "3.w1.weight", {64, 64}, 0)),
                   unsupported, prefix + "3.w1.weight");
  expect_rejection(make_gpt_oss({{"mlp.experts.gate_up_proj", {kExpertCount, 64}}}), invalid_model,
                   "gate_up_proj' has the shape");

  const ModelFile phi = make_synthetic_model("tiny-phi3", "f16");
  for (const Extents& shape : {Extents{}, {512}, {511, 256}, {512, 128}}) {
    expect_rejection(replace_tensor(phi, make_filled_tensor("blk.1.attn_qkv.weight", shape, 0)),
                     invalid_model, "blk.1.attn_qkv.weight");
  }
  expect_rejection(replace_tensor(phi, make_filled_tensor("blk.0.attn_qkv.bias", {512}, 0)),
                   unsupported, "blk.0.attn_qkv.bias");
}

}  // namespace
}  // namespace temper

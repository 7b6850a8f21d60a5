#include "runtime/model/model_spec.h"

#include <gtest/gtest.h>

#include "runtime/base/error_testing.h"
#include "runtime/model/model_testing.h"

namespace temper {
namespace {

using enum ErrorCode;

void expect_rejection(const ModelFile& file, ErrorCode code, const std::string& message_part) {
  EXPECT_THAT([&] { return ModelSpec(file); }, FailsWith(code, message_part));
}

TEST(ModelSpec, NamesTheInvalidKey) {
  const ModelFile file = make_synthetic_model("tiny-llama", "f16");
  const auto expect_key_rejected = [&](const std::string& key, const auto& value, ErrorCode code) {
    expect_rejection(replace_key(file, key, value), code, "'" + key + "'");
  };
  expect_key_rejected("general.architecture", std::string("mamba"), unsupported);
  expect_key_rejected("llama.block_count", uint32_t{0}, invalid_model);
  expect_key_rejected("llama.block_count", int64_t{1} << 40, invalid_model);
  expect_key_rejected("llama.embedding_length", std::string("256"), invalid_model);
  expect_key_rejected("llama.attention.head_count_kv", uint32_t{3}, invalid_model);
  expect_key_rejected("llama.attention.head_count_kv", std::vector<int32_t>{2, 4}, unsupported);
  expect_key_rejected("llama.attention.value_length", uint32_t{32}, unsupported);
  expect_key_rejected("llama.attention.layer_norm_rms_epsilon", NAN, invalid_model);
  expect_key_rejected("llama.rope.dimension_count", uint32_t{128}, invalid_model);
  expect_key_rejected("llama.rope.freq_base", -1.0F, invalid_model);
  expect_key_rejected("llama.rope.scaling.type", std::string("longrope"), unsupported);
  expect_key_rejected("llama.attention.causal", false, unsupported);
  expect_rejection(replace_key(make_synthetic_model("tiny-qwen3", "f16"), "qwen3.expert_count", 8),
                   unsupported, "'qwen3.expert_count'");
  const ModelFile mixtral = make_synthetic_model("tiny-mixtral", "f16");
  expect_rejection(replace_key(mixtral, "llama.expert_used_count", 5), invalid_model,
                   "'llama.expert_used_count'");
  expect_rejection(replace_key(mixtral, "llama.expert_group_count", 2), unsupported,
                   "'llama.expert_group_count'");
  expect_rejection(
      edit_model(file, [](Metadata& metadata, auto&) { metadata.erase("llama.context_length"); }),
      invalid_model, "'llama.context_length' is missing");
}

TEST(ModelSpec, NamesTheInvalidTensor) {
  const ModelFile file = make_synthetic_model("tiny-llama", "f16");
  expect_rejection(replace_key(file, "llama.block_count", uint32_t{3}), invalid_model,
                   "blk.2.attn_norm");
  expect_rejection(replace_key(file, "llama.block_count", uint32_t{1}), unsupported,
                   "tensor 'blk.1.");
  expect_rejection(replace_tensor(file, make_filled_tensor("blk.1.attn_k.weight", {256, 256}, 0)),
                   invalid_model, "blk.1.attn_k.weight");
  expect_rejection(replace_tensor(file, make_filled_tensor("token_embd.weight", {256}, 0)),
                   invalid_model, "token_embd.weight");
  expect_rejection(replace_tensor(file, make_filled_tensor("blk.0.attn_sinks", {4}, 0)),
                   unsupported, "blk.0.attn_sinks");
  expect_rejection(replace_tensor(file, make_filled_tensor("output.bias", {1024}, 0)), unsupported,
                   "output.bias");
  expect_rejection(replace_tensor(file, make_filled_tensor("rope_freqs.weight", {32}, 0)),
                   invalid_model, "rope_freqs.weight");
}

TEST(ModelSpec, ReadsOllamasGemma3AsLlamaCppsOwn) {
  const ModelFile file = make_synthetic_model("tiny-gemma3", "f16");
  const ModelSpec llama_cpp_spec(edit_model(file, [](Metadata& metadata, auto&) {
    metadata.set("gemma3.context_length", uint32_t{131072});
    metadata.set("gemma3.rope.freq_base", 5e5F);
    metadata.set("gemma3.rope.freq_base_swa", 2e4F);
    metadata.set("gemma3.rope.scaling.type", std::string("linear"));
    metadata.set("gemma3.rope.scaling.factor", 8.0F);
  }));
  const ModelSpec ollama_spec(
      edit_model(file, [](Metadata& metadata, std::vector<StoredTensor>& tensors) {
        metadata.set("gemma3.context_length", uint32_t{131072});
        metadata.erase("gemma3.rope.freq_base");
        metadata.erase("gemma3.attention.layer_norm_rms_epsilon");
        metadata.set("gemma3.final_logit_softcapping", 30.0F);
        metadata.set("gemma3.rope.global.freq_base", 5e5F);
        metadata.set("gemma3.rope.local.freq_base", 2e4F);
        tensors.push_back(make_filled_tensor("v.blk.0.attn_q.weight", {4, 4}, 0));
      }));
  EXPECT_EQ(ollama_spec.config.epsilon, llama_cpp_spec.config.epsilon);
  EXPECT_EQ(ollama_spec.config.attention_kind_by_layer, (std::vector<uint8_t>{1, 1, 1, 1, 1, 0}));
  EXPECT_EQ(ollama_spec.config.attention_kinds[0].rope.frequencies,
            llama_cpp_spec.config.attention_kinds[0].rope.frequencies);
  EXPECT_EQ(ollama_spec.config.attention_kinds[1].rope.frequencies,
            llama_cpp_spec.config.attention_kinds[1].rope.frequencies);
  EXPECT_EQ(ollama_spec.config.attention_kinds[0].rope.frequencies[0], 0.125);
  EXPECT_EQ(ollama_spec.config.attention_kinds[1].rope.frequencies[0], 1);
}

TEST(ModelSpec, SyntheticShapesHaveThePublishedParameterCounts) {
  const std::pair<std::string_view, int64_t> published[] = {
      {"smollm2-135m", 134'515'008},    {"llama-3.2-1b", 1'235'814'400},
      {"llama-3.1-8b", 8'030'261'248},  {"gemma-3-1b", 999'885'952},
      {"qwen2.5-0.5b", 494'032'768},    {"qwen3-0.6b", 596'049'920},
      {"mixtral-8x7b", 46'702'792'704}, {"qwen3-30b-a3b", 30'532'122'624},
      {"gpt-oss-20b", 20'914'757'184},  {"gemma-2-2b", 2'614'341'888},
      {"phi-3-mini", 3'821'079'552},    {"phi-4", 14'659'507'200},
      {"nomic-embed-text", 136'731'648}};
  for (const auto& [shape, expected] : published) {
    const ModelSpec spec(make_synthetic_model(shape, "q4_0"));
    int64_t parameter_count = 0;
    for (const auto& [name, tensor] : spec.tensors)
      parameter_count += tensor.type.get_element_count();
    EXPECT_EQ(parameter_count, expected) << shape;
  }
}

TEST(Synthetic, ChoosesLlamaCppsTypesForExpertsAndFusedMatrices) {
  const auto get_type = [](const char* shape, const char* mix, const std::string& role) {
    return make_synthetic_model(shape, mix).get_tensor("blk.0." + role + ".weight").type.element;
  };
  EXPECT_EQ(get_type("gpt-oss-20b", "mxfp4", "ffn_down_exps"), ElementType::mxfp4);
  EXPECT_EQ(get_type("gpt-oss-20b", "mxfp4", "attn_q"), ElementType::q8_0);
  EXPECT_EQ(get_type("mixtral-8x7b", "q4_k_m", "ffn_gate_inp"), ElementType::f32);
  EXPECT_EQ(get_type("mixtral-8x7b", "q4_k_m", "ffn_down_exps"), ElementType::q6_k);
  EXPECT_EQ(get_type("mixtral-8x7b", "q4_k_m", "attn_k"), ElementType::q8_0);
  EXPECT_EQ(get_type("phi-4", "q4_k_m", "attn_qkv"), ElementType::q5_k);
}

TEST(Synthetic, KeepsAQ4OutputMatrixInQ6K) {
  const ModelFile file = make_synthetic_model("tiny-llama", "q4_0");
  EXPECT_EQ(file.get_tensor("token_embd.weight").type.element, ElementType::q6_k);
  EXPECT_EQ(file.get_tensor("blk.0.ffn_up.weight").type.element, ElementType::q4_0);
  EXPECT_THAT([] { return make_synthetic_model("huge", "q4_0"); },
              FailsWith(invalid_argument, "tiny-llama"));
  EXPECT_THAT([] { return make_synthetic_model("tiny-llama", "q7"); },
              FailsWith(invalid_argument, "q7"));
}

}  // namespace
}  // namespace temper

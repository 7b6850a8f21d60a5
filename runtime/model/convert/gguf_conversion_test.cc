#include "runtime/model/convert/gguf_conversion.h"

#include "reference/models/forward.h"
#include "runtime/base/error_testing.h"
#include "runtime/model/generation_config.h"
#include "runtime/model/hugging_face_testing.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

constexpr std::string_view kLlama3Scaling = R"("rope_scaling": {"rope_type": "llama3", "factor": 8,
    "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32})";

// Checks that the runtime and the reference agree, on the directory and on its conversion.
void expect_same_results(const ModelFile& file) {
  const Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
  const std::vector<Token> tokens = make_random_tokens(40);
  const std::vector<double> expected = reference::run_forward_pass(file, tokens);
  const ModelFile converted = convert_to_gguf(file);
  EXPECT_LT(compute_relative_error(reference::run_forward_pass(converted, tokens), expected), 1e-4);
  for (const ModelFile* source : {&file, &converted}) {
    Model model(*source, rig.devices(), {.context_length = 40, .cache_type = ElementType::f32});
    EXPECT_LT(compute_relative_error(compute_all_rows(model, tokens), expected), 1e-4);
  }
  EXPECT_EQ(read_model_config(converted).context_length, read_model_config(file).context_length);
}

TEST(GgufConversionTest, PreservesResultsUnderEverySetting) {
  for (const std::string& members : std::vector<std::string>{
           fmt::format(R"("model_type": "llama", "rope_theta": 500, {})", kLlama3Scaling),
           R"("model_type": "llama", "attention_bias": true, "mlp_bias": true)",
           R"("model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2})",
           R"("model_type": "mistral", "sliding_window": 8)",
           R"("model_type": "mistral", "sliding_window": 8,
              "layer_types": ["full_attention", "sliding_attention", "sliding_attention"])",
           R"("model_type": "qwen2", "rope_parameters": {"rope_type": "default", "rope_theta": 50},
              "rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64})",
           R"("model_type": "qwen2", "use_sliding_window": true, "sliding_window": 8,
              "max_window_layers": 1)",
           R"("model_type": "qwen3", "original_max_position_embeddings": 32, "rope_parameters":
              {"rope_type": "yarn", "factor": null, "beta_fast": 4, "beta_slow": 0.5,
               "truncate": false, "mscale": 2, "mscale_all_dim": 0.5})",
           R"("model_type": "gemma3_text", "query_pre_attn_scalar": 7, "sliding_window": 8,
              "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8})",
           R"("model_type": "gemma3_text", "final_logit_softcapping": 2, "sliding_window": 8,
              "layer_types": ["full_attention", "sliding_attention", "full_attention"])",
           R"("model_type": "gemma2", "query_pre_attn_scalar": 7, "sliding_window": 8,
              "attn_logit_softcapping": 2, "final_logit_softcapping": 3)",
           R"("model_type": "gemma2", "layer_types": ["full_attention", "full_attention",
              "full_attention"])",
           R"("model_type": "mixtral", "num_local_experts": 3, "sliding_window": 8)",
           R"("model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2,
              "moe_intermediate_size": 32, "norm_topk_prob": false)",
           R"("model_type": "phi3", "sliding_window": 8, "partial_rotary_factor": 0.125,
              "original_max_position_embeddings": 32, "rope_scaling": {"type": "longrope",
              "short_factor": [1.5, 2], "long_factor": [3, 5]})",
           R"("model_type": "phi3", "partial_rotary_factor": 0.125, "rope_scaling": {"type": "su",
              "short_factor": [1.5, 2], "long_factor": [3, 5], "attention_factor": 1.25})",
           R"("model_type": "nomic_bert", "rotary_emb_base": 50, "layer_norm_epsilon": 0.01)",
           R"("model_type": "bert")"}) {
    SCOPED_TRACE(members);
    expect_same_results(TestModelDirectory(members).open_with_weights());
  }
}

TEST(GgufConversionTest, UsesAStoredOutputMatrixUnlessItIsACopyOfTheTiedEmbedding) {
  const TestModelDirectory directory(R"("model_type": "llama", "tie_word_embeddings": true)");
  ModelFile distinct = directory.open_with_weights();
  distinct.add_tensor(TestModelDirectory::make_tensor("lm_head.weight", {512, 64}));
  EXPECT_EQ(convert_to_gguf(distinct).get_tensor("output.weight").read().as_text(),
            distinct.get_tensor("lm_head.weight").read().as_text());
  expect_same_results(distinct);

  ModelFile copied = directory.open_with_weights();
  StoredTensor copy = copied.get_tensor("model.embed_tokens.weight");
  copy.name = "lm_head.weight";
  copied.add_tensor(copy);
  EXPECT_FALSE(convert_to_gguf(copied).has_tensor("output.weight"));
}

TEST(GgufConversionTest, LeavesOutUnusedTensorsAndWidensVectors) {
  ModelFile file =
      edit_model(TestModelDirectory(R"("model_type": "bert")").open_with_weights(),
                 [](Metadata&, std::vector<StoredTensor>& tensors) {
                   for (StoredTensor& tensor : tensors) {
                     tensor.type.element = ElementType::bf16;
                     tensor.read = [count = tensor.type.get_element_count()] {
                       return SharedBytes::from_container(std::vector<uint16_t>(count));
                     };
                   }
                 });
  file.add_unsupported_tensor("model.embeddings.position_ids", "I64");
  const ModelFile converted = convert_to_gguf(file);
  EXPECT_EQ(converted.get_tensors().size(), file.get_tensors().size());
  EXPECT_EQ(converted.get_tensor("blk.0.attn_q.weight").type.element, ElementType::bf16);
  for (const char* name : {"blk.0.attn_q.bias", "token_embd_norm.weight", "token_types.weight"}) {
    EXPECT_EQ(converted.get_tensor(name).type.element, ElementType::f32) << name;
  }
}

TEST(GgufConversionTest, PreservesEmbeddingAndSamplingSettings) {
  const TestModelDirectory directory(
      R"("model_type": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 2})");
  directory.write("1_Pooling/config.json", R"({"pooling_mode": "mean"})");
  directory.write("sentence_bert_config.json", R"({"max_seq_length": 8})");
  directory.write(
      "config_sentence_transformers.json",
      R"({"prompts": {"q": "query: "}, "default_prompt_name": "q", "truncate_dim": 4})");
  directory.write("generation_config.json", R"({"temperature": 0.6, "top_k": 20,
      "repetition_penalty": 1.1, "max_new_tokens": 9, "stop_strings": ["a", "b"]})");
  const ModelFile converted = convert_to_gguf(directory.open_with_weights());
  EXPECT_EQ(read_model_config(converted).embedding,
            (EmbeddingConfig{Pooling::mean, 8, 4, "query: "}));
  EXPECT_EQ(read_generation_defaults(converted),
            read_generation_defaults(directory.open_metadata()));
  const Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
  EXPECT_THAT([&] { Model(converted, rig.devices(), {.context_length = 257}); },
              FailsWith(ErrorCode::unsupported, "'dynamic'"));
}

TEST(GgufConversionTest, NamesASettingThatGgufCannotRepresentWithoutReadingWeights) {
  for (const auto& [members, key] : std::vector<std::pair<std::string, std::string>>{
           {R"("model_type": "mamba")", "'model_type'"},
           {R"("model_type": "llama", "num_beams": 4)", "'num_beams'"},
           {R"("model_type": "qwen3", "attention_bias": true)", "'attention_bias'"},
           {fmt::format(R"("model_type": "qwen2", {})", kLlama3Scaling), "'rope_type'"},
           {R"("model_type": "gemma3_text",
               "rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}})",
            "'rope_parameters'"}}) {
    const TestModelDirectory directory(members);
    EXPECT_THAT([&] { check_model_metadata(directory.open_metadata()); },
                FailsWith(ErrorCode::unsupported, key));
  }
}

}  // namespace
}  // namespace temper

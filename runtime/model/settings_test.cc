// How the keys of a model's files are resolved. The expected values are those of transformers 5.27
// and sentence-transformers 6.4.
#include "runtime/base/error_testing.h"
#include "runtime/model/generation_config.h"
#include "runtime/model/hugging_face_testing.h"
#include "runtime/model/model_testing.h"

namespace temper {
namespace {

using enum ErrorCode;

ModelConfig read_config(std::string_view model_type, std::string_view members) {
  return TestModelDirectory(fmt::format(R"("model_type": "{}", {})", model_type, members))
      .read_config();
}

TEST(ConfigJson, RopeScalingReplacesRopeParametersAndExtendsTheContext) {
  const ModelConfig config = read_config("qwen2", R"(
      "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
      "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256})");
  const Rope& rope = config.attention_kinds.front().rope;
  EXPECT_EQ(config.context_length, 1024);
  EXPECT_EQ(rope.base, 1e4);
  EXPECT_DOUBLE_EQ(rope.magnitude, 1.138629436111989);
  EXPECT_NEAR(rope.frequencies.back(), 4.4457e-5, 1e-9);
}

TEST(ConfigJson, TheTopLevelOriginalLengthAppliesToTheDefaultYarnOfGptOss) {
  const ModelConfig config = read_config("gpt_oss", R"("original_max_position_embeddings": 16)");
  const Rope& rope = config.attention_kinds.front().rope;
  EXPECT_EQ(rope.scaling.original_context_length, 16);
  EXPECT_NEAR(rope.frequencies[1], 0.1082382, 1e-6);
}

TEST(ConfigJson, AFactorWithoutATypeScalesNothing) {
  const ModelConfig config = read_config("llama", R"("rope_scaling": {"factor": 4})");
  EXPECT_EQ(config.attention_kinds.front().rope.frequencies.front(), 1);
  EXPECT_EQ(config.context_length, 256);
}

TEST(ConfigJson, ANullWindowDiffersFromAnAbsentOne) {
  EXPECT_EQ(read_config("mistral", R"("use_cache": true)").attention_kinds.back().window, 4096);
  EXPECT_EQ(read_config("mistral", R"("sliding_window": null)").attention_kinds.size(), 1);
  EXPECT_EQ(read_config("qwen2", R"("use_sliding_window": true, "sliding_window": null,
                                    "max_window_layers": 0)")
                .attention_kinds.size(),
            1);
}

TEST(ConfigJson, BertIgnoresTheHeadKeysOfDecoders) {
  const ModelConfig config = read_config("bert", R"("head_dim": 8, "num_key_value_heads": 1)");
  EXPECT_EQ(config.head_dim, 32);
  EXPECT_EQ(config.kv_head_count, 2);
}

TEST(ConfigJson, NamesEachUnsupportedKey) {
  for (const auto& [model_type, key, value] : std::vector<std::array<std::string, 3>>{
           {"llama", "quantization_config", R"({"quant_method": "fp8"})"},
           {"llama", "per_layer_config", R"({"1": {"rms_norm_eps": 1}})"},
           {"llama", "attention_chunk_size", "8"},
           {"mistral", "attention_bias", "true"},
           {"qwen2", "partial_rotary_factor", "0.5"},
           {"qwen3", "rope_parameters", R"({"full_attention": {"rope_theta": 50}})"},
           {"llama", "num_local_experts", "8"},
           {"mixtral", "quantization_config", R"({"quant_method": "mxfp4"})"},
           {"gpt_oss", "quantization_config", R"({"quant_method": "fp8"})"},
           {"qwen3_moe", "mlp_only_layers", "[1]"},
           {"qwen3_moe", "decoder_sparse_step", "2"},
           {"phi3", "rope_scaling", R"({"type": "linear", "factor": 8})"},
           {"gemma2", "use_bidirectional_attention", "true"},
           {"nomic_bert", "prenorm", "true"},
           {"nomic_bert", "moe_every_n_layers", "2"},
           {"nomic_bert", "rotary_emb_fraction", "0.5"},
           {"gemma3_text", "attn_logit_softcapping", "50"},
           {"gemma3_text", "is_causal", "false"},
           {"gemma3_text", "rope_scaling", R"({"type": "linear", "factor": 8})"}}) {
    const TestModelDirectory directory(
        fmt::format(R"("model_type": "{}", "{}": {})", model_type, key, value));
    EXPECT_THAT([&] { directory.read_config(); }, FailsWith(unsupported, "key '" + key));
  }
}

TEST(ConfigJson, LongRopeDependsOnTheContextLength) {
  Rope rope = read_config("phi3", R"("partial_rotary_factor": 0.0625,
      "original_max_position_embeddings": 16,
      "rope_scaling": {"type": "longrope", "short_factor": [2], "long_factor": [4]})")
                  .attention_kinds.front()
                  .rope;
  EXPECT_DOUBLE_EQ(rope.magnitude, std::sqrt(2));
  rope.select_frequencies(16);
  EXPECT_EQ(rope.frequencies, std::vector{0.5});
  rope.select_frequencies(17);
  EXPECT_EQ(rope.frequencies, std::vector{0.25});
}

TEST(ConfigJson, RejectsABiasThatIsNotEnabled) {
  ModelFile file = TestModelDirectory(R"("model_type": "llama")").open_with_weights();
  file.add_tensor(make_filled_tensor("model.layers.1.mlp.up_proj.bias", {64}, 1));
  EXPECT_THAT([&] { return ModelSpec(file); }, FailsWith(invalid_model, "'mlp_bias'"));
}

TEST(GgufMetadata, CapsTheLogitsExceptInOllamasSlidingWindowModels) {
  const ModelFile capped = replace_key(make_synthetic_model("tiny-gemma3", "f16"),
                                       "gemma3.final_logit_softcapping", 30.0F);
  const ModelFile from_ollama = replace_key(capped, "gemma3.rope.local.freq_base", 1e4F);
  EXPECT_EQ(read_model_config(capped).logit_softcap, 30);
  EXPECT_EQ(read_model_config(from_ollama).logit_softcap, 0);
  EXPECT_EQ(read_model_config(replace_key(from_ollama, "gemma3.attention.sliding_window", 2048))
                .logit_softcap,
            30);
}

TEST(GgufMetadata, NamesEachUnsupportedKey) {
  const ModelFile file = replace_key(
      replace_key(make_synthetic_model("tiny-qwen3", "f16"), "qwen3.rope.scaling.factor", 4.0F),
      "qwen3.rope.scaling.type", std::string("yarn"));
  for (const std::string key :
       {"qwen3.nextn_predict_layers", "qwen3.embedding_length_out", "qwen3.vocab_size_out",
        "qwen3.attention.key_length_swa", "qwen3.rope.scaling.yarn_ext_factor",
        "qwen3.rope.scaling.yarn_log_multiplier"}) {
    EXPECT_THAT([&] { read_model_config(replace_key(file, key, 2)); }, FailsWith(unsupported, key));
  }
  EXPECT_THAT([&] { read_model_config(replace_key(file, "prism.hadamard.version", 1)); },
              FailsWith(unsupported, "prism.hadamard"));
  EXPECT_THAT(
      [&] { return ModelSpec(replace_tensor(file, make_filled_tensor("dense_2.weight", {4}, 0))); },
      FailsWith(unsupported, "dense_2.weight"));
}

TEST(GenerationConfig, MapsKeysToOptions) {
  const TestModelDirectory directory(R"("model_type": "llama", "top_k": 7)");
  EXPECT_EQ(read_generation_defaults(directory.open_metadata()),
            (GenerationDefaults{{"top_k", int64_t{7}}}));
  directory.write("generation_config.json", R"({"do_sample": false, "temperature": 0.5,
      "repetition_penalty": 1.5, "num_beams": 1, "suppress_tokens": [], "max_length": 20})");
  EXPECT_EQ(read_generation_defaults(directory.open_metadata()),
            (GenerationDefaults{
                {"temperature", 0.0}, {"repeat_penalty", 1.5}, {"repeat_last_n", int64_t{-1}}}));
}

TEST(GenerationConfig, NamesEachUnsupportedKey) {
  const TestModelDirectory directory(R"("model_type": "llama")");
  for (const auto& [key, value] : {std::pair{"no_repeat_ngram_size", "3"},
                                   {"suppress_tokens", "[1]"},
                                   {"bad_words_ids", "[[1, 2]]"},
                                   {"token_healing", "true"}}) {
    directory.write("generation_config.json", fmt::format(R"({{"{}": {}}})", key, value));
    EXPECT_THAT([&] { read_generation_defaults(directory.open_metadata()); },
                FailsWith(unsupported, key));
  }
}

TEST(SentenceTransformers, ReadsTheModulesThatModulesJsonLists) {
  const TestModelDirectory directory(R"("model_type": "bert")");
  EXPECT_EQ(directory.read_config().embedding, (EmbeddingConfig{Pooling::mean, 256, 64}));
  directory.write("modules.json",
                  R"([{"path": "pool", "type": "sentence_transformers.models.Pooling"}])");
  EXPECT_THAT([&] { directory.read_config(); }, FailsWith(invalid_model, "pool/config.json"));
  directory.write("pool/config.json", R"({"pooling_mode_cls_token": true})");
  directory.write("tokenizer_config.json", R"({"model_max_length": 100})");
  EXPECT_EQ(directory.read_config().embedding, (EmbeddingConfig{Pooling::first, 100, 64}));
  directory.write("sentence_bert_config.json", R"({"max_seq_length": 128})");
  EXPECT_EQ(directory.read_config().embedding.window_length, 128);
}

TEST(SentenceTransformers, NamesEachUnsupportedKey) {
  for (const auto& [name, contents, key] : std::vector<std::array<std::string, 3>>{
           {"modules.json", R"([{"type": "sentence_transformers.models.Dense"}])", "Dense"},
           {"modules.json", R"([{"type": "custom_st.Transformer"}])", "custom_st"},
           {"1_Pooling/config.json", R"({"pooling_mode": "max"})", "pooling_mode"},
           {"1_Pooling/config.json",
            R"({"pooling_mode_mean_tokens": true, "pooling_mode_cls_token": true})",
            "several pooling modes"},
           {"sentence_bert_config.json", R"({"config_args": {"num_hidden_layers": 1}})",
            "config_args"},
           {"config_sentence_transformers.json", R"({"model_type": "CrossEncoder"})",
            "model_type"}}) {
    for (const char* model_type : {"bert", "gemma3_text"}) {
      const TestModelDirectory directory(fmt::format(R"("model_type": "{}")", model_type));
      directory.write(name, contents);
      EXPECT_THAT([&] { directory.read_config(); }, FailsWith(unsupported, key));
    }
  }
}

}  // namespace
}  // namespace temper

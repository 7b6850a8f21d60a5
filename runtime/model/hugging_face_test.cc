// Tests of Hugging Face directories, whose tensor names, keys and conventions differ from GGUF's.
#include <gtest/gtest.h>

#include "reference/models/forward.h"
#include "runtime/base/error_testing.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

class HuggingFace : public testing::Test {
 protected:
  // Returns a model with the weights of `shape`. `keys` is added to the sizes in its config.json.
  ModelFile make_model(std::string_view shape, std::string_view keys,
                       std::string_view root = "model.") {
    const ModelSpec source(make_synthetic_model(shape, "bf16"));
    const Architecture& architecture = source.architecture;
    write_file_atomically(
        directory / "config.json",
        fmt::format(R"({{"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4,
                         "num_hidden_layers": {}, "max_position_embeddings": {},
                         "num_key_value_heads": {}, {}}})",
                    source.config.layer_count, source.config.context_length,
                    source.config.kv_head_count, keys));
    ModelFile file(ModelFormat::hugging_face, read_json_metadata(directory / "config.json"),
                   directory.get_path());
    const auto add = [&](std::string_view from, const std::string& to) {
      for (const char* suffix : {".weight", ".bias"}) {
        const auto found = source.tensors.find(std::string(from) + suffix);
        if (found != source.tensors.end())
          file.add_tensor({to + suffix, found->second.type, found->second.read});
      }
    };
    add("output", "lm_head");
    for (const TensorRole& role : architecture.tensors)
      add(role.name, fmt::format("{}{}", root, role.hugging_face_name));
    for (int64_t layer = 0; layer < source.config.layer_count; ++layer) {
      for (const TensorRole& role : architecture.layer_tensors) {
        add(make_layer_name(layer, role.name),
            fmt::format("{}{}{}.{}", root, architecture.layer_prefix, layer,
                        role.hugging_face_name));
      }
    }
    return file;
  }

  void expect_agreement(const ModelFile& file) {
    Model model(file, rig.devices(), {.logit_row_count = 32, .cache_type = ElementType::f32});
    const std::vector<Token> tokens = make_random_tokens(32);
    EXPECT_LE(compute_relative_error(compute_all_rows(model, tokens),
                                     reference::run_forward_pass(file, tokens)),
              1e-4)
        << read_file(directory / "config.json");
  }

  TemporaryDirectory directory;
  Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
};

TEST_F(HuggingFace, EveryArchitectureAgreesWithTheReference) {
  expect_agreement(make_model("tiny-llama", R"("model_type": "llama", "rms_norm_eps": 1e-5,
      "rope_theta": 50000, "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
      "high_freq_factor": 4, "original_max_position_embeddings": 64})"));
  expect_agreement(make_model(
      "tiny-llama", R"("model_type": "mistral", "rms_norm_eps": 1e-5, "sliding_window": 8)"));
  expect_agreement(make_model("tiny-qwen2", R"("model_type": "qwen2", "rms_norm_eps": 1e-6,
      "use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1)"));
  expect_agreement(make_model("tiny-qwen3", R"("model_type": "qwen3", "rms_norm_eps": 1e-6,
      "head_dim": 128, "rope_parameters": {"rope_type": "yarn", "rope_theta": 50000, "factor": 4,
      "original_max_position_embeddings": 64})"));
  expect_agreement(make_model("tiny-gemma3", R"("model_type": "gemma3_text", "head_dim": 64,
      "query_pre_attn_scalar": 1000, "sliding_window": 8, "sliding_window_pattern": 3,
      "rope_local_base_freq": 500, "rope_scaling": {"rope_type": "linear", "factor": 8})",
                              "language_model.model."));
  expect_agreement(make_model("tiny-bert", R"("model_type": "bert", "layer_norm_eps": 1e-12)", ""));
}

TEST_F(HuggingFace, RejectsSettingsThatWouldChangeResults) {
  const auto expect_rejection = [&](std::string_view shape, std::string_view keys, ErrorCode code,
                                    const std::string& message_part) {
    EXPECT_THAT([&] { return ModelSpec(make_model(shape, keys)); }, FailsWith(code, message_part));
  };
  expect_rejection("tiny-llama", R"("model_type": "llama", "hidden_act": "relu")",
                   ErrorCode::unsupported, "hidden_act");
  expect_rejection("tiny-llama", R"("model_type": "llama", "tie_word_embeddings": false)",
                   ErrorCode::invalid_model, "lm_head.weight");
  expect_rejection("tiny-llama", R"("model_type": "qwen2")", ErrorCode::invalid_model,
                   "model.layers.0.self_attn.q_proj.bias");
}

}  // namespace
}  // namespace temper

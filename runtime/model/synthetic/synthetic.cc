#include "runtime/model/synthetic/synthetic.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/model/architectures/architecture.h"
#include "runtime/model/hyperparameters.h"
#include "runtime/model/synthetic/random_tensor.h"
#include "runtime/model/synthetic/synthetic_vocabulary.h"
#include "runtime/quantize/mix.h"

namespace temper {
namespace {

constexpr bool kTied = true;
constexpr bool kUntied = false;

constexpr SyntheticShape kShapes[] = {
    {"tiny-llama", "llama", 2, 256, 512, 4, 2, 64, 1024, 2048, kTied, 1e-5F, 1e4},
    {"smollm2-135m", "llama", 30, 576, 1536, 9, 3, 64, 49152, 8192, kTied, 1e-5F, 1e5},
    {"llama-2-7b", "llama", 32, 4096, 11008, 32, 32, 128, 32000, 4096, kUntied, 1e-5F, 1e4},
    {"llama-3.2-1b", "llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, kTied, 1e-5F, 5e5},
    {"llama-3.2-3b", "llama", 28, 3072, 8192, 24, 8, 128, 128256, 131072, kTied, 1e-5F, 5e5},
    {"llama-3.1-8b", "llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072, kUntied, 1e-5F, 5e5},
    {"llama-3.1-70b", "llama", 80, 8192, 28672, 64, 8, 128, 128256, 131072, kUntied, 1e-5F, 5e5},
    {"mistral-7b", "llama", 32, 4096, 14336, 32, 8, 128, 32768, 32768, kUntied, 1e-5F, 1e6},
    {"tiny-mixtral", "llama", 2, 256, 256, 4, 2, 64, 1024, 2048, kUntied, 1e-5F, 1e6, 0, 4, 2},
    {"mixtral-8x7b", "llama", 32, 4096, 14336, 32, 8, 128, 32000, 32768, kUntied, 1e-5F, 1e6, 0, 8,
     2},
    {"tiny-gemma2", "gemma2", 2, 256, 512, 4, 2, 64, 1024, 2048, kTied, 1e-6F, 1e4, 32},
    {"gemma-2-2b", "gemma2", 26, 2304, 9216, 8, 4, 256, 256000, 8192, kTied, 1e-6F, 1e4, 4096},
    {"gemma-2-9b", "gemma2", 42, 3584, 14336, 16, 8, 256, 256000, 8192, kTied, 1e-6F, 1e4, 4096},
    // Six layers, because Gemma 3 makes every sixth layer global and the rest windowed.
    {"tiny-gemma3", "gemma3", 6, 256, 512, 4, 1, 64, 1024, 2048, kTied, 1e-6F, 1e6, 32},
    // As deep as the 12B model, and narrow enough for long runs on simulated GPUs.
    {"tiny-gemma3-48", "gemma3", 48, 16, 16, 2, 1, 8, 512, 256, kTied, 1e-6F, 1e6, 8},
    {"gemma-3-1b", "gemma3", 26, 1152, 6912, 4, 1, 256, 262144, 32768, kTied, 1e-6F, 1e6, 512},
    {"gemma-3-4b", "gemma3", 34, 2560, 10240, 8, 4, 256, 262208, 131072, kTied, 1e-6F, 1e6, 1024},
    {"gemma-3-12b", "gemma3", 48, 3840, 15360, 16, 8, 256, 262208, 131072, kTied, 1e-6F, 1e6, 1024},
    {"tiny-qwen2", "qwen2", 2, 256, 512, 4, 2, 64, 1024, 2048, kUntied, 1e-6F, 1e6},
    {"qwen2.5-0.5b", "qwen2", 24, 896, 4864, 14, 2, 64, 151936, 32768, kTied, 1e-6F, 1e6},
    {"qwen2.5-7b", "qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 32768, kUntied, 1e-6F, 1e6},
    {"tiny-qwen3", "qwen3", 2, 256, 512, 4, 2, 128, 1024, 2048, kTied, 1e-6F, 1e6},
    {"qwen3-0.6b", "qwen3", 28, 1024, 3072, 16, 8, 128, 151936, 40960, kTied, 1e-6F, 1e6},
    {"qwen3-8b", "qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960, kUntied, 1e-6F, 1e6},
    {"tiny-qwen3-moe", "qwen3moe", 2, 256, 256, 4, 2, 128, 1024, 2048, kUntied, 1e-6F, 1e6, 0, 6,
     3},
    // The sizes of OLMoE-1B-7B, which has 1.2 billion active weights.
    {"moe-7b-a1b", "qwen3moe", 16, 2048, 1024, 16, 16, 128, 50304, 4096, kUntied, 1e-6F, 1e6, 0, 64,
     8},
    {"qwen3-30b-a3b", "qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, 40960, kUntied, 1e-6F, 1e6, 0,
     128, 8},
    {"tiny-phi3", "phi3", 2, 256, 512, 4, 2, 64, 1024, 2048, kUntied, 1e-5F, 1e4},
    {"phi-3-mini", "phi3", 32, 3072, 8192, 32, 32, 96, 32064, 4096, kUntied, 1e-5F, 1e4},
    {"phi-4", "phi3", 40, 5120, 17920, 40, 10, 128, 100352, 16384, kUntied, 1e-5F, 2.5e5},
    {"tiny-gpt-oss", "gpt-oss", 2, 256, 256, 4, 2, 64, 1024, 2048, kUntied, 1e-5F, 1.5e5, 32, 4, 2},
    {"gpt-oss-20b", "gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, 131072, kUntied, 1e-5F, 1.5e5,
     128, 32, 4},
    {"tiny-nomic-bert", "nomic-bert", 2, 256, 512, 4, 4, 64, 1024, 512, kTied, 1e-12F, 1e3},
    {"nomic-embed-text", "nomic-bert", 12, 768, 3072, 12, 12, 64, 30528, 2048, kTied, 1e-12F, 1e3},
    {"tiny-bert", "bert", 2, 256, 512, 4, 4, 64, 1024, 512, kTied, 1e-12F},
    {"all-minilm-l6", "bert", 6, 384, 1536, 12, 12, 32, 30522, 512, kTied, 1e-12F},
    {"bert-base", "bert", 12, 768, 3072, 12, 12, 64, 30522, 512, kTied, 1e-12F},
};

Metadata make_metadata(const SyntheticShape& shape, std::string_view type) {
  Metadata metadata(fmt::format("synthetic:{}:{}", shape.name, type));
  const auto set = [&](std::string_view key, auto value) {
    metadata.set(fmt::format("{}.{}", shape.architecture, key), value);
  };
  metadata.set("general.architecture", std::string(shape.architecture));
  metadata.set("general.name", fmt::format("synthetic-{}", shape.name));
  set("block_count", shape.layer_count);
  set("context_length", shape.context_length);
  set("embedding_length", shape.hidden_size);
  set("feed_forward_length", shape.intermediate_size);
  set("attention.head_count", shape.head_count);
  set("attention.head_count_kv", shape.kv_head_count);
  set("attention.key_length", shape.head_dim);
  set("attention.value_length", shape.head_dim);
  if (shape.architecture.ends_with("bert")) {
    set("attention.layer_norm_epsilon", shape.epsilon);
    set("attention.causal", false);
    set("pooling_type", uint32_t{1});
    metadata.set("tokenizer.ggml.token_type_count", uint32_t{2});
  } else {
    set("attention.layer_norm_rms_epsilon", shape.epsilon);
  }
  if (shape.architecture != "bert") {
    set("rope.dimension_count", shape.head_dim);
    set("rope.freq_base", shape.rope_base);
  }
  if (shape.window > 0) set("attention.sliding_window", shape.window);
  if (shape.expert_count > 0) {
    set("expert_count", shape.expert_count);
    set("expert_used_count", shape.used_expert_count);
    set("expert_feed_forward_length", shape.intermediate_size);
  }
  if (shape.architecture == "gemma2") {
    // Far below the published caps, which random weights would not reach.
    set("attn_logit_softcapping", 2.0F);
    set("final_logit_softcapping", 3.0F);
  }
  add_synthetic_vocabulary(metadata, shape.vocabulary_size);
  return metadata;
}

class TensorGenerator {
 public:
  TensorGenerator(ModelFile& file, const ModelConfig& config, const Mix& mix, uint64_t seed)
      : file_(file), config_(config), mix_(mix), seed_(seed) {}

  void add_layer(const Architecture& architecture, int64_t layer) {
    std::vector<TensorRole> roles = architecture.layer_tensors;
    for (const FusedTensor& fused : architecture.fused_tensors) {
      add_weight(make_layer_name(layer, fused.name), architecture.get_fused_shape(fused, config_));
      std::erase_if(roles, [&](const TensorRole& role) { return fused.contains(role); });
    }
    for (const TensorRole& role : roles) add(role, make_layer_name(layer, role.name));
  }

  void add(const TensorRole& role, const std::string& name) {
    add_weight(name, role.get_shape(config_));
    if (role.bias == Presence::required || role.bias == Presence::required_unless_disabled) {
      add(name + ".bias", role.get_bias_shape(config_), {0, 0.1});
    }
  }

 private:
  void add_weight(const std::string& name, const Extents& shape) {
    // Norm weights vary, so that a skipped norm is detected. A matrix preserves the magnitude of
    // its input, which keeps attention far from uniform.
    const double deviation = 1 / std::sqrt(static_cast<double>(shape.back()));
    add(name + ".weight", shape,
        shape.size() == 1 ? NormalDistribution{1, 0.1} : NormalDistribution{0, deviation});
  }

  void add(const std::string& name, const Extents& shape, NormalDistribution distribution) {
    const MixContext model{config_.layer_count, config_.head_count / config_.kv_head_count,
                           config_.tied_output, config_.experts.count};
    const TensorType type{mix_.choose_type(name, shape, model), shape};
    const Random random(seed_, name);
    file_.add_tensor({name, type, [=] { return make_random_tensor(type, distribution, random); }});
  }

  ModelFile& file_;
  const ModelConfig& config_;
  const Mix& mix_;
  uint64_t seed_;
};

}  // namespace

ModelFile make_synthetic_model(std::string_view shape_name, std::string_view type) {
  const SyntheticShape* shape = std::ranges::find(kShapes, shape_name, &SyntheticShape::name);
  if (shape == std::end(kShapes)) {
    fail(ErrorCode::invalid_argument, "there is no synthetic shape '{}'; use one of {}", shape_name,
         fmt::join(list_synthetic_shapes(), ", "));
  }
  return make_synthetic_model(*shape, type, 0);
}

ModelFile make_synthetic_model(const SyntheticShape& shape, std::string_view type, uint64_t seed) {
  ModelFile file(ModelFormat::gguf, make_metadata(shape, type));
  const Architecture architecture = find_architecture(file);
  ModelConfig config = architecture.read_config(Hyperparameters(file));
  config.vocabulary_size = shape.vocabulary_size;
  config.tied_output = shape.tied_output;

  TensorGenerator generator(file, config, find_mix(type), seed);
  for (const TensorRole& role : architecture.tensors) generator.add(role, std::string(role.name));
  for (int64_t layer = 0; layer < config.layer_count; ++layer)
    generator.add_layer(architecture, layer);
  if (!shape.tied_output) generator.add(kOutputMatrix, std::string(kOutputMatrix.name));
  return file;
}

bool is_synthetic_name(std::string_view name) { return name.starts_with("synthetic:"); }

ModelFile make_synthetic_model(std::string_view name) {
  const std::string_view rest = name.substr(name.find(':') + 1);
  const size_t colon = rest.find(':');
  if (colon == std::string_view::npos) {
    fail(ErrorCode::invalid_argument,
         "'{}' names no type; write synthetic:SHAPE:TYPE, as in synthetic:llama-3.2-1b:q4_k_m",
         name);
  }
  return make_synthetic_model(rest.substr(0, colon), rest.substr(colon + 1));
}

std::vector<std::string_view> list_synthetic_shapes() {
  std::vector<std::string_view> names;
  for (const SyntheticShape& shape : kShapes) names.push_back(shape.name);
  return names;
}

}  // namespace temper

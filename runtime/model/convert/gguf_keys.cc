#include "runtime/model/convert/gguf_keys.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/model/generation_config.h"
#include "runtime/model/hyperparameters.h"
#include "runtime/model/model_spec.h"

namespace temper {
namespace {

// Compares with a tolerance, because GGUF stores real-valued keys as f32.
bool is_close(double left, double right) {
  return std::abs(left - right) <= 1e-5 * std::abs(right);
}

bool is_equivalent(const AttentionKind& left, const AttentionKind& right) {
  return left.window == right.window && is_close(left.rope.magnitude, right.rope.magnitude) &&
         std::ranges::equal(left.rope.frequencies, right.rope.frequencies, is_close) &&
         std::ranges::equal(left.rope.long_frequencies, right.rope.long_frequencies, is_close);
}

class KeyConverter {
 public:
  KeyConverter(const ModelFile& file, const ModelConfig& config)
      : file_(file),
        config_(config),
        architecture_(find_architecture(file).name),
        keys_{Metadata(file.get_name())} {}

  GgufKeys convert() && {
    check_loadable_by_llama_cpp();
    write_sizes();
    write_experts();
    write_rope();
    write_sliding_window();
    write_embedding_config();
    if (!config_.is_encoder) {
      write_generation_defaults(read_generation_defaults(file_), keys_.metadata);
    }
    check_round_trip();
    return std::move(keys_);
  }

 private:
  template <class T>
  void set(std::string_view key, const T& value) {
    keys_.metadata.set(fmt::format("{}.{}", architecture_, key), value);
  }
  void set_count(std::string_view key, int64_t value) { set(key, static_cast<uint32_t>(value)); }
  void set_real(std::string_view key, double value) { set(key, static_cast<float>(value)); }

  [[noreturn]] void throw_unrepresentable(std::string_view keys) const {
    fail(ErrorCode::unsupported,
         "{}: a GGUF file of the architecture '{}' cannot represent this model's {}; "
         "run the directory itself",
         file_.get_name(), architecture_, keys);
  }

  bool is_architecture(std::initializer_list<std::string_view> names) const {
    return std::ranges::count(names, architecture_) > 0;
  }

  // llama.cpp fails on a tensor that it does not expect for the architecture, or on a missing one.
  void check_loadable_by_llama_cpp() const {
    const Hyperparameters hyperparameters(file_);
    const auto has_bias = hyperparameters.find<bool>({"", "attention_bias"});
    if (architecture_ == "gpt-oss"
            ? has_bias == false
            : has_bias == true && is_architecture({"qwen3", "qwen3moe", "gemma2", "gemma3"})) {
      throw_unrepresentable("'attention_bias'");
    }
    if (is_architecture({"qwen2", "phi3", "nomic-bert"}) &&
        config_.head_count * config_.head_dim != config_.hidden_size) {
      throw_unrepresentable("'head_dim'");
    }
    if (architecture_ != "gemma2") return;
    if (hyperparameters.find<bool>({"", "tie_word_embeddings"}) == false) {
      throw_unrepresentable("'tie_word_embeddings'");
    }
    // llama.cpp always applies both caps.
    if (config_.attention_softcap == 0) throw_unrepresentable("'attn_logit_softcapping'");
    if (config_.logit_softcap == 0) throw_unrepresentable("'final_logit_softcapping'");
  }

  void write_sizes() {
    keys_.metadata.set("general.architecture", std::string(architecture_));
    set_count("block_count", config_.layer_count);
    set_count("context_length", config_.context_length);
    set_count("embedding_length", config_.hidden_size);
    set_count("feed_forward_length", config_.intermediate_size);
    set_count("attention.head_count", config_.head_count);
    set_count("attention.head_count_kv", config_.kv_head_count);
    set_count("attention.key_length", config_.head_dim);
    set_count("attention.value_length", config_.head_dim);
    set_real(
        config_.is_encoder ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon",
        config_.epsilon);
    if (config_.logit_softcap != 0) set_real("final_logit_softcapping", config_.logit_softcap);
    if (config_.attention_softcap != 0)
      set_real("attn_logit_softcapping", config_.attention_softcap);
    if (config_.is_encoder) {
      set("attention.causal", false);
      keys_.metadata.set("tokenizer.ggml.token_type_count",
                         static_cast<uint32_t>(config_.token_type_count));
    }
  }

  void write_experts() {
    const ExpertConfig& experts = config_.experts;
    if (experts.count == 0) return;
    set_count("expert_count", experts.count);
    set_count("expert_used_count", experts.used_count);
    if (architecture_ != "llama")
      set_count("expert_feed_forward_length", config_.intermediate_size);
    if (!experts.normalizes_weights) set("temper.expert_weights_norm", false);
    if (architecture_ != "gpt-oss") return;
    if (experts.swiglu_alpha != kDefaultSwigluAlpha)
      set("temper.swiglu_alpha", experts.swiglu_alpha);
    if (experts.swiglu_limit != kDefaultSwigluLimit)
      set("temper.swiglu_limit", experts.swiglu_limit);
  }

  void write_rope() {
    using enum RopeScaling::Type;
    const Rope& rope = config_.attention_kinds.front().rope;
    const RopeScaling& scaling = rope.scaling;
    if (rope.frequencies.empty()) return;
    set_real("rope.freq_base", rope.base);
    set("rope.scaling.type", std::string("none"));
    if (scaling.type == dynamic) set("temper.dynamic_rope", true);
    if (scaling.type == llama3) {
      if (architecture_ != "llama") throw_unrepresentable("'rope_type' of 'llama3'");
      write_rope_divisors(kRopeDivisors, rope.base, rope.frequencies);
    }
    if (architecture_ == "phi3")
      set_count("rope.dimension_count", 2 * std::ssize(rope.frequencies));
    if (scaling.type == longrope) {
      write_rope_divisors(kShortRopeDivisors, rope.base, rope.frequencies);
      write_rope_divisors(kLongRopeDivisors, rope.base, rope.long_frequencies);
      set_count("rope.scaling.original_context_length", scaling.original_context_length);
      set_real("rope.scaling.attn_factor", rope.magnitude);
    }
    if (scaling.type != linear && scaling.type != yarn) return;

    set("rope.scaling.type", std::string(scaling.type == yarn ? "yarn" : "linear"));
    set_real("rope.scaling.factor", scaling.factor);
    set_count("rope.scaling.original_context_length", scaling.original_context_length);
    if (scaling.type != yarn) return;
    set_real("rope.scaling.yarn_beta_fast", scaling.beta_fast);
    set_real("rope.scaling.yarn_beta_slow", scaling.beta_slow);
    if (!scaling.truncate) set("rope.scaling.yarn_truncate", false);
    // llama.cpp multiplies its default magnitude by this key, and ignores yarn_attn_factor.
    if (const double factor = rope.magnitude / scaling.get_default_magnitude(); factor != 1) {
      set_real("rope.scaling.attn_factor", factor);
    }
  }

  void write_rope_divisors(std::string_view name, double base,
                           std::span<const double> frequencies) {
    std::vector<float> divisors(frequencies.size());
    std::ranges::transform(make_unscaled_rope(2 * std::ssize(frequencies), base).frequencies,
                           frequencies, divisors.begin(), [](double original, double scaled) {
                             return static_cast<float>(original / scaled);
                           });
    keys_.rope_divisors.push_back({std::string(name),
                                   {ElementType::f32, {std::ssize(divisors)}},
                                   [divisors] { return SharedBytes::from_container(divisors); }});
  }

  void write_sliding_window() {
    const bool has_window = config_.attention_kinds.size() > 1;
    const AttentionKind& sliding = config_.attention_kinds.back();
    // Older versions of llama.cpp require this key of Phi-3, and the present one ignores it.
    if (architecture_ == "phi3") set_count("attention.sliding_window", sliding.window);
    // These two have a window unless the pattern says otherwise.
    if (!has_window && !is_architecture({"gemma2", "gpt-oss"})) return;
    // llama.cpp runs the other architectures without a sliding window.
    const bool is_native = is_architecture({"gemma2", "gemma3", "gpt-oss"});
    const std::string key = is_native ? "attention.sliding_window" : "temper.sliding_window";
    set_count(key, has_window ? sliding.window : config_.context_length);
    if (architecture_ == "gemma3") set_real("rope.freq_base_swa", sliding.rope.base);

    const std::vector<uint8_t>& kinds = config_.attention_kind_by_layer;
    const int64_t period = std::ranges::find(kinds, 0) - kinds.begin() + 1;
    bool is_periodic = is_native;
    for (int64_t layer = 0; layer < config_.layer_count; ++layer) {
      is_periodic &= (kinds[layer] == 0) == ((layer + 1) % period == 0);
    }
    if (is_periodic) {
      set_count(key + "_pattern", period);
    } else {
      set(key + "_pattern", std::vector<int32_t>(kinds.begin(), kinds.end()));
    }
  }

  void write_embedding_config() {
    const EmbeddingConfig& embedding = config_.embedding;
    const EmbeddingConfig defaults = make_default_embedding_config(config_);
    if (architecture_ == "gemma3") {
      // A pooling type would mark the file as EmbeddingGemma.
      if (embedding.pooling != defaults.pooling) throw_unrepresentable("'pooling_mode'");
    } else if (config_.is_encoder || embedding.pooling != defaults.pooling ||
               file_.find_auxiliary_file("modules.json")) {
      set_count("pooling_type", static_cast<int64_t>(embedding.pooling));
    }
    if (embedding.window_length != defaults.window_length) {
      set_count("temper.embedding_window", embedding.window_length);
    }
    if (embedding.dimension_count != defaults.dimension_count) {
      set_count("temper.embedding_dimensions", embedding.dimension_count);
    }
    if (!embedding.prompt.empty()) set("temper.embedding_prompt", embedding.prompt);
  }

  // Reads the keys back, and sets `query_factor` from the attention scale that they imply.
  void check_round_trip() {
    ModelFile header(ModelFormat::gguf, keys_.metadata);
    for (const StoredTensor& divisors : keys_.rope_divisors) header.add_tensor(divisors);
    const ModelConfig result = read_model_config(header);
    if (!std::ranges::equal(result.attention_kinds, config_.attention_kinds, is_equivalent)) {
      throw_unrepresentable("'rope_parameters' or 'rope_scaling'");
    }
    if (result.attention_kind_by_layer != config_.attention_kind_by_layer ||
        result.embedding != config_.embedding || result.logit_softcap != config_.logit_softcap ||
        result.attention_softcap != config_.attention_softcap ||
        result.experts != config_.experts) {
      fail(ErrorCode::internal, "{}: the converted keys read back differently", file_.get_name());
    }
    if (!is_close(result.attention_scale, config_.attention_scale)) {
      keys_.query_factor = config_.attention_scale / result.attention_scale;
    }
  }

  const ModelFile& file_;
  const ModelConfig& config_;
  std::string_view architecture_;
  GgufKeys keys_;
};

}  // namespace

GgufKeys convert_keys_to_gguf(const ModelFile& file, const ModelConfig& config) {
  return KeyConverter(file, config).convert();
}

}  // namespace temper

#include "fuzz/generate/model_variations.h"

#include <fmt/core.h>

#include "fuzz/generate/models.h"
#include "fuzz/generate/random_choices.h"
#include "fuzz/generate/text_cases.h"
#include "runtime/quantize/mix.h"

namespace temper::fuzz {
namespace {

// Draws the settings of a decoder, in the spelling of its file format.
class SettingsGenerator {
 public:
  SettingsGenerator(Random& random, ModelCase& model)
      : random_(random), model_(model), is_gemma_(model.architecture == "gemma3") {}

  void draw_settings() {
    if (random_.next_bool(0.5))
      set("attention.layer_norm_rms_epsilon", "rms_norm_eps", pick({"1e-6", "1e-2"}));
    const std::string base = pick({"100.0", "10000.0", "500000.0", "1000000.0"});
    // transformers 5 moved every RoPE setting into one section.
    const bool has_parameters = model_.is_directory && random_.next_bool(0.4);
    section_ = has_parameters ? "rope_parameters." : "rope_scaling.";
    if (has_parameters && is_gemma_) section_ += "full_attention.";
    set("rope.freq_base", (has_parameters ? section_ : "") + "rope_theta", base);
    // A published model is trained for far more positions than a case has.
    if (random_.next_bool(0.4))
      set("context_length", "max_position_embeddings", pick({"131072", "262144"}));
    const bool is_phi3_directory = model_.architecture == "phi3" && model_.is_directory;
    if (random_.next_bool(0.6)) is_phi3_directory ? draw_longrope() : draw_rope_scaling();
    if (model_.expert_count > 0) draw_expert_settings();
    if (model_.architecture == "gemma2" || model_.architecture == "gpt-oss")
      return draw_alternating_window_settings();
    if (random_.next_bool(0.15)) {
      set("rope.dimension_count", "", 2 * (1 + random_.next_below(model_.head_dim / 2)));
    }
    is_gemma_ ? draw_gemma_settings() : draw_sliding_window();
  }

 private:
  std::string pick(std::initializer_list<const char*> choices) {
    return pick_one(random_, choices);
  }

  // Sets nothing if the key of the model's format is empty.
  void set(const std::string& gguf_key, const std::string& config_key, const auto& value) {
    const std::string& key = model_.is_directory ? config_key : gguf_key;
    if (!key.empty()) model_.settings.push_back(fmt::format("{}={}", key, value));
  }

  void set_scaling(const std::string& gguf_name, const std::string& name, const auto& value) {
    set(gguf_name.empty() ? "" : "rope.scaling." + gguf_name, name.empty() ? "" : section_ + name,
        value);
  }

  void draw_rope_scaling() {
    const std::string type = model_.is_directory
                                 ? pick({"linear", "yarn", "yarn", "llama3", "llama3"})
                                 : pick({"linear", "yarn", "yarn"});
    set_scaling("type", !is_gemma_ && random_.next_bool(0.3) ? "type" : "rope_type", type);
    set_scaling("factor", "factor", pick({"2.5", "4.0", "8.0", "32.0"}));
    if (type == "linear") return;
    set_scaling("original_context_length", "original_max_position_embeddings",
                pick({"64", "2048", "8192", "32768"}));
    if (type == "llama3") {
      set_scaling("", "low_freq_factor", pick({"1.0", "2.0"}));
      set_scaling("", "high_freq_factor", pick({"4.0", "16.0"}));
      return;
    }
    if (random_.next_bool(0.3)) set_scaling("yarn_beta_fast", "beta_fast", pick({"8.0", "64.0"}));
    if (random_.next_bool(0.3)) set_scaling("yarn_beta_slow", "beta_slow", pick({"0.5", "2.0"}));
    if (!is_gemma_ && random_.next_bool(0.2)) set_scaling("yarn_truncate", "truncate", false);
    if (random_.next_bool(0.2)) set_scaling("attn_factor", "attention_factor", "1.25");
    if (random_.next_bool(0.2)) {
      set_scaling("", "mscale", "0.707");
      set_scaling("", "mscale_all_dim", pick({"1.0", "1.5"}));
    }
  }

  void draw_longrope() {
    const std::string type_key = pick({"type", "rope_type"});
    set_scaling("", type_key, pick({"longrope", "su"}));
    set("", "original_max_position_embeddings", pick({"4", "16", "4096"}));
    const bool is_partial = model_.head_dim % 8 == 0 && random_.next_bool(0.3);
    if (is_partial) set("", "partial_rotary_factor", "0.75");
    for (const char* name : {"short_factor", "long_factor"}) {
      std::string factors;
      for (uint64_t pair = 0; pair < model_.head_dim * (is_partial ? 3 : 4) / 8; ++pair) {
        factors += pick({"1.0,", "1.25,", "3.1,", "48.0,"});
      }
      set_scaling("", name, factors);
    }
    if (random_.next_bool(0.2)) set_scaling("", "attention_factor", "1.25");
  }

  // Returns false if it has set nothing.
  bool draw_layer_types() {
    if (!model_.is_directory || random_.next_bool(0.7)) return false;
    std::string types;
    for (uint64_t layer = 0; layer < model_.layer_count; ++layer) {
      types += pick({"sliding_attention,", "full_attention,"});
    }
    set("", "layer_types", types);
    return true;
  }

  void draw_gemma_settings() {
    set("", "sliding_window", model_.window_size);
    set("", "query_pre_attn_scalar", pick({"16", "168", "256"}));
    if (!draw_layer_types() && random_.next_bool(0.6)) {
      set("attention.sliding_window_pattern", "sliding_window_pattern", pick({"1", "2", "2", "3"}));
    }
    // Ollama's own files have other keys, and other defaults.
    if (random_.next_bool(0.3))
      set(pick({"rope.global.freq_base", "rope.local.freq_base"}), "", "3000.0");
    if (random_.next_bool(0.5))
      set("rope.freq_base_swa", "rope_local_base_freq", pick({"50.0", "20000.0"}));
    if (random_.next_bool(0.3))
      set("final_logit_softcapping", "final_logit_softcapping", pick({"2.0", "30.0"}));
  }

  void draw_expert_settings() {
    if (model_.architecture == "qwen3moe")
      set("temper.expert_weights_norm", "norm_topk_prob", random_.next_bool(0.5));
    if (model_.architecture != "gpt-oss") return;
    if (random_.next_bool(0.4)) set("temper.swiglu_alpha", "swiglu_alpha", pick({"1.0", "2.5"}));
    if (random_.next_bool(0.6)) set("temper.swiglu_limit", "swiglu_limit", pick({"0.5", "1.5"}));
  }

  void draw_alternating_window_settings() {
    if (random_.next_bool(0.3)) set("attention.sliding_window_pattern", "", pick({"1", "3"}));
    set("", "sliding_window", model_.window_size);
    if (model_.architecture != "gemma2") return;
    set("", "query_pre_attn_scalar", pick({"16", "144", "256"}));
    set("attn_logit_softcapping", "attn_logit_softcapping", pick({"1.0", "5.0", "50.0"}));
    set("final_logit_softcapping", "final_logit_softcapping", pick({"2.0", "30.0"}));
  }

  void draw_sliding_window() {
    if (random_.next_bool(0.7)) return;
    set("temper.sliding_window", "sliding_window", model_.window_size);
    if (model_.architecture == "llama" && model_.expert_count == 0) {
      set("", "model_type", "mistral");
      model_.has_biases &= !model_.is_directory;
    }
    if (!model_.architecture.starts_with("qwen")) return;
    set("", "use_sliding_window", random_.next_bool(0.8));
    set("", "max_window_layers", random_.next_below(model_.layer_count));
  }

  Random& random_;
  ModelCase& model_;
  bool is_gemma_;
  std::string section_;  // Of config.json, for the RoPE scaling.
};

}  // namespace

void draw_model_files(Random& random, ModelCase& model) {
  if (model.corruption != ModelCorruption::none) return;
  model.is_directory = is_float(find_mix(model.type).base) && random.next_bool(0.55);
  const bool is_mixtral = model.architecture == "llama" && model.expert_count > 0;
  model.has_biases = !(is_mixtral && model.is_directory) && random.next_bool(0.3);
  model.has_alternative_layout = model.expert_count > 0 && random.next_bool(0.4);
  if (!is_encoder(model)) {
    SettingsGenerator(random, model).draw_settings();
  } else if (!model.is_directory) {
    model.settings.push_back(fmt::format("pooling_type={}", random.next_in_range(1, 3)));
  }
}

void draw_request_sampling(Random& random, ModelCase& model) {
  for (TraceRequest& request : model.requests) {
    if (random.next_bool(0.6)) continue;
    request.sampling = draw_sampler_settings(random, static_cast<int64_t>(model.vocabulary_size));
  }
}

void shorten_model_case(ModelCase& model) {
  model.layer_count = std::min<uint64_t>(model.layer_count, 2);
  model.verified_token_count = std::min<uint64_t>(model.verified_token_count, 4);
  model.requests.resize(std::min<size_t>(model.requests.size(), 2));
  for (TraceRequest& request : model.requests)
    request.max_tokens = std::min<uint64_t>(request.max_tokens, 3);
}

ModelCase draw_model_file_case(Random& random) {
  ModelCase model = draw_model(random);
  while (model.corruption != ModelCorruption::none || !is_float(find_mix(model.type).base))
    model = draw_model(random);
  model.layer_count = std::min<uint64_t>(model.layer_count, 2);
  model.context_length = std::clamp<uint64_t>(model.context_length, 6, 16);
  model.verified_token_count = 5;
  model.part_count = pick_one<uint64_t>(random, {0, 0, 0, 1, 3});
  draw_model_files(random, model);
  if (random.next_bool(0.3)) model.embedded_text_count = 1 + random.next_below(8);
  if (!model.is_directory && !is_encoder(model) && random.next_bool(0.12)) {
    const Mix& mix = random.choose(list_mixes());
    model.quantization = mix.name;
    model.layer_count = 1;
    model.verified_token_count = 0;
    model.hidden_size = std::max<uint64_t>(get_block_size(mix.base), 32);
    model.intermediate_size = 32;
  }
  return model;
}

}  // namespace temper::fuzz

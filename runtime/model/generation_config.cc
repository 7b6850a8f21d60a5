#include "runtime/model/generation_config.h"

#include <algorithm>
#include <array>
#include <limits>

#include "runtime/base/error.h"
#include "runtime/model/hyperparameters.h"

namespace temper {
namespace {

struct Option {
  enum class Type : uint8_t { integer, real, strings };

  std::string_view name;
  Type type;
  std::string_view gguf_key;
  std::array<std::string_view, 3> json_keys;  // The first one that the file has is used.
};

using enum Option::Type;

constexpr auto kOptions = std::to_array<Option>({
    {"temperature", real, "general.sampling.temp", {"temperature"}},
    {"top_k", integer, "general.sampling.top_k", {"top_k"}},
    {"top_p", real, "general.sampling.top_p", {"top_p"}},
    {"min_p", real, "general.sampling.min_p", {"min_p"}},
    {"typical_p", real, "general.sampling.typ_p", {"typical_p"}},
    {"repeat_penalty",
     real,
     "general.sampling.penalty_repeat",
     {"repetition_penalty", "repeat_penalty", "penalty_repeat"}},
    {"repeat_last_n",
     integer,
     "general.sampling.penalty_last_n",
     {"repeat_last_n", "penalty_last_n"}},
    {"presence_penalty", real, "general.sampling.penalty_present", {"presence_penalty"}},
    {"frequency_penalty", real, "general.sampling.penalty_freq", {"frequency_penalty"}},
    {"num_predict", integer, "temper.generation.max_new_tokens", {"max_new_tokens"}},
    {"stop", strings, "temper.generation.stop_strings", {"stop_strings"}},
});

// llama.cpp has no value of penalty_last_n that means all tokens in every version.
constexpr std::string_view kPenalizesAllTokensKey = "temper.generation.penalize_all_tokens";

// Keys of unimplemented features, each with the value that turns its feature off.
constexpr auto kNeutralValues = std::to_array<std::pair<std::string_view, double>>({
    {"num_beams", 1},
    {"num_beam_groups", 1},
    {"penalty_alpha", 0},
    {"guidance_scale", 1},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"mirostat", 0},
    {"xtc_probability", 0},
    {"general.sampling.mirostat", 0},
    {"general.sampling.xtc_probability", 0},
});

// Keys of unimplemented features that any value but an empty list turns on.
constexpr std::array kUnsupportedKeys = {
    "top_h",           "bad_words_ids",       "sequence_bias",
    "suppress_tokens", "forced_bos_token_id", "begin_suppress_tokens",
    "force_words_ids", "forced_eos_token_id", "watermarking_config",
    "constraints",     "dola_layers",         "exponential_decay_length_penalty"};

void reject_unsupported_keys(const Metadata& metadata) {
  constexpr std::string_view kFeature = "a decoding method";
  for (const auto& [key, neutral_value] : kNeutralValues) {
    if (metadata.get_or<double>(key, neutral_value) != neutral_value) {
      throw_unsupported_key(metadata, key, kFeature);
    }
  }
  for (const std::string_view key : kUnsupportedKeys) {
    if (metadata.find_type(key) == ValueType::list &&
        metadata.get<std::vector<double>>(key).empty())
      continue;
    if (contains_key_or_section(metadata, key)) throw_unsupported_key(metadata, key, kFeature);
  }
  if (metadata.get_or<bool>("token_healing", false)) {
    throw_unsupported_key(metadata, "token_healing", kFeature);
  }
  constexpr std::string_view kOrderKey = "general.sampling.sequence";
  constexpr std::string_view kOrder =
      "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature";
  if (metadata.get_or<std::string_view>(kOrderKey, kOrder) != kOrder) {
    throw_unsupported_key(metadata, kOrderKey, "another order of samplers");
  }
}

// Numbers are narrowed to GGUF's types, so that a directory and its conversion sample alike.
GenerationDefaults::mapped_type read_value(const Metadata& metadata, std::string_view key,
                                           Option::Type type) {
  if (type == integer) return std::clamp<int64_t>(metadata.get<int64_t>(key), -1, INT32_MAX);
  if (type == real) {
    constexpr double kMax = std::numeric_limits<float>::max();
    return double{static_cast<float>(std::clamp(metadata.get<double>(key), -kMax, kMax))};
  }
  const auto texts = metadata.get<std::vector<std::string_view>>(key);
  return std::vector<std::string>(texts.begin(), texts.end());
}

}  // namespace

GenerationDefaults read_generation_defaults(const ModelFile& file) {
  const bool is_gguf = file.get_format() == ModelFormat::gguf;
  // Without a generation_config.json, transformers reads the same keys from config.json.
  constexpr std::string_view kFileName = "generation_config.json";
  const Metadata metadata = file.find_auxiliary_file(kFileName)
                                ? file.read_auxiliary_metadata(kFileName)
                                : file.get_metadata();
  reject_unsupported_keys(metadata);

  GenerationDefaults defaults;
  for (const Option& option : kOptions) {
    for (const std::string_view key :
         is_gguf ? std::array<std::string_view, 3>{option.gguf_key} : option.json_keys) {
      if (key.empty() || !metadata.contains(key)) continue;
      defaults.try_emplace(option.name, read_value(metadata, key, option.type));
    }
  }
  if (!metadata.get_or<bool>("do_sample", true)) {
    defaults["temperature"] = 0.0;
    defaults.erase("typical_p");  // It could filter out the most probable token.
  }
  // transformers applies repetition_penalty to all previous tokens.
  if (metadata.get_or<double>("repetition_penalty", 1) != 1 ||
      metadata.get_or<bool>(kPenalizesAllTokensKey, false)) {
    defaults.try_emplace("repeat_last_n", int64_t{-1});
  }
  return defaults;
}

void write_generation_defaults(const GenerationDefaults& defaults, Metadata& metadata) {
  for (const Option& option : kOptions) {
    const auto entry = defaults.find(option.name);
    if (entry == defaults.end()) continue;
    const std::string key(option.gguf_key);
    if (option.type == strings) {
      metadata.set(key, std::get<std::vector<std::string>>(entry->second));
    } else if (option.type == real) {
      metadata.set(key, static_cast<float>(std::get<double>(entry->second)));
    } else if (option.name == "repeat_last_n" && std::get<int64_t>(entry->second) < 0) {
      metadata.set(std::string(kPenalizesAllTokensKey), true);
    } else {
      metadata.set(key, static_cast<int32_t>(std::get<int64_t>(entry->second)));
    }
  }
}

}  // namespace temper

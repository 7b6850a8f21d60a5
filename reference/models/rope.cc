#include "reference/models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/models/hyperparameters.h"
#include "reference/tensor.h"
#include "runtime/base/error.h"

namespace temper::reference {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

class ScalingKeys {
 public:
  ScalingKeys(const Hyperparameters& hyperparameters, std::string_view layer_type)
      : hyperparameters_(hyperparameters), is_by_layer_type_(!layer_type.empty()) {
    // transformers replaces rope_parameters with rope_scaling, or overlays the full-attention ones.
    if (layer_type != "sliding_attention" && hyperparameters.has_object("rope_scaling")) {
      sections_.emplace_back("rope_scaling");
    }
    if (is_by_layer_type_) sections_.push_back(fmt::format("rope_parameters.{}", layer_type));
    if (sections_.empty()) sections_.emplace_back("rope_parameters");
  }

  template <class T = double>
  std::optional<T> find(const FormatNames& name) const {
    if (hyperparameters_.is_gguf()) return hyperparameters_.find<T>({name.gguf, ""});
    for (const std::string& section : sections_) {
      const std::string key = fmt::format("{}.{}", section, name.hugging_face);
      if (auto value = hyperparameters_.find<T>({"", key})) return value;
    }
    return std::nullopt;
  }

  // In a GGUF file, a factor without a type means linear scaling, or YaRN in Ollama's gpt-oss.
  std::string get_type() const {
    const char* fallback = hyperparameters_.is_gguf() ? "linear" : "default";
    if (hyperparameters_.get_architecture() == "gptoss") fallback = "yarn";
    return find<std::string>({"rope.scaling.type", "rope_type"})
        .value_or(find<std::string>({"", "type"}).value_or(fallback));
  }

  // Returns YaRN's `name`, in llama.cpp's spelling or Ollama's. 0 selects `fallback` too.
  double get_beta(const std::string& name, double fallback) const {
    const double beta = find({"rope.scaling.yarn_" + name, name})
                            .value_or(find({"rope.scaling." + name, name}).value_or(0));
    return beta == 0 ? fallback : beta;
  }

  double get_factor() const {
    if (!hyperparameters_.is_gguf() && !find({"", "factor"})) {
      return hyperparameters_.get<double>(kContextLength) / get_original_context_length();
    }
    const double factor =
        find({"rope.scaling.factor", "factor"})
            .value_or(hyperparameters_.get_or<double>({"rope.scale_linear", ""}, 1));
    return factor == 0 ? 1 : factor;
  }

  double get_original_context_length() const {
    const auto top_level = hyperparameters_.find<double>({"", "original_max_position_embeddings"});
    if (top_level && !is_by_layer_type_) return *top_level;
    if (!hyperparameters_.is_gguf() && hyperparameters_.get_architecture() == "phi3") return 4096;
    const auto context =
        find({"rope.scaling.original_context_length", "original_max_position_embeddings"});
    return context ? *context : hyperparameters_.get<double>(kContextLength);
  }

 private:
  const Hyperparameters& hyperparameters_;
  bool is_by_layer_type_;
  std::vector<std::string> sections_;  // In order of precedence.
};

// Interpolates between `frequency` / `factor` and `frequency`. High frequencies stay unscaled, low
// ones are divided by the full factor, and those between are blended.
double interpolate_frequency(double frequency, double factor, double unscaled_weight) {
  return std::lerp(frequency / factor, frequency, std::clamp(unscaled_weight, 0.0, 1.0));
}

// Interpolates by the number of rotations in the original context.
void apply_llama3_scaling(const ScalingKeys& keys, RopeSpec& rope) {
  const double low_frequency_factor = keys.find({"", "low_freq_factor"}).value_or(1);
  const double high_frequency_factor = keys.find({"", "high_freq_factor"}).value_or(4);
  for (double& frequency : rope.frequencies) {
    const double rotation_count = keys.get_original_context_length() * frequency / kTwoPi;
    frequency = interpolate_frequency(frequency, keys.get_factor(),
                                      rotation_count > high_frequency_factor
                                          ? 1
                                          : (rotation_count - low_frequency_factor) /
                                                (high_frequency_factor - low_frequency_factor));
  }
}

struct YarnRamp {
  double factor;
  double original_context_length;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = false;
};

// Interpolates by the pair's index, and scales attention to compensate for the longer context.
void apply_yarn_scaling(const ScalingKeys& keys, const YarnRamp& ramp, double base,
                        RopeSpec& rope) {
  const auto pair_count = static_cast<double>(rope.frequencies.size());
  const auto find_pair_index = [&](double rotation_count) {
    return pair_count * std::log(ramp.original_context_length / (rotation_count * kTwoPi)) /
           std::log(base);
  };
  double first = find_pair_index(ramp.beta_fast);
  double last = find_pair_index(ramp.beta_slow);
  if (ramp.truncate) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pair_count - 1);

  double pair = 0;
  for (double& frequency : rope.frequencies) {
    frequency = interpolate_frequency(frequency, ramp.factor,
                                      1 - (pair++ - first) / std::max(last - first, 1e-3));
  }
  const double growth = 0.1 * std::log(std::max(ramp.factor, 1.0));
  const double mscale = keys.find({"", "mscale"}).value_or(0);
  const double mscale_all_dim = keys.find({"", "mscale_all_dim"}).value_or(0);
  const bool has_mscale = mscale != 0 && mscale_all_dim != 0;
  rope.magnitude = keys.find({"rope.scaling.yarn_attn_factor", "attention_factor"})
                       .value_or(has_mscale ? (1 + mscale * growth) / (1 + mscale_all_dim * growth)
                                            : 1 + growth);
}

void divide_frequencies(std::span<const double> divisors, RopeSpec& rope) {
  if (divisors.size() != rope.frequencies.size()) {
    fail(ErrorCode::invalid_model, "RoPE has {} pairs, and {} divisors", rope.frequencies.size(),
         divisors.size());
  }
  std::ranges::transform(rope.frequencies, divisors, rope.frequencies.begin(), std::divides());
}

void apply_longrope_scaling(const ScalingKeys& keys, int64_t context_length, RopeSpec& rope) {
  const double original_length = keys.get_original_context_length();
  const char* name =
      static_cast<double>(context_length) > original_length ? "long_factor" : "short_factor";
  divide_frequencies(keys.find<std::vector<double>>({"", name}).value_or(std::vector<double>()),
                     rope);
  const double factor = keys.get_factor();
  rope.magnitude =
      keys.find({"", "attention_factor"})
          .value_or(factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(original_length)));
}

// GGUF stores Llama 3's scaling, and each of LongRoPE's two, as a divisor for each pair.
void apply_stored_divisors(const ModelFile& file, const ScalingKeys& keys, int64_t context_length,
                           RopeSpec& rope) {
  const StoredTensor* stored = file.find_tensor("rope_freqs.weight");
  if (stored == nullptr && file.get_format() == ModelFormat::gguf && context_length > 0) {
    const bool is_long = static_cast<double>(context_length) > keys.get_original_context_length();
    stored = file.find_tensor(is_long ? "rope_factors_long.weight" : "rope_factors_short.weight");
  }
  if (stored != nullptr) divide_frequencies(decode({stored->type, stored->read().span}), rope);
}

}  // namespace

RopeSpec make_unscaled_rope(int64_t rotary_dim, double base) {
  RopeSpec rope;
  for (int64_t pair = 0; pair < rotary_dim / 2; ++pair) {
    rope.frequencies.push_back(
        std::pow(base, -2 * static_cast<double>(pair) / static_cast<double>(rotary_dim)));
  }
  return rope;
}

RopeSpec read_rope(const ModelFile& file, int64_t head_dim, double default_base,
                   std::string_view layer_type, int64_t context_length) {
  const Hyperparameters hyperparameters(file);
  const ScalingKeys keys(hyperparameters, layer_type);
  const char* base_key = layer_type == "sliding_attention" ? "rope_local_base_freq" : "rope_theta";
  const double base = keys.find({"rope.freq_base", "rope_theta"})
                          .value_or(hyperparameters.get_or<double>({"", base_key}, default_base));
  const double fraction =
      keys.find({"", "partial_rotary_factor"})
          .value_or(hyperparameters.get_or<double>({"", "partial_rotary_factor"}, 1));
  const auto rotary_dim = hyperparameters.get_or<int64_t>(
      {"rope.dimension_count", ""}, static_cast<int64_t>(fraction * static_cast<double>(head_dim)));
  RopeSpec rope = make_unscaled_rope(std::min(rotary_dim, head_dim), base);

  const std::string type = keys.get_type();
  const bool is_phi3 = hyperparameters.get_architecture() == "phi3";
  if (hyperparameters.get_architecture() == "gpt_oss" &&
      !hyperparameters.has_object("rope_scaling") &&
      !hyperparameters.has_object("rope_parameters")) {
    const auto length =
        hyperparameters.get_or<double>({"", "original_max_position_embeddings"}, 4096);
    apply_yarn_scaling(keys, {32, length}, base, rope);
  } else if (is_phi3 && !hyperparameters.is_gguf() && type != "default") {
    apply_longrope_scaling(keys, context_length, rope);
  } else if (type == "linear" || (is_phi3 && type == "longrope")) {
    rope.scale_linearly(keys.get_factor());
  } else if (type == "llama3") {
    apply_llama3_scaling(keys, rope);
  } else if (type == "yarn") {
    const YarnRamp ramp{keys.get_factor(), keys.get_original_context_length(),
                        keys.get_beta("beta_fast", 32), keys.get_beta("beta_slow", 1),
                        keys.find<bool>({"rope.scaling.yarn_truncate", "truncate"}).value_or(true)};
    apply_yarn_scaling(keys, ramp, base, rope);
  } else if (type != "none" && type != "default" && type != "dynamic") {
    // Dynamic scaling changes nothing within the model's context.
    fail(ErrorCode::unsupported, "the reference has no RoPE scaling '{}'", type);
  }
  rope.magnitude *= hyperparameters.get_or<double>({"rope.scaling.attn_factor", ""}, 1);
  apply_stored_divisors(file, keys, context_length, rope);
  return rope;
}

}  // namespace temper::reference

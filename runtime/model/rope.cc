#include "runtime/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/base/error.h"
#include "runtime/model/hyperparameters.h"
#include "runtime/model/parameter.h"

namespace temper {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

// Finds the key that provides each RoPE setting. config.json has the settings in "rope_parameters"
// since transformers 5, and in "rope_scaling" before. If it has both, "rope_scaling" replaces
// "rope_parameters", or in Gemma 3 is merged into that of the full-attention layers.
class RopeKeys {
 public:
  RopeKeys(const Hyperparameters& hyperparameters, const RopeOptions& options)
      : hyperparameters_(hyperparameters), layers_(options.layers), is_phi3_(options.is_phi3) {}

  Key find_key(const std::string& gguf_name, const std::string& name) const {
    // GGUF's scaling keys do not apply to sliding-window layers.
    if (layers_ == RopeLayers::sliding_attention) {
      return {"", "rope_parameters.sliding_attention." + name};
    }
    Key legacy{gguf_name, "rope_scaling." + name};
    if (layers_ == RopeLayers::full_attention) {
      return hyperparameters_.choose_key(
          {legacy, {gguf_name, "rope_parameters.full_attention." + name}});
    }
    if (hyperparameters_.has_section({"", "rope_scaling"})) return legacy;
    return {gguf_name, "rope_parameters." + name};
  }

  Key find_base_key() const {
    if (layers_ == RopeLayers::sliding_attention) {
      return hyperparameters_.choose_key({find_key("", "rope_theta"),
                                          {"rope.freq_base_swa", "rope_local_base_freq"},
                                          {"rope.local.freq_base", ""}});
    }
    return hyperparameters_.choose_key(
        {find_key("rope.freq_base", "rope_theta"), {"rope.global.freq_base", "rope_theta"}});
  }

  Key find_type_key() const {
    return hyperparameters_.choose_key(
        {find_key("rope.scaling.type", "rope_type"), find_key("", "type")});
  }

  Key find_factor_key() const {
    return hyperparameters_.choose_key(
        {find_key("rope.scaling.factor", "factor"), find_key("rope.scale_linear", "factor")});
  }

  int64_t read_context_length() const {
    return hyperparameters_.get_count({"context_length", "max_position_embeddings"},
                                      kDefaultContextLength);
  }

  int64_t read_original_context_length() const {
    const std::string name = "original_max_position_embeddings";
    const Key top_level{"", layers_ == RopeLayers::all ? name : ""};
    // In Phi-3 the default of the top-level key overrides the nested one too.
    if (is_phi3_ && !hyperparameters_.is_gguf()) return hyperparameters_.get_count(top_level, 4096);
    return hyperparameters_.get_count(
        hyperparameters_.choose_key(
            {top_level, find_key("rope.scaling.original_context_length", name)}),
        read_context_length());
  }

  // Returns the YaRN setting `name`, or `fallback` if it is absent or 0. Ollama's files omit the
  // "yarn_" of llama.cpp's key.
  double read_yarn_beta(const std::string& name, double fallback) const {
    const Key key = hyperparameters_.choose_key(
        {find_key("rope.scaling.yarn_" + name, name), find_key("rope.scaling." + name, name)});
    return hyperparameters_.find<double>(key) == 0 ? fallback
                                                   : hyperparameters_.get_positive(key, fallback);
  }

  // Returns how many of the `head_dim` values of a head are rotated.
  int64_t read_rotary_dim(int64_t head_dim) const {
    const Key fraction_key = hyperparameters_.choose_key(
        {find_key("", "partial_rotary_factor"), {"", "partial_rotary_factor"}});
    const double fraction = hyperparameters_.get_positive(fraction_key, 1);
    const auto default_dim =
        static_cast<int64_t>(static_cast<double>(head_dim) * std::min(fraction, 1.0));
    if (fraction > 1 || (fraction < 1 && (default_dim == 0 || default_dim % 2 != 0))) {
      hyperparameters_.throw_invalid(
          fraction_key, fmt::format("is {}, and must select an even number of a head's {} values",
                                    fraction, head_dim));
    }
    const bool is_sliding = layers_ == RopeLayers::sliding_attention;
    const Key key = hyperparameters_.choose_key(
        {{is_sliding ? "rope.dimension_count_swa" : "", ""}, {"rope.dimension_count", ""}});
    const int64_t rotary_dim = hyperparameters_.get_count(key, default_dim);
    if (rotary_dim > head_dim) {
      hyperparameters_.throw_invalid(
          key, fmt::format("is {}, but a head has only {} values", rotary_dim, head_dim));
    }
    return rotary_dim;
  }

  // Rejects the settings that Temper does not implement, and those that transformers misreads.
  void reject_unsupported_keys() const {
    for (const Key& key : {find_key("", "partial_rotary_factor"), {"", "partial_rotary_factor"}}) {
      if (!is_phi3_) hyperparameters_.require_number(key, 1, "partial RoPE");
    }
    if (layers_ == RopeLayers::all) {
      for (const char* layer_type : {"full_attention", "sliding_attention"}) {
        hyperparameters_.require_absent(find_key("", layer_type), "RoPE settings by layer type");
      }
      return;
    }
    if (const Key key = find_key("", "truncate");
        !hyperparameters_.find<bool>(key).value_or(true)) {
      hyperparameters_.throw_unsupported(key, "untruncated YaRN for one layer type");
    }
    if (!hyperparameters_.has_key({"", "rope_scaling.rope_type"})) {
      hyperparameters_.require_absent({"", "rope_scaling.type"},
                                      "a scaling of Gemma 3 without a 'rope_type'");
    }
  }

 private:
  // Only Gemma 3's config.json may omit the context length.
  static constexpr int64_t kDefaultContextLength = 131072;

  const Hyperparameters& hyperparameters_;
  RopeLayers layers_;
  bool is_phi3_;
};

RopeScaling::Type read_scaling_type(const Hyperparameters& hyperparameters, const RopeKeys& keys,
                                    const RopeOptions& options) {
  using enum RopeScaling::Type;
  const Key key = keys.find_type_key();
  const bool is_gguf = hyperparameters.is_gguf();
  const char* gguf_default = options.default_scaling.type == yarn ? "yarn" : "linear";
  auto name = hyperparameters.find<std::string>(key).value_or(is_gguf ? gguf_default : "default");
  // In GGUF, LongRoPE is selected by its tensors.
  if (options.is_phi3 && is_gguf && name == "longrope") name = "linear";
  if (options.is_phi3 && !is_gguf && name != "default") {
    if (name == "longrope" || name == "su" || name == "yarn") return longrope;
    hyperparameters.throw_unsupported(key, fmt::format("'{}' scaling of RoPE in Phi-3", name));
  }
  if (name == "dynamic" || hyperparameters.has_key({"temper.dynamic_rope", ""})) return dynamic;
  if (name == "none" || name == "default") return none;
  if (name == "llama3") return llama3;
  if (name != "linear" && name != "yarn") {
    hyperparameters.throw_unsupported(key, fmt::format("'{}' scaling of RoPE", name));
  }
  // In GGUF, a factor that is absent or 0 turns the scaling off.
  if (is_gguf && hyperparameters.find<double>(keys.find_factor_key()).value_or(0) == 0) return none;
  return name == "linear" ? linear : yarn;
}

RopeScaling read_scaling(const Hyperparameters& hyperparameters, const RopeKeys& keys,
                         const RopeOptions& options) {
  using enum RopeScaling::Type;
  if (!hyperparameters.is_gguf() && !hyperparameters.has_section({"", "rope_scaling"}) &&
      !hyperparameters.has_section({"", "rope_parameters"}) &&
      options.default_scaling.type != none) {
    RopeScaling scaling = options.default_scaling;
    scaling.original_context_length = hyperparameters.get_count(
        {"", "original_max_position_embeddings"}, scaling.original_context_length);
    return scaling;
  }
  RopeScaling scaling{.type = read_scaling_type(hyperparameters, keys, options)};
  if (scaling.type == none || scaling.type == dynamic) return scaling;
  scaling.original_context_length = keys.read_original_context_length();
  if (scaling.type != yarn && scaling.type != longrope) {
    scaling.factor = hyperparameters.get_positive(keys.find_factor_key());
    return scaling;
  }
  scaling.factor = hyperparameters.get_positive(
      keys.find_factor_key(), static_cast<double>(keys.read_context_length()) /
                                  static_cast<double>(scaling.original_context_length));
  scaling.beta_fast = keys.read_yarn_beta("beta_fast", scaling.beta_fast);
  scaling.beta_slow = keys.read_yarn_beta("beta_slow", scaling.beta_slow);
  scaling.truncate =
      hyperparameters.find<bool>(keys.find_key("rope.scaling.yarn_truncate", "truncate"))
          .value_or(true);
  return scaling;
}

// Returns `frequency` divided by `factor` if `fraction` is at least 1, unchanged if it is at most
// 0, and a linear blend in between.
double interpolate_frequency(double frequency, double factor, double fraction) {
  return std::lerp(frequency, frequency / factor, std::clamp(fraction, 0.0, 1.0));
}

// Llama 3.1 scales the pairs that complete few rotations over the original context.
void apply_llama3_scaling(Rope& rope, const Hyperparameters& hyperparameters,
                          const RopeKeys& keys) {
  const double low = hyperparameters.get_positive(keys.find_key("", "low_freq_factor"));
  const double high = hyperparameters.get_positive(keys.find_key("", "high_freq_factor"));
  for (double& frequency : rope.frequencies) {
    const double rotation_count =
        frequency * static_cast<double>(rope.scaling.original_context_length) / kTwoPi;
    const double fraction = rotation_count >= high ? 0 : (high - rotation_count) / (high - low);
    frequency =
        interpolate_frequency(frequency, rope.scaling.factor, rotation_count < low ? 1 : fraction);
  }
}

double compute_yarn_magnitude(double factor, double multiplier) {
  return 1 + 0.1 * multiplier * std::log(std::max(factor, 1.0));
}

double read_yarn_magnitude(const Hyperparameters& hyperparameters, const RopeKeys& keys,
                           const RopeScaling& scaling) {
  hyperparameters.require_number(keys.find_key("rope.scaling.yarn_log_multiplier", ""), 0,
                                 "a variant of YaRN");
  for (const char* name : {"rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor"}) {
    hyperparameters.require_number(keys.find_key(name, ""), 1, "a variant of YaRN");
  }
  const Key numerator = keys.find_key("", "mscale");
  const Key denominator = keys.find_key("", "mscale_all_dim");
  double magnitude = scaling.get_default_magnitude();
  if (hyperparameters.find<double>(numerator).value_or(0) != 0 &&
      hyperparameters.find<double>(denominator).value_or(0) != 0) {
    magnitude = compute_yarn_magnitude(scaling.factor, hyperparameters.get_positive(numerator)) /
                compute_yarn_magnitude(scaling.factor, hyperparameters.get_positive(denominator));
  }
  return hyperparameters.get_positive(
      keys.find_key("rope.scaling.yarn_attn_factor", "attention_factor"), magnitude);
}

// YaRN scales the same pairs as Llama 3.1, with a ramp that is linear in the pair index.
void apply_yarn_scaling(Rope& rope) {
  const RopeScaling& scaling = rope.scaling;
  const auto pair_count = static_cast<double>(rope.frequencies.size());
  const auto find_pair_index = [&](double rotation_count) {
    const auto context_length = static_cast<double>(scaling.original_context_length);
    return pair_count * std::log(context_length / (rotation_count * kTwoPi)) / std::log(rope.base);
  };
  double low = find_pair_index(scaling.beta_fast);
  double high = find_pair_index(scaling.beta_slow);
  if (scaling.truncate) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  const double ramp_length = std::max(std::min(high, 2 * pair_count - 1) - low, 0.001);
  for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
    const double fraction = (static_cast<double>(pair) - low) / ramp_length;
    rope.frequencies[pair] =
        interpolate_frequency(rope.frequencies[pair], scaling.factor, fraction);
  }
}

// LongRoPE has a divisor for each pair, in one list for short contexts and one for long ones.
void apply_longrope_scaling(Rope& rope, const Hyperparameters& hyperparameters,
                            const RopeKeys& keys) {
  const auto apply_divisors = [&](const char* name, std::vector<double>& frequencies) {
    const Key key = keys.find_key("", name);
    const auto divisors = hyperparameters.find<std::vector<double>>(key);
    const auto is_valid = [](double divisor) { return divisor > 1e-30 && divisor < 1e30; };
    if (!divisors || divisors->size() != frequencies.size() ||
        !std::ranges::all_of(*divisors, is_valid)) {
      hyperparameters.throw_invalid(
          key, fmt::format("must be a list of {} positive numbers", frequencies.size()));
    }
    std::ranges::transform(frequencies, *divisors, frequencies.begin(), std::divides());
  };
  rope.long_frequencies = rope.frequencies;
  apply_divisors("short_factor", rope.frequencies);
  apply_divisors("long_factor", rope.long_frequencies);
  const double original_length =
      std::max(static_cast<double>(rope.scaling.original_context_length), 2.0);
  rope.magnitude = hyperparameters.get_positive(
      keys.find_key("", "attention_factor"),
      std::sqrt(1 + std::log(std::max(rope.scaling.factor, 1.0)) / std::log(original_length)));
}

// Divides `frequencies` by the values of the tensor `name`, if `file` has it.
void apply_stored_divisors(const ModelFile& file, std::string_view name,
                           std::vector<double>& frequencies) {
  if (file.find_tensor(name) == nullptr) return;
  const std::vector<float> divisors =
      read_parameter(file.get_tensor(name, {std::ssize(frequencies)}));
  for (size_t pair = 0; pair < divisors.size(); ++pair) {
    if (divisors[pair] <= 0) {
      fail(ErrorCode::invalid_model, "{}: tensor '{}' holds {}, and must be positive",
           file.get_metadata().get_source(), name, divisors[pair]);
    }
    frequencies[pair] /= divisors[pair];
  }
}

// GGUF stores Llama 3.1's scaling and LongRoPE as tensors with a divisor for each pair.
void apply_stored_scaling(Rope& rope, const ModelFile& file, const RopeKeys& keys,
                          const RopeOptions& options) {
  if (file.has_tensor(kRopeDivisors)) {
    return apply_stored_divisors(file, kRopeDivisors, rope.frequencies);
  }
  if (!file.has_tensor(kShortRopeDivisors) && !file.has_tensor(kLongRopeDivisors)) return;
  if (!options.is_phi3) {
    fail(ErrorCode::unsupported,
         "{}: tensor '{}' asks for LongRoPE, which Temper runs only in Phi-3", file.get_name(),
         file.has_tensor(kLongRopeDivisors) ? kLongRopeDivisors : kShortRopeDivisors);
  }
  rope.scaling.original_context_length = keys.read_original_context_length();
  rope.long_frequencies = rope.frequencies;
  apply_stored_divisors(file, kShortRopeDivisors, rope.frequencies);
  apply_stored_divisors(file, kLongRopeDivisors, rope.long_frequencies);
}

}  // namespace

double RopeScaling::get_default_magnitude() const {
  return type == Type::yarn ? compute_yarn_magnitude(factor, 1) : 1;
}

void Rope::select_frequencies(int64_t context_length) {
  if (!long_frequencies.empty() && context_length > scaling.original_context_length) {
    frequencies = long_frequencies;
  }
}

void Rope::write_cos_sin(int64_t position, std::span<float> cos_sin) const {
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    const double angle = static_cast<double>(position) * frequencies[pair];
    cos_sin[2 * pair] = static_cast<float>(magnitude * std::cos(angle));
    cos_sin[2 * pair + 1] = static_cast<float>(magnitude * std::sin(angle));
  }
}

Rope make_unscaled_rope(int64_t rotary_dim, double base) {
  Rope rope = {.base = base};
  for (int64_t index = 0; index + 1 < rotary_dim; index += 2) {
    rope.frequencies.push_back(
        std::pow(base, -static_cast<double>(index) / static_cast<double>(rotary_dim)));
  }
  return rope;
}

Rope read_rope(const Hyperparameters& hyperparameters, int64_t head_dim,
               const RopeOptions& options) {
  const RopeKeys keys(hyperparameters, options);
  keys.reject_unsupported_keys();
  const int64_t rotary_dim = keys.read_rotary_dim(head_dim);
  const double base = hyperparameters.get_positive(keys.find_base_key(), options.default_base);
  if (base <= 1) {
    hyperparameters.throw_invalid(keys.find_base_key(),
                                  fmt::format("is {}, and must be above 1", base));
  }

  Rope rope = make_unscaled_rope(rotary_dim, base);
  rope.scaling = read_scaling(hyperparameters, keys, options);
  switch (rope.scaling.type) {
    case RopeScaling::Type::none:
    case RopeScaling::Type::dynamic: break;
    case RopeScaling::Type::linear:
      for (double& frequency : rope.frequencies) frequency /= rope.scaling.factor;
      break;
    case RopeScaling::Type::llama3: apply_llama3_scaling(rope, hyperparameters, keys); break;
    case RopeScaling::Type::yarn:
      apply_yarn_scaling(rope);
      rope.magnitude = read_yarn_magnitude(hyperparameters, keys, rope.scaling);
      break;
    case RopeScaling::Type::longrope: apply_longrope_scaling(rope, hyperparameters, keys); break;
  }
  rope.magnitude *= hyperparameters.get_positive({"rope.scaling.attn_factor", ""}, 1);
  if (options.layers != RopeLayers::sliding_attention) {
    apply_stored_scaling(rope, hyperparameters.get_file(), keys, options);
  }
  return rope;
}

}  // namespace temper

#include "runtime/model/hyperparameters.h"

#include <cmath>
#include <limits>

#include "runtime/base/error.h"
#include "runtime/formats/json.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

constexpr int64_t kMaxLayerCount = 65536;  // The deepest merged models have some hundreds.

std::string get_key_prefix(const ModelFile& file) {
  const Metadata& metadata = file.get_metadata();
  if (file.get_format() == ModelFormat::gguf) {
    return metadata.get<std::string>("general.architecture") + ".";
  }
  return metadata.find<std::string_view>("model_type") == "gemma3" &&
                 metadata.contains("text_config.hidden_size")
             ? "text_config."
             : "";
}

// Rejects the keys through which transformers or llama.cpp change a model of any architecture.
void reject_unsupported_features(const Hyperparameters& hyperparameters, const ModelConfig& config,
                                 const SizeDefaults& defaults) {
  const Metadata& metadata = hyperparameters.get_file().get_metadata();
  const bool is_mxfp4 = defaults.allows_mxfp4 && metadata.find<std::string_view>(
                                                     "quantization_config.quant_method") == "mxfp4";
  for (const std::string_view key : {"quantization_config", "prism.hadamard"}) {
    if (is_mxfp4 && key == "quantization_config") continue;
    if (contains_key_or_section(metadata, key)) {
      throw_unsupported_key(metadata, key, "another encoding of the weights");
    }
  }
  hyperparameters.require_absent({"", "per_layer_config"}, "settings by layer");
  hyperparameters.require_absent({"", "attention_chunk_size"}, "chunked attention");
  hyperparameters.require_absent({"vocab_size_out", ""}, "a separate output vocabulary");
  hyperparameters.require_absent({"classifier_free_guidance", ""}, "classifier-free guidance");
  if (!defaults.has_experts) {
    hyperparameters.require_number({"expert_count", "num_local_experts"}, 0,
                                   "a mixture of experts");
  }
  hyperparameters.require_number({"nextn_predict_layers", ""}, 0, "multi-token prediction layers");
  hyperparameters.require_number({"embedding_length_out", ""},
                                 static_cast<double>(config.hidden_size), "an output projection");
  for (const Key& key : {Key{"attention.value_length", "v_head_dim"},
                         {"attention.key_length_swa", ""},
                         {"attention.value_length_swa", ""}}) {
    if (hyperparameters.get_count(key, config.head_dim) != config.head_dim) {
      hyperparameters.throw_unsupported(key, "heads of different dimensions");
    }
  }
}

}  // namespace

bool contains_key_or_section(const Metadata& metadata, std::string_view key) {
  const std::string prefix = std::string(key) + ".";
  const auto next = metadata.get_entries().lower_bound(prefix);
  return metadata.contains(key) ||
         (next != metadata.get_entries().end() && next->first.starts_with(prefix));
}

void throw_unsupported_key(const Metadata& metadata, std::string_view key,
                           std::string_view feature) {
  fail(ErrorCode::unsupported, "{}: key '{}' asks for {}, which Temper does not run",
       metadata.get_source(), make_printable(key), make_printable(feature));
}

Hyperparameters::Hyperparameters(const ModelFile& file)
    : file_(&file), prefix_(get_key_prefix(file)) {}

std::string Hyperparameters::get_full_name(const Key& key) const {
  return prefix_ + (is_gguf() ? key.gguf : key.hugging_face);
}

bool Hyperparameters::has_section(const Key& key) const {
  return contains_key_or_section(file_->get_metadata(), get_full_name(key));
}

bool Hyperparameters::is_list(const Key& key) const {
  return file_->get_metadata().find_type(get_full_name(key)) == ValueType::list;
}

bool Hyperparameters::is_null(std::string_view name) const {
  const std::optional<std::string> path = file_->find_auxiliary_file("config.json");
  if (!path) return false;
  const JsonDocument document = JsonDocument::parse_file(*path);
  bool result = false;
  for (const Json member : document.get_root()) {
    if (member.get_key() == name) result = member.is_null();
  }
  return result;
}

Key Hyperparameters::choose_key(std::initializer_list<Key> spellings) const {
  for (const Key& key : spellings) {
    if (has_key(key)) return key;
  }
  return *spellings.begin();
}

int64_t Hyperparameters::get_count(const Key& key, std::optional<int64_t> fallback) const {
  if (fallback && !has_key(key)) return *fallback;
  // GGUF may give a list, with a value for each layer.
  const auto values = file_->get_metadata().get<std::vector<int64_t>>(get_full_name(key));
  if (values.empty()) throw_invalid(key, "is an empty list");
  for (const int64_t value : values) {
    if (value != values.front()) throw_unsupported(key, "layers of different sizes");
  }
  if (values.front() < 1 || values.front() > kMaxCount) {
    throw_invalid(key, fmt::format("is {}, and must be from 1 to {}", values.front(), kMaxCount));
  }
  return values.front();
}

double Hyperparameters::get_positive(const Key& key, std::optional<double> fallback) const {
  if (fallback && !has_key(key)) return *fallback;
  const auto value = file_->get_metadata().get<double>(get_full_name(key));
  using Limits = std::numeric_limits<float>;
  if (std::isnan(value) || value < Limits::min() || value > Limits::max()) {
    throw_invalid(key,
                  fmt::format("is {}, and must be a positive number that f32 can hold", value));
  }
  return value;
}

void Hyperparameters::throw_invalid(const Key& key, std::string_view problem) const {
  file_->get_metadata().throw_invalid(get_full_name(key), problem);
}

void Hyperparameters::throw_unsupported(const Key& key, std::string_view feature) const {
  throw_unsupported_key(file_->get_metadata(), get_full_name(key), feature);
}

void Hyperparameters::require_number(const Key& key, double expected,
                                     std::string_view feature) const {
  if (find<double>(key).value_or(expected) != expected) throw_unsupported(key, feature);
}

void Hyperparameters::require_flag(const Key& key, bool expected, std::string_view feature) const {
  if (find<bool>(key).value_or(expected) != expected) throw_unsupported(key, feature);
}

void Hyperparameters::require_absent(const Key& key, std::string_view feature) const {
  if (has_section(key)) throw_unsupported(key, feature);
}

void Hyperparameters::require_value(const Key& key, std::string_view text) const {
  const std::string_view actual = find<std::string_view>(key).value_or(text);
  if (actual != text) throw_unsupported(key, fmt::format("'{}' in place of '{}'", actual, text));
}

ModelConfig read_sizes(const Hyperparameters& hyperparameters, const SizeDefaults& defaults) {
  const Key layer_count_key{"block_count", "num_hidden_layers"};
  const Key head_count_key{"attention.head_count", "num_attention_heads"};
  const Key kv_head_count_key{"attention.head_count_kv", "num_key_value_heads"};
  const Key head_dim_key{"attention.key_length", "head_dim"};

  ModelConfig config;
  config.layer_count = hyperparameters.get_count(layer_count_key, defaults.layer_count);
  if (config.layer_count > kMaxLayerCount) {
    hyperparameters.throw_invalid(layer_count_key, fmt::format("is {}, and must be at most {}",
                                                               config.layer_count, kMaxLayerCount));
  }
  config.hidden_size =
      hyperparameters.get_count({"embedding_length", "hidden_size"}, defaults.hidden_size);
  config.intermediate_size = hyperparameters.get_count({"feed_forward_length", "intermediate_size"},
                                                       defaults.intermediate_size);
  config.context_length = hyperparameters.get_count({"context_length", "max_position_embeddings"},
                                                    defaults.context_length);
  config.head_count = hyperparameters.get_count(head_count_key, defaults.head_count);
  config.kv_head_count = hyperparameters.get_count(
      kv_head_count_key, defaults.kv_head_count.value_or(config.head_count));
  if (config.head_count % config.kv_head_count != 0) {
    hyperparameters.throw_invalid(kv_head_count_key,
                                  fmt::format("is {}, which does not divide the {} query heads",
                                              config.kv_head_count, config.head_count));
  }
  if (!hyperparameters.has_key(head_dim_key) && !defaults.head_dim &&
      config.hidden_size % config.head_count != 0) {
    hyperparameters.throw_invalid(head_count_key,
                                  fmt::format("is {}, which does not divide the hidden size of {}",
                                              config.head_count, config.hidden_size));
  }
  config.head_dim = hyperparameters.get_count(
      head_dim_key, defaults.head_dim.value_or(config.hidden_size / config.head_count));
  reject_unsupported_features(hyperparameters, config, defaults);

  config.attention_scale = 1 / std::sqrt(static_cast<float>(config.head_dim));
  config.attention_kind_by_layer.assign(config.layer_count, 0);
  return config;
}

}  // namespace temper

// Reads a model's settings by their GGUF or Hugging Face names. Errors name the key as the file
// spells it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/formats/model_file.h"
#include "runtime/model/config.h"

namespace temper {

// A setting's name in each format; empty if the format has no such key.
struct Key {
  std::string gguf;          // After "ARCHITECTURE.".
  std::string hugging_face;  // In config.json, or in the "text_config" of a multimodal model.
};

// Returns whether `metadata` has `key`, or a key nested in it.
bool contains_key_or_section(const Metadata& metadata, std::string_view key);

// Throws `unsupported`: `key` of `metadata` requests `feature`, which Temper does not implement.
[[noreturn]] void throw_unsupported_key(const Metadata& metadata, std::string_view key,
                                        std::string_view feature);

class Hyperparameters {
 public:
  // Upper bound on every size. The largest real ones are vocabularies of 2^18 and contexts of 10^7.
  static constexpr int64_t kMaxCount = int64_t{1} << 24;

  // `file` must outlive this.
  explicit Hyperparameters(const ModelFile& file);

  const ModelFile& get_file() const { return *file_; }
  bool is_gguf() const { return file_->get_format() == ModelFormat::gguf; }

  bool has_key(const Key& key) const { return file_->get_metadata().contains(get_full_name(key)); }
  // Returns whether `key` is present, as a value or as a JSON object with members.
  bool has_section(const Key& key) const;
  bool is_list(const Key& key) const;
  // Returns whether config.json sets the top-level key `name` to null. To all other functions such
  // a key is absent.
  bool is_null(std::string_view name) const;
  // Returns the first of `spellings` that the model has, or the first one if it has none.
  Key choose_key(std::initializer_list<Key> spellings) const;
  template <class T>
  std::optional<T> find(const Key& key) const {
    return file_->get_metadata().find<T>(get_full_name(key));
  }

  // Both throw if `key` is absent and there is no `fallback`. A count is from 1 to kMaxCount.
  int64_t get_count(const Key& key, std::optional<int64_t> fallback = std::nullopt) const;
  double get_positive(const Key& key, std::optional<double> fallback = std::nullopt) const;

  // Throws `invalid_model`, naming `key` and `problem`.
  [[noreturn]] void throw_invalid(const Key& key, std::string_view problem) const;
  // Throws `unsupported`: `key` requests `feature`, which Temper does not implement.
  [[noreturn]] void throw_unsupported(const Key& key, std::string_view feature) const;
  // Throws `unsupported` if `key` is present with a value other than `text`.
  void require_value(const Key& key, std::string_view text) const;
  // These throw `unsupported` for `feature` if `key` is present with a value other than `expected`.
  void require_number(const Key& key, double expected, std::string_view feature) const;
  void require_flag(const Key& key, bool expected, std::string_view feature) const;
  // Throws `unsupported` for `feature` if has_section(`key`).
  void require_absent(const Key& key, std::string_view feature) const;

 private:
  std::string get_full_name(const Key& key) const;

  const ModelFile* file_;
  std::string prefix_;
};

// An architecture's defaults for sizes that the file omits, and the optional features that it has.
struct SizeDefaults {
  std::optional<int64_t> head_count;
  std::optional<int64_t> kv_head_count;  // If unset, the query head count.
  std::optional<int64_t> head_dim;       // If unset, hidden size / head count.
  std::optional<int64_t> context_length;
  std::optional<int64_t> layer_count;
  std::optional<int64_t> hidden_size;
  std::optional<int64_t> intermediate_size;
  bool has_experts = false;
  bool allows_mxfp4 = false;  // As the method of a quantization_config.
};

// Reads the sizes common to all architectures, and sets the default attention scale. Every layer
// gets attention kind 0. Rejects the keys of features that the architecture lacks.
ModelConfig read_sizes(const Hyperparameters& hyperparameters, const SizeDefaults& defaults = {});

}  // namespace temper

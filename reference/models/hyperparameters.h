// A model's hyperparameters, under their names in each model format.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/formats/model_file.h"

namespace temper::reference {

// The name of a key or tensor in each format; empty if the format has none.
struct FormatNames {
  std::string_view gguf;
  std::string_view hugging_face;
};

inline constexpr FormatNames kLayerCount{"block_count", "num_hidden_layers"};
inline constexpr FormatNames kHiddenSize{"embedding_length", "hidden_size"};
inline constexpr FormatNames kHeadCount{"attention.head_count", "num_attention_heads"};
inline constexpr FormatNames kHeadDim{"attention.key_length", "head_dim"};
inline constexpr FormatNames kContextLength{"context_length", "max_position_embeddings"};
inline constexpr FormatNames kRmsEpsilon{"attention.layer_norm_rms_epsilon", "rms_norm_eps"};
inline constexpr FormatNames kWindow{"attention.sliding_window", "sliding_window"};
// Written by Temper's conversion, for the architectures that llama.cpp runs without a window.
inline constexpr FormatNames kConvertedWindow{"temper.sliding_window", ""};

class Hyperparameters {
 public:
  explicit Hyperparameters(const ModelFile& file);

  const std::string& get_architecture() const { return architecture_; }
  bool is_gguf() const { return is_gguf_; }
  std::string_view select_name(const FormatNames& name) const {
    return is_gguf_ ? name.gguf : name.hugging_face;
  }

  template <class T>
  std::optional<T> find(const FormatNames& name) const {
    return select_name(name).empty() ? std::nullopt : metadata_.find<T>(get_key(name));
  }
  template <class T>
  T get(const FormatNames& name) const {
    return metadata_.get<T>(get_key(name));
  }
  template <class T>
  T get_or(const FormatNames& name, const std::type_identity_t<T>& fallback) const {
    return find<T>(name).value_or(fallback);
  }

  // Whether config.json has the object `name`, with at least one member.
  bool has_object(std::string_view name) const;
  // Whether config.json sets its top-level key `name` to null.
  bool is_null(std::string_view name) const;
  // Returns the sliding window of Mistral or Qwen, or 0 if config.json sets it to null.
  int64_t get_nullable_window() const;
  // Returns the value of its own key, or else hidden_size / head_count.
  int64_t get_head_dim() const;
  // Whether the model's list of layer types marks `layer` as sliding; nullopt without such a list.
  std::optional<bool> is_listed_as_sliding(int64_t layer) const;
  // Whether `layer` is sliding, by that list or by the period of the full-attention layers.
  bool is_sliding_layer(int64_t layer, int64_t default_period) const;

 private:
  std::string get_key(const FormatNames& name) const {
    return prefix_ + std::string(select_name(name));
  }

  const ModelFile& file_;
  const Metadata& metadata_;
  bool is_gguf_;
  std::string architecture_;
  std::string prefix_;
};

}  // namespace temper::reference

#include "reference/models/hyperparameters.h"

#include <algorithm>

#include "runtime/formats/json.h"

namespace temper::reference {

Hyperparameters::Hyperparameters(const ModelFile& file)
    : file_(file),
      metadata_(file.get_metadata()),
      is_gguf_(file.get_format() == ModelFormat::gguf),
      architecture_(
          metadata_.get<std::string>(select_name({"general.architecture", "model_type"}))) {
  if (is_gguf_) {
    prefix_ = architecture_ + ".";
  } else if (architecture_ == "gemma3" && metadata_.contains("text_config.hidden_size")) {
    prefix_ = "text_config.";
  }
}

bool Hyperparameters::has_object(std::string_view name) const {
  const std::string start = prefix_ + std::string(name) + ".";
  return std::ranges::any_of(metadata_.get_entries(),
                             [&](const auto& entry) { return entry.first.starts_with(start); });
}

bool Hyperparameters::is_null(std::string_view name) const {
  const auto path = file_.find_auxiliary_file("config.json");
  if (!path) return false;
  const JsonDocument config = JsonDocument::parse_file(*path);
  for (const Json member : config.get_root()) {
    if (member.get_key() == name && member.is_null()) return true;
  }
  return false;
}

int64_t Hyperparameters::get_nullable_window() const {
  if (const auto window = find<int64_t>(kWindow)) return *window;
  return is_null(kWindow.hugging_face) ? 0 : 4096;
}

int64_t Hyperparameters::get_head_dim() const {
  if (const auto head_dim = find<int64_t>(kHeadDim)) return *head_dim;
  return get<int64_t>(kHiddenSize) / std::max<int64_t>(get<int64_t>(kHeadCount), 1);
}

std::optional<bool> Hyperparameters::is_listed_as_sliding(int64_t layer) const {
  if (const auto flags = find<std::vector<int64_t>>({"temper.sliding_window_pattern", ""})) {
    return layer < std::ssize(*flags) && (*flags)[layer] != 0;
  }
  const auto types = find<std::vector<std::string_view>>({"", "layer_types"});
  if (!types || layer >= std::ssize(*types)) return std::nullopt;
  return (*types)[layer] == "sliding_attention";
}

bool Hyperparameters::is_sliding_layer(int64_t layer, int64_t default_period) const {
  if (const auto listed = is_listed_as_sliding(layer)) return *listed;
  // Either one flag per layer, or the period. In config.json only Gemma 3 has this key.
  const char* key = architecture_.starts_with("gemma3") ? "sliding_window_pattern" : "";
  const auto pattern =
      get_or<std::vector<int64_t>>({"attention.sliding_window_pattern", key}, {default_period});
  if (pattern.size() == 1 && pattern[0] > 0) return (layer + 1) % pattern[0] != 0;
  return layer < std::ssize(pattern) && pattern[layer] != 0;
}

}  // namespace temper::reference

// The JSON documents of a stored model: its manifest, config layer and messages layer.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/chat_template.h"

namespace temper {

inline constexpr std::string_view kManifestType =
    "application/vnd.docker.distribution.manifest.v2+json";
inline constexpr std::string_view kConfigType = "application/vnd.docker.container.image.v1+json";
// The suffix after this prefix is the layer's kind: "model", "template", "params" and so on.
inline constexpr std::string_view kLayerTypePrefix = "application/vnd.ollama.image.";

struct Layer {
  std::string media_type;
  std::string digest;  // "sha256:HEX"
  uint64_t size = 0;

  std::string_view get_kind() const;
  bool operator==(const Layer&) const = default;
};

struct Manifest {
  static constexpr uint64_t kMaxBytes = uint64_t{4} << 20;

  static constexpr size_t kMaxLayers = 4096;

  Layer config;
  std::vector<Layer> layers;

  // Parses `text`. Throws `invalid_model`, naming `source`, if it is malformed.
  static Manifest parse(std::string_view text, const std::string& source);
  std::string to_json() const;

  // Returns `layers`, followed by `config`.
  std::vector<Layer> get_all_layers() const;
  // Returns the first layer of `kind`, or null.
  const Layer* find_layer(std::string_view kind) const;
};

// Throws `unsupported`, naming `model`, if `manifest` has an adapter layer.
void reject_adapter(const Manifest& manifest, std::string_view model);

// The config layer.
struct ModelDetails {
  std::string format;  // "gguf"
  std::string family;  // The architecture.
  std::vector<std::string> families;
  std::string parameter_size;  // "1.2B"
  std::string quantization;    // "Q4_K_M"
  std::string renderer;  // Name of Ollama's built-in prompt renderer, which replaces the template.
  std::string parser;    // Name of Ollama's built-in output parser.

  // Identifies the hub files and the converter that the model was pulled with. May be empty.
  std::string source_digest;

  static ModelDetails parse(std::string_view text, const std::string& source);
  std::string to_json(std::span<const Layer> layers) const;
};

std::vector<ChatMessage> parse_messages(std::string_view text, const std::string& source);
std::string to_json(std::span<const ChatMessage> messages);

}  // namespace temper

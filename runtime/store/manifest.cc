#include "runtime/store/manifest.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/formats/json.h"
#include "runtime/formats/json_writer.h"
#include "runtime/store/blobs.h"
#include "runtime/text/chat_json.h"

namespace temper {
namespace {

// Larger than any model, and small enough that the sum over all layers cannot overflow.
constexpr int64_t kMaxLayerBytes = int64_t{1} << 50;

Layer read_layer(Json entry) {
  const Json digest = entry["digest"];
  const Json size = entry["size"];
  if (!is_digest(digest.get_string())) digest.throw_invalid("is not of the form sha256:HEX");
  if (size.get_integer() < 0 || size.get_integer() > kMaxLayerBytes)
    size.throw_invalid("is out of range");
  return {std::string(entry["mediaType"].get_string()), std::string(digest.get_string()),
          static_cast<uint64_t>(size.get_integer())};
}

JsonText layer_to_json(const Layer& layer) {
  return JsonObjectText{
      {"mediaType", layer.media_type}, {"digest", layer.digest}, {"size", layer.size}};
}

}  // namespace

std::string_view Layer::get_kind() const {
  const std::string_view type = media_type;
  return type.starts_with(kLayerTypePrefix) ? type.substr(kLayerTypePrefix.size()) : "";
}

Manifest Manifest::parse(std::string_view text, const std::string& source) {
  const JsonDocument document(text, source);
  const Json root = document.get_root();
  if (root["schemaVersion"].get_integer() != 2) root["schemaVersion"].throw_invalid("is not 2");
  if (root["layers"].size() > kMaxLayers) {
    root["layers"].throw_invalid(fmt::format("has more than {} entries", kMaxLayers));
  }
  Manifest manifest = {read_layer(root["config"])};
  for (const Json entry : root["layers"]) manifest.layers.push_back(read_layer(entry));
  return manifest;
}

std::string Manifest::to_json() const {
  std::vector<JsonText> entries;
  std::ranges::transform(layers, std::back_inserter(entries), layer_to_json);
  return JsonObjectText{{"schemaVersion", 2},
                        {"mediaType", kManifestType},
                        {"config", layer_to_json(config)},
                        {"layers", JsonText::make_array(entries)}}
      .get_text();
}

std::vector<Layer> Manifest::get_all_layers() const {
  std::vector<Layer> all = layers;
  all.push_back(config);
  return all;
}

const Layer* Manifest::find_layer(std::string_view kind) const {
  const auto found = std::ranges::find(layers, kind, &Layer::get_kind);
  return found == layers.end() ? nullptr : &*found;
}

void reject_adapter(const Manifest& manifest, std::string_view model) {
  if (manifest.find_layer("adapter") != nullptr) {
    fail(ErrorCode::unsupported, "model '{}' has an adapter, which Temper cannot apply", model);
  }
}

ModelDetails ModelDetails::parse(std::string_view text, const std::string& source) {
  const JsonDocument document(text, source);
  const auto read_field = [&](std::string_view key) {
    return std::string(document.get_root()[key].get_string_or(""));
  };
  ModelDetails details = {.format = read_field("model_format"),
                          .family = read_field("model_family"),
                          .parameter_size = read_field("model_type"),
                          .quantization = read_field("file_type"),
                          .renderer = read_field("renderer"),
                          .parser = read_field("parser"),
                          .source_digest = read_field("temper_source")};
  for (const Json name : document.get_root()["model_families"]) {
    details.families.emplace_back(name.get_string());
  }
  return details;
}

std::string ModelDetails::to_json(std::span<const Layer> layers) const {
  JsonObjectText config = {{"model_format", format},
                           {"model_family", family},
                           {"model_families", JsonText::make_array(families)},
                           {"model_type", parameter_size},
                           {"file_type", quantization}};
  if (!renderer.empty()) config.add_member("renderer", renderer);
  if (!parser.empty()) config.add_member("parser", parser);
  if (!source_digest.empty()) config.add_member("temper_source", source_digest);
  std::vector<std::string_view> digests;
  for (const Layer& layer : layers) digests.emplace_back(layer.digest);
  // Registries require these fields in an image config. They do not depend on the machine.
  return config.add_member("architecture", "amd64")
      .add_member("os", "linux")
      .add_member("rootfs",
                  JsonObjectText{{"type", "layers"}, {"diff_ids", JsonText::make_array(digests)}})
      .get_text();
}

std::vector<ChatMessage> parse_messages(std::string_view text, const std::string& source) {
  const JsonDocument document(text, source);
  std::vector<ChatMessage> messages;
  for (const Json message : document.get_root()) {
    messages.push_back({std::string(message["role"].get_string()),
                        std::string(message["content"].get_string_or(""))});
    read_message_details(message, messages.back());
  }
  return messages;
}

std::string to_json(std::span<const ChatMessage> messages) {
  std::vector<JsonText> entries;
  for (const ChatMessage& message : messages) {
    entries.push_back(message_to_json(message));
  }
  return JsonText::make_array(entries).get_text();
}

}  // namespace temper

#include "fuzz/check/model_directory.h"

#include <fcntl.h>

#include <algorithm>
#include <map>

#include "fuzz/check/model_layout.h"
#include "fuzz/check/model_settings.h"
#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/formats/json_writer.h"
#include "runtime/formats/safetensors.h"
#include "runtime/model/architectures/architecture.h"

namespace temper::fuzz {
namespace {

// By key. The keys of nested objects are joined by dots.
using Config = std::map<std::string, ModelSetting>;

Config make_config(const ModelCase& model, const Architecture& architecture) {
  std::vector<std::string> settings = {
      fmt::format("model_type={}", model.architecture == "gemma3"
                                       ? "gemma3_text"
                                       : architecture.model_types.front()),
      fmt::format("num_hidden_layers={}", model.layer_count),
      fmt::format("hidden_size={}", model.hidden_size),
      fmt::format("intermediate_size={}", model.intermediate_size),
      fmt::format("num_attention_heads={}", model.kv_head_count * model.group_size),
      fmt::format("num_key_value_heads={}", model.kv_head_count),
      fmt::format("head_dim={}", model.head_dim),
      fmt::format("max_position_embeddings={}", model.context_length),
      fmt::format("tie_word_embeddings={}", model.has_tied_embeddings)};
  if (model.expert_count > 0) {
    const bool is_qwen = model.architecture == "qwen3moe";
    settings.push_back(
        fmt::format("{}={}", is_qwen ? "num_experts" : "num_local_experts", model.expert_count));
    settings.push_back(fmt::format("num_experts_per_tok={}",
                                   std::min(model.used_expert_count, model.expert_count)));
    if (is_qwen)
      settings.push_back(fmt::format("moe_intermediate_size={}", model.intermediate_size));
  }
  for (const TensorRole& role : architecture.layer_tensors) {
    if (model.has_biases && role.bias == Presence::optional) {
      settings.push_back(fmt::format("{}=true", role.bias_key));
    }
  }
  settings.insert(settings.end(), model.settings.begin(), model.settings.end());
  Config config;
  for (const std::string& text : settings) {
    const ModelSetting setting = parse_model_setting(text);
    config[setting.key] = setting;
  }
  return config;
}

// Returns the object that has the keys of `config` that start with `prefix`.
JsonObjectText write_config(const Config& config, const std::string& prefix) {
  JsonObjectText object;
  std::string previous_name;
  for (const auto& [key, setting] : config) {
    if (!key.starts_with(prefix)) continue;
    const size_t dot = key.find('.', prefix.size());
    const std::string name = key.substr(0, dot).substr(prefix.size());
    if (std::exchange(previous_name, name) == name) continue;
    const auto write_value = [](const auto& value) {
      if constexpr (requires { std::vector(value); }) {
        return JsonText::make_array(value);
      } else {
        return JsonText(value);
      }
    };
    object.add_member(name, dot == std::string::npos
                                ? std::visit(write_value, setting.value)
                                : JsonText(write_config(config, key.substr(0, dot + 1))));
  }
  return object;
}

std::vector<StoredTensor> rename_tensors(const ModelCase& model, const Architecture& architecture,
                                         const ModelFile& synthetic) {
  std::vector<StoredTensor> tensors;
  const auto add_role = [&](std::string_view gguf_stem, std::string_view stem) {
    for (const char* suffix : {"weight", "bias"}) {
      if (const StoredTensor* tensor =
              synthetic.find_tensor(fmt::format("{}.{}", gguf_stem, suffix))) {
        tensors.push_back({fmt::format("{}.{}", stem, suffix), tensor->type, tensor->read});
      }
    }
  };
  for (const TensorRole& role : architecture.tensors) {
    add_role(role.name, fmt::format("model.{}", role.hugging_face_name));
  }
  for (int64_t layer = 0; std::cmp_less(layer, model.layer_count); ++layer) {
    const auto add_layer_role = [&](const auto& role) {
      add_role(
          make_layer_name(layer, role.name),
          fmt::format("model.{}{}.{}", architecture.layer_prefix, layer, role.hugging_face_name));
    };
    std::ranges::for_each(architecture.fused_tensors, add_layer_role);
    for (const TensorRole& role : architecture.layer_tensors) {
      const auto contains_role = [&](const FusedTensor& fused) { return fused.contains(role); };
      if (std::ranges::none_of(architecture.fused_tensors, contains_role)) add_layer_role(role);
    }
  }
  add_role(kOutputMatrix.name, kOutputMatrix.hugging_face_name);
  return tensors;
}

void write_safetensors(const std::string& path, std::span<const StoredTensor> tensors) {
  JsonObjectText header;
  std::string data;
  for (const StoredTensor& tensor : tensors) {
    if (!is_float(tensor.type.element)) {
      fail(ErrorCode::invalid_argument, "a directory cannot store {} weights",
           get_name(tensor.type.element));
    }
    std::string type_name(get_name(tensor.type.element));
    for (char& letter : type_name) letter = static_cast<char>(std::toupper(letter));
    const size_t start = data.size();
    data += tensor.read().as_text();
    header.add_member(tensor.name,
                      JsonObjectText{{"dtype", type_name},
                                     {"shape", JsonText::make_array(tensor.type.shape)},
                                     {"data_offsets", JsonText::make_array({start, data.size()})}});
  }
  std::string text = header.get_text();
  text.resize(round_up<size_t>(text.size(), 8), ' ');
  std::string size_bytes;
  for (int shift = 0; shift < 64; shift += 8) size_bytes += static_cast<char>(text.size() >> shift);
  const File file(path, O_WRONLY | O_CREAT);
  file.write(size_bytes + text);
  file.write(data);
}

void write_shards(const std::string& directory, std::span<const StoredTensor> tensors,
                  size_t shard_count) {
  JsonObjectText shard_names;
  for (size_t shard = 0; shard < shard_count; ++shard) {
    const std::string name =
        fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shard_count);
    const auto shard_tensors = tensors.first(tensors.size() * (shard + 1) / shard_count)
                                   .subspan(tensors.size() * shard / shard_count);
    write_safetensors(fmt::format("{}/{}", directory, name), shard_tensors);
    for (const StoredTensor& tensor : shard_tensors) shard_names.add_member(tensor.name, name);
  }
  File(fmt::format("{}/{}", directory, kSafetensorsIndex), O_WRONLY | O_CREAT)
      .write(JsonObjectText{{"weight_map", shard_names}}.get_text());
}

}  // namespace

ModelFile write_model_directory(const ModelCase& model, const ModelFile& synthetic,
                                const std::string& directory) {
  if (model.corruption != ModelCorruption::none) {
    fail(ErrorCode::invalid_argument, "a model with `directory` cannot have a `flaw`");
  }
  const Architecture architecture = find_architecture(synthetic);
  const Config config = make_config(model, architecture);
  File(directory + "/config.json", O_WRONLY | O_CREAT).write(write_config(config, "").get_text());
  Metadata metadata("config.json");
  for (const auto& entry : config) {
    std::visit([&](const auto& value) { metadata.set(entry.first, value); }, entry.second.value);
  }
  ModelFile file(ModelFormat::hugging_face, std::move(metadata), directory);
  for (StoredTensor& tensor : apply_layout(model, rename_tensors(model, architecture, synthetic))) {
    file.add_tensor(std::move(tensor));
  }
  if (model.part_count > 1) {
    write_shards(directory, file.get_tensors(),
                 std::min<size_t>(model.part_count, file.get_tensors().size()));
  } else {
    write_safetensors(fmt::format("{}/{}", directory, kSafetensorsFile), file.get_tensors());
  }
  return file;
}

}  // namespace temper::fuzz

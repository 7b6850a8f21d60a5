// For tests: a tiny Hugging Face model directory with arbitrary settings.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/file.h"
#include "runtime/base/random.h"
#include "runtime/model/hyperparameters.h"
#include "runtime/model/model_spec.h"

namespace temper {

class TestModelDirectory {
 public:
  // Writes a config.json with `members`, for 3 layers, a hidden size of 64 and 256 positions.
  explicit TestModelDirectory(std::string_view members) {
    write("config.json", fmt::format(R"({{"num_hidden_layers": 3, "hidden_size": 64,
        "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2,
        "head_dim": 32, "max_position_embeddings": 256, {}}})",
                                     members));
  }

  // Writes the file `name`, which may be in a subdirectory.
  void write(const std::string& name, std::string_view contents) const {
    const std::string path = directory_ / name;
    create_directories(path.substr(0, path.rfind('/')));
    write_file_atomically(path, contents);
  }

  ModelFile open_metadata() const { return open_model_metadata(directory_.get_path()); }
  ModelConfig read_config() const { return read_model_config(open_metadata()); }

  // Returns the model with seeded random f32 weights for 512 tokens, and no output matrix.
  ModelFile open_with_weights() const {
    ModelFile file = open_metadata();
    const Architecture architecture = find_architecture(file);
    ModelConfig config = read_model_config(file);
    config.vocabulary_size = 512;
    const auto add_roles = [&](const std::vector<TensorRole>& roles, std::string_view prefix) {
      for (const TensorRole& role : roles) {
        const std::string stem = fmt::format("model.{}{}", prefix, role.hugging_face_name);
        file.add_tensor(make_tensor(stem + ".weight", role.get_shape(config)));
        if (role.bias == Presence::required || role.bias == Presence::required_unless_disabled ||
            Hyperparameters(file).find<bool>({"", std::string(role.bias_key)}).value_or(false)) {
          file.add_tensor(make_tensor(stem + ".bias", role.get_bias_shape(config)));
        }
      }
    };
    add_roles(architecture.tensors, "");
    for (int64_t layer = 0; layer < config.layer_count; ++layer) {
      const std::string prefix = fmt::format("{}{}.", architecture.layer_prefix, layer);
      std::vector<TensorRole> roles = architecture.layer_tensors;
      for (const FusedTensor& fused : architecture.fused_tensors) {
        file.add_tensor(
            make_tensor(fmt::format("model.{}{}.weight", prefix, fused.hugging_face_name),
                        architecture.get_fused_shape(fused, config)));
        std::erase_if(roles, [&](const TensorRole& role) { return fused.contains(role); });
      }
      add_roles(roles, prefix);
    }
    return file;
  }

  // Returns random f32 values that are seeded by `name`.
  static StoredTensor make_tensor(const std::string& name, const Extents& shape) {
    Random random(1, name);
    std::vector<float> values(shape.get_product());
    for (float& value : values) {
      value = static_cast<float>(random.next_normal() * (shape.size() == 1 ? 1 : 0.2));
    }
    return {name, {ElementType::f32, shape}, [=] { return SharedBytes::from_container(values); }};
  }

 private:
  TemporaryDirectory directory_;
};

}  // namespace temper

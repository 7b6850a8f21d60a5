// Reads the weights of a Hugging Face directory, from one file or from shards.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/formats/model_file.h"

namespace temper {

inline constexpr std::string_view kSafetensorsFile = "model.safetensors";
inline constexpr std::string_view kSafetensorsIndex = "model.safetensors.index.json";

// Adds to `model` the tensors of kSafetensorsFile in `directory`, or else of the shards that
// kSafetensorsIndex lists.
void add_safetensors(const std::string& directory, ModelFile& model);

// Returns the sorted shard names in the index at `index_path`. A name with a path separator is
// rejected.
std::vector<std::string> list_shards(const std::string& index_path);

}  // namespace temper

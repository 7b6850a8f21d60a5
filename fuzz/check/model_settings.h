// Applies a case's settings and biases to its synthetic model.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "fuzz/case/model_case.h"
#include "runtime/formats/model_file.h"

namespace temper::fuzz {

struct ModelSetting {
  std::string key;
  std::variant<bool, uint32_t, double, std::string, std::vector<double>, std::vector<std::string>>
      value;
};

// Parses "KEY=VALUE". The value has the first type that can represent it. In a list, each item is
// followed by a comma.
ModelSetting parse_model_setting(const std::string& text);

// Sets the keys of `model.settings` in `metadata`, after the architecture's prefix.
void apply_gguf_settings(const ModelCase& model, Metadata& metadata);

// Adds seeded values for each bias that the architecture of the GGUF `file` does not require.
void add_optional_biases(uint64_t seed, ModelFile& file);

}  // namespace temper::fuzz

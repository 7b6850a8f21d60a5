// The sampling defaults that a model's author chose: generation_config.json, or GGUF's
// general.sampling keys.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "runtime/formats/model_file.h"

namespace temper {

// Keyed by Ollama's option names, such as "temperature" and "repeat_penalty".
using GenerationDefaults =
    std::map<std::string_view, std::variant<int64_t, double, std::vector<std::string>>>;

// Reads no tensors. Throws `unsupported`, naming the key, for a decoding method or logits processor
// that Temper does not implement.
GenerationDefaults read_generation_defaults(const ModelFile& file);

// Sets the GGUF keys of `metadata` from which read_generation_defaults() returns `defaults`.
void write_generation_defaults(const GenerationDefaults& defaults, Metadata& metadata);

}  // namespace temper

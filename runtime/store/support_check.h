// Checks that Temper can run a model, so that `create` and `pull` reject it before they store it.
// Each throws `unsupported` or `invalid_model`, naming the key or tensor.
#pragma once

#include <string>
#include <string_view>

#include "runtime/formats/model_file.h"

namespace temper {

// `architecture` is a value of GGUF's general.architecture, and `source` is named in the error.
void check_architecture_supported(const std::string& architecture, const std::string& source);

// Checks the config and the tokenizer of `file`, which need not have tensors.
void check_metadata_supported(const ModelFile& file);

// Checks the metadata of the partially downloaded GGUF file at `path`, whose final name is
// `source`. Returns false if the metadata is still incomplete.
bool check_gguf_prefix_supported(const std::string& path, const std::string& source);

// Checks the metadata of `file`, and the names, shapes and types of its tensors.
void check_model_supported(const ModelFile& file);

}  // namespace temper

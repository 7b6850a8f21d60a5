// Converts a Hugging Face model to GGUF's keys, tensor names and conventions.
#pragma once

#include "runtime/formats/model_file.h"

namespace temper {

// Returns `file` as a GGUF model that gives the same results, or unchanged if it is one. Matrices
// keep their types, and tensors are read lazily. Tensors that the model does not use are left out.
// Throws `unsupported`, naming the key, for a setting that GGUF cannot represent.
ModelFile convert_to_gguf(const ModelFile& file);

// Throws `unsupported` or `invalid_model`, naming the key, if the keys of `file` would keep it from
// being converted, loaded or sampled from. `file` need not have its tensors.
void check_model_metadata(const ModelFile& file);

}  // namespace temper

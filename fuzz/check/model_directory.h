// Writes the model of a case as a Hugging Face directory.
#pragma once

#include <string>

#include "fuzz/case/model_case.h"
#include "runtime/formats/model_file.h"

namespace temper::fuzz {

// Writes config.json and the tensors of the GGUF model `synthetic` to `directory`. Returns the same
// model in memory, so that the reference does not depend on the runtime's readers. Throws
// `invalid_argument` if `model` has a corruption or quantized weights.
ModelFile write_model_directory(const ModelCase& model, const ModelFile& synthetic,
                                const std::string& directory);

}  // namespace temper::fuzz

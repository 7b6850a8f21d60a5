// Reads and writes Modelfiles.
#pragma once

#include <string>
#include <string_view>

#include "runtime/store/create.h"

namespace temper {

// Parses the Modelfile at `path`. FROM is a path if it names a model relative to the Modelfile's
// directory, and otherwise a stored model. A syntax error throws `invalid_argument` with the line
// number, and an instruction that is not implemented throws `unsupported`.
CreateSpec read_modelfile(const std::string& path);

// Returns a Modelfile with exactly `settings`. Throws `unsupported`, naming the instruction, for a
// value that the syntax cannot represent.
std::string write_modelfile(std::string_view from, const ModelSettings& settings);
// The same for all of `model`, including the layers and renderer that only Ollama uses.
std::string write_modelfile(const StoredModel& model);

}  // namespace temper

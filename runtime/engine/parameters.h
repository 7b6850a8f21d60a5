// Maps the parameters of a Modelfile or an API request to engine options.
#pragma once

#include "runtime/engine/engine.h"
#include "runtime/store/parameters.h"

namespace temper {

// Sets the sampling options, `max_tokens` and stop strings of `request` that `parameters` contains.
// A negative `seed` or `num_predict` clears the option.
void apply_parameters(const Parameters& parameters, Request& request);

// Adds the sampling defaults of `file` to `parameters`, where they have no value yet. Reads no
// tensors. Throws `unsupported`, naming the key, for a decoding method that is not implemented.
void add_generation_defaults(const ModelFile& file, Parameters& parameters);

// Sets the fields of `options` for `num_ctx`, `num_batch` and `num_gpu`, each capped at the largest
// value that a Model accepts.
void apply_parameters(const Parameters& parameters, ModelOptions& options);

}  // namespace temper

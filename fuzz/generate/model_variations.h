// Varies what models.h generates: the settings in a model's files, and how it is used.
#pragma once

#include "fuzz/case/model_case.h"
#include "runtime/base/random.h"

namespace temper::fuzz {

// Draws the file format, the biases and the settings of `model`, such as its RoPE scaling.
void draw_model_files(Random& random, ModelCase& model);

// Gives some requests of `model` sampler settings.
void draw_request_sampling(Random& random, ModelCase& model);

// Limits `model` to a few passes over two layers.
void shorten_model_case(ModelCase& model);

// Returns a tiny model that is quick to verify, and whose files vary. It may also be converted,
// quantized, or used for embeddings.
ModelCase draw_model_file_case(Random& random);

}  // namespace temper::fuzz

// Operations that must be safe on any model file that its parser accepted.
#pragma once

#include "fuzz/libfuzzer/expected_errors.h"
#include "runtime/formats/model_file.h"

namespace temper::fuzz {

// Reads each metadata key of `model` as each type, and reads each tensor.
void read_all_keys_and_tensors(const ModelFile& model);
// These two may throw Error.
void exercise_tokenizer(const ModelFile& model);
void load_and_run_model(const ModelFile& file);

}  // namespace temper::fuzz

// Checks the files that `temper create` and `temper quantize` write.
#pragma once

#include "fuzz/check/model_fixture.h"

namespace temper::fuzz {

// Converts the directory `file` to a GGUF file. Throws Failure unless that is rejected as
// `unsupported`, or gives the outputs that the reference computes from the directory.
void check_conversion(const ModelFixture& fixture, const ModelFile& file);

// Quantizes `file` to the case's mix. Throws Failure unless the reference decodes each tensor of
// the written file to values near the original ones.
void check_quantization(const ModelFixture& fixture, const ModelFile& file);

}  // namespace temper::fuzz

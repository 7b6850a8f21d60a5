// Computes an importance matrix for quantization, by running the model on a short text.
#pragma once

#include <cstdint>

#include "runtime/formats/model_file.h"
#include "runtime/quantize/quantize.h"

namespace temper {

// Returns the column importance of each matrix of `file`. Runs on the CPU, with one layer in memory
// at a time. The result does not depend on `thread_count` (0 is one per core). For an unsupported
// model it logs a warning and returns an empty map.
Importance calibrate(const ModelFile& file, uint64_t thread_count);

}  // namespace temper

// What Gemma 2 and Gemma 3 share: scaled embeddings, a GELU feed-forward network, and a norm before
// and after every block. The residual stream exceeds the range of f16, which is why Temper's is
// f32.
#pragma once

#include "runtime/model/architectures/decoder.h"

namespace temper {

// Returns the decoder without `name`, `model_types` and `read_config`.
Architecture make_common_gemma();

// Reads the sizes, the norm settings and the attention scale. GGUF has no key for that scale, which
// differs only in the 27B model: the one with `layer_count_27b` layers.
ModelConfig read_gemma_config(const Hyperparameters& hyperparameters,
                              int64_t default_context_length, int64_t layer_count_27b);

}  // namespace temper

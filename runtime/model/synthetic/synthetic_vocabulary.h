// The tokenizer of a synthetic model.
#pragma once

#include <cstdint>

#include "runtime/formats/metadata.h"

namespace temper {

// Sets GGUF's keys for a SentencePiece vocabulary with byte fallback, so that it encodes any text,
// and for a plain chat template. `size` is at least 512.
void add_synthetic_vocabulary(Metadata& metadata, int64_t size);

}  // namespace temper

// Converts the settings of a Hugging Face directory to GGUF keys.
//
// Each setting is written under llama.cpp's key if there is one, and otherwise under a key with
// "temper." in its name, which llama.cpp ignores.
#pragma once

#include <vector>

#include "runtime/formats/model_file.h"
#include "runtime/model/config.h"

namespace temper {

struct GgufKeys {
  Metadata metadata;                        // Without the tokenizer's keys.
  std::vector<StoredTensor> rope_divisors;  // For a RoPE scaling that no key expresses.
  // GGUF implies the attention scale. The query norm weights, or without them the query matrix,
  // must be multiplied by this factor to give the model's own scale.
  float query_factor = 1;
};

// Returns the keys for the directory `file`, whose config is `config`, after checking that they
// read back as that config. Reads no tensors. Throws `unsupported`, naming the key, for a setting
// that would be lost or that would keep llama.cpp from loading the file.
GgufKeys convert_keys_to_gguf(const ModelFile& file, const ModelConfig& config);

}  // namespace temper

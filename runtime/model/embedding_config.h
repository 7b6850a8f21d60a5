// How a model turns a text into one vector: the settings of its sentence-transformers files, or the
// GGUF keys that they were converted to.
#pragma once

#include <cstdint>
#include <string>

namespace temper {

class Hyperparameters;
struct ModelConfig;

// How a text's hidden states are reduced to its embedding. The values are GGUF's pooling_type.
enum class Pooling : uint8_t { mean = 1, first = 2, last = 3 };

struct EmbeddingConfig {
  Pooling pooling = Pooling::last;
  int64_t window_length = 0;    // Maximum tokens pooled at once, including BOS and EOS.
  int64_t dimension_count = 0;  // Leading values of the pooled vector that form the embedding.
  std::string prompt;           // Prepended to every text.

  bool operator==(const EmbeddingConfig&) const = default;
};

// Returns the settings of a model with the sizes of `config` that specifies none.
EmbeddingConfig make_default_embedding_config(const ModelConfig& config);

// Reads the settings of a model with the sizes of `config`. Throws `unsupported`, naming the key,
// for a module or option that Temper does not implement.
EmbeddingConfig read_embedding_config(const Hyperparameters& hyperparameters,
                                      const ModelConfig& config);

}  // namespace temper

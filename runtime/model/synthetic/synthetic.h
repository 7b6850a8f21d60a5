// Models with seeded random weights in known shapes. Their output is noise, but they cost as much
// to run as the real models, and every weight and setting affects their logits.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/formats/model_file.h"

namespace temper {

struct SyntheticShape {
  std::string_view name;
  std::string_view architecture;
  uint32_t layer_count, hidden_size, intermediate_size, head_count, kv_head_count, head_dim,
      vocabulary_size, context_length;
  bool tied_output;  // Whether the embedding matrix is also the output matrix.
  float epsilon;
  float rope_base = 0;
  uint32_t window = 0;
  // Both 0 for a dense model. Otherwise `intermediate_size` is that of one expert.
  uint32_t expert_count = 0;
  uint32_t used_expert_count = 0;
};

// Returns a GGUF model with a SentencePiece vocabulary. `type` is a weight format or a mix, such as
// "q4_k_m". A tensor is generated on every read, at about memory bandwidth. An unknown `shape` or
// `type` throws `invalid_argument`, listing the choices.
ModelFile make_synthetic_model(std::string_view shape, std::string_view type);
ModelFile make_synthetic_model(const SyntheticShape& shape, std::string_view type, uint64_t seed);

// Returns true if the MODEL argument `name` starts with "synthetic:".
bool is_synthetic_name(std::string_view name);
// Returns the model for the `name` synthetic:SHAPE:TYPE.
ModelFile make_synthetic_model(std::string_view name);

std::vector<std::string_view> list_synthetic_shapes();

}  // namespace temper

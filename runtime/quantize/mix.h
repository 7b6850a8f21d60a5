// The usual mixes of formats, such as Q4_K_M: which tensor gets which type.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "runtime/graph/tensor.h"

namespace temper {

// The model properties that a mix depends on.
struct MixContext {
  int64_t layer_count;
  int64_t query_heads_per_key;
  bool tied_output;  // The embedding matrix is the output matrix too.
  int64_t expert_count = 0;
};

struct Mix {
  // How many tensors get more bits than `base`.
  enum class Size { small, medium, large };

  std::string_view name;  // In lower case.
  ElementType base;
  uint32_t file_type;  // For GGUF's general.file_type.
  Size size = Size::small;

  // Returns the type of the tensor with the GGUF name `tensor`. Vectors and small tables are f32.
  ElementType choose_type(std::string_view tensor, const Extents& shape,
                          const MixContext& model) const;
};

std::span<const Mix> list_mixes();
// Looks `name` up, ignoring case; "q4_k" means "q4_k_m". An unknown name throws `invalid_argument`,
// listing the choices.
const Mix& find_mix(std::string_view name);

// Returns whether `tensor` has the matrices of all experts of a layer.
bool is_expert_matrix(std::string_view tensor);

// Returns whether `tensor` is a weight matrix. Only those may be stored in fewer bits.
bool is_quantizable(std::string_view tensor, const Extents& shape);

}  // namespace temper

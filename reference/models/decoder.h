// The decoder that Llama, Qwen and Phi share: pre-norm attention and a pre-norm gated SiLU
// feed-forward block.
#pragma once

#include "reference/models/reference_model.h"

namespace temper::reference {

struct Decoder {
  int64_t head_dim;
  int64_t (*get_window)(const Hyperparameters& hyperparameters, int64_t layer);
  RopePairing pairing = RopePairing::halves;
  bool has_qk_norm = false;  // Applies a norm to each query and key head, before RoPE.
  double default_epsilon = 1e-6;
  double default_rope_base = 1e4;
  // Replaces the gated SiLU block, unless it is null.
  Array (*feed_forward)(const ReferenceModel& layer, const Array& x) = nullptr;

  Array run(const ReferenceModel& model) const;
};

// Returns the sliding window of `layer` in Qwen2 and Qwen3, or 0 for full attention.
int64_t get_qwen2_window(const Hyperparameters& hyperparameters, int64_t layer);
// Returns the sliding window that all layers of Mixtral or Phi-3 have, or 0.
int64_t get_uniform_window(const Hyperparameters& hyperparameters, int64_t layer);

}  // namespace temper::reference

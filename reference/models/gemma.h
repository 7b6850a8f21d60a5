// The decoder that Gemma 2 and Gemma 3 share: a norm before and after each block.
#pragma once

#include "reference/models/reference_model.h"

namespace temper::reference {

struct Gemma {
  RopeSpec global_rope;
  RopeSpec local_rope;  // For the sliding-window layers.
  int64_t window;
  int64_t default_period;   // Of the full-attention layers.
  int64_t layer_count_27b;  // Identifies the model whose attention scale GGUF does not imply.
  bool has_qk_norm = false;
  double attention_softcap = 0;  // 0 for none.
  double logit_softcap = 0;

  static int64_t get_head_dim(const Hyperparameters& hyperparameters);
  Array run(const ReferenceModel& model) const;
};

}  // namespace temper::reference

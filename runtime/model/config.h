// A model's validated hyperparameters, independent of the file format.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/model/embedding_config.h"
#include "runtime/model/rope.h"

namespace temper {

// The attention settings that differ between layers. Each kind has its own page tables and RoPE
// angles.
struct AttentionKind {
  int64_t window = 0;  // Sliding window length, including the token itself; 0 is unlimited.
  Rope rope;
};

// The defaults of gpt-oss, which llama.cpp has no keys for.
inline constexpr float kDefaultSwigluAlpha = 1.702F;
inline constexpr float kDefaultSwigluLimit = 7;

struct ExpertConfig {
  int64_t count = 0;       // In each layer; 0 for a dense model.
  int64_t used_count = 0;  // For each token.
  // Whether the weights of the used experts sum to 1. Otherwise those of all experts do.
  bool normalizes_weights = true;
  // The parameters of gpt-oss's clamped SwiGLU; 0 for the plain one.
  float swiglu_alpha = 0;
  float swiglu_limit = 0;

  bool operator==(const ExpertConfig&) const = default;
};

struct ModelConfig {
  int64_t layer_count = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;  // With experts, that of each one.
  int64_t head_count = 0;
  int64_t kv_head_count = 0;
  int64_t head_dim = 0;
  int64_t context_length = 0;    // The maximum that the model supports, with its RoPE scaling.
  int64_t vocabulary_size = 0;   // Rows of the embedding matrix, which may be padded.
  int64_t token_type_count = 0;  // Encoders only.
  float epsilon = 0;
  float attention_scale = 0;
  float norm_weight_offset = 0;  // Added to each stored RMS norm weight.
  float logit_softcap = 0;      // Unless it is 0, each logit x becomes softcap * tanh(x / softcap).
  float attention_softcap = 0;  // Likewise for attention scores.
  // Attention is bidirectional, so a text is processed in one pass, and there are no logits.
  bool is_encoder = false;
  bool tied_output = false;  // Whether the embedding matrix is also the output matrix.
  EmbeddingConfig embedding;
  ExpertConfig experts;

  std::vector<AttentionKind> attention_kinds;
  std::vector<uint8_t> attention_kind_by_layer;
};

}  // namespace temper

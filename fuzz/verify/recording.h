// A traced run of a model. Each node is checked against its op's error bound, and the activations
// that the reference's forward pass compares with are recorded.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reference/check_output.h"
#include "runtime/base/thread_pool.h"
#include "runtime/model/model.h"

namespace temper::verify {

struct Violation {
  std::string node;  // "node 'blk.3.attn_q.rope' (rope)"
  std::string message;
};

// The activations at one point of the model, one row per token.
struct RecordedActivation {
  std::string node;
  // The values that the reference's pass must match, up to a few roundings.
  std::vector<float> exact;
  // The values that the runtime continued with, if they differ from `exact`.
  std::vector<float> used;
};

struct RecordedMatmul {
  StoredTensor matrix;       // What the runtime loaded, which may be part of a tensor of the file.
  RecordedActivation input;  // Before quantization.
  RecordedActivation output;
};

// The last position of the longest common context. Most of a RoPE scaling changes only the pairs
// that rotate too slowly for a prompt to show it.
inline constexpr int64_t kDistantPosition = 131'071;

// One layer, or the output head after the last layer. The embedding is part of the first layer.
struct RecordedStage {
  reference::ComparisonStats stats;
  std::optional<Violation> violation;  // The first node outside its bound.

  // The cosine and sine of each RoPE pair at kDistantPosition, if the runtime exposes them.
  std::optional<std::vector<float>> distant_cos_sin;

  RecordedActivation queries;
  RecordedActivation keys;  // For keys and values, `used` is rounded to the cache's type.
  RecordedActivation values;
  RecordedActivation attention_output;
  RecordedActivation experts;  // The indices that the router selected, if the layer has experts.
  RecordedActivation output;
};

struct Recording {
  std::vector<Token> tokens;
  int64_t context_length = 0;
  std::vector<RecordedStage> stages;
  std::map<std::string, RecordedMatmul, std::less<>>
      matmuls;  // Keyed by the matrix's name in the file.
  // The logits, or an encoder's hidden states, from a run without tracing.
  std::vector<float> result;
};

// Returns `options` with limits that let record_run() process `token_count` tokens.
ModelOptions reserve_token_capacity(ModelOptions options, size_t token_count);

// Runs `model` on `tokens`, normally and traced. A decoder processes the last token in a separate
// pass, as it does when generating. The reference runs on `pool`.
Recording record_run(Model& model, std::span<const Token> tokens, ThreadPool* pool = nullptr);

}  // namespace temper::verify

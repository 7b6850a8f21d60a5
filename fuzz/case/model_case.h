// The part of a case that runs a complete model instead of graphs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/text/settings.h"
#include "runtime/graph/tensor.h"

namespace temper::fuzz {

// A corruption applied to a model before the runtime loads it.
enum class ModelCorruption : uint8_t {
  none,
  duplicate_token,  // Harmless: published vocabularies contain duplicates.
  nan_weights,      // The model may load, but must produce errors and no text.
  // The runtime must reject the remaining kinds.
  missing_tensor,
  misshapen_tensor,
  truncated_file,
  missing_part,
  joined_parts,  // The parts of a split file, concatenated into one file.
};
inline constexpr ModelCorruption kLastModelCorruption = ModelCorruption::joined_parts;

std::string_view get_name(ModelCorruption corruption);

// One request to the engine.
struct TraceRequest {
  // Engine steps between the previous request's start and this one's. It also waits for a free
  // sequence.
  uint64_t delay_step_count = 0;
  // The prompt is prefixed with up to this many tokens of the conversation that finished last.
  uint64_t prefix_token_count = 0;
  std::vector<int64_t> prompt;
  uint64_t max_tokens = 1;
  std::vector<std::string> stop_strings;
  // The request is cancelled after this many steps.
  std::optional<uint64_t> cancel_after_step_count;
  reference::SamplerSettings sampling;

  bool operator==(const TraceRequest&) const = default;
};

// A synthetic model with seeded random weights, its load options, and the requests to run on it.
struct ModelCase {
  std::string architecture = "llama";
  std::string type = "f32";  // A weight format or a quantization mix.
  uint64_t layer_count = 1;
  uint64_t hidden_size = 32;
  uint64_t intermediate_size = 32;
  uint64_t kv_head_count = 1;
  uint64_t group_size = 1;  // Query heads per KV head.
  uint64_t head_dim = 32;
  uint64_t expert_count = 0;       // 0 for a dense model.
  uint64_t used_expert_count = 1;  // At most `expert_count` are used.
  uint64_t vocabulary_size = 260;
  uint64_t window_size = 8;  // Of sliding-window layers.
  bool has_tied_embeddings = false;
  bool has_biases = false;  // The model has every bias that its architecture permits.
  // Each is "KEY=VALUE", and sets a key of the GGUF file, after the architecture's prefix, or of
  // config.json.
  std::vector<std::string> settings;
  // The model is a Hugging Face directory, and its conversion to GGUF is checked too.
  bool is_directory = false;
  // The tensors have their format's less common layout, if the architecture has two.
  bool has_alternative_layout = false;

  uint64_t part_count = 0;  // Files to split the weights into; 0 keeps a GGUF model in memory.
  ModelCorruption corruption = ModelCorruption::none;
  uint64_t corruption_index = 0;  // Selects the token, tensor, part or length.

  uint64_t context_length = 32;
  uint64_t sequence_count = 1;
  uint64_t batch_size = 32;
  uint64_t page_size = 32;
  uint64_t host_expert_layer_count = 0;  // Leading layers whose experts stay on the host.
  ElementType cache_type = ElementType::f32;
  std::optional<uint64_t> gpu_layer_count;

  uint64_t verified_token_count = 0;  // Random tokens that `verify` checks.
  uint64_t embedded_text_count = 0;   // Random texts whose embeddings are checked.
  std::string quantization;           // If not empty, quantizing to this mix is checked.
  std::vector<TraceRequest> requests;

  bool operator==(const ModelCase&) const = default;
};

// An integer field of ModelCase, so that the reader, writer and reducer can iterate over all of
// them.
struct ModelField {
  std::string_view name;
  uint64_t ModelCase::* value;
  uint64_t min_value = 1;
};
inline constexpr uint64_t kMaxModelFieldValue = 1 << 20;
inline constexpr ModelField kModelFields[] = {
    {"layers", &ModelCase::layer_count},
    {"width", &ModelCase::hidden_size},
    {"ffn_width", &ModelCase::intermediate_size},
    {"cache_heads", &ModelCase::kv_head_count},
    {"group", &ModelCase::group_size},
    {"head_width", &ModelCase::head_dim, 2},
    {"vocabulary", &ModelCase::vocabulary_size, 260},  // The special tokens, the bytes and a space.
    {"experts", &ModelCase::expert_count, 0},
    {"used_experts", &ModelCase::used_expert_count},
    {"host_expert_layers", &ModelCase::host_expert_layer_count, 0},
    {"window", &ModelCase::window_size},
    {"parts", &ModelCase::part_count, 0},
    {"flaw_at", &ModelCase::corruption_index, 0},
    {"context", &ModelCase::context_length},
    {"sequences", &ModelCase::sequence_count},
    {"batch", &ModelCase::batch_size},
    {"page_size", &ModelCase::page_size},
    {"verified_tokens", &ModelCase::verified_token_count, 0},
    {"embedded_texts", &ModelCase::embedded_text_count, 0},
};

}  // namespace temper::fuzz

// Rotary position embeddings (RoPE): the frequencies, with each supported context scaling.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/graph/op.h"

namespace temper {

class Hyperparameters;

// The GGUF tensors with a divisor for each frequency: for any context, and LongRoPE's two.
inline constexpr std::string_view kRopeDivisors = "rope_freqs.weight";
inline constexpr std::string_view kShortRopeDivisors = "rope_factors_short.weight";
inline constexpr std::string_view kLongRopeDivisors = "rope_factors_long.weight";

// The settings that the frequencies were scaled with.
struct RopeScaling {
  // `dynamic` equals `none` within the model's context length, and is not run beyond it.
  enum class Type : uint8_t { none, dynamic, linear, llama3, yarn, longrope };

  Type type = Type::none;
  double factor = 1;
  int64_t original_context_length = 0;
  // YaRN only: the rotation counts between which it interpolates, and whether it rounds that range
  // of pairs outwards.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;

  // Returns the magnitude that this scaling has unless the model overrides it.
  double get_default_magnitude() const;
};

struct Rope {
  RopePairing pairing = RopePairing::halves;
  std::vector<double> frequencies;  // For each pair, in radians per position. Empty without RoPE.
  double magnitude = 1;
  double base = 0;  // The base (theta) of the frequencies, before scaling.
  RopeScaling scaling;
  // LongRoPE only: `frequencies` for a context above `scaling.original_context_length`.
  std::vector<double> long_frequencies;

  // Selects the frequencies for sequences of up to `context_length` tokens. A sequence cannot
  // switch when it outgrows the original context, because its cached keys are already rotated.
  void select_frequencies(int64_t context_length);

  // Writes each pair's cosine and sine at `position` to `cos_sin`. The angle is a double: in f32
  // its error is 0.004 at position 100,000.
  void write_cos_sin(int64_t position, std::span<float> cos_sin) const;
};

// Returns unscaled RoPE over the first `rotary_dim` values of each head.
Rope make_unscaled_rope(int64_t rotary_dim, double base);

// The layers whose settings to read. Gemma 3 has separate settings for its two layer types.
enum class RopeLayers : uint8_t { all, full_attention, sliding_attention };

struct RopeOptions {
  double default_base = 1e4;
  RopeLayers layers = RopeLayers::all;
  // For a config.json without RoPE settings. Its type is also that of a GGUF file that names none.
  RopeScaling default_scaling;
  bool is_phi3 = false;  // Phi-3 has partial RoPE, and LongRoPE as its only scaling.
};

// Reads the RoPE base and scaling. Conflicting keys are resolved as transformers and llama.cpp
// resolve them.
Rope read_rope(const Hyperparameters& hyperparameters, int64_t head_dim,
               const RopeOptions& options = {});

}  // namespace temper

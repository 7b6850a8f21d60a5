// The Llama-style decoder: RMS norms before grouped-query attention with RoPE, and before a gated
// feed-forward network. Related architectures start from it and override what differs.
#pragma once

#include <functional>

#include "runtime/model/architectures/architecture.h"
#include "runtime/model/hyperparameters.h"

namespace temper {

// Returns the decoder without `name`, `model_types` and `read_config`.
Architecture make_common_decoder();

// Adds an RMS norm of each query head and each key head, before RoPE.
void add_head_norms(Architecture& architecture);

// Throws `unsupported` if the model attends to later tokens too.
void require_causal_attention(const Hyperparameters& hyperparameters);

// Raises the context length of `config` to what the linear or YaRN scaling of its RoPE supports.
void extend_context_length(ModelConfig& config);

// Reads the config of a decoder whose layers all use full attention. `default_epsilon` applies to
// config.json.
ModelConfig read_decoder_config(const Hyperparameters& hyperparameters,
                                const SizeDefaults& defaults = {}, double default_epsilon = 1e-6,
                                const RopeOptions& rope_options = {});
// Returns whether a Qwen model enables its sliding window.
bool has_qwen_window(const Hyperparameters& hyperparameters);
// As read_decoder_config(), plus the sliding window that Qwen's config.json may give its later
// layers.
ModelConfig read_qwen_config(const Hyperparameters& hyperparameters,
                             const SizeDefaults& defaults = {});

// The sliding window of Mistral, Mixtral, Qwen and Phi-3. llama.cpp has no key for it.
inline const Key kSlidingWindowKey{"temper.sliding_window", "sliding_window"};

// Assigns the attention kind `windowed` to the layers that the model lists as sliding. Without such
// a list, assigns it to those for which `is_sliding_by_default` returns true.
void add_sliding_window_layers(ModelConfig& config, const Hyperparameters& hyperparameters,
                               AttentionKind windowed,
                               const std::function<bool(int64_t layer)>& is_sliding_by_default);
// Gives every layer the sliding window of kSlidingWindowKey.
void add_uniform_window(ModelConfig& config, const Hyperparameters& hyperparameters);
// Gives a sliding window to the even layers, unless the model lists others.
void add_alternating_window(ModelConfig& config, const Hyperparameters& hyperparameters,
                            int64_t default_window);

// Each takes a normalized `input` and returns the value to add to the residual stream.
NodeId build_self_attention(ModelGraphBuilder& builder, NodeId input);
NodeId build_gated_feed_forward(ModelGraphBuilder& builder, NodeId input, Op activation);
NodeId build_swiglu(ModelGraphBuilder& builder, NodeId input);

}  // namespace temper

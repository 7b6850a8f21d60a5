// A model architecture. Each is defined in one file, and listed in architecture.cc.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/formats/model_file.h"
#include "runtime/graph/graph.h"
#include "runtime/model/config.h"

namespace temper {

class Hyperparameters;
class ModelGraphBuilder;
class UnboundTensors;

// A symbolic tensor dimension, resolved against a ModelConfig.
enum class Dimension : uint8_t {
  none,
  hidden_size,
  intermediate_size,
  head_dim,
  query_size,
  kv_size,
  vocabulary_size,
  context_length,
  token_type_count,
  head_count,
  expert_count,
};

enum class Presence : uint8_t {
  absent,
  optional,                  // In a directory, only if TensorRole::bias_key is true.
  required_unless_disabled,  // Absent if TensorRole::bias_key is false.
  required,
};

// A ".weight" tensor, and optionally a ".bias" with one value per row.
struct TensorRole {
  std::string_view name;  // The GGUF name, which the graph also uses.
  std::string_view hugging_face_name;
  Dimension rows;
  Dimension columns = Dimension::none;
  Presence bias = Presence::absent;
  std::string_view bias_key;   // The key of config.json that enables an optional bias.
  bool is_per_expert = false;  // Whether both tensors have a leading axis of experts.

  Extents get_shape(const ModelConfig& config) const;
  Extents get_bias_shape(const ModelConfig& config) const;
};

// A ".weight" tensor that stores the rows of several layer roles, one after another. It is split
// when a model is loaded, unless the file has the first of its parts.
struct FusedTensor {
  std::string_view name;
  std::string_view hugging_face_name;
  std::vector<std::string_view> parts;

  bool contains(const TensorRole& role) const;
};

struct Architecture {
  std::string_view name;                      // In GGUF.
  std::vector<std::string_view> model_types;  // In config.json.

  std::string_view ollama_name;  // In Ollama's GGUF files, if it differs.
  // A GGUF key that must be positive, where another architecture has the same `name`.
  std::string_view required_gguf_key;

  // The first is the token embedding.
  std::vector<TensorRole> tensors;
  std::vector<TensorRole> layer_tensors;
  std::vector<FusedTensor> fused_tensors;
  // The text before the layer index in Hugging Face tensor names.
  std::string_view layer_prefix;

  // Does not set `vocabulary_size` and `tied_output`, which are derived from the tensors.
  ModelConfig (*read_config)(const Hyperparameters& hyperparameters);
  // Rewrites a layer's tensors that a file stores otherwise than `layer_tensors` says. May be null.
  void (*rewrite_layer_tensors)(UnboundTensors& tensors, const ModelConfig& config);
  // Each adds nodes to `builder` and returns an f32 [row count, hidden size] node.
  NodeId (*build_embedding)(ModelGraphBuilder& builder);
  NodeId (*build_layer)(ModelGraphBuilder& builder, NodeId input);
  NodeId (*build_feed_forward)(ModelGraphBuilder& builder, NodeId input);  // For `build_layer`.
  NodeId (*build_final_norm)(ModelGraphBuilder& builder, NodeId input);

  // Returns the entry of `layer_tensors` with the name `role_name`, which must exist.
  const TensorRole& get_layer_role(std::string_view role_name) const;
  Extents get_fused_shape(const FusedTensor& fused, const ModelConfig& config) const;
};

Architecture make_llama_architecture();
Architecture make_mixtral_architecture();
Architecture make_qwen2_architecture();
Architecture make_qwen3_architecture();
Architecture make_qwen3_moe_architecture();
Architecture make_gemma2_architecture();
Architecture make_gemma3_architecture();
Architecture make_phi3_architecture();
Architecture make_gpt_oss_architecture();
Architecture make_bert_architecture();
Architecture make_nomic_bert_architecture();

// Returns the architecture that `file` declares. Throws `unsupported`, listing the supported names.
Architecture find_architecture(const ModelFile& file);

// A decoder's output projection, absent if it is tied to the embedding matrix.
inline constexpr TensorRole kOutputMatrix{"output", "lm_head", Dimension::vocabulary_size,
                                          Dimension::hidden_size};

// Returns the GGUF name of `role` in `layer`, such as "blk.3.attn_q".
std::string make_layer_name(int64_t layer, std::string_view role);

}  // namespace temper

// The graph of one forward pass. Tokens, positions and page tables are its inputs, so it serves
// every batch of its shape.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/graph/graph.h"
#include "runtime/model/kv_cache/page_pool.h"
#include "runtime/model/model_spec.h"

namespace temper {

enum class OutputKind : uint8_t {
  logits,  // Rows of the vocabulary size.
  hidden,  // Rows of the hidden size, from which embeddings are pooled.
};

struct BatchShape {
  int64_t token_count = 0;
  int64_t output_count = 0;  // How many of the tokens produce an output row.
  OutputKind output_kind = OutputKind::logits;
  int64_t candidate_count = 0;  // If positive, a row has only this many logits: the largest.

  auto operator<=>(const BatchShape&) const = default;
};

// The device of each tensor.
struct Placement {
  // Returns the placement that has all of a model with `layer_count` layers on the host.
  static Placement make_host_only(int64_t layer_count) {
    return {std::vector<Pin>(static_cast<size_t>(layer_count) + 1, Pin::host)};
  }

  // The device of each stage. The stages are the layers, followed by the output projection. The
  // embedding matrix stays on the host, which reads only one row per token, unless it is tied to
  // the output matrix.
  std::vector<Pin> stages;
  // The Leaf names of the expert matrices that stay on the host although their stage is on a GPU.
  // The host then also runs their products.
  std::set<std::string, std::less<>> host_tensors;

  bool operator==(const Placement&) const = default;
};

// A `weights` or `state` node. Its name is the same in every graph of the model.
struct Leaf {
  enum class Kind : uint8_t {
    matrix,     // `source`, packed.
    parameter,  // f32: `source`, or zeros without one, plus `offset`.
    cache,
  };

  Kind kind;
  std::string name;
  TensorType type;
  const StoredTensor* source = nullptr;  // Points into the ModelSpec.
  float offset = 0;
  std::optional<size_t> stage;  // Unset for a tensor that always stays on the host.
  NodeId node{};
  bool is_expert = false;  // An expert matrix, or a parameter on the device of one.
};

// The inputs that the layers of one AttentionKind share.
struct AttentionInputs {
  std::optional<NodeId> cos_sin;
  std::optional<NodeId> slots;
  std::optional<NodeId> tables;
  std::optional<NodeId> ranges;
};

// Nodes are named by layer and role: "blk.3.attn_q", "blk.3.attn_q.rope", "blk.3.out".
struct ModelGraph {
  Graph graph;
  std::vector<Leaf> leaves;

  // An input is present only if a node reads it.
  std::optional<NodeId> tokens;
  std::optional<NodeId> hidden;  // Replaces `tokens` in a single-layer graph after the first layer.
  std::optional<NodeId> positions;
  std::optional<NodeId> output_rows;  // Indices of the tokens that produce a row, unless all do.
  std::vector<AttentionInputs> attention;

  // Each is f32 [token count, hidden size] and is reported in a trace. The last has only the output
  // rows.
  std::vector<NodeId> layer_outputs;
  NodeId result{};  // Logits are not yet capped by ModelConfig::logit_softcap.
  std::optional<NodeId> candidate_tokens;  // i32, with the shape of `result`.
};

struct CacheLayout {
  CacheLimits limits;
  ElementType type = ElementType::f16;
};

// Builds the forward pass for batches of `shape`. The result points into `spec`. With `only_layer`,
// builds that layer alone, including the embedding for the first layer and the output for the last.
ModelGraph build_graph(const ModelSpec& spec, const CacheLayout& cache, const Placement& placement,
                       const BatchShape& shape, std::optional<int64_t> only_layer = std::nullopt);

}  // namespace temper

// Parameterized graphs of any size, with structures that stress a planner.
#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/graph/graph.h"

namespace temper::stress {

enum class Family : uint8_t {
  chain,        // Each node adds the one input to the node before.
  fan_in,       // A pairwise sum of many inputs, depth first: few values are live.
  wide,         // The same sum level by level: a quarter of all nodes are live at once.
  transformer,  // Layers of attention and a gated feed-forward block, each with its own weights.
  random,  // Tensors of ten sizes, each computed from one or two of the last `input_window` values.
};
inline constexpr Family kFamilies[] = {Family::chain, Family::fan_in, Family::wide,
                                       Family::transformer, Family::random};

std::string_view get_name(Family family);

struct FamilyOptions {
  // Includes leaves. The graph ends with the first block that reaches this count.
  uint64_t node_count = 0;
  int64_t row_count = 4;  // Tokens, in a transformer.
  int64_t width = 8;  // A multiple of 4: the narrowest tensor, or a transformer's residual stream.
  uint64_t input_window = 16;
  uint64_t seed = 0;
  // If `gpu_count` is nonzero, runs of `nodes_per_split` nodes are pinned to the GPUs round-robin.
  uint32_t gpu_count = 0;
  uint64_t nodes_per_split = 1;
};

// Returns a graph of `family`. Its values stay finite at any size if the leaves have magnitude near
// 1.
Graph make_graph(Family family, const FamilyOptions& options);

}  // namespace temper::stress

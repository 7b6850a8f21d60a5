// The generator rules: one per op, each of which adds a valid node.
#pragma once

#include "fuzz/generate/builder.h"

namespace temper::fuzz {

// Adds a node of `op` with any operands that it needs, and makes the result reusable.
void add_node(GraphBuilder& builder, Op op);

// Adds nodes of enabled ops until the graph has at least `count` nodes.
void add_nodes(GraphBuilder& builder, size_t count);

// Adds a slice of `input` with random bounds.
Value add_random_slice(GraphBuilder& builder, const Value& input);
// Adds a cast of `input` to `element`.
Value add_cast(GraphBuilder& builder, const Value& input, ElementType element);

// Returns an index below `count`, or with `out_of_range_probability` an out-of-range one. If
// `count` is 0, the index is always out of range.
inline constexpr double kOutOfRangeProbability = 0.05;
double draw_index(GraphBuilder& builder, int64_t count,
                  double out_of_range_probability = kOutOfRangeProbability);
// Gives the attention node of `value` a random `softcap`, or none.
void draw_softcap(GraphBuilder& builder, const Value& value);
// Occasionally appends sinks for `head_count` heads to the `inputs` of an attention.
void draw_sinks(GraphBuilder& builder, int64_t head_count, OpKind kind, std::vector<Value>& inputs);

// The rules that are defined in other files. add_node() calls them.
Value add_elementwise(GraphBuilder& builder, Op op);
Value add_reduction(GraphBuilder& builder, Op op);
Value add_cumsum(GraphBuilder& builder);
Value add_concat(GraphBuilder& builder);
Value add_top_k(GraphBuilder& builder);
Value add_take_along_axis(GraphBuilder& builder);
Value add_dense_attention(GraphBuilder& builder);
Value add_indexed_linear(GraphBuilder& builder);
Value add_dot(GraphBuilder& builder);
Value add_norm(GraphBuilder& builder, Op op);
Value add_rope(GraphBuilder& builder);
Value add_gather(GraphBuilder& builder);
Value add_linear(GraphBuilder& builder);
Value add_cache_write(GraphBuilder& builder);
Value add_attention(GraphBuilder& builder);
// Adds attention over up to about `max_position_count` positions.
Value add_long_attention(GraphBuilder& builder, int64_t max_position_count);

}  // namespace temper::fuzz

// Graphs of a few nodes at the sizes of real models.
#pragma once

#include "fuzz/generate/builder.h"
#include "fuzz/generate/extents.h"

namespace temper::fuzz {

// The approximate nanoseconds that running and checking a case takes for each unit of work. They
// decide only how large its tensors are.
struct UnitCosts {
  double byte;   // Of a leaf or a result: filling, copying and comparing it.
  double value;  // Computing an element of an elementwise or row-wise op.
  double multiply_add;
  double quantized_multiply_add;
  double score;  // Of attention, without its multiply-adds.
};

inline constexpr UnitCosts kSimulatedUnitCosts{2.5, 200, 12, 3, 150};

// Returns the costs on the devices and with the instruction set of `test_case`.
UnitCosts estimate_unit_costs(const Case& test_case);

// What the rules for large graphs share. Each adds nodes that take about `budget` nanoseconds.
struct ProductionContext {
  GraphBuilder& builder;
  UnitCosts costs;
  double budget;
};

// Returns a graph that takes about `budget` nanoseconds on the devices of `test_case`. It has no
// nodes if `features` permits none.
CaseGraph draw_production_graph(Random& random, const Features& features, const Case& test_case,
                                double budget);

// Returns the range of `token_count` in one phase of inference. Decoding, small batches and prompts
// of several lengths have different kernels, which a draw from the entire range would seldom reach.
ExtentRange draw_token_range(Random& random, int64_t& token_count, int64_t maximum);
// Returns a shape of rank `min_rank` to 3, for a tensor whose elements each cost `element_cost`.
// Its last extent is a multiple of `width_step`.
Extents draw_large_shape(const ProductionContext& context, size_t min_rank, double element_cost,
                         int64_t width_step = 1);
// Returns the cost of an element of a tensor that `op_count` ops read and write in turn.
double estimate_element_cost(const UnitCosts& costs, int64_t op_count);
// Returns a `scale` for queries and keys with normal values.
float draw_attention_scale(Random& random, int64_t range_length, int64_t head_dim);

// The rules that are defined in other files.
void add_large_reduction(const ProductionContext& context, Op op);
void add_large_top_k(const ProductionContext& context);
void add_large_concat(const ProductionContext& context);
void add_large_dense_attention(const ProductionContext& context);
void add_large_indexed_linear(const ProductionContext& context);
void add_large_linear(const ProductionContext& context);
void add_large_dot(const ProductionContext& context);
void add_large_feed_forward(const ProductionContext& context);
void add_large_gather(const ProductionContext& context);
void add_large_attention(const ProductionContext& context);
void add_large_cache_write(const ProductionContext& context);
void add_large_transfers(const ProductionContext& context);

}  // namespace temper::fuzz

// The rules for large ops on a KV cache.

#include <bit>
#include <cmath>

#include "fuzz/generate/extents.h"
#include "fuzz/generate/production_graphs.h"
#include "fuzz/generate/rules.h"
#include "runtime/base/arithmetic.h"

namespace temper::fuzz {
namespace {

using enum ElementType;

// Writing, parsing and encoding one explicit value of a case.
constexpr double kIndexCost = 200;
constexpr int64_t kMaxPositionCount = 140'000;

struct CacheShape {
  explicit CacheShape(GraphBuilder& builder) {
    Random& random = builder.get_random();
    const Features& features = builder.get_features();
    element = features.has(f16) && random.next_bool(0.4) ? f16 : builder.draw_float_type();
    if (features.has(q8_0) && features.has(Op::state) && random.next_bool(0.2)) element = q8_0;
    page_size = pick_one<int64_t>(random, {32, 32, 32, 32, 16, 16, 64, 128, 256, 1, 7, 48});
    head_dim_step = std::max(get_block_size(element), pick_one<int64_t>(random, {1, 4, 8, 16, 64}));
    // The fastest kernels exist only for the most common caches.
    if (random.next_bool(0.4)) return;
    fixed_head_dim = pick_one(random, {64, 64, 64, 128, 128, 256});
    if (features.has(f16) && random.next_bool(0.6)) element = f16;
    if (random.next_bool(0.8))
      page_size = static_cast<int64_t>(std::bit_floor<uint64_t>(page_size));
  }

  std::vector<ExtentRange> list_ranges() {
    return {{&page_count, &RealExtents::kContextLengths, kMaxPositionCount},
            {&kv_head_count, &RealExtents::kSmallCounts, 70},
            {&head_dim, &RealExtents::kHeadDims, fixed_head_dim.value_or(1100), head_dim_step,
             fixed_head_dim.value_or(head_dim_step)}};
  }
  TensorType get_type() const {
    return {element, {page_count, kv_head_count, page_size, head_dim}};
  }
  double estimate_cost(const UnitCosts& costs) const {
    return multiply_extents(page_count, kv_head_count, page_size, head_dim,
                            1 + 1.5 * costs.byte * get_traits(element).bits / 8);
  }

  ElementType element;
  int64_t page_size;
  int64_t head_dim_step;
  std::optional<int64_t> fixed_head_dim;
  int64_t page_count = 0;
  int64_t kv_head_count = 0;
  int64_t head_dim = 0;
};

struct BatchShape {
  int64_t token_count = 0;
  int64_t sequence_count = 0;
  int64_t group_size = 0;
  int64_t range_length = 0;    // Of the longest range.
  int64_t skipped_length = 0;  // The positions before a sliding window.

  int64_t get_context_length() const { return range_length + skipped_length; }
};

double estimate_attention_cost(const UnitCosts& costs, const CacheShape& cache,
                               const BatchShape& batch) {
  const double query_count =
      multiply_extents(batch.token_count, cache.kv_head_count, batch.group_size);
  // The reference checks a few queries in any case.
  const double position_cost =
      multiply_extents(2, 150 + 14 * cache.head_dim) +
      query_count * (costs.score + multiply_extents(3, cache.head_dim, costs.multiply_add)) +
      multiply_extents(std::min(batch.token_count, batch.sequence_count + batch.token_count / 16),
                       cache.kv_head_count, cache.head_dim, costs.value / 2);
  return 2 * cache.estimate_cost(costs) + multiply_extents(batch.range_length + 16, position_cost) +
         query_count * multiply_extents(cache.head_dim, 8 * costs.byte + costs.value) +
         kIndexCost * (multiply_extents(3, batch.token_count) +
                       multiply_extents(batch.sequence_count,
                                        batch.get_context_length() / cache.page_size + 1));
}

// If the cache has fewer pages than a table has entries, each page fills one run of entries. The
// weights of a long range average out, so a lost part of it is visible only if the parts differ.
Value add_page_tables(GraphBuilder& builder, const CacheShape& cache, const BatchShape& batch) {
  Random& random = builder.get_random();
  const int64_t entry_count = divide_rounding_up(batch.get_context_length(), cache.page_size);
  const int64_t run_length =
      divide_rounding_up(divide_rounding_up(batch.range_length, cache.page_size), cache.page_count);
  const auto stride = pick_one<int64_t>(random, {1, cache.page_count - 1, 7919});
  std::vector<double> tables;
  for (int64_t sequence = 0; sequence < batch.sequence_count; ++sequence) {
    const int64_t first_page = random.next_in_range(0, cache.page_count - 1);
    for (int64_t entry = 0; entry < entry_count; ++entry) {
      tables.push_back(
          static_cast<double>((first_page + entry / run_length * stride) % cache.page_count));
    }
  }
  return builder.add_index_input({batch.sequence_count, entry_count}, std::move(tables));
}

// Gives each sequence a run of consecutive tokens. The last run ends at the end of the context.
Value add_ranges(GraphBuilder& builder, const BatchShape& batch) {
  Random& random = builder.get_random();
  const int64_t context_length = batch.get_context_length();
  const int64_t run_count = std::min(batch.token_count, batch.sequence_count);
  const bool is_causal = random.next_bool(0.85);
  // Decoding sequences may share a batch with one prompt.
  const bool has_one_prompt = random.next_bool(0.5);
  std::vector<double> ranges;
  for (int64_t run = 0, token = 0; run < run_count; ++run) {
    const bool is_last = run + 1 == run_count;
    const int64_t end_token =
        has_one_prompt && !is_last ? run + 1 : batch.token_count * (run + 1) / run_count;
    const int64_t last_end = is_last ? context_length : random.next_in_range(1, context_length);
    for (; token < end_token; ++token) {
      const int64_t end = std::max<int64_t>(last_end - (is_causal ? end_token - 1 - token : 0), 1);
      ranges.insert(ranges.end(),
                    {static_cast<double>(batch.sequence_count - run_count + run),
                     static_cast<double>(std::max<int64_t>(end - batch.range_length, 0)),
                     static_cast<double>(end)});
    }
  }
  return builder.add_index_input({batch.token_count, 3}, std::move(ranges));
}

}  // namespace

float draw_attention_scale(Random& random, int64_t range_length, int64_t head_dim) {
  // With small scores, the result of a long range is a mean that is smaller than its bound.
  const float score_deviation =
      range_length > 2048 ? pick_one(random, {3.0F, 6.0F}) : pick_one(random, {1.0F, 3.0F, 12.0F});
  return score_deviation / std::sqrt(static_cast<float>(head_dim));
}

void add_large_attention(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  CacheShape cache(builder);
  BatchShape batch{.sequence_count = 1};
  std::vector<ExtentRange> ranges = cache.list_ranges();
  ranges.front().minimum = 3;
  const ExtentRange tokens = draw_token_range(random, batch.token_count, 4200);
  // Most ranges span several tiles of positions, and for few tokens several splits.
  const int64_t min_range_length = random.next_bool(0.3) ? 8 : tokens.maximum <= 8 ? 300 : 70;
  const auto max_group_size = pick_one<int64_t>(random, {1, 8, 16, 130});
  ranges.insert(ranges.end(), {tokens,
                               {&batch.group_size, &RealExtents::kSmallCounts, max_group_size},
                               {&batch.range_length, &RealExtents::kContextLengths,
                                kMaxPositionCount, 1, min_range_length}});
  if (random.next_bool(0.4))
    ranges.push_back({&batch.sequence_count, &RealExtents::kSmallCounts, 140});
  if (random.next_bool(0.3))
    ranges.push_back({&batch.skipped_length, &RealExtents::kContextLengths, kMaxPositionCount});
  // Otherwise the cache would take most of the budget.
  if (random.next_bool(0.7)) ranges.front().maximum = 16;
  draw_extents(random, ranges, context.budget,
               [&] { return estimate_attention_cost(context.costs, cache, batch); });

  const Op cache_op = builder.get_features().has(Op::state) ? Op::state : Op::input;
  const Value keys = builder.add_leaf(cache_op, cache.get_type(), Fill::normal);
  const Value values = builder.add_leaf(cache_op, cache.get_type(), Fill::normal);
  const Value queries = builder.add_leaf(
      Op::input, {f32, {batch.token_count, cache.kv_head_count * batch.group_size, cache.head_dim}},
      Fill::normal);
  const Value tables = add_page_tables(builder, cache, batch);
  const Value bounds = add_ranges(builder, batch);
  std::vector<Value> inputs = {queries, keys, values, tables, bounds};
  draw_sinks(builder, queries.shape[1], OpKind::contiguous, inputs);
  const Value value = builder.add_op(Op::attention, inputs, queries);
  builder.get_node(value).scale = draw_attention_scale(random, batch.range_length, cache.head_dim);
  if (batch.range_length <= 2048) draw_softcap(builder, value);
}

void add_large_cache_write(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  CacheShape cache(builder);
  int64_t token_count = 0;
  std::vector<ExtentRange> ranges = cache.list_ranges();
  ranges.push_back({&token_count, &RealExtents::kTokenCounts, 9000});
  draw_extents(random, ranges, context.budget, [&] {
    // The reference checks every value that is written.
    return 2 * cache.estimate_cost(context.costs) +
           multiply_extents(token_count, cache.kv_head_count, cache.head_dim + 8,
                            40 + 2 * context.costs.value);
  });
  const int64_t slot_count = cache.page_count * cache.page_size;
  std::vector<double> slots(static_cast<size_t>(token_count));
  int64_t slot = slot_count - 1;
  for (double& value : slots) {
    value = static_cast<double>(slot);
    slot =
        random.next_bool(0.05) ? random.next_in_range(0, slot_count - 1) : (slot + 1) % slot_count;
  }
  const Value state = builder.add_leaf(Op::state, cache.get_type(), Fill::signs);
  const Value rows = builder.add_leaf(
      Op::input, {f32, {token_count, cache.kv_head_count, cache.head_dim}}, builder.draw_fill());
  const Value indices = builder.add_index_input({token_count}, std::move(slots));
  builder.add_op(Op::cache_write, {state, rows, indices}, state);
}

}  // namespace temper::fuzz

// Generator rules for the ops of a transformer layer, which read contiguous operands, weights and
// KV caches.

#include <algorithm>
#include <array>

#include "fuzz/generate/rules.h"
#include "runtime/base/arithmetic.h"

namespace temper::fuzz {
namespace {

using enum ElementType;

// Returns a contiguous f32 operand with a rank in [`min_rank`, `max_rank`].
Value draw_contiguous_rows(GraphBuilder& builder, size_t min_rank, size_t max_rank = kMaxRank) {
  const std::optional<Value> reused = builder.draw_reusable_value([&](const Value& value) {
    return value.element == f32 && value.is_contiguous && value.get_rank() >= min_rank &&
           value.get_rank() <= max_rank;
  });
  if (reused) return *reused;
  const size_t rank = std::min(builder.draw_rank(min_rank), max_rank);
  const Extents shape = builder.draw_shape(rank, builder.get_max_value_count());
  return builder.add_input_operand({f32, shape}, OpKind::contiguous, builder.draw_fill());
}

Value draw_f32_operand(GraphBuilder& builder, const Extents& shape) {
  return builder.draw_operand({f32, shape}, OpKind::contiguous);
}

// Returns the extent of an axis that indices address. No index into an empty axis is in range.
int64_t draw_indexed_extent(GraphBuilder& builder, int64_t limit) {
  const bool may_be_empty = builder.get_features().has(Feature::out_of_range_indices);
  return std::max<int64_t>(builder.draw_extent(limit), may_be_empty ? 0 : 1);
}

Value add_indices(GraphBuilder& builder, const Extents& shape, int64_t count,
                  double out_of_range_probability = kOutOfRangeProbability) {
  std::vector<double> values(static_cast<size_t>(shape.get_product()));
  for (double& value : values) value = draw_index(builder, count, out_of_range_probability);
  return builder.add_index_input(shape, std::move(values));
}

// Returns a multiple of the block size of `element`: at most about `limit`, or up to three blocks
// if that is more.
int64_t draw_row_length(GraphBuilder& builder, ElementType element, int64_t limit) {
  const int64_t block_size = get_block_size(element);
  return block_size *
         builder.draw_extent(std::max<int64_t>(limit / block_size, block_size == 1 ? 1 : 3));
}

ElementType draw_weight_type(GraphBuilder& builder) {
  if (builder.get_random().next_bool(0.3)) return builder.draw_float_type();
  return builder.get_random().choose(builder.get_features().filter_enabled(get_weight_types()));
}

ElementType draw_linear_weight_type(GraphBuilder& builder) {
  const bool can_quantize =
      builder.get_features().has(Op::cast) && builder.get_features().has(q8_activation);
  return can_quantize ? draw_weight_type(builder) : builder.draw_float_type();
}

// Adds activations of `shape`, and the `weights` of `weights_type` that multiply them.
std::array<Value, 2> add_linear_operands(GraphBuilder& builder, const Extents& shape,
                                         const TensorType& weights_type) {
  Random& random = builder.get_random();
  const ElementType element = weights_type.element;
  const bool is_exact = random.next_bool(0.3);
  const TensorType type{is_float(element) && random.next_bool(0.3) ? element : f32, shape};
  Value rows = is_exact ? builder.add_input_operand(type, OpKind::contiguous, Fill::probe)
                        : builder.draw_operand(type, OpKind::contiguous);
  if (!is_float(element)) rows = add_cast(builder, rows, q8_activation);
  return {rows, builder.add_leaf(Op::weights, weights_type,
                                 is_exact ? Fill::signs : builder.draw_fill())};
}

// Returns the token count, the output count and the row length of a `linear`.
std::array<int64_t, 3> draw_linear_extents(GraphBuilder& builder, ElementType element) {
  if (builder.get_random().next_bool(0.4))
    return builder.draw_matmul_extents(get_block_size(element));
  std::array<int64_t, 3> extents{};
  extents[2] = draw_row_length(builder, element, builder.get_max_value_count());
  int64_t budget =
      std::max<int64_t>(builder.get_max_value_count() * 32 / std::max<int64_t>(extents[2], 8), 8);
  const size_t first = builder.get_random().next_below(2);
  extents[first] = builder.draw_extent_from_budget(budget);
  extents[1 - first] = builder.draw_extent_from_budget(budget);
  return extents;
}

// Returns the type of a KV cache with a small multiple of `budget` values.
TensorType draw_cache_type(GraphBuilder& builder, int64_t budget) {
  Random& random = builder.get_random();
  const bool is_quantized = builder.get_features().has(q8_0) &&
                            builder.get_features().has(Op::state) && random.next_bool(0.25);
  const ElementType element = is_quantized ? q8_0 : builder.draw_float_type();
  int64_t width = draw_row_length(builder, element, std::min<int64_t>(budget, 640));
  // Real head dimensions are multiples of the vector width, which the fast kernels require.
  if (random.next_bool(0.6)) width = round_up(width, pick_one<int64_t>(random, {4, 4, 16}));
  budget = std::max<int64_t>(budget * 4 / std::max<int64_t>(width, 1), 8);
  const int64_t head_count = std::max<int64_t>(builder.draw_extent(3), 1);
  const int64_t page_size = std::max<int64_t>(builder.draw_extent_from_budget(budget), 1);
  return {element,
          {draw_indexed_extent(builder, std::max<int64_t>(budget / head_count, 2)), head_count,
           page_size, width}};
}

Value add_one_cache_write(GraphBuilder& builder, const Value& cache) {
  const int64_t row_size = std::max<int64_t>(cache.shape[1] * cache.shape[3], 1);
  const int64_t token_count =
      builder.draw_extent(std::max<int64_t>(builder.get_max_value_count() / row_size, 3));
  const Value rows = draw_f32_operand(builder, {token_count, cache.shape[1], cache.shape[3]});
  const Value slots = add_indices(builder, {token_count}, cache.shape[0] * cache.shape[2]);
  return builder.add_op(Op::cache_write, {cache, rows, slots}, cache);
}

// Adds a KV cache and `write_count` writes to it. The intermediate versions are not reusable, since
// only the last may have other consumers.
Value add_cache(GraphBuilder& builder, const TensorType& type, int64_t write_count) {
  if (!builder.get_features().has(Op::state)) return builder.draw_operand(type, OpKind::contiguous);
  Value cache = builder.add_leaf(Op::state, type, builder.draw_fill());
  for (; write_count > 0 && builder.get_features().has(Op::cache_write); --write_count) {
    cache = add_one_cache_write(builder, cache);
  }
  return cache;
}

// Returns ranges as a model produces them: runs of consecutive tokens of one sequence, with an
// optional sliding window.
std::vector<double> draw_causal_ranges(Random& random, int64_t token_count, int64_t sequence_count,
                                       int64_t position_count) {
  const int64_t window =
      random.next_bool(0.5) ? position_count : draw_log_uniform(random, 1, position_count + 1);
  std::vector<double> ranges;
  while (token_count > 0) {
    const int64_t run_length =
        random.next_bool(0.6) ? token_count : random.next_in_range(1, token_count);
    const auto sequence =
        static_cast<double>(random.next_below(static_cast<uint64_t>(sequence_count)));
    const int64_t last_end =
        random.next_in_range(random.next_bool(0.5) ? position_count : 0, position_count);
    for (int64_t end = last_end - run_length + 1; end <= last_end; ++end) {
      const auto first = static_cast<double>(std::max<int64_t>(end - window, 0));
      ranges.insert(ranges.end(),
                    {sequence, first, static_cast<double>(std::max<int64_t>(end, 0))});
    }
    token_count -= run_length;
  }
  return ranges;
}

std::vector<double> draw_independent_ranges(GraphBuilder& builder, int64_t token_count,
                                            int64_t sequence_count, int64_t position_count) {
  Random& random = builder.get_random();
  std::vector<double> ranges;
  for (int64_t token = 0; token < token_count; ++token) {
    const double sequence = draw_index(builder, sequence_count);
    double first = random.next_bool(0.5) ? 0 : draw_index(builder, position_count + 1);
    double end = draw_index(builder, position_count + 1);
    if (first > end && !builder.draw_feature(Feature::out_of_range_indices, 0.1))
      std::swap(first, end);
    ranges.insert(ranges.end(), {sequence, first, end});
  }
  return ranges;
}

Value add_ranges(GraphBuilder& builder, int64_t token_count, int64_t sequence_count,
                 int64_t position_count) {
  const bool is_causal = sequence_count > 0 && builder.get_random().next_bool(0.5);
  return builder.add_index_input(
      {token_count, 3},
      is_causal
          ? draw_causal_ranges(builder.get_random(), token_count, sequence_count, position_count)
          : draw_independent_ranges(builder, token_count, sequence_count, position_count));
}

}  // namespace

double draw_index(GraphBuilder& builder, int64_t count, double out_of_range_probability) {
  Random& random = builder.get_random();
  if (count > 0 && !builder.draw_feature(Feature::out_of_range_indices, out_of_range_probability)) {
    return static_cast<double>(random.next_in_range(0, count - 1));
  }
  return pick_one<double>(random, {-1, static_cast<double>(count), INT32_MIN, INT32_MAX});
}

Value add_norm(GraphBuilder& builder, Op op) {
  const Value rows = draw_contiguous_rows(builder, 1);
  const Value norm_weight = draw_f32_operand(builder, {rows.shape.back()});
  const Value value =
      op == Op::rms_norm
          ? builder.add_op(op, {rows, norm_weight}, rows)
          : builder.add_op(op, {rows, norm_weight, draw_f32_operand(builder, norm_weight.shape)},
                           rows);
  if (builder.get_random().next_bool(0.9)) {
    builder.get_node(value).epsilon = pick_one(builder.get_random(), {1e-5F, 1e-6F, 1e-12F, 0.5F});
  }
  return value;
}

Value add_rope(GraphBuilder& builder) {
  Random& random = builder.get_random();
  Value input = draw_contiguous_rows(builder, 3, 3);
  if (input.shape[2] < 2 && !builder.get_features().has(Feature::empty_extents)) {
    // The cos_sin operand would be empty.
    input = draw_f32_operand(builder, {input.shape[0], input.shape[1], 2});
  }
  const int64_t max_pair_count = input.shape[2] / 2;
  const int64_t pair_count = random.next_bool(0.6)
                                 ? max_pair_count
                                 : std::min(builder.draw_extent(max_pair_count), max_pair_count);
  const Value cos_sin = draw_f32_operand(builder, {input.shape[0], pair_count, 2});
  const Value value = builder.add_op(Op::rope, {input, cos_sin}, input);
  builder.get_node(value).pairing = pick_one(random, {RopePairing::adjacent, RopePairing::halves});
  return value;
}

Value add_gather(GraphBuilder& builder) {
  const bool is_weights =
      builder.get_features().has(Op::weights) && builder.get_random().next_bool(0.7);
  const ElementType element = is_weights ? draw_weight_type(builder) : builder.draw_float_type();
  const int64_t width = draw_row_length(builder, element, builder.get_max_value_count());
  const int64_t budget =
      std::max<int64_t>(builder.get_max_value_count() / std::max<int64_t>(width, 1), 2);
  const TensorType type{element, {draw_indexed_extent(builder, budget * 8), width}};
  const Value table = is_weights ? builder.add_leaf(Op::weights, type, builder.draw_fill())
                                 : builder.draw_operand(type, OpKind::contiguous);
  const Value ids = add_indices(builder, {builder.draw_extent(budget)}, type.shape[0]);
  return builder.add_op(Op::gather, {table, ids}, {f32, {ids.shape[0], width}});
}

Value add_linear(GraphBuilder& builder) {
  Random& random = builder.get_random();
  const ElementType element = draw_linear_weight_type(builder);
  const auto [token_count, output_count, width] = draw_linear_extents(builder, element);
  const size_t rank_limit = std::min<size_t>(builder.get_features().max_rank, 4);
  Extents shape = random.next_bool(0.7)
                      ? Extents{token_count}
                      : builder.draw_shape(random.next_below(rank_limit), token_count);
  shape.push_back(width);

  const auto [rows, matrix] = add_linear_operands(builder, shape, {element, {output_count, width}});
  shape.back() = output_count;
  return builder.add_op(Op::linear, {rows, matrix}, {f32, shape});
}

Value add_indexed_linear(GraphBuilder& builder) {
  Random& random = builder.get_random();
  const ElementType element = draw_linear_weight_type(builder);
  auto [pair_count, output_count, width] = draw_linear_extents(builder, element);
  // Real experts are a whole number of tiles, which the fast kernels require.
  if (random.next_bool(0.4)) output_count = round_up<int64_t>(output_count, 16);
  const int64_t expert_count = draw_indexed_extent(
      builder, std::clamp<int64_t>(65'536 / std::max<int64_t>(output_count * width, 1), 2, 9));
  const int64_t id_count = builder.draw_extent(4);
  const int64_t token_count = divide_rounding_up(pair_count, std::max<int64_t>(id_count, 1));
  const auto shape = pick_one<Extents>(
      random, {{token_count, width}, {token_count, 1, width}, {token_count, id_count, width}});
  const auto [rows, experts] =
      add_linear_operands(builder, shape, {element, {expert_count, output_count, width}});
  const Value ids = add_indices(builder, {token_count, id_count}, expert_count);
  return builder.add_op(Op::indexed_linear, {rows, experts, ids},
                        {f32, {token_count, id_count, output_count}});
}

Value add_cache_write(GraphBuilder& builder) {
  const TensorType type = draw_cache_type(builder, builder.get_max_value_count());
  return add_cache(builder, type, builder.get_random().next_in_range(1, 2));
}

Value add_attention(GraphBuilder& builder) {
  const int64_t long_range_length = builder.get_work_limits().long_range_length;
  if (long_range_length > 0 && builder.draw_feature(Feature::long_ranges, 0.03)) {
    return add_long_attention(builder, long_range_length);
  }
  Random& random = builder.get_random();
  const TensorType type = draw_cache_type(builder, builder.get_max_value_count());
  const Value keys = add_cache(builder, type, random.next_in_range(0, 1));
  const Value values =
      random.next_bool(0.2) ? keys : add_cache(builder, type, random.next_in_range(0, 1));

  const int64_t head_count =
      type.shape[1] * builder.draw_extent(pick_one<int64_t>(random, {2, 4, 9}));
  const int64_t row_size = std::max<int64_t>(head_count * type.shape[3], 8);
  // An attention score costs several times as much as a multiply-add.
  const std::optional<int64_t> long_work = builder.draw_long_matmul_work();
  const int64_t work = std::max(long_work.value_or(0) / 8, builder.get_max_matmul_work());
  const int64_t token_count = builder.draw_extent(
      long_work ? std::clamp<int64_t>(work / row_size / 8, 2, 80)
                : std::max<int64_t>(builder.get_max_value_count() / row_size, 6));
  const Value queries = draw_f32_operand(builder, {token_count, head_count, type.shape[3]});

  const int64_t sequence_count = draw_indexed_extent(builder, 3);
  // Pages may be listed twice, so a range can be long even though the cache is small.
  const int64_t position_count =
      std::min<int64_t>(work / row_size / std::max<int64_t>(token_count, 1), 2048);
  const int64_t max_entry_count = std::max<int64_t>(position_count / type.shape[2], 2);
  const int64_t entry_count = long_work ? random.next_in_range(max_entry_count / 2, max_entry_count)
                                        : builder.draw_extent(max_entry_count);
  // One out-of-range page in a long table would turn every result into NaN.
  const Value tables =
      add_indices(builder, {sequence_count, entry_count}, type.shape[0],
                  std::min(kOutOfRangeProbability, 0.5 / static_cast<double>(entry_count + 1)));
  // A single page may have more positions than the work budget allows.
  const int64_t max_position =
      std::min(entry_count * type.shape[2], 2 * std::max<int64_t>(position_count, 2));
  const Value ranges = add_ranges(builder, token_count, sequence_count, max_position);
  std::vector<Value> inputs = {queries, keys, values, tables, ranges};
  draw_sinks(builder, head_count, OpKind::contiguous, inputs);
  const Value value = builder.add_op(Op::attention, inputs, queries);
  draw_softcap(builder, value);
  if (random.next_bool(0.8))
    builder.get_node(value).scale = pick_one(random, {0.125F, 0.125F, 0.3F, 8.0F, 0.0F, -1.0F});
  return value;
}

}  // namespace temper::fuzz

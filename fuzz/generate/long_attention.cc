// Attention over as many positions as a real model's context. The heads are narrow and the page
// table repeats a few pages, so the case stays small.

#include <algorithm>
#include <bit>

#include "fuzz/generate/rules.h"
#include "runtime/base/arithmetic.h"

namespace temper::fuzz {
namespace {

// Returns a table in which each page fills one run of entries. The weights of a long range average
// out, so a kernel that loses part of it is wrong by a visible amount only if the parts differ.
std::vector<double> draw_page_table(Random& random, int64_t entry_count, int64_t page_count) {
  std::vector<double> table(static_cast<size_t>(entry_count));
  for (int64_t page = 1; page < page_count; ++page) {
    const int64_t run_length = draw_log_uniform(random, std::max<int64_t>(entry_count / 16, 1),
                                                std::max<int64_t>(entry_count / 2, 1));
    const int64_t first = pick_one<int64_t>(random, {0, 1, 2}) * (entry_count - run_length) / 2;
    std::fill_n(table.begin() + first, run_length, static_cast<double>(page));
  }
  return table;
}

int64_t draw_position_count(Random& random, int64_t max_position_count) {
  const int64_t count = draw_log_uniform(random, max_position_count / 64, max_position_count);
  if (random.next_bool(0.7)) return count;
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
  return power + random.next_in_range(-1, 1);
}

}  // namespace

Value add_long_attention(GraphBuilder& builder, int64_t max_position_count) {
  Random& random = builder.get_random();
  const int64_t position_count = draw_position_count(random, max_position_count);
  const auto page_size = pick_one<int64_t>(random, {16, 16, 17, 32, 64});
  const auto head_dim = pick_one<int64_t>(random, {1, 4, 8, 16});
  const int64_t page_count = random.next_in_range(2, 4);
  const int64_t token_count = random.next_in_range(1, 2);
  const int64_t head_count = random.next_in_range(1, 2);

  const Op cache_op = builder.get_features().has(Op::state) ? Op::state : Op::input;
  const TensorType cache_type{builder.draw_float_type(), {page_count, 1, page_size, head_dim}};
  const Value keys = builder.add_leaf(cache_op, cache_type, Fill::normal);
  const Value values = builder.add_leaf(cache_op, cache_type, Fill::normal);
  const Value queries = builder.add_leaf(
      Op::input, {ElementType::f32, {token_count, head_count, head_dim}}, Fill::normal);

  const int64_t entry_count = round_up(position_count, page_size) / page_size;
  const Value tables =
      builder.add_index_input({1, entry_count}, draw_page_table(random, entry_count, page_count));
  // A sliding window reaches high positions with a short range.
  const int64_t first =
      random.next_bool(0.7) ? 0 : position_count - draw_log_uniform(random, 2, position_count);
  std::vector<double> bounds;
  for (int64_t end = position_count - token_count + 1; end <= position_count; ++end) {
    bounds.insert(bounds.end(), {0, static_cast<double>(first), static_cast<double>(end)});
  }
  const Value ranges = builder.add_index_input({token_count, 3}, std::move(bounds));
  const Value value =
      builder.add_op(Op::attention, {queries, keys, values, tables, ranges}, queries);
  builder.get_node(value).scale = pick_one(random, {0.125F, 0.3F, 1.0F});
  return value;
}

}  // namespace temper::fuzz

#include "fuzz/generate/builder.h"

#include <algorithm>
#include <numeric>

#include "fuzz/case/adjacency_list.h"
#include "runtime/base/arithmetic.h"

namespace temper::fuzz {

namespace {

// Returns M, N and K with about `work` multiply-adds and at least one long axis. Each matrix stays
// small enough to fill and check quickly.
std::array<int64_t, 3> draw_long_extents(Random& random, int64_t work, int64_t k_multiple) {
  constexpr int64_t kMaxValueCount = 1 << 16;
  constexpr std::array<int64_t, 3> kMaxExtents = {600, 600, 4608};
  std::array<size_t, 3> order = {0, 1, 2};
  shuffle(random, order);
  std::array<int64_t, 3> extents = {1, 1, k_multiple};
  for (const size_t axis : order) {
    const int64_t second_extent = extents[(axis + 1) % 3];
    const int64_t third_extent = extents[(axis + 2) % 3];
    const int64_t max_extent =
        std::clamp<int64_t>(std::min(work / second_extent / third_extent,
                                     kMaxValueCount / std::max(second_extent, third_extent)),
                            1, kMaxExtents[axis]);
    const bool is_long = axis == order[0] || random.next_bool(0.5);
    const int64_t drawn = draw_log_uniform(random, is_long ? (max_extent + 7) / 8 : 1, max_extent);
    extents[axis] = round_up(drawn, axis == 2 ? k_multiple : 1);
  }
  return extents;
}

// Returns M, N and K that are all long, to reach kernels that pack an entire operand first.
std::array<int64_t, 3> draw_cube_extents(Random& random, int64_t work, int64_t k_multiple) {
  const int64_t side = int64_t{1} << std::bit_width(static_cast<uint64_t>(work)) / 3;
  std::array<int64_t, 3> extents{};
  for (int64_t& extent : extents) extent = random.next_in_range(side / 3, side * 3 / 2);
  extents[2] = round_up(extents[2], k_multiple);
  return extents;
}

bool is_realistic(Fill fill) { return fill >= Fill::large && fill <= Fill::masked_finite; }

// Returns whether `op` can take its own result, if that has the type of its first input. A chain of
// exp or log leaves the finite numbers within a few steps.
bool is_repeatable(Op op) {
  return op != Op::permute && op != Op::exp && op != Op::log && op != Op::top_k &&
         op != Op::indexed_linear;
}

}  // namespace

void GraphBuilder::extend_graph(std::vector<CaseNode> nodes, std::string id_prefix) {
  nodes_ = std::move(nodes);
  id_prefix_ = std::move(id_prefix);
  const auto types = infer_types(nodes_, AdjacencyList(nodes_));
  for (size_t node = 0; node < nodes_.size(); ++node) {
    if (!types[node]) continue;
    const Op op = *parse_op(nodes_[node].op);
    if (op == Op::weights || op == Op::state || op == Op::cache_write) continue;
    make_reusable({*types[node], node, op != Op::permute && op != Op::slice});
  }
}

int64_t GraphBuilder::draw_extent(int64_t limit) {
  if (draw_feature(Feature::empty_extents, 0.01)) return 0;
  if (limit <= 1) return 1;
  const int64_t drawn = draw_log_uniform(random_, 1, limit);
  if (random_.next_bool(0.5)) return drawn;
  // Tile sizes, vector widths and launch limits are powers of two.
  const int64_t anchor = random_.next_bool(0.25) ? limit : drawn;
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(anchor)));
  return std::clamp<int64_t>(power + random_.next_in_range(-1, 1), 1, limit);
}

int64_t GraphBuilder::draw_extent_from_budget(int64_t& budget) {
  const int64_t drawn = draw_extent(budget);
  budget /= std::max<int64_t>(drawn, 1);
  return drawn;
}

Extents GraphBuilder::draw_shape(size_t rank, int64_t budget) {
  Extents shape;
  for (size_t axis = 0; axis < rank; ++axis) {
    // Some shapes have one long axis; the others divide the budget among their axes.
    int64_t axis_budget =
        rank - axis > 1 && random_.next_bool(0.7) ? std::min<int64_t>(budget, 5) : budget;
    shape.push_back(draw_extent_from_budget(axis_budget));
    budget /= std::max<int64_t>(shape.back(), 1);
  }
  // Work is split across threads and grid blocks only for a tensor that uses most of a large
  // budget.
  if (rank > 0 && max_value_count_ > 16'384 && random_.next_bool(0.3)) shape.back() *= budget;
  if (random_.next_bool(0.5)) shuffle(random_, shape);
  return shape;
}

std::optional<int64_t> GraphBuilder::draw_long_matmul_work() {
  if (limits_.long_matmul_work == 0 || has_long_matmul_ ||
      !draw_feature(Feature::long_extents, 0.2)) {
    return std::nullopt;
  }
  has_long_matmul_ = true;
  return draw_log_uniform(random_, 4096, limits_.long_matmul_work);
}

std::array<int64_t, 3> GraphBuilder::draw_matmul_extents(int64_t k_multiple) {
  if (const std::optional<int64_t> work = draw_long_matmul_work()) {
    return random_.next_bool(0.06)
               ? draw_cube_extents(random_, limits_.long_matmul_work, k_multiple)
               : draw_long_extents(random_, *work, k_multiple);
  }
  // Vendor libraries are selected from about 64 on every axis, and only for aligned rows.
  const bool is_library_sized = max_value_count_ >= 64 && random_.next_bool(0.08);
  const int64_t side = std::clamp<int64_t>(max_value_count_ / 4, 8, 72);
  std::array<int64_t, 3> extents{};
  for (int64_t& extent : extents) {
    extent =
        is_library_sized ? 64 + 8 * random_.next_in_range(0, 2) : random_.next_in_range(4, side);
    if (is_library_sized && random_.next_bool(0.1)) extent += random_.next_in_range(-1, 4);
  }
  extents[2] = round_up(extents[2], k_multiple);
  return extents;
}

size_t GraphBuilder::draw_rank(size_t min_rank) {
  if (random_.next_bool(0.08))
    return min_rank + random_.next_below(features_.max_rank + 1 - min_rank);
  return std::clamp(pick_one<size_t>(random_, {1, 2, 2, 3, 3, 4}), min_rank, features_.max_rank);
}

ElementType GraphBuilder::draw_float_type() {
  using enum ElementType;
  const ElementType type = pick_one(random_, {f32, f32, f16, bf16});
  return features_.has(type) ? type : f32;
}

ElementType GraphBuilder::draw_any_float_type() {
  const ElementType type = pick_one(random_, {ElementType::f8_e4m3, ElementType::f8_e5m2});
  return features_.has(type) && random_.next_bool(0.15) ? type : draw_float_type();
}

Fill GraphBuilder::draw_fill() {
  using enum Fill;
  if (draw_feature(Feature::extreme_values, 0.25))
    return pick_one(random_, {special, special, wide, wide, zeros});
  if (draw_feature(Feature::realistic_values, 0.1)) {
    return pick_one(random_, {large, offset, outliers, ties});
  }
  return pick_one(random_, {normal, normal, normal, normal, integers, signs});
}

Fill GraphBuilder::draw_mask_fill() {
  return draw_feature(Feature::infinite_masks, 0.6) ? Fill::masked : Fill::masked_finite;
}

Pin GraphBuilder::draw_pin() {
  if (!draw_feature(Feature::pins, 0.5)) return Pin::none;
  if (random_.next_bool(0.2)) return Pin::host;
  return pin_to_gpu(static_cast<int32_t>(random_.next_below(random_.next_bool(0.8) ? 3 : 200)));
}

Value GraphBuilder::add_leaf(Op op, const TensorType& type, Fill fill) {
  CaseNode node = make_leaf_node(get_next_id(), op, type, fill);
  if (op != Op::input || random_.next_bool(0.3)) node.device = draw_pin();
  return append_node(std::move(node), type, is_realistic(fill));
}

Value GraphBuilder::add_index_input(const Extents& shape, std::vector<double> values) {
  const Value value = add_leaf(Op::input, {ElementType::i32, shape}, Fill::normal);
  get_node(value).values = std::move(values);
  return value;
}

Value GraphBuilder::add_op(Op op, std::span<const Value> inputs, const TensorType& type) {
  CaseNode added = make_op_node(get_next_id(), op, {});
  bool follows_persistent_tensor = op == Op::cache_write;
  for (const Value& input : inputs) {
    added.inputs.push_back(get_node(input).id);
    follows_persistent_tensor |= get_node(input).op == get_name(Op::weights);
  }
  if (!follows_persistent_tensor) added.device = draw_pin();
  if (type == inputs.front() && is_repeatable(op) && draw_feature(Feature::repeats, 0.1)) {
    added.repeat = static_cast<uint64_t>(random_.next_in_range(2, 5));
  }
  added.output = op != Op::cache_write && draw_feature(Feature::extra_outputs, 0.1);
  // An FP8 result is soon out of range, and so is a function of a power or of a quotient.
  const bool has_wide_range = std::ranges::any_of(inputs, &Value::has_wide_range) ||
                              is_float8(type.element) || op == Op::exp || op == Op::div;
  return append_node(std::move(added), type, has_wide_range);
}

void GraphBuilder::make_reusable(const Value& value) {
  if (value.has_wide_range && !features_.has(Feature::extreme_values)) return;
  reusable_values_.push_back(value);
}

std::optional<Value> GraphBuilder::draw_reusable_value(const ValueFilter& filter) {
  if (reusable_values_.empty() || random_.next_bool(0.1)) return std::nullopt;
  // The search is bounded, so that a large graph takes linear time.
  constexpr size_t kMaxAttempts = 24;
  const size_t count = reusable_values_.size();
  const auto recency =
      static_cast<size_t>(draw_log_uniform(random_, 1, std::ssize(reusable_values_)));
  for (size_t attempt = 0; attempt < std::min(count, kMaxAttempts); ++attempt) {
    const Value& value = reusable_values_[(2 * count - recency - attempt) % count];
    if (filter(value)) return value;
  }
  return std::nullopt;
}

Value GraphBuilder::draw_float_operand(size_t min_rank) {
  const std::optional<Value> reused = draw_reusable_value(
      [&](const Value& value) { return is_float(value.element) && value.get_rank() >= min_rank; });
  if (reused) return *reused;
  const ElementType element = draw_float_type();
  const Extents extents = draw_shape(draw_rank(min_rank), max_value_count_);
  return add_input_operand({element, extents}, OpKind::strided, draw_fill());
}

Value GraphBuilder::draw_operand(const TensorType& type, OpKind consumer_kind) {
  const std::optional<Value> reused = draw_reusable_value([&](const Value& value) {
    return type == value && (value.is_contiguous || consumer_kind != OpKind::contiguous);
  });
  return reused ? *reused : add_input_operand(type, consumer_kind, draw_fill());
}

Value GraphBuilder::add_input_operand(const TensorType& type, OpKind consumer_kind, Fill fill) {
  const size_t rank = type.get_rank();
  const bool accepts_strides = consumer_kind != OpKind::contiguous;
  const bool is_permuted = accepts_strides && rank > 1 && features_.has(Op::permute) &&
                           draw_feature(Feature::strided_operands, 0.2);
  const bool is_sliced =
      rank > 0 && features_.has(Op::slice) && draw_feature(Feature::strided_operands, 0.2);

  std::vector<int64_t> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  if (is_permuted) shuffle(random_, axes);
  Extents stored_shape = type.shape;
  for (size_t axis = 0; axis < rank; ++axis)
    stored_shape[static_cast<size_t>(axes[axis])] = type.shape[axis];

  // Padding gives an odd row pitch, a start that is not aligned, or both.
  Extents padded_shape = stored_shape;
  Extents start;
  const bool keeps_start = random_.next_bool(0.4);
  const size_t padded_axis = accepts_strides && is_sliced ? random_.next_below(rank) : 0;
  for (size_t axis = 0; axis < rank; ++axis) {
    const bool is_padded =
        is_sliced && (axis == padded_axis || (accepts_strides && axis + 1 == rank));
    const int64_t padding = is_padded ? pick_one<int64_t>(random_, {1, 1, 2, 3, 4, 8}) : 0;
    padded_shape[axis] += padding;
    start.push_back(keeps_start ? 0 : random_.next_in_range(0, padding));
  }

  Value value = add_leaf(Op::input, {type.element, padded_shape}, fill);
  if (is_sliced) value = add_slice(value, start, stored_shape);
  if (is_permuted) value = add_permute(value, axes);
  make_reusable(value);
  return value;
}

void GraphBuilder::add_near_duplicate(const Value& value) {
  CaseNode near_duplicate = get_node(value);
  if (near_duplicate.op == get_name(Op::dot)) {
    near_duplicate.precision =
        near_duplicate.precision == Precision::ieee ? Precision::tf32 : Precision::ieee;
  } else if (near_duplicate.softcap) {
    *near_duplicate.softcap *= 2;
  } else if (near_duplicate.epsilon || near_duplicate.scale) {
    *(near_duplicate.epsilon ? near_duplicate.epsilon : near_duplicate.scale) += 0.25F;
  } else if (near_duplicate.pairing) {
    using enum RopePairing;
    near_duplicate.pairing = near_duplicate.pairing == adjacent ? halves : adjacent;
  } else {
    return;
  }
  near_duplicate.id = get_next_id();
  make_reusable(append_node(std::move(near_duplicate), value, value.has_wide_range));
}

Value GraphBuilder::add_permute(const Value& input, const std::vector<int64_t>& axes) {
  TensorType type{input.element};
  for (const int64_t axis : axes) type.shape.push_back(input.shape[static_cast<size_t>(axis)]);
  Value value = add_op(Op::permute, {input}, type);
  get_node(value).axes = axes;
  value.is_contiguous = false;
  return value;
}

Value GraphBuilder::add_slice(const Value& input, const Extents& start, const Extents& shape) {
  Value value = add_op(Op::slice, {input}, {input.element, shape});
  value.is_contiguous = input.is_contiguous;
  std::vector<int64_t>& starts = get_node(value).start.emplace();
  std::vector<int64_t>& stops = get_node(value).stop.emplace();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t extent = input.shape[axis];
    if (axis > 0 && shape[axis] != extent) value.is_contiguous = false;
    // NumPy accepts equivalent bounds: negative ones, and ones beyond the extent.
    const auto draw_equivalent_bound = [&](int64_t bound) {
      if (random_.next_bool(0.8)) return bound;
      if (bound == extent) return pick_one(random_, {extent + 1, INT64_MAX});
      return bound == 0 && random_.next_bool(0.5) ? INT64_MIN : bound - extent;
    };
    starts.push_back(draw_equivalent_bound(start[axis]));
    stops.push_back(draw_equivalent_bound(start[axis] + shape[axis]));
  }
  return value;
}

Value GraphBuilder::append_node(CaseNode node, const TensorType& type, bool has_wide_range) {
  nodes_.push_back(std::move(node));
  return {type, nodes_.size() - 1, true, has_wide_range};
}

std::string GraphBuilder::get_next_id() const { return id_prefix_ + std::to_string(nodes_.size()); }

}  // namespace temper::fuzz

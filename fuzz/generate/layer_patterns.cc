#include "fuzz/generate/layer_patterns.h"

#include <algorithm>
#include <cmath>

#include "fuzz/generate/near_duplicates.h"
#include "fuzz/generate/rules.h"
#include "fuzz/generate/support.h"
#include "runtime/base/arithmetic.h"

namespace temper::fuzz {
namespace {

using enum ElementType;

// Keeps a case to tens of milliseconds on a simulated GPU.
constexpr int64_t kMaxMultiplyAddCount = 1 << 19;

class LayerBuilder {
 public:
  LayerBuilder(GraphBuilder& builder, const Features& features)
      : builder_(builder),
        features_(features),
        random_(builder.get_random()),
        near_miss_probability_(random_.next_bool(0.4) ? 0.1 : 0),
        token_count_(draw_token_count()) {}

  void build() {
    draw_weight_types();
    const double sample = random_.next_unit();
    const bool is_attention = sample >= 0.6 && features_.max_rank >= 4;  // A cache has rank 4.
    if (!is_attention && features_.max_rank >= 3 && random_.next_bool(0.25)) {
      sequence_count_ = pick_one<int64_t>(random_, {1, 2, 2, 3});
      token_count_ = *sequence_count_ * pick_one<int64_t>(random_, {1, 2, 2, 3});
    }
    if (sample < 0.12 || !can_generate(features_, Op::linear)) {
      add_prologue();
    } else if (sample < 0.32) {
      add_plain_projections(add_prologue());
    } else if (!is_attention) {
      add_gate(add_prologue());
    } else {
      add_self_attention();
    }
    // A second reader of an intermediate value.
    if (!values_.empty() && draw_near_miss(3)) add_activation(random_.choose(values_));
  }

 private:
  bool draw_op(Op op, double probability) {
    return can_generate(features_, op) && random_.next_bool(probability);
  }
  bool draw_near_miss(double factor = 1) {
    return random_.next_bool(factor * near_miss_probability_);
  }

  int64_t draw_token_count() {
    const double sample = random_.next_unit();
    if (sample < 0.6) return 1;
    return sample < 0.85 ? random_.next_in_range(2, 9) : random_.next_in_range(10, 40);
  }

  // Returns the shape of a row of `width` values for each token.
  Extents get_rows_shape(int64_t width) const {
    return sequence_count_ ? Extents{*sequence_count_, token_count_ / *sequence_count_, width}
                           : Extents{token_count_, width};
  }

  // Returns a shape that broadcasts to `shape` along any of its axes.
  Extents draw_broadcast_shape(const Extents& full_shape) {
    Extents shape;
    for (const int64_t extent : full_shape) shape.push_back(random_.next_bool(0.4) ? 1 : extent);
    const size_t dropped_count = random_.next_bool(0.5) ? 0 : random_.next_below(shape.size() + 1);
    return Extents(std::span(shape.begin() + dropped_count, shape.end()));
  }

  // Draws the types that the matrices choose from, and a width that suits them all.
  void draw_weight_types() {
    is_quantized_ =
        features_.has(Op::cast) && features_.has(q8_activation) && random_.next_bool(0.7);
    std::vector<ElementType> types = features_.filter_enabled(get_weight_types());
    is_quantized_ &= !std::ranges::all_of(types, [](ElementType type) { return is_float(type); });
    std::erase_if(types, [&](ElementType type) { return is_float(type) == is_quantized_; });
    const ElementType first = random_.choose(types);
    weight_types_ = {first, first, random_.choose(types)};
    int64_t unit = is_quantized_ ? pick_one<int64_t>(random_, {32, 64})
                                 : pick_one<int64_t>(random_, {1, 4, 8, 8, 8, 32});
    for (const ElementType type : weight_types_)
      unit = std::max<int64_t>(unit, get_block_size(type));
    const int64_t max_width = token_count_ <= 2 && random_.next_bool(0.2) ? 5000 : 400;
    width_ = round_up(random_.next_in_range(1, max_width), unit);
  }

  // Returns a row count that is a multiple of `unit`. A few have more tiles than a GPU has
  // multiprocessors.
  int64_t draw_row_count(int64_t unit) {
    const int64_t limit = std::max<int64_t>(kMaxMultiplyAddCount / width_ / token_count_, 8);
    const int64_t max_count = std::min<int64_t>(random_.next_bool(0.1) ? 6000 : 100, limit);
    return round_up(random_.next_in_range(1, max_count), unit);
  }

  Value add_operand(const Extents& shape, OpKind consumer_kind = OpKind::contiguous) {
    const Fill fill = random_.next_bool(0.1) ? builder_.draw_fill() : Fill::normal;
    // Only this call can yield a strided or misaligned operand.
    if (draw_near_miss(3)) return builder_.add_input_operand({f32, shape}, consumer_kind, fill);
    return builder_.add_leaf(Op::input, {f32, shape}, fill);
  }

  // Adds a node, which a near miss pins, or precedes by an unrelated node.
  Value add_op(Op op, std::initializer_list<Value> inputs, const TensorType& type) {
    if (draw_near_miss(0.3) && features_.has(Op::cast)) add_cast(builder_, add_operand({3}), f32);
    const Value value = builder_.add_op(op, inputs, type);
    if (op != Op::linear && op != Op::cache_write && features_.has(Feature::pins) &&
        draw_near_miss(0.5)) {
      builder_.get_node(value).device = pick_one(random_, {Pin::host, pin_to_gpu(1)});
    }
    if (type.element == f32 && op != Op::cache_write) values_.push_back(value);
    return value;
  }

  Value add_binary(Op op, const Value& value, Value other) {
    if (draw_near_miss()) {
      const auto earlier = std::ranges::find(values_, value.shape, &Value::shape);
      other = earlier == values_.end() || random_.next_bool(0.3) ? value : *earlier;
    } else if ((sequence_count_ ? random_.next_bool(0.5) : draw_near_miss()) &&
               features_.has(Feature::broadcasts)) {
      other = add_operand(draw_broadcast_shape(value.shape));
    }
    return random_.next_bool(0.5) ? add_op(op, {value, other}, value)
                                  : add_op(op, {other, value}, value);
  }

  Value add_activation(const Value& input) {
    const Op op = pick_one(random_, {Op::silu, Op::silu, Op::gelu_tanh, Op::gelu_erf});
    return features_.has(op) ? add_op(op, {input}, input) : input;
  }

  Value add_rms_norm(const Value& input) {
    const Value value = add_op(Op::rms_norm, {input, add_operand({input.shape.back()})}, input);
    builder_.get_node(value).epsilon = pick_one(random_, {1e-5F, 1e-6F, 0.5F});
    return value;
  }

  Value add_quantization(const Value& input) {
    const Value value = add_op(Op::cast, {input}, {q8_activation, input.shape});
    builder_.get_node(value).type = get_name(q8_activation);
    return value;
  }

  Value add_prologue() {
    const Extents shape = get_rows_shape(width_);
    Value value = add_operand(shape);
    if (draw_op(Op::mul, 0.2)) {
      value = add_binary(Op::mul, add_activation(value), add_operand(shape, OpKind::elementwise));
    } else {
      if (draw_op(Op::add, 0.4)) {
        if (draw_op(Op::rms_norm, 0.4)) value = add_rms_norm(value);
        value = add_binary(Op::add, value, add_operand(shape, OpKind::elementwise));
      }
      if (draw_op(Op::rms_norm, 0.7)) value = add_rms_norm(value);
    }
    return is_quantized_ ? add_quantization(value) : value;
  }

  Value add_projection(Value input, int64_t row_count) {
    if (draw_near_miss()) {
      input = add_operand(input.shape);
      if (is_quantized_) input = add_quantization(input);
    }
    const TensorType type{random_.choose(weight_types_), {row_count, width_}};
    const Value matrix = builder_.add_leaf(Op::weights, type, Fill::normal);
    const Value value = add_op(Op::linear, {input, matrix}, {f32, get_rows_shape(row_count)});
    if (!draw_op(Op::add, sequence_count_ ? 0.7 : 0.35)) return value;
    const bool is_bias = features_.has(Feature::broadcasts) && random_.next_bool(0.5);
    return add_binary(Op::add, value,
                      add_operand(is_bias ? Extents{row_count} : value.shape, OpKind::elementwise));
  }

  void add_plain_projections(const Value& input) {
    for (auto count = pick_one(random_, {1, 1, 2, 3, 4}); count > 0; --count) {
      const Value value = add_projection(input, draw_row_count(1));
      if (draw_near_miss() && features_.has(Op::slice)) {
        add_activation(add_random_slice(builder_, value));
      }
    }
  }

  void add_gate(const Value& input) {
    const bool is_requantized = is_quantized_ && random_.next_bool(0.7);
    const int64_t row_count = draw_row_count(is_requantized ? 32 : 1);
    Value gate = add_projection(input, row_count);
    const bool is_activated_early = random_.next_bool(0.3);
    if (is_activated_early) gate = add_activation(gate);
    Value up = add_projection(input, row_count);
    if (!is_activated_early) {
      if (random_.next_bool(0.3)) std::swap(gate, up);
      gate = add_activation(gate);
    }
    if (!features_.has(Op::mul)) return;
    Value product = add_binary(Op::mul, gate, up);
    if (is_requantized) product = add_quantization(product);
    if (is_requantized != is_quantized_ || random_.next_bool(0.5)) return;
    width_ = row_count;
    const auto divides_width = [&](ElementType type) { return width_ % get_block_size(type) == 0; };
    if (std::ranges::all_of(weight_types_, divides_width))
      add_projection(product, draw_row_count(1));
  }

  // Returns the queries, keys and values, each [tokens, heads, head_dim].
  std::vector<Value> add_heads(int64_t head_dim) {
    const bool has_projections = features_.has(Op::reshape) && random_.next_bool(0.7);
    const int64_t kv_head_count =
        random_.next_in_range(1, has_projections || random_.next_bool(0.5) ? 2 : 12);
    const Value input = has_projections ? add_prologue() : Value{};
    std::vector<Value> heads;
    for (const int64_t count :
         {kv_head_count * pick_one<int64_t>(random_, {1, 2, 5}), kv_head_count, kv_head_count}) {
      const TensorType type{f32, {token_count_, count, head_dim}};
      if (!has_projections) {
        heads.push_back(add_operand(type.shape));
        continue;
      }
      heads.push_back(
          builder_.add_op(Op::reshape, {add_projection(input, count * head_dim)}, type));
      builder_.get_node(heads.back()).shape = std::vector{token_count_, count, head_dim};
    }
    return heads;
  }

  void add_self_attention() {
    const auto head_dim = pick_one<int64_t>(random_, {5, 8, 32, 32, 40, 64, 64, 96, 128});
    // The heads decide the row count here, so it is the width that limits the work.
    width_ = std::min(width_,
                      round_up<int64_t>(kMaxMultiplyAddCount / 4 / head_dim / token_count_, 256));
    std::vector<Value> heads = add_heads(head_dim);
    const bool has_norms = draw_op(Op::rms_norm, 0.25);
    const bool has_rope = draw_op(Op::rope, 0.9);
    const int64_t pair_count =
        random_.next_bool(0.8) ? head_dim / 2 : random_.next_in_range(1, head_dim / 2);
    const auto pairing = pick_one(random_, {RopePairing::adjacent, RopePairing::halves});
    for (Value& value : std::span(heads).first(2)) {
      if (has_norms) value = add_rms_norm(value);
      if (!has_rope) continue;
      value = add_op(Op::rope, {value, add_operand({token_count_, pair_count, 2})}, value);
      builder_.get_node(value).pairing = pairing;
    }
    if (draw_op(Op::cache_write, 0.9)) add_cached_attention(heads[0], heads[1], heads[2]);
  }

  // Returns indices below `count`, of which a near miss has some out of range.
  std::vector<double> draw_indices(int64_t index_count, int64_t count) {
    std::vector<double> indices(index_count);
    for (double& index : indices) {
      const bool is_wild = features_.has(Feature::out_of_range_indices) &&
                           draw_near_miss(2 / static_cast<double>(index_count));
      index = static_cast<double>(is_wild ? pick_one<int64_t>(random_, {-1, count, INT32_MAX})
                                          : random_.next_in_range(0, count - 1));
    }
    return indices;
  }

  void add_cached_attention(const Value& queries, const Value& keys, const Value& values) {
    const int64_t page_count = random_.next_in_range(1, 4);
    const auto page_size = pick_one<int64_t>(random_, {3, 16, 16});
    const bool is_q8 = keys.shape[2] % 32 == 0 && features_.has(q8_0) && random_.next_bool(0.1);
    const ElementType float_type =
        features_.has(f16) && random_.next_bool(0.6) ? f16 : builder_.draw_float_type();
    const TensorType type{is_q8 ? q8_0 : float_type,
                          {page_count, keys.shape[1], page_size, keys.shape[2]}};
    const Value slots = builder_.add_index_input(
        {token_count_}, draw_indices(token_count_, page_count * page_size));
    const auto add_write = [&](const Value& cache, const Value& rows) {
      return add_op(Op::cache_write, {cache, rows, slots}, type);
    };
    Value key_cache = add_write(builder_.add_leaf(Op::state, type, Fill::normal), keys);
    const bool shares_cache = draw_near_miss();
    const Value value_cache = add_write(
        shares_cache ? key_cache : builder_.add_leaf(Op::state, type, Fill::normal), values);
    if (shares_cache) key_cache = value_cache;
    if (!draw_op(Op::attention, 0.85)) return;

    // Pages repeat in the table, so that ranges are long enough to be split.
    const int64_t max_position_count = random_.next_bool(0.4) ? 900 : 40;
    const int64_t entry_count = random_.next_in_range(1, max_position_count / page_size);
    const Value tables =
        builder_.add_index_input({1, entry_count}, draw_indices(entry_count, page_count));
    std::vector<double> ranges;
    // The table's size selects the kernel, but the lengths of the ranges decide the cost.
    const double long_range_probability = 16 / static_cast<double>(token_count_ * queries.shape[1]);
    for (const double last : draw_indices(token_count_, entry_count * page_size)) {
      double first = random_.next_bool(0.7) ? 0 : std::floor(last * random_.next_unit());
      if (!random_.next_bool(long_range_probability)) first = std::max(first, last - 20);
      ranges.insert(ranges.end(), {0, first, std::min<double>(last + 1, INT32_MAX)});
    }
    std::vector<Value> inputs = {queries, key_cache, value_cache, tables,
                                 builder_.add_index_input({token_count_, 3}, ranges)};
    draw_sinks(builder_, queries.shape[1], OpKind::contiguous, inputs);
    const Value attention = builder_.add_op(Op::attention, inputs, queries);
    draw_softcap(builder_, attention);
    builder_.get_node(attention).scale = pick_one(random_, {0.125F, 1.0F / 1024});
  }

  GraphBuilder& builder_;
  const Features& features_;
  Random& random_;
  double near_miss_probability_;
  int64_t token_count_;
  std::optional<int64_t> sequence_count_;  // If set, activations have a leading axis for it.
  int64_t width_ = 0;
  bool is_quantized_ = false;
  std::vector<ElementType> weight_types_;
  std::vector<Value> values_;  // The f32 results so far.
};

}  // namespace

std::vector<CaseNode> draw_layer_pattern(Random& random, const Features& features) {
  // LayerBuilder draws pins itself, and the others would leave few nodes to fuse.
  Features builder_features = features;
  for (const Feature feature : {Feature::pins, Feature::repeats, Feature::empty_extents}) {
    builder_features.disable(feature);
  }
  GraphBuilder builder(random, builder_features, kMaxMultiplyAddCount);
  LayerBuilder(builder, features).build();
  if (std::ranges::none_of(builder.get_nodes(), is_computed)) return {};
  return std::move(builder.get_nodes());
}

}  // namespace temper::fuzz

#include "fuzz/generate/fusion_patterns.h"

#include <algorithm>
#include <numeric>

#include "fuzz/generate/rules.h"
#include "fuzz/generate/support.h"

namespace temper::fuzz {
namespace {

using Chain = std::vector<Op>;

constexpr int64_t kMaxRowCount = 24;
constexpr int64_t kMaxColumnCount = 80;

// Each of these can consume the previous result of a chain.
constexpr Op kChainOps[] = {Op::permute,  Op::slice,    Op::reshape,    Op::cast,   Op::add,
                            Op::mul,      Op::silu,     Op::gelu_tanh,  Op::dot,    Op::linear,
                            Op::gelu_erf, Op::rms_norm, Op::layer_norm, Op::softmax};

// Returns the chains that inference compilers commonly have a fused kernel for.
std::vector<Chain> list_common_chains(Random& random) {
  using enum Op;
  const Op matmul = pick_one(random, {dot, dot, linear});
  const Op activation = pick_one(random, {silu, gelu_tanh, gelu_erf});
  const Op norm = pick_one(random, {rms_norm, rms_norm, layer_norm});
  return {
      {permute, dot},
      {slice, dot},
      {cast, matmul},
      {matmul, add},
      {matmul, mul},
      {matmul, activation},
      {matmul, add, activation},
      {matmul, cast},
      {dot, permute},
      {matmul, matmul},
      {matmul, activation, matmul},
      {activation, mul},
      {matmul, activation, mul},
      {norm, mul},
      {norm, mul, add},
      {add, norm},
      {norm, matmul},
      {mul, add},
      {cast, cast},
      {mul, softmax},
      {add, softmax},
      {mul, add, softmax},
      {softmax, dot},
      {dot, mul, add, softmax, dot},
  };
}

Chain draw_chain(Random& random, const Features& features) {
  const auto is_unavailable = [&](Op op) { return !can_generate(features, op); };
  if (random.next_bool(0.6)) {
    std::vector<Chain> chains = list_common_chains(random);
    std::erase_if(chains,
                  [&](const Chain& chain) { return std::ranges::any_of(chain, is_unavailable); });
    if (!chains.empty()) return random.choose(chains);
  }
  Chain ops(std::begin(kChainOps), std::end(kChainOps));
  std::erase_if(ops, is_unavailable);
  Chain chain(ops.empty() ? 0 : pick_one<size_t>(random, {2, 2, 3, 3, 4}));
  for (Op& op : chain) op = random.choose(ops);
  return chain;
}

// Extends a chain. Its value always has rank 2 or more, and every other operand is a new input.
class ChainBuilder {
 public:
  explicit ChainBuilder(GraphBuilder& builder)
      : builder_(builder),
        random_(builder.get_random()),
        has_exact_inputs_(random_.next_bool(0.5)) {}

  void build_chain(const Chain& chain) {
    const bool can_narrow = !requires_f32_rows(chain.front()) && random_.next_bool(0.5);
    const ElementType element = can_narrow ? builder_.draw_float_type() : ElementType::f32;
    Value value = builder_.add_leaf(Op::input, {element, draw_input_shape()}, draw_fill());
    for (size_t index = 0; index < chain.size(); ++index) {
      const bool precedes_softmax = index + 1 < chain.size() && chain[index + 1] == Op::softmax;
      value = add_step(chain[index], value, precedes_softmax);
    }
  }

 private:
  static bool requires_f32_rows(Op op) { return get_definition(op).kind == OpKind::contiguous; }

  // Sums and products of small integers are exact, so their bound is 0 at any depth.
  Fill draw_fill() {
    return has_exact_inputs_ ? pick_one(random_, {Fill::integers, Fill::signs}) : Fill::normal;
  }

  int64_t draw_extent(int64_t limit) {
    return random_.next_bool(0.5) ? random_.next_in_range(2, limit) : builder_.draw_extent(limit);
  }

  Extents draw_input_shape() {
    const auto batch_rank = pick_one<size_t>(random_, {0, 0, 0, 1, 2});
    Extents shape =
        builder_.draw_shape(std::min(batch_rank, builder_.get_features().max_rank - 2), 4);
    const int64_t row_count = draw_extent(kMaxRowCount);
    shape.push_back(row_count);
    // Confusing the two axes of a square matrix raises no shape error.
    shape.push_back(random_.next_bool(0.25) ? row_count : draw_extent(kMaxColumnCount));
    return shape;
  }

  Value add_operand(const TensorType& type, Op consumer) {
    return builder_.add_input_operand(type, get_definition(consumer).kind, draw_fill());
  }

  Value add_step(Op op, Value input, bool precedes_softmax) {
    if (requires_f32_rows(op) && (input.element != ElementType::f32 || !input.is_contiguous)) {
      if (!builder_.get_features().has(Op::cast)) return input;
      input = add_cast(builder_, input, ElementType::f32);
    }
    if (op == Op::permute) return add_transpose(input);
    if (op == Op::slice) return add_random_slice(builder_, input);
    if (op == Op::reshape) return add_flatten(input);
    if (op == Op::cast) return add_cast(builder_, input, builder_.draw_float_type());
    if (op == Op::dot || op == Op::linear) return add_matmul(op, input);
    if (op == Op::rms_norm || op == Op::layer_norm) return add_norm(op, input);
    if (op == Op::add || op == Op::mul) return add_binary(op, input, precedes_softmax);
    return builder_.add_op(op, {input}, input);
  }

  Value add_transpose(const Value& input) {
    std::vector<int64_t> axes(input.get_rank());
    std::iota(axes.begin(), axes.end(), 0);
    std::iter_swap(axes.end() - 2, axes.end() - 1);
    if (random_.next_bool(0.2)) shuffle(random_, axes);
    return builder_.add_permute(input, axes);
  }

  Value add_flatten(const Value& input) {
    const int64_t column_count = input.shape.back();
    const std::vector<int64_t> shape = {input.get_element_count() / column_count, column_count};
    Value value = builder_.add_op(Op::reshape, {input}, {input.element, Extents(shape)});
    builder_.get_node(value).shape = shape;
    return value;
  }

  // Multiplies `input` by a new matrix, giving `column_count` columns.
  Value add_projection(Op op, const Value& input, int64_t column_count) {
    const int64_t k_extent = input.shape.back();
    const Value matrix =
        op == Op::dot ? add_operand({input.element, {k_extent, column_count}}, op)
                      : builder_.add_leaf(Op::weights, {input.element, {column_count, k_extent}},
                                          draw_fill());
    TensorType type{ElementType::f32, input.shape};
    type.shape.back() = column_count;
    return builder_.add_op(op, {input, matrix}, type);
  }

  Value add_matmul(Op op, const Value& input) {
    if (op == Op::dot && random_.next_bool(0.3)) {
      const size_t row_axis = input.get_rank() - 2;
      TensorType type{ElementType::f32, input.shape};
      type.shape[row_axis] = draw_extent(kMaxRowCount);
      const Value left =
          add_operand({input.element, {type.shape[row_axis], input.shape[row_axis]}}, op);
      return builder_.add_op(op, {left, input}, type);
    }
    const Value value = add_projection(op, input, draw_extent(kMaxColumnCount));
    last_projection_ = {op, input, value};
    return value;
  }

  Value add_norm(Op op, const Value& input) {
    const TensorType type{ElementType::f32, {input.shape.back()}};
    const Value weight = add_operand(type, op);
    const Value value = op == Op::rms_norm
                            ? builder_.add_op(op, {input, weight}, input)
                            : builder_.add_op(op, {input, weight, add_operand(type, op)}, input);
    builder_.get_node(value).epsilon = pick_one(random_, {1e-5F, 1e-6F, 0.5F});
    return value;
  }

  // Returns a bias, a residual, a per-row value, a scalar, or a shape that repeats along one axis.
  Extents draw_operand_shape(const Extents& shape) {
    if (!builder_.get_features().has(Feature::broadcasts)) return shape;
    Extents repeated = shape;
    repeated[random_.next_below(shape.size() - 1)] = 1;
    return pick_one<Extents>(random_, {{shape.back()},
                                       {shape.back()},
                                       shape,
                                       shape,
                                       repeated,
                                       repeated,
                                       {shape[shape.size() - 2], 1},
                                       {}});
  }

  Value add_second_operand(Op op, const Value& input, bool precedes_softmax) {
    // A gated activation multiplies two projections of one input.
    if (op == Op::mul && last_projection_ && last_projection_->result_type == input &&
        random_.next_bool(0.5)) {
      return add_projection(last_projection_->op, last_projection_->input, input.shape.back());
    }
    if (op == Op::add && precedes_softmax &&
        builder_.draw_feature(Feature::realistic_values, 0.5)) {
      return builder_.add_leaf(Op::input, input, builder_.draw_mask_fill());
    }
    return add_operand({input.element, draw_operand_shape(input.shape)}, op);
  }

  Value add_binary(Op op, const Value& input, bool precedes_softmax) {
    const Value operand = add_second_operand(op, input, precedes_softmax);
    return random_.next_bool(0.75) ? builder_.add_op(op, {input, operand}, input)
                                   : builder_.add_op(op, {operand, input}, input);
  }

  struct Projection {
    Op op;
    Value input;
    TensorType result_type;
  };

  GraphBuilder& builder_;
  Random& random_;
  bool has_exact_inputs_;
  std::optional<Projection> last_projection_;
};

}  // namespace

std::vector<CaseNode> draw_fusion_pattern(Random& random, const Features& features) {
  const Chain chain = draw_chain(random, features);
  if (chain.empty()) return {};
  // Each of these would split the chain into several kernels, or leave it no values.
  Features chain_features = features;
  for (const Feature feature :
       {Feature::pins, Feature::repeats, Feature::extra_outputs, Feature::empty_extents}) {
    chain_features.disable(feature);
  }
  GraphBuilder builder(random, chain_features, kMaxRowCount * kMaxColumnCount);
  ChainBuilder(builder).build_chain(chain);
  // Steps are skipped if their operand needs a cast that is not enabled.
  if (builder.get_nodes().size() == 1) return {};
  return std::move(builder.get_nodes());
}

}  // namespace temper::fuzz

#include "runtime/graph/shape_rules.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/graph/views.h"

namespace temper::shape_rules {
namespace {

using enum ElementType;

// Unless `condition` is true, throws `invalid_graph` with `rule` and the types of all `inputs`.
void require(bool condition, Inputs inputs, std::string_view rule) {
  if (condition) return;
  std::string found;
  for (const TensorType& input : inputs) found += (found.empty() ? "" : " and ") + to_string(input);
  fail(ErrorCode::invalid_graph, "{}, but got {}", rule, found);
}

bool has_type_and_rank(const TensorType& type, ElementType element, size_t rank) {
  return type.element == element && type.get_rank() == rank;
}

bool is_cache_type(ElementType type) { return is_float(type) || type == q8_0; }

void require_one_float_type(Inputs inputs) {
  require(is_any_float(inputs[0].element) && inputs[0].element == inputs.back().element, inputs,
          "needs floats of one type (types are never promoted: use cast)");
}

void require_one_scalar_type(Inputs inputs) {
  const auto has_first_type = [&](const TensorType& input) {
    return input.element == inputs[0].element;
  };
  require(std::ranges::all_of(inputs, has_first_type), inputs,
          "needs inputs of one type (types are never promoted: use cast)");
  require(is_scalar(inputs[0].element), inputs, "needs a scalar type");
}

Extents broadcast_shapes(const Extents& left, const Extents& right, Inputs inputs) {
  Extents shape = left.size() >= right.size() ? left : right;
  const Extents& shorter = left.size() >= right.size() ? right : left;
  for (size_t axis = 0; axis < shorter.size(); ++axis) {
    int64_t& extent = shape[shape.size() - shorter.size() + axis];
    require(extent == shorter[axis] || extent == 1 || shorter[axis] == 1, inputs,
            "needs shapes that broadcast");
    if (extent == 1) extent = shorter[axis];
  }
  return shape;
}

// Returns whether `shape` broadcasts to `target` without extending it.
bool broadcasts_to(const Extents& shape, const Extents& target) {
  return shape.size() <= target.size() &&
         std::equal(shape.begin(), shape.end(), target.end() - shape.size(),
                    [](int64_t extent, int64_t other) { return extent == other || extent == 1; });
}

Layout make_view_source_layout(Inputs inputs) {
  require_one_scalar_type(inputs);
  return Layout::make_contiguous(inputs[0]);
}

ElementType get_quotient_type(ElementType type) { return is_integral(type) ? f32 : type; }
ElementType get_sum_type(ElementType type) { return type == boolean ? i32 : type; }

Extents reduce_axes(Inputs inputs, const Extents& axes) {
  require_one_scalar_type(inputs);
  Extents shape = inputs[0].shape;
  std::array<bool, kMaxRank> is_reduced{};
  for (const int64_t entry : axes) {
    const size_t axis = resolve_axis(entry, shape.size());
    if (is_reduced[axis]) {
      fail(ErrorCode::invalid_graph, "axes {} lists axis {} twice", to_string(axes), axis);
    }
    is_reduced[axis] = true;
    shape[axis] = 1;
  }
  return shape;
}

void require_activation_type(Inputs inputs) {
  const ElementType x = inputs[0].element;
  const ElementType matrix = inputs[1].element;
  if (is_float(matrix)) {
    require(x == f32 || x == matrix, inputs,
            "needs activations of f32 or of the weights' type for float weights");
  } else {
    require(x == q8_activation && is_quantized_weight(matrix), inputs,
            "needs q8_activation activations for quantized weights (use cast)");
  }
}

// Checks what both attentions share. `sinks` has the input of that name, or is empty.
void check_score_parameters(Inputs sinks, int64_t head_count, const Attributes& attributes) {
  if (!sinks.empty() && sinks[0] != TensorType{f32, {head_count}}) {
    fail(ErrorCode::invalid_graph, "needs sinks of f32[{}], one for each head, but got {}",
         head_count, to_string(sinks[0]));
  }
  if (!std::isfinite(attributes.scale)) {
    fail(ErrorCode::invalid_graph, "scale is {}, but must be finite", attributes.scale);
  }
  const bool is_in_range = attributes.softcap >= 0x1p-20F && attributes.softcap <= 0x1p20F;
  if (attributes.softcap != 0 && !is_in_range) {
    fail(ErrorCode::invalid_graph, "softcap is {}, but must be 0, or from 2^-20 to 2^20",
         attributes.softcap);
  }
}

}  // namespace

TensorType infer_input_type(Inputs /*inputs*/, const Attributes& attributes) {
  const TensorType type{attributes.type, attributes.shape};
  require(is_scalar(type.element), {&type, 1},
          "must be f32, f16, bf16, f8_e4m3, f8_e5m2, i32 or bool");
  return type;
}

TensorType infer_weights_type(Inputs /*inputs*/, const Attributes& attributes) {
  const TensorType type{attributes.type, attributes.shape};
  require((type.get_rank() == 2 || type.get_rank() == 3) &&
              (is_float(type.element) || is_quantized_weight(type.element)),
          {&type, 1},
          "must be a matrix, or a stack of matrices, of f32, f16, bf16 or quantized blocks");
  return type;
}

TensorType infer_state_type(Inputs /*inputs*/, const Attributes& attributes) {
  const TensorType type{attributes.type, attributes.shape};
  require(is_cache_type(type.element), {&type, 1}, "must be of f32, f16, bf16 or q8_0");
  return type;
}

TensorType infer_permute_type(Inputs inputs, const Attributes& attributes) {
  return {inputs[0].element,
          permute_layout(make_view_source_layout(inputs), attributes.axes).shape};
}

TensorType infer_slice_type(Inputs inputs, const Attributes& attributes) {
  return {inputs[0].element,
          slice_layout(make_view_source_layout(inputs), attributes.start, attributes.stop).shape};
}

TensorType infer_reshape_type(Inputs inputs, const Attributes& attributes) {
  return {inputs[0].element, resolve_reshape(make_view_source_layout(inputs), attributes.shape)};
}

TensorType infer_cast_type(Inputs inputs, const Attributes& attributes) {
  const ElementType from = inputs[0].element;
  const ElementType to = attributes.type;
  const bool exists = (is_scalar(from) && is_scalar(to)) || (from == f32 && to == q8_activation);
  if (!exists) {
    fail(ErrorCode::invalid_graph, "there is no cast from {} to {}", get_name(from), get_name(to));
  }
  return {to, inputs[0].shape};
}

TensorType infer_elementwise_type(Inputs inputs, const Attributes& /*attributes*/) {
  require_one_scalar_type(inputs);
  return {inputs[0].element, broadcast_shapes(inputs[0].shape, inputs.back().shape, inputs)};
}

TensorType infer_signed_type(Inputs inputs, const Attributes& attributes) {
  require(inputs[0].element != boolean, inputs, "needs floats or i32");
  return infer_elementwise_type(inputs, attributes);
}

TensorType infer_comparison_type(Inputs inputs, const Attributes& attributes) {
  return {boolean, infer_elementwise_type(inputs, attributes).shape};
}

TensorType infer_where_type(Inputs inputs, const Attributes& attributes) {
  require(inputs[0].element == boolean, inputs, "needs a bool condition first");
  const TensorType choices = infer_elementwise_type(inputs.subspan(1), attributes);
  return {choices.element, broadcast_shapes(inputs[0].shape, choices.shape, inputs)};
}

TensorType infer_real_function_type(Inputs inputs, const Attributes& attributes) {
  return {get_quotient_type(inputs[0].element), infer_elementwise_type(inputs, attributes).shape};
}

TensorType infer_activation_type(Inputs inputs, const Attributes& /*attributes*/) {
  require_one_float_type(inputs);
  return inputs[0];
}

TensorType infer_softmax_type(Inputs inputs, const Attributes& /*attributes*/) {
  require(is_any_float(inputs[0].element) && inputs[0].get_rank() >= 1, inputs,
          "needs floats with at least one axis");
  return inputs[0];
}

TensorType infer_sum_type(Inputs inputs, const Attributes& attributes) {
  return {get_sum_type(inputs[0].element), reduce_axes(inputs, attributes.axes)};
}

TensorType infer_mean_type(Inputs inputs, const Attributes& attributes) {
  return {get_quotient_type(inputs[0].element), reduce_axes(inputs, attributes.axes)};
}

TensorType infer_max_type(Inputs inputs, const Attributes& attributes) {
  const Extents shape = reduce_axes(inputs, attributes.axes);
  for (const int64_t axis : attributes.axes) {
    require(inputs[0].shape[resolve_axis(axis, shape.size())] > 0, inputs,
            "needs at least one element along each reduced axis");
  }
  return {inputs[0].element, shape};
}

TensorType infer_cumsum_type(Inputs inputs, const Attributes& attributes) {
  require_one_scalar_type(inputs);
  resolve_axis(attributes.axis, inputs[0].get_rank());
  return {get_sum_type(inputs[0].element), inputs[0].shape};
}

TensorType infer_concat_type(Inputs inputs, const Attributes& attributes) {
  require_one_scalar_type(inputs);
  TensorType result = inputs[0];
  const size_t axis = resolve_axis(attributes.axis, result.get_rank());
  for (const TensorType& input : inputs.subspan(1)) {
    const int64_t previous_extent = std::exchange(result.shape[axis], input.shape[axis]);
    require(input == result, inputs, "needs shapes that differ only along `axis`");
    result.shape[axis] += previous_extent;
  }
  return result;
}

TensorType infer_top_k_type(Inputs inputs, const Attributes& attributes) {
  require_one_scalar_type(inputs);
  Extents shape = inputs[0].shape;
  require(!shape.empty() && shape.back() <= INT32_MAX, inputs,
          "needs a last axis whose indices fit in i32");
  if (attributes.k < 0 || attributes.k > shape.back()) {
    fail(ErrorCode::invalid_graph, "k is {}, but must be from 0 to the last extent, {}",
         attributes.k, shape.back());
  }
  shape.back() = attributes.k;
  return {i32, shape};
}

TensorType infer_take_along_axis_type(Inputs inputs, const Attributes& attributes) {
  require(is_scalar(inputs[0].element) && has_type_and_rank(inputs[1], i32, inputs[0].get_rank()),
          inputs, "needs a scalar type, and then i32 indices of the same rank");
  Extents shape = inputs[0].shape;
  shape[resolve_axis(attributes.axis, shape.size())] = 1;
  return {inputs[0].element, broadcast_shapes(shape, inputs[1].shape, inputs)};
}

TensorType infer_dense_attention_type(Inputs inputs, const Attributes& attributes) {
  const Extents& queries = inputs[0].shape;
  const Extents& keys = inputs[1].shape;
  const Extents& values = inputs[2].shape;
  const size_t rank = queries.size();
  require_one_float_type(inputs.first(1));
  require_one_float_type(inputs.subspan(1, 2));
  require(rank >= 2 && keys.size() == rank && values.size() == rank &&
              keys.back() == queries.back() && keys.first(rank - 1) == values.first(rank - 1),
          inputs.first(3),
          "needs the shapes [..., heads, queries, width], [..., KV heads, keys, width] and "
          "[..., KV heads, keys, value width], of one rank");
  const int64_t head_count = rank > 2 ? queries[rank - 3] : 1;
  if (rank > 2) {
    require(keys[rank - 3] > 0 && head_count % keys[rank - 3] == 0, inputs.first(2),
            "needs a KV head count that divides the head count");
    require(broadcasts_to(keys.first(rank - 3), queries.first(rank - 3)), inputs.first(2),
            "needs keys whose batch extents broadcast to those of the queries");
  }
  Extents shape = queries;
  shape.back() = keys[rank - 2];
  if (inputs.size() > 3) {
    const TensorType& mask = inputs[3];
    if ((!is_any_float(mask.element) && mask.element != boolean) ||
        !broadcasts_to(mask.shape, shape)) {
      fail(ErrorCode::invalid_graph, "needs a float or bool mask that broadcasts to {}, but got {}",
           to_string(shape), to_string(mask));
    }
  }
  const size_t sinks_position = std::min(inputs.size(), get_sinks_position(Op::dense_attention));
  check_score_parameters(inputs.subspan(sinks_position), head_count, attributes);
  shape.back() = values.back();
  return {inputs[0].element, shape};
}

TensorType infer_dot_type(Inputs inputs, const Attributes& /*attributes*/) {
  require_one_float_type(inputs);
  const Extents& left = inputs[0].shape;
  const Extents& right = inputs[1].shape;
  require(!left.empty() && !right.empty(), inputs, "needs shapes with at least one axis");
  const auto get_batch_rank = [](const Extents& shape) {
    return std::max<size_t>(shape.size(), 2) - 2;
  };
  require(left.back() == right[get_batch_rank(right)], inputs,
          "needs shapes [..., M, K] and [..., K, N] with the same K");
  Extents shape = broadcast_shapes(left.first(get_batch_rank(left)),
                                   right.first(get_batch_rank(right)), inputs);
  if (left.size() > 1) shape.push_back(left[left.size() - 2]);
  if (right.size() > 1) shape.push_back(right.back());
  return {f32, shape};
}

TensorType infer_norm_type(Inputs inputs, const Attributes& attributes) {
  const TensorType& rows = inputs[0];
  const auto has_row_width = [&](const TensorType& vector) {
    return vector == TensorType{f32, {rows.shape.back()}};
  };
  require(rows.element == f32 && rows.get_rank() >= 1 &&
              std::ranges::all_of(inputs.subspan(1), has_row_width),
          inputs, "needs the shapes f32[..., width] and then f32[width]");
  if (!std::isfinite(attributes.epsilon) || attributes.epsilon < 0) {
    fail(ErrorCode::invalid_graph, "epsilon is {}, but must be finite and not negative",
         attributes.epsilon);
  }
  return rows;
}

TensorType infer_rope_type(Inputs inputs, const Attributes& /*attributes*/) {
  const Extents& heads = inputs[0].shape;
  const Extents& cos_sin = inputs[1].shape;
  require(has_type_and_rank(inputs[0], f32, 3) && has_type_and_rank(inputs[1], f32, 3) &&
              cos_sin[0] == heads[0] && cos_sin[1] * 2 <= heads[2] && cos_sin[2] == 2,
          inputs,
          "needs the shapes f32[tokens, heads, width] and f32[tokens, pairs, 2], with at most "
          "width / 2 pairs");
  return inputs[0];
}

TensorType infer_gather_type(Inputs inputs, const Attributes& /*attributes*/) {
  const ElementType table = inputs[0].element;
  require((is_float(table) || is_quantized_weight(table)) && inputs[0].get_rank() == 2 &&
              has_type_and_rank(inputs[1], i32, 1),
          inputs, "needs a table of shape [rows, width] and ids i32[count]");
  return {f32, {inputs[1].shape[0], inputs[0].shape[1]}};
}

TensorType infer_linear_type(Inputs inputs, const Attributes& /*attributes*/) {
  const TensorType& rows = inputs[0];
  const TensorType& matrix = inputs[1];
  require(rows.get_rank() >= 1 && matrix.get_rank() == 2 && rows.shape.back() == matrix.shape[1],
          inputs, "needs the shapes [..., width] and [rows, width]");
  require_activation_type(inputs);
  Extents shape = rows.shape;
  shape.back() = matrix.shape[0];
  return {f32, shape};
}

TensorType infer_indexed_linear_type(Inputs inputs, const Attributes& /*attributes*/) {
  const Extents& x = inputs[0].shape;
  const Extents& experts = inputs[1].shape;
  const Extents& ids = inputs[2].shape;
  require(experts.size() == 3 && has_type_and_rank(inputs[2], i32, 2) &&
              (x == Extents{ids[0], experts[2]} || x == Extents{ids[0], 1, experts[2]} ||
               x == Extents{ids[0], ids[1], experts[2]}),
          inputs,
          "needs the shapes [tokens, width] or [tokens, 1 or count, width], [experts, rows, width] "
          "and i32[tokens, count]");
  require_activation_type(inputs.first(2));
  return {f32, {ids[0], ids[1], experts[1]}};
}

TensorType infer_cache_write_type(Inputs inputs, const Attributes& /*attributes*/) {
  const Extents& cache = inputs[0].shape;
  const int64_t token_count = inputs[2].shape[0];
  require(is_cache_type(inputs[0].element) && cache.size() == 4 &&
              has_type_and_rank(inputs[2], i32, 1) &&
              inputs[1] == TensorType{f32, {token_count, cache[1], cache[3]}},
          inputs,
          "needs the shapes [pages, heads, page_size, width], f32[tokens, heads, width] and "
          "i32[tokens]");
  return inputs[0];
}

TensorType infer_attention_type(Inputs inputs, const Attributes& attributes) {
  const Extents& queries = inputs[0].shape;
  const Extents& cache = inputs[1].shape;
  require(has_type_and_rank(inputs[0], f32, 3) && is_cache_type(inputs[1].element) &&
              cache.size() == 4 && inputs[2] == inputs[1] && cache[3] == queries[2] &&
              has_type_and_rank(inputs[3], i32, 2) && inputs[4] == TensorType{i32, {queries[0], 3}},
          inputs,
          "needs the shapes f32[tokens, heads, width], [pages, KV heads, page_size, width] "
          "twice, i32[sequences, entries] and i32[tokens, 3]");
  require(cache[1] > 0 && cache[2] > 0 && queries[1] % cache[1] == 0, inputs.first(2),
          "needs pages that are not empty, and a KV head count that divides the head count");
  check_score_parameters(inputs.subspan(get_sinks_position(Op::attention)), queries[1], attributes);
  return inputs[0];
}

}  // namespace temper::shape_rules

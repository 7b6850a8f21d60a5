#include "runtime/graph/op.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/names.h"
#include "runtime/graph/shape_rules.h"

namespace temper {

OpDefinition get_definition(Op op) {
  using enum OpKind;
  using namespace shape_rules;
  switch (op) {
    case Op::input: return {"input", 0, leaf, "type shape", infer_input_type};
    case Op::weights: return {"weights", 0, leaf, "type shape", infer_weights_type};
    case Op::state: return {"state", 0, leaf, "type shape", infer_state_type};
    case Op::permute: return {"permute", 1, view, "axes", infer_permute_type};
    case Op::slice: return {"slice", 1, view, "start stop", infer_slice_type};
    case Op::reshape: return {"reshape", 1, view, "shape", infer_reshape_type};
    case Op::cast: return {"cast", 1, strided, "type", infer_cast_type};
    case Op::add: return {"add", 2, elementwise, "", infer_elementwise_type};
    case Op::sub: return {"sub", 2, elementwise, "", infer_signed_type};
    case Op::mul: return {"mul", 2, elementwise, "", infer_elementwise_type};
    case Op::maximum: return {"maximum", 2, elementwise, "", infer_elementwise_type};
    case Op::minimum: return {"minimum", 2, elementwise, "", infer_elementwise_type};
    case Op::less: return {"less", 2, elementwise, "", infer_comparison_type};
    case Op::where: return {"where", 3, elementwise, "", infer_where_type};
    case Op::relu: return {"relu", 1, elementwise, "", infer_signed_type};
    case Op::div: return {"div", 2, elementwise, "", infer_real_function_type};
    case Op::exp: return {"exp", 1, elementwise, "", infer_real_function_type};
    case Op::log: return {"log", 1, elementwise, "", infer_real_function_type};
    case Op::sqrt: return {"sqrt", 1, elementwise, "", infer_real_function_type};
    case Op::rsqrt: return {"rsqrt", 1, elementwise, "", infer_real_function_type};
    case Op::tanh: return {"tanh", 1, elementwise, "", infer_real_function_type};
    case Op::sigmoid: return {"sigmoid", 1, elementwise, "", infer_real_function_type};
    case Op::silu: return {"silu", 1, elementwise, "", infer_activation_type};
    case Op::gelu_tanh: return {"gelu_tanh", 1, elementwise, "", infer_activation_type};
    case Op::gelu_erf: return {"gelu_erf", 1, elementwise, "", infer_activation_type};
    case Op::softmax: return {"softmax", 1, strided, "", infer_softmax_type};
    case Op::sum: return {"sum", 1, strided, "axes", infer_sum_type};
    case Op::mean: return {"mean", 1, strided, "axes", infer_mean_type};
    case Op::max: return {"max", 1, strided, "axes", infer_max_type};
    case Op::cumsum: return {"cumsum", 1, strided, "axis", infer_cumsum_type};
    case Op::concat: return {"concat", 1, strided, "axis", infer_concat_type, kMaxArity - 1};
    case Op::top_k: return {"top_k", 1, strided, "k", infer_top_k_type};
    case Op::take_along_axis:
      return {"take_along_axis", 2, strided, "axis", infer_take_along_axis_type};
    case Op::dense_attention:
      return {"dense_attention", 3, strided, "scale softcap", infer_dense_attention_type, 2};
    case Op::dot: return {"dot", 2, strided, "precision", infer_dot_type};
    case Op::rms_norm: return {"rms_norm", 2, contiguous, "epsilon", infer_norm_type};
    case Op::layer_norm: return {"layer_norm", 3, contiguous, "epsilon", infer_norm_type};
    case Op::rope: return {"rope", 2, contiguous, "pairing", infer_rope_type};
    case Op::gather: return {"gather", 2, contiguous, "", infer_gather_type};
    case Op::linear: return {"linear", 2, contiguous, "", infer_linear_type};
    case Op::indexed_linear:
      return {"indexed_linear", 3, contiguous, "", infer_indexed_linear_type};
    case Op::cache_write: return {"cache_write", 3, contiguous, "", infer_cache_write_type};
    case Op::attention: break;
  }
  return {"attention", 5, contiguous, "scale softcap", infer_attention_type, 1};
}

bool reads_attribute(Op op, std::string_view name) {
  for (std::string_view rest = get_definition(op).attributes; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    if (word == name) return true;
    rest.remove_prefix(std::min(rest.size(), word.size() + 1));
  }
  return false;
}

bool accepts_input_count(Op op, size_t input_count) {
  const OpDefinition definition = get_definition(op);
  return input_count >= definition.arity &&
         input_count <= definition.arity + definition.optional_input_count;
}

void check_arity(Op op, size_t input_count) {
  if (accepts_input_count(op, input_count)) return;
  const OpDefinition definition = get_definition(op);
  const size_t arity = definition.arity;
  if (definition.optional_input_count > 0) {
    fail(ErrorCode::invalid_graph, "takes {} to {} inputs, but got {}", arity,
         arity + definition.optional_input_count, input_count);
  }
  fail(ErrorCode::invalid_graph, "takes {} input{}, but got {}", arity, arity == 1 ? "" : "s",
       input_count);
}

size_t resolve_axis(int64_t axis, size_t rank) {
  const auto axis_count = static_cast<int64_t>(rank);
  if (axis < -axis_count || axis >= axis_count) {
    fail(ErrorCode::invalid_graph, "axis {} is out of range for a tensor of rank {}", axis, rank);
  }
  return static_cast<size_t>(axis < 0 ? axis + axis_count : axis);
}

TensorType infer_result_type(Op op, std::span<const TensorType> inputs,
                             const Attributes& attributes) {
  check_arity(op, inputs.size());
  const TensorType result = get_definition(op).infer_type(inputs, attributes);
  validate_type(result);
  return result;
}

std::string_view get_name(Op op) { return get_definition(op).name; }

std::string_view get_name(Precision precision) {
  switch (precision) {
    case Precision::ieee: return "ieee";
    case Precision::tf32: return "tf32";
    case Precision::tf32x3: break;
  }
  return "tf32x3";
}

std::string_view get_name(RopePairing pairing) {
  return pairing == RopePairing::adjacent ? "adjacent" : "halves";
}

std::optional<Op> parse_op(std::string_view name) { return find_enum_by_name(name, kLastOp); }

std::optional<Precision> parse_precision(std::string_view name) {
  return find_enum_by_name(name, Precision::tf32x3);
}

}  // namespace temper

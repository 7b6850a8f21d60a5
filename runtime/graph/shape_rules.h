// The shape rule of each op: OpDefinition::infer_type.
#pragma once

#include <span>

#include "runtime/graph/op.h"

namespace temper::shape_rules {

using Inputs = std::span<const TensorType>;

TensorType infer_input_type(Inputs inputs, const Attributes& attributes);
TensorType infer_weights_type(Inputs inputs, const Attributes& attributes);
TensorType infer_state_type(Inputs inputs, const Attributes& attributes);
TensorType infer_permute_type(Inputs inputs, const Attributes& attributes);
TensorType infer_slice_type(Inputs inputs, const Attributes& attributes);
TensorType infer_reshape_type(Inputs inputs, const Attributes& attributes);
TensorType infer_cast_type(Inputs inputs, const Attributes& attributes);
TensorType infer_elementwise_type(Inputs inputs, const Attributes& attributes);
TensorType infer_signed_type(Inputs inputs, const Attributes& attributes);
TensorType infer_comparison_type(Inputs inputs, const Attributes& attributes);
TensorType infer_where_type(Inputs inputs, const Attributes& attributes);
TensorType infer_real_function_type(Inputs inputs, const Attributes& attributes);
TensorType infer_activation_type(Inputs inputs, const Attributes& attributes);
TensorType infer_softmax_type(Inputs inputs, const Attributes& attributes);
TensorType infer_sum_type(Inputs inputs, const Attributes& attributes);
TensorType infer_mean_type(Inputs inputs, const Attributes& attributes);
TensorType infer_max_type(Inputs inputs, const Attributes& attributes);
TensorType infer_cumsum_type(Inputs inputs, const Attributes& attributes);
TensorType infer_concat_type(Inputs inputs, const Attributes& attributes);
TensorType infer_top_k_type(Inputs inputs, const Attributes& attributes);
TensorType infer_take_along_axis_type(Inputs inputs, const Attributes& attributes);
TensorType infer_dense_attention_type(Inputs inputs, const Attributes& attributes);
TensorType infer_dot_type(Inputs inputs, const Attributes& attributes);
TensorType infer_norm_type(Inputs inputs, const Attributes& attributes);
TensorType infer_rope_type(Inputs inputs, const Attributes& attributes);
TensorType infer_gather_type(Inputs inputs, const Attributes& attributes);
TensorType infer_linear_type(Inputs inputs, const Attributes& attributes);
TensorType infer_indexed_linear_type(Inputs inputs, const Attributes& attributes);
TensorType infer_cache_write_type(Inputs inputs, const Attributes& attributes);
TensorType infer_attention_type(Inputs inputs, const Attributes& attributes);

}  // namespace temper::shape_rules

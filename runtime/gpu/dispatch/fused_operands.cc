#include "runtime/gpu/dispatch/fused_operands.h"

namespace temper::gpu {

using Role = FusionRole;

kernels::RowPrologue FusedOperands::make_prologue() const {
  kernels::RowPrologue prologue{
      .x = get_value_input<float>(0),
      .width = static_cast<int>(fusion_.nodes[0].get_value_layout().shape.back()),
      .input_norm = make_norm(Role::input_norm),
      .norm = make_norm(Role::row_norm),
      .quantizes = fusion_.has_role(Role::input_quantization),
      .quantized_output = find_output<blocks::Q8Activation>(Role::input_quantization)};
  for (const Role role : {Role::input_addition, Role::input_product}) {
    if (const auto index = fusion_.find_node(role)) {
      prologue.other = get_other_input(*index);
      prologue.combined_output = find_output<float>(role);
    }
  }
  if (const auto index = fusion_.find_node(Role::input_activation)) {
    prologue.is_gated = true;
    prologue.activation = fusion_.nodes[*index].request.op;
    prologue.activation_output = find_output<float>(Role::input_activation);
  }
  return prologue;
}

kernels::RmsNormOperands FusedOperands::make_norm(FusionRole role, size_t branch) const {
  const auto index = fusion_.find_node(role, branch);
  if (!index) return {};
  return {pointers_.nodes[*index].get_input<float>(1),
          fusion_.nodes[*index].request.attributes.epsilon, find_output<float>(role, branch)};
}

kernels::Projection FusedOperands::make_projection(size_t branch) const {
  const size_t linear = fusion_.get_node_index(Role::linear, branch);
  kernels::Projection projection{.weights = pointers_.nodes[linear].inputs[1],
                                 .row_count = fusion_.nodes[linear].request.output.shape.back(),
                                 .output = find_output<float>(Role::linear, branch)};
  if (const auto index = fusion_.find_node(Role::addition, branch)) {
    projection.addend = get_other_input(*index);
    projection.addend_stride = fusion_.nodes[*index].get_addend_stride();
    projection.sum_output = find_output<float>(Role::addition, branch);
  }
  return projection;
}

kernels::HeadEpilogue FusedOperands::make_head_epilogue(size_t branch) const {
  kernels::HeadEpilogue heads;
  for (size_t index = 0; index < fusion_.nodes.size(); ++index) {
    const FusedNode& node = fusion_.nodes[index];
    if (node.branch != branch || node.role < Role::head_norm || node.role > Role::cache_write) {
      continue;
    }
    const OperandPointers& pointers = pointers_.nodes[index];
    heads.head_count = static_cast<int>(node.get_value_layout().shape[1]);
    heads.head_dim = static_cast<int>(node.get_value_layout().shape[2]);
    if (node.role == Role::rope) {
      heads.cos_sin = pointers.get_input<float>(1);
      heads.pair_count = static_cast<int>(node.request.inputs[1].shape[1]);
      heads.pairing = node.request.attributes.pairing;
      heads.rope_output = pointers.get_output<float>();
    } else if (node.role == Role::cache_write) {
      const Layout& cache = node.request.output;
      heads.cache = {pointers.output, cache.element};
      heads.slots = pointers.get_input<int32_t>(2);
      heads.page_size = static_cast<int>(cache.shape[2]);
      heads.slot_count = cache.shape[0] * cache.shape[2];
    }
  }
  return heads;
}

kernels::GateEpilogue FusedOperands::make_gate() const {
  const auto index = fusion_.find_first_node(Role::activation);
  if (!index) return {};
  return {fusion_.nodes[*index].request.op, pointers_.nodes[*index].get_output<float>(),
          find_output<float>(Role::product), find_output<blocks::Q8Activation>(Role::quantization)};
}

}  // namespace temper::gpu

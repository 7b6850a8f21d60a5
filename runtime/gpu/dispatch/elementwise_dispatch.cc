#include <algorithm>

#include "runtime/gpu/dispatch/kernel_selectors.h"

namespace temper::gpu::selectors {
namespace {

using kernels::ThreadGroups;

template <int kWidth>
LaunchPlan plan_elementwise_kernel(const KernelRequest& request, const DeviceInfo& device) {
  const Layout& first = request.inputs.front();
  const Layout& second = request.inputs.back();
  const Extents& shape = request.output.shape;
  const kernels::Elementwise<kWidth> kernel{
      .op = request.op,
      .first = {.type = first.element},
      .second = {.type = second.element},
      .output = {.type = request.output.element},
      .value_count = request.output.get_element_count(),
      .axes = merge_axes(shape, get_broadcast_strides(first, shape),
                         get_broadcast_strides(second, shape))};
  return {{make_launch_step(make_grid_for_items(device, kernel.value_count / kWidth), kernel,
                            [](auto& bound, const OperandPointers& pointers) {
                              bound.first.data = pointers.inputs[0];
                              bound.second.data = pointers.inputs[1];
                              bound.output.data = pointers.output;
                            })}};
}

// Returns whether kernels::Elementwise computes `request`.
bool is_float_op_or_copy(const KernelRequest& request) {
  const ElementType first = request.inputs[0].element;
  const ElementType output = request.output.element;
  return (is_float(first) && is_float(output)) || (request.op == Op::cast && first == output);
}

LaunchPlan plan_scalar_elementwise(const KernelRequest& request, const DeviceInfo& device) {
  const size_t first = request.op == Op::where ? 1 : 0;
  const size_t second = request.inputs.size() - 1;
  const Extents& shape = request.output.shape;
  const auto get_strides = [&](size_t position) {
    return get_broadcast_strides(request.inputs[position], shape);
  };
  const kernels::ScalarElementwise kernel{
      .op = request.op,
      .first = {.type = request.inputs[first].element},
      .second = {.type = request.inputs[second].element},
      .condition = {.type = ElementType::boolean},
      .output = {.type = request.output.element},
      .value_count = request.output.get_element_count(),
      .axes = merge_axes(shape, get_strides(first), get_strides(second)),
      .condition_axes = merge_axes(shape, get_strides(0), {})};
  return {{make_launch_step(make_grid_for_items(device, kernel.value_count), kernel,
                            [first, second](auto& bound, const OperandPointers& pointers) {
                              bound.condition.data = pointers.inputs[0];
                              bound.first.data = pointers.inputs[first];
                              bound.second.data = pointers.inputs[second];
                              bound.output.data = pointers.output;
                            })}};
}

LaunchPlan plan_activation_quantization(const KernelRequest& request, const DeviceInfo& device) {
  const Layout& x = request.inputs[0];
  Extents shape = x.shape;
  Extents strides = x.strides;
  shape.back() /= kernels::kSubBlockSize;
  strides.back() *= kernels::kSubBlockSize;
  const kernels::QuantizeActivations kernel{.block_count = shape.get_product(),
                                            .stride = x.strides.back(),
                                            .block_axes = merge_axes(shape, strides, strides)};
  return {{make_launch_step(make_grid_for_items(device, kernel.block_count), kernel,
                            [](auto& bound, const OperandPointers& pointers) {
                              bound.x = pointers.get_input<float>(0);
                              bound.output = pointers.get_output<blocks::Q8Activation>();
                            })}};
}

template <class Kernel>
LaunchPlan plan_norm(Grid grid, const Kernel& kernel) {
  return {{make_launch_step(grid, kernel, [](Kernel& bound, const OperandPointers& pointers) {
    bound.x = pointers.get_input<float>(0);
    bound.weight = pointers.get_input<float>(1);
    bound.bias = pointers.get_input<float>(2);
    bound.output = pointers.get_output<float>();
  })}};
}

// Returns whether `thread_groups` can keep each row of the norm `request` in vec4 registers.
bool is_vec4_rms_norm(const KernelRequest& request, ThreadGroups thread_groups) {
  const int64_t row_size = request.output.shape.back();
  return request.op == Op::rms_norm && thread_groups.size > 1 &&
         (row_size | request.inputs[0].offset | request.inputs[1].offset) % 4 == 0 &&
         row_size <= int64_t{4} * kernels::Vec4RmsNorm::kMaxLoadCount * thread_groups.size;
}

LaunchPlan plan_row_reduction(const KernelRequest& request, const DeviceInfo& device,
                              ThreadGroups thread_groups) {
  const Layout& x = request.inputs[0];
  const int64_t row_size = x.shape.back();
  const int64_t row_count = x.get_element_count() / row_size;
  const Grid grid = make_grid_for_groups(device, row_count, thread_groups);
  if (request.op == Op::softmax) {
    const kernels::Softmax kernel{
        .x = {.type = x.element},
        .output = {.type = x.element},
        .row_count = row_count,
        .row_size = row_size,
        .stride = x.strides.back(),
        .row_axes = merge_axes(x.shape.first(x.get_rank() - 1), x.strides, x.strides),
        .groups = thread_groups};
    return {{make_launch_step(grid, kernel, [](auto& bound, const OperandPointers& pointers) {
      bound.x.data = pointers.inputs[0];
      bound.output.data = pointers.output;
    })}};
  }
  const kernels::Norm kernel{.row_count = row_count,
                             .row_size = row_size,
                             .epsilon = request.attributes.epsilon,
                             .groups = thread_groups};
  return is_vec4_rms_norm(request, thread_groups) ? plan_norm(grid, kernels::Vec4RmsNorm{kernel})
                                                  : plan_norm(grid, kernel);
}

template <class Kernel>
LaunchPlan plan_rope(const KernelRequest& request, const DeviceInfo& device, int values_per_item) {
  const Kernel kernel{kernels::Rope{.value_count = request.output.get_element_count(),
                                    .head_count = request.output.shape[1],
                                    .head_dim = request.output.shape[2],
                                    .pair_count = request.inputs[1].shape[1],
                                    .pairing = request.attributes.pairing}};
  return {{make_launch_step(make_grid_for_items(device, kernel.value_count / values_per_item),
                            kernel, [](Kernel& bound, const OperandPointers& pointers) {
                              bound.x = pointers.get_input<float>(0);
                              bound.cos_sin = pointers.get_input<float>(1);
                              bound.output = pointers.get_output<float>();
                            })}};
}

}  // namespace

KernelSelection select_vec4_quantization(const KernelRequest& request, const DeviceInfo& device) {
  const Layout& x = request.inputs[0];
  if (request.output.element != ElementType::q8_activation) {
    return RejectionReason{"requires a q8_activation output"};
  }
  if (!x.is_contiguous() || x.offset % 4 != 0) {
    return RejectionReason{"requires a contiguous input with 4-element alignment"};
  }
  using Kernel = kernels::Vec4QuantizeActivations;
  const Kernel kernel{.block_count = x.get_element_count() / kernels::kSubBlockSize};
  return LaunchPlan{
      {make_launch_step(make_grid_for_groups(device, kernel.block_count, Kernel::get_groups()),
                        kernel, [](Kernel& bound, const OperandPointers& pointers) {
                          bound.x = pointers.get_input<float>(0);
                          bound.output = pointers.get_output<blocks::Q8Activation>();
                        })}};
}

KernelSelection select_vec4_elementwise(const KernelRequest& request, const DeviceInfo& device) {
  if (!is_float_op_or_copy(request)) return RejectionReason{"requires f32, f16 or bf16, or a copy"};
  const auto is_aligned = [&](const Layout& input) {
    return is_vec4_readable(input, request.output.shape);
  };
  if (!std::ranges::all_of(request.inputs, is_aligned))
    return RejectionReason{"requires 4-element alignment"};
  return plan_elementwise_kernel<4>(request, device);
}

LaunchPlan plan_portable_elementwise(const KernelRequest& request, const DeviceInfo& device) {
  if (is_float_op_or_copy(request)) return plan_elementwise_kernel<1>(request, device);
  return is_scalar(request.output.element) ? plan_scalar_elementwise(request, device)
                                           : plan_activation_quantization(request, device);
}

KernelSelection select_group_row_reduction(const KernelRequest& request, const DeviceInfo& device) {
  const ThreadGroups thread_groups =
      choose_thread_groups(request.output.shape.back(), 8, kernels::kMaxThreadsPerBlock);
  if (thread_groups.size == 1) return RejectionReason{"requires rows of at least 16 values"};
  return plan_row_reduction(request, device, thread_groups);
}

LaunchPlan plan_portable_row_reduction(const KernelRequest& request, const DeviceInfo& device) {
  return plan_row_reduction(request, device, {});
}

KernelSelection select_vec4_rope(const KernelRequest& request, const DeviceInfo& device) {
  const Layout& x = request.inputs[0];
  const Layout& cos_sin = request.inputs[1];
  if ((x.shape[2] | x.offset | cos_sin.shape[1] | cos_sin.offset) % 4 != 0)
    return RejectionReason{"requires 4-element alignment"};
  return plan_rope<kernels::Vec4Rope>(request, device, 4);
}

LaunchPlan plan_portable_rope(const KernelRequest& request, const DeviceInfo& device) {
  return plan_rope<kernels::Rope>(request, device, 1);
}

LaunchPlan plan_portable_gather(const KernelRequest& request, const DeviceInfo& device) {
  const Layout& table = request.inputs[0];
  const int64_t values_per_item = is_float(table.element) ? 1 : kernels::kSubBlockSize;
  const kernels::Gather kernel{.table = {.type = table.element},
                               .row_count = table.shape[0],
                               .items_per_row = table.shape[1] / values_per_item,
                               .item_count = request.output.get_element_count() / values_per_item};
  return {{make_launch_step(make_grid_for_items(device, kernel.item_count), kernel,
                            [](auto& bound, const OperandPointers& pointers) {
                              bound.table.data = pointers.inputs[0];
                              bound.ids = pointers.get_input<int32_t>(1);
                              bound.output = pointers.get_output<float>();
                            })}};
}

}  // namespace temper::gpu::selectors

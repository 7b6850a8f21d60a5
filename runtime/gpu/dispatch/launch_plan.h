// The result of kernel selection: the commands that compute a request once its pointers are known.
#pragma once

#include <array>
#include <functional>
#include <string_view>
#include <variant>
#include <vector>

#include "runtime/gpu/command.h"
#include "runtime/gpu/features.h"
#include "runtime/graph/device.h"

namespace temper::gpu {

// The GPU for which a kernel is selected.
struct DeviceInfo {
  const Features& features;
  const Driver& driver;
};

// The device pointers of one launch, by value.
struct OperandPointers {
  std::array<std::byte*, kMaxArity> inputs{};
  std::byte* output = nullptr;
  std::byte* workspace = nullptr;
  // Of a fused launch: the pointers of each node. The members above are those of the last.
  std::vector<OperandPointers> nodes;

  template <class T>
  const T* get_input(size_t index) const {
    return reinterpret_cast<const T*>(inputs[index]);
  }
  template <class T>
  T* get_output() const {
    return reinterpret_cast<T*>(output);
  }

  bool operator==(const OperandPointers&) const = default;
};

// A plan refers to no particular GPU, so any GPU with the same features can run it.
struct LaunchPlan {
  using Work = decltype(Command::work);
  using Step = std::function<Work(const OperandPointers&)>;

  std::vector<Step> steps;
  Precision precision = Precision::ieee;
  bool uses_tensor_cores = false;
  size_t workspace_bytes = 0;
  OperandRounding operand_rounding = OperandRounding::none;
  // These two are set by `select_kernel`.
  std::string_view name;
  std::string_view family;  // Of a portable kernel only.
};

// The precondition that failed. `reason` is printed after the kernel name: "requires f32 operands".
struct RejectionReason {
  std::string_view reason;
};

using KernelSelection = std::variant<LaunchPlan, RejectionReason>;

// Returns a step that copies `kernel`, calls bind(copy, pointers) to set its pointers, and launches
// it on `grid`.
template <class Kernel, class Bind>
LaunchPlan::Step make_launch_step(Grid grid, const Kernel& kernel, const Bind& bind) {
  return [grid, kernel, bind](const OperandPointers& pointers) -> LaunchPlan::Work {
    Kernel bound = kernel;
    bind(bound, pointers);
    return KernelLaunch{grid, bound};
  };
}

// Return a grid for `item_count` items, with one thread, one thread group or one block per item.
Grid make_grid_for_items(const DeviceInfo& device, int64_t item_count);
Grid make_grid_for_groups(const DeviceInfo& device, int64_t item_count,
                          kernels::ThreadGroups thread_groups);
Grid make_grid_for_blocks(const DeviceInfo& device, int64_t item_count, int thread_count,
                          int shared_bytes);

// Returns the threads of a block that has work for `thread_count`: complete warps, within the
// limit.
int choose_block_size(int64_t thread_count);

// Returns the largest power-of-two group, of at most `max_group_size` threads, in which each thread
// gets `work_per_thread` of the `work_count` elements.
kernels::ThreadGroups choose_thread_groups(int64_t work_count, int64_t work_per_thread,
                                           int max_group_size);

// Returns the axes for iterating over `shape` with the strides `first` and `second`. Adjacent axes
// that are contiguous in both are merged.
kernels::StridedAxes merge_axes(const Extents& shape, const Extents& first, const Extents& second);

// Returns whether `layout`, broadcast to `shape`, can be read with aligned 4-element loads along
// the last axis.
bool is_vec4_readable(const Layout& layout, const Extents& shape);

}  // namespace temper::gpu

// Builds one plan from several launches and cuBLASLt products that pass data through its workspace.
#pragma once

#include <array>
#include <optional>

#include "runtime/gpu/dispatch/launch_plan.h"

namespace temper::gpu {

// A byte offset into one of the buffers of a launch.
struct Location {
  enum class Buffer : uint8_t { first_input, second_input, output, workspace };

  Buffer buffer;
  int64_t offset = 0;

  static Location output() { return {Buffer::output}; }
  Location operator+(int64_t bytes) const { return {buffer, offset + bytes}; }

  template <class T = std::byte>
  T* resolve(const OperandPointers& pointers) const {
    std::byte* const buffers[] = {pointers.inputs[0], pointers.inputs[1], pointers.output,
                                  pointers.workspace};
    return reinterpret_cast<T*>(buffers[static_cast<int>(buffer)] + offset);
  }
};

class PlanComposer {
 public:
  // Reserves `bytes` of the workspace, with the alignment of an allocation.
  Location allocate(size_t bytes);

  // The arguments are those of make_launch_step().
  template <class Kernel, class Bind>
  void append_launch(Grid grid, const Kernel& kernel, Bind bind) {
    plan_.steps.push_back(make_launch_step(grid, kernel, bind));
  }
  // Appends the steps of `part`, on `inputs` and `output`. Parts share their own workspace where it
  // is large enough.
  void append(KernelSelection part, std::array<Location, 2> inputs, Location output);

  // Returns the plan, or the reason of the first part that was rejected.
  KernelSelection finish(Precision precision, OperandRounding operand_rounding) &&;

 private:
  LaunchPlan plan_;
  Location part_workspace_{Location::Buffer::workspace};
  size_t part_workspace_bytes_ = 0;
  std::optional<RejectionReason> rejection_;
};

// Returns the largest power of two that divides `value`, up to the power of two `max_alignment`.
constexpr int64_t get_alignment(int64_t value, int64_t max_alignment) {
  return (value | max_alignment) & -(value | max_alignment);
}

// Completes `gemm` with an output whose columns are `output_stride` elements apart, and with a
// workspace. The plan reads b from input 0 and a from input 1, so its row-major output is b a.
KernelSelection select_gemm(Gemm gemm, int64_t output_stride, const DeviceInfo& device);

// output[batch, i, j] = the dot of left[batch, i] and right[batch, j], on tensor cores. The rows of
// both operands are `operand_stride` elements apart, and aligned to 16 bytes, as is the output.
struct RowProduct {
  ElementType type;  // f32 stands for TF32.
  int64_t batch_count = 1;
  int64_t left_row_count;
  int64_t right_row_count;
  int64_t depth;
  int64_t operand_stride = depth;
  int64_t output_stride = right_row_count;
  bool accumulates = false;  // Whether the product is added to the output.
};
KernelSelection select_row_product(const RowProduct& product, const DeviceInfo& device);

}  // namespace temper::gpu

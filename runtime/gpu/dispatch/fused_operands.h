// Translates the nodes of a Fusion, and their pointers, to the arguments of the fused kernels.
#pragma once

#include "runtime/gpu/dispatch/launch_plan.h"
#include "runtime/graph/fusion.h"

namespace temper::gpu {

class FusedOperands {
 public:
  FusedOperands(const Fusion& fusion, const OperandPointers& pointers)
      : fusion_(fusion), pointers_(pointers) {}

  // Returns the input that carries the pattern's value into node `index`.
  template <class T>
  const T* get_value_input(size_t index) const {
    return pointers_.nodes[index].get_input<T>(fusion_.nodes[index].value_input);
  }

  // Without a prologue, the result passes on the input of the first linear.
  kernels::RowPrologue make_prologue() const;
  kernels::RmsNormOperands make_norm(FusionRole role, size_t branch = 0) const;
  kernels::Projection make_projection(size_t branch) const;
  kernels::HeadEpilogue make_head_epilogue(size_t branch) const;
  kernels::GateEpilogue make_gate() const;

 private:
  // Returns null if there is no such node.
  template <class T>
  T* find_output(FusionRole role, size_t branch = 0) const {
    const auto index = fusion_.find_node(role, branch);
    return index ? pointers_.nodes[*index].get_output<T>() : nullptr;
  }
  const float* get_other_input(size_t index) const {
    return pointers_.nodes[index].get_input<float>(fusion_.nodes[index].get_other_input());
  }

  const Fusion& fusion_;
  const OperandPointers& pointers_;
};

}  // namespace temper::gpu

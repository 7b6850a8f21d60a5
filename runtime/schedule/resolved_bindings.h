// The bindings of one run, validated against its plan and indexed by node.
#pragma once

#include <span>
#include <vector>

#include "runtime/schedule/run.h"

namespace temper {

class ResolvedBindings {
 public:
  // Throws `invalid_argument` for a binding that is missing, repeated, unknown or of the wrong
  // kind.
  ResolvedBindings(const Plan& plan, const Bindings& bindings, std::span<Device* const> devices);

  const std::byte* get_input(NodeId node) const;
  std::byte* get_output(NodeId node) const;  // Null if the caller did not bind it.
  const PersistentTensor& get_persistent_tensor(NodeId node) const;

 private:
  const Plan& plan_;
  // Each is parallel to the corresponding vector of the plan.
  std::vector<const Bindings::Input*> inputs_;
  std::vector<const Bindings::Output*> outputs_;
  std::vector<const Bindings::Persistent*> persistent_tensors_;
};

}  // namespace temper

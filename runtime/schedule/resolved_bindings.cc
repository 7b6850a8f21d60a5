#include "runtime/schedule/resolved_bindings.h"

#include <algorithm>

#include "runtime/base/error.h"

namespace temper {
namespace {

template <class Declarations>
size_t find_position(const Declarations& declarations, NodeId node) {
  return static_cast<size_t>(std::ranges::lower_bound(declarations, node, {}, &GraphBinding::node) -
                             declarations.begin());
}

[[noreturn]] void throw_invalid_binding(const Plan& plan, NodeId node, std::string_view cause) {
  fail(ErrorCode::invalid_argument, "node {} {}", plan.names.describe(node), cause);
}

// Returns the element of `bindings` for each of `declarations`, or null, and calls `check` on each
// pair.
template <class Declarations, class Binding, class Check>
std::vector<const Binding*> match_bindings(const Plan& plan, const Declarations& declarations,
                                           const std::vector<Binding>& bindings,
                                           std::string_view role, Check check) {
  std::vector<const Binding*> matched(declarations.size());
  for (const Binding& binding : bindings) {
    const size_t position = find_position(declarations, binding.node);
    if (position == declarations.size() || declarations[position].node != binding.node) {
      throw_invalid_binding(plan, binding.node,
                            fmt::format("is bound as {}, but is not one", role));
    }
    if (matched[position] != nullptr) throw_invalid_binding(plan, binding.node, "is bound twice");
    check(declarations[position], binding);
    matched[position] = &binding;
  }
  return matched;
}

template <class Declarations, class Matched>
void require_all_bound(const Plan& plan, const Declarations& declarations, const Matched& matched) {
  for (size_t position = 0; position < declarations.size(); ++position) {
    if (matched[position] == nullptr)
      throw_invalid_binding(plan, declarations[position].node, "is not bound");
  }
}

}  // namespace

ResolvedBindings::ResolvedBindings(const Plan& plan, const Bindings& bindings,
                                   std::span<Device* const> devices)
    : plan_(plan) {
  const auto check_size = [&](const GraphBinding& declaration, const auto& binding) {
    const TensorType& type = plan.types[declaration.type_index];
    if (binding.bytes.size() != type.get_size_bytes()) {
      throw_invalid_binding(plan, declaration.node,
                            fmt::format("is {}, of {} bytes, but is bound to {}", to_string(type),
                                        type.get_size_bytes(), binding.bytes.size()));
    }
  };
  const auto check_persistent_tensor = [&](const PersistentBinding& declaration,
                                           const Bindings::Persistent& binding) {
    const Device* owning_device = devices[plan.buffers[declaration.buffer].device];
    const PersistentTensor* tensor = binding.tensor;
    if (tensor == nullptr) {
      throw_invalid_binding(plan, declaration.node, "is bound to a null tensor");
    }
    if (tensor->get_op() != declaration.op ||
        tensor->get_type() != plan.types[declaration.type_index] ||
        &tensor->get_device() != owning_device) {
      throw_invalid_binding(
          plan, declaration.node,
          fmt::format("is {} {} on {}, but is bound to {} {} on {}", get_name(declaration.op),
                      to_string(plan.types[declaration.type_index]), owning_device->get_name(),
                      get_name(tensor->get_op()), to_string(tensor->get_type()),
                      tensor->get_device().get_name()));
    }
  };
  inputs_ = match_bindings(plan, plan.inputs, bindings.inputs, "an input", check_size);
  outputs_ = match_bindings(plan, plan.outputs, bindings.outputs, "an output", check_size);
  persistent_tensors_ = match_bindings(plan, plan.persistent_tensors, bindings.persistent_tensors,
                                       "a persistent tensor", check_persistent_tensor);
  require_all_bound(plan, plan.inputs, inputs_);
  require_all_bound(plan, plan.persistent_tensors, persistent_tensors_);
}

const std::byte* ResolvedBindings::get_input(NodeId node) const {
  return inputs_[find_position(plan_.inputs, node)]->bytes.data();
}

std::byte* ResolvedBindings::get_output(NodeId node) const {
  const Bindings::Output* binding = outputs_[find_position(plan_.outputs, node)];
  return binding == nullptr ? nullptr : binding->bytes.data();
}

const PersistentTensor& ResolvedBindings::get_persistent_tensor(NodeId node) const {
  return *persistent_tensors_[find_position(plan_.persistent_tensors, node)]->tensor;
}

}  // namespace temper

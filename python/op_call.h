// One call of a user's kernel: its check against the reference, and the generation of its inputs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reference/check_output.h"
#include "runtime/graph/named_graph.h"

namespace temper::python {

// An op with valid attributes and a valid number of inputs.
struct OpCall {
  // Only the op and the attributes of `node` are read. Throws `invalid_graph`.
  OpCall(NamedNode node, size_t input_count);

  // Returns whether `inputs` satisfy the op's shape rule, and have no index out of range.
  bool accepts_inputs(std::span<const reference::TensorRef> inputs) const;

  Op op;
  Attributes attributes;
};

struct CheckOptions {
  Precision precision = Precision::ieee;
  bool uses_tensor_cores = false;
  reference::Tolerance tolerance;
  bool is_exhaustive = false;  // Otherwise a large `dot` or `linear` is sampled and checksummed.
};

struct CheckResult {
  bool passed = false;
  bool is_wrong = false;  // If neither, the bounds were too wide to tell.
  std::string message;
  reference::ComparisonStats stats;  // If it is wrong, `worst_ratio` is of the first wrong element.
};

// Checks `output`. If floats have types that the op does not take or yield, the kernel is held to
// computing in f32 and rounding once, to a type that is no narrower than its narrowest input.
// Throws `invalid_graph` if `inputs` violate the op's shape rule.
CheckResult check_call(const OpCall& call, std::span<const reference::TensorRef> inputs,
                       const reference::TensorRef& output, const CheckOptions& options);

struct GenerateOptions {
  ElementType type = ElementType::f32;
  bool allows_empty = false;
  bool allows_non_finite = false;
};

struct GeneratedCall {
  NamedNode node;
  std::vector<reference::Tensor> inputs;
};

// Draws attributes and inputs by the fuzzer's rule for `op`. Float inputs are of f32 or of
// `options.type`.
GeneratedCall generate_call(Op op, const GenerateOptions& options, uint64_t seed);

// Returns the op called `name`. Throws `invalid_graph` if there is none, or if it is a leaf.
Op find_op(const std::string& name);

}  // namespace temper::python

// Checks the operands that index into another tensor: ids, slots, page tables and ranges.
#pragma once

#include <span>

#include "reference/tensor.h"
#include "runtime/graph/op.h"

namespace temper::fuzz {

bool has_index_operands(Op op);

// Returns whether a node of `op` computes with i32 values, and not only with i32 indices. `operand`
// is the type of its first input that is not a condition.
bool has_integer_operands(Op op, ElementType operand, ElementType result);

// Returns whether a node of `op` reads an index outside the tensor that it addresses. Of `inputs`,
// only those of type i32 need bytes. A range whose end is before its start also counts.
bool has_out_of_range_indices(Op op, const Attributes& attributes,
                              std::span<const reference::Tensor> inputs);

}  // namespace temper::fuzz

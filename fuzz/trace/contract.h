// A target's precision contract: where it departs from runtime/graph/op.h on purpose. By default it
// does not. docs/protocol.md describes each field.
#pragma once

#include <map>

#include "reference/operation.h"

namespace temper::fuzz {

struct Contract {
  Precision f32 = Precision::ieee;     // What an f32 matmul may use without the case's permission.
  bool tensor_cores = false;           // On a GPU, for 16-bit and TF32 matmuls.
  bool reproducible = false;           // Requesting more outputs changes no bit of the others.
  reference::Relaxations relaxations;  // Its tolerance is unused: each op has its own.
  std::map<Op, reference::Tolerance> tolerances;

  reference::Relaxations get_relaxations(Op op) const;

  // In these two, `operand_type` is the element type of the node's last input.

  // Returns the coarsest precision that a node may use if its case permits `requested`.
  Precision get_permitted_precision(Op op, ElementType operand_type, Precision requested) const;
  // Returns the least accurate kernel that may compute a node in `precision`.
  KernelInfo infer_kernel(Op op, ElementType operand_type, Precision precision,
                          bool is_on_gpu) const;
};

// Whether `used` is at least as accurate as `permitted`.
bool is_precision_permitted(Precision used, Precision permitted);

}  // namespace temper::fuzz

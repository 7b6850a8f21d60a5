#include "fuzz/trace/contract.h"

namespace temper::fuzz {
namespace {

bool is_matmul(Op op) { return op == Op::dot || is_linear(op); }

}  // namespace

reference::Relaxations Contract::get_relaxations(Op op) const {
  reference::Relaxations result = relaxations;
  if (const auto entry = tolerances.find(op); entry != tolerances.end()) {
    result.tolerance = entry->second;
  }
  return result;
}

Precision Contract::get_permitted_precision(Op op, ElementType operand_type,
                                            Precision requested) const {
  if (!is_matmul(op) || operand_type != ElementType::f32) return Precision::ieee;
  return op == Op::dot && is_precision_permitted(f32, requested) ? requested : f32;
}

KernelInfo Contract::infer_kernel(Op op, ElementType operand_type, Precision precision,
                                  bool is_on_gpu) const {
  if (!is_matmul(op)) return {};
  const bool is_ieee_f32 = operand_type == ElementType::f32 && precision == Precision::ieee;
  return {.precision = precision, .uses_tensor_cores = tensor_cores && is_on_gpu && !is_ieee_f32};
}

bool is_precision_permitted(Precision used, Precision permitted) {
  return used == Precision::ieee || used == permitted || permitted == Precision::tf32;
}

}  // namespace temper::fuzz

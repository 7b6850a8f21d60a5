// The elementwise ops on i32, for CPU and GPU kernels.
#pragma once

#include "runtime/graph/op.h"
#include "runtime/graph/scalar_conversion.h"

namespace temper {

// Returns whether the elementwise `op` computes in integers if its first input has `type`. Every
// other op but `where` computes in f32, in which bool is exact.
constexpr bool uses_integer_arithmetic(Op op, ElementType type) {
  return type == ElementType::i32 && op >= Op::add && op <= Op::relu;
}

// Returns `op` of `left` and `right`, for an op that uses integer arithmetic.
constexpr int32_t apply_integer_op(Op op, int32_t left, int32_t right) {
  switch (op) {
    case Op::add: return add_scalars(left, right);
    case Op::sub: return static_cast<int32_t>(int64_t{left} - right);
    case Op::mul: return static_cast<int32_t>(int64_t{left} * right);
    case Op::maximum: return get_maximum(left, right);
    case Op::minimum: return get_minimum(left, right);
    case Op::less: return left < right ? 1 : 0;
    case Op::relu: return get_maximum(left, 0);
    case Op::input... Op::cast:
    case Op::where:
    case Op::div... kLastOp: break;
  }
  return left;
}

}  // namespace temper

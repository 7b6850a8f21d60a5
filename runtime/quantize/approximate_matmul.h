// A fast, approximate matmul with an unpacked weight matrix, for measuring activations.
#pragma once

#include <cstddef>
#include <span>

#include "runtime/base/thread_pool.h"
#include "runtime/cpu/instruction_set.h"
#include "runtime/graph/tensor.h"

namespace temper {

// The L2 norm to which each row of both operands is scaled before it is rounded to integers.
inline constexpr float kApproximateRowNorm = 32'000;

// Computes outputs[token, row] = dot(tokens[token], rows[row]) for a non-empty float `matrix`. The
// rounding is far outside the error bound of `linear`. A row that is not finite, or whose squares
// overflow, gives NaN. The result does not depend on the thread count.
void approximate_matmul(InstructionSet set, std::span<const float> tokens, const TensorType& matrix,
                        const std::byte* rows, float* outputs, ThreadPool& pool);

}  // namespace temper

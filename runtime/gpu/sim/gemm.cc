#include "runtime/gpu/sim/gemm.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/graph/visit_type.h"

namespace temper::gpu::sim {
namespace {

using Term = TensorCore::Term;

void check_matrix(char name, const Gemm::Matrix& matrix, int row_count, int column_count,
                  int64_t element_bytes) {
  const int stored_row_count = matrix.is_transposed ? column_count : row_count;
  if (matrix.leading_dimension < stored_row_count) {
    fail(ErrorCode::internal, "invalid GEMM: ld{} is {}, below the {} rows", name,
         matrix.leading_dimension, stored_row_count);
  }
  const uint64_t address_bits =
      std::bit_cast<uint64_t>(matrix.data) |
      static_cast<uint64_t>((matrix.leading_dimension | matrix.batch_stride) * element_bytes);
  if (!std::has_single_bit(matrix.alignment) || address_bits % matrix.alignment != 0) {
    fail(ErrorCode::internal,
         "misaligned address: GEMM matrix {} does not have its declared alignment of {}", name,
         matrix.alignment);
  }
}

void check_arguments(const DeviceModel& device_model, const Gemm& gemm) {
  if (gemm.m < 1 || gemm.n < 1 || gemm.k < 1 || gemm.batch_count < 1 || gemm.c.is_transposed) {
    fail(ErrorCode::internal, "invalid GEMM: {} batches of {} x {} x {}", gemm.batch_count, gemm.m,
         gemm.n, gemm.k);
  }
  const bool is_f32 = gemm.type == ElementType::f32;
  if (is_f32 == (gemm.math == Gemm::Math::half) ||
      (gemm.type == ElementType::bf16 && device_model.capability.get_sm_version() < 80)) {
    fail(ErrorCode::internal, "invalid GEMM: the math mode does not support {} on this GPU",
         get_name(gemm.type));
  }
  check_matrix('a', gemm.a, gemm.m, gemm.k, get_block_bytes(gemm.type));
  check_matrix('b', gemm.b, gemm.k, gemm.n, get_block_bytes(gemm.type));
  check_matrix('c', gemm.c, gemm.m, gemm.n, sizeof(float));
  if (std::bit_cast<uint64_t>(gemm.workspace) % Gemm::kWorkspaceAlignment != 0) {
    fail(ErrorCode::internal, "misaligned address: the GEMM's workspace");
  }
}

// Returns the address of element (`row`, `column`) of op(matrix), for elements of size `bytes`.
std::byte* get_element_address(const Gemm::Matrix& matrix, int64_t batch, int64_t row,
                               int64_t column, int64_t bytes) {
  if (matrix.is_transposed) std::swap(row, column);
  return matrix.data +
         (batch * matrix.batch_stride + column * matrix.leading_dimension + row) * bytes;
}

// Rounds to nearest even, as the cuBLAS manual says.
float round_to_tf32(float value) {
  if (!std::isfinite(value)) return value;
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>((bits + 0xfffU + (bits >> 13 & 1U)) & 0xffffe000U);
}

// Sets the values of `terms` to the elements that start at `first` and are `stride` bytes apart.
void read_vector(LaunchContext& context, ElementType type, const std::byte* first, int64_t stride,
                 std::span<Term> terms) {
  visit_float(type, [&]<class T>(std::type_identity<T>) {
    const size_t run_length = stride == sizeof(T) ? terms.size() : 1;
    for (size_t start = 0; start < terms.size(); start += run_length) {
      const auto* run = reinterpret_cast<const T*>(
          context.memory.access_bytes(context.accessor, context.ordinal, first + start * stride,
                                      run_length * sizeof(T), Access::read));
      for (size_t i = 0; i < run_length; ++i) terms[start + i].value = to_float(run[i]);
    }
  });
}

constexpr OperandFormat get_operand_format(float /*value*/) { return OperandFormat::tf32; }
constexpr OperandFormat get_operand_format(Float16 /*value*/) { return OperandFormat::f16; }
constexpr OperandFormat get_operand_format(BFloat16 /*value*/) { return OperandFormat::bf16; }

OperandFormat get_operand_format(ElementType type) {
  return visit_float(type, []<class T>(std::type_identity<T>) { return get_operand_format(T{}); });
}

float* access_output_column(LaunchContext& context, const Gemm& gemm, int batch, int64_t column) {
  const auto access_bytes = [&](Access access) {
    return context.memory.access_bytes(context.accessor, context.ordinal,
                                       get_element_address(gemm.c, batch, 0, column, sizeof(float)),
                                       gemm.m * sizeof(float), access);
  };
  if (gemm.accumulates) access_bytes(Access::read);
  return reinterpret_cast<float*>(access_bytes(Access::write));
}

}  // namespace

void run_gemm(LaunchContext& context, const Gemm& gemm) {
  check_arguments(context.device_model, gemm);
  if (gemm.workspace_bytes > 0) {
    std::memset(context.memory.access_bytes(context.accessor, context.ordinal, gemm.workspace,
                                            gemm.workspace_bytes, Access::write),
                0xff, gemm.workspace_bytes);
  }
  const TensorCore tensor_core(context.device_model.capability, get_operand_format(gemm.type));
  const bool is_pedantic = gemm.math == Gemm::Math::pedantic;
  // Loads a row of op(matrix) if `is_row`, and otherwise a column.
  const auto load_terms = [&](const Gemm::Matrix& matrix, int batch, bool is_row, int64_t index,
                              std::span<Term> terms) {
    const int64_t bytes = get_block_bytes(gemm.type);
    read_vector(context, gemm.type,
                get_element_address(matrix, batch, is_row ? index : 0, is_row ? 0 : index, bytes),
                is_row == matrix.is_transposed ? bytes : bytes * matrix.leading_dimension, terms);
    if (is_pedantic) return;
    for (Term& term : terms) {
      term = tensor_core.decode(gemm.math == Gemm::Math::tf32 ? round_to_tf32(term.value)
                                                              : term.value);
    }
  };
  const auto dot = [&](std::span<const Term> left, std::span<const Term> right) {
    if (!is_pedantic) return tensor_core.dot(left, right, 0);
    float sum = 0;
    for (size_t k = 0; k < left.size(); ++k) sum = std::fma(left[k].value, right[k].value, sum);
    return sum;
  };

  const int64_t depth = gemm.k;
  std::vector<Term> rows(gemm.m * depth);
  std::vector<Term> column(depth);
  for (int batch = 0; batch < gemm.batch_count; ++batch) {
    for (int64_t i = 0; i < gemm.m; ++i)
      load_terms(gemm.a, batch, true, i, std::span(rows).subspan(i * depth, depth));
    for (int64_t j = 0; j < gemm.n; ++j) {
      load_terms(gemm.b, batch, false, j, column);
      float* sums = access_output_column(context, gemm, batch, j);
      for (int64_t i = 0; i < gemm.m; ++i) {
        const float sum = dot(std::span(rows).subspan(i * depth, depth), column);
        sums[i] = gemm.accumulates ? sums[i] + sum : sum;
      }
    }
  }
}

}  // namespace temper::gpu::sim

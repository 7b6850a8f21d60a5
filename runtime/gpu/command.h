// The commands that a driver executes. Each is a value type that includes its device pointers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <variant>

#include "runtime/gpu/kernels/kernel_list.h"

namespace temper::gpu {

struct Grid {
  int64_t block_count = 1;
  int thread_count = 1;  // Per block.
  int shared_bytes = 0;
};

struct KernelLaunch {
  Grid grid;
  kernels::KernelVariant kernel;
};

struct Fill {
  std::byte* destination;
  std::byte value;
  size_t bytes;
};

// c = op(a) op(b) for each batch, in cuBLAS's own terms: matrices are column-major, op(a) is m x k,
// op(b) is k x n, and c is f32.
struct Gemm {
  static constexpr size_t kWorkspaceAlignment = 256;
  static constexpr int kMaxBatchCount = 65535;

  struct Matrix {
    std::byte* data = nullptr;
    bool is_transposed = false;
    int leading_dimension = 0;
    int64_t batch_stride = 0;  // In elements.
    uint32_t alignment = 0;    // In bytes: of the first element, the columns and the batches.
  };

  enum class Math : uint8_t {
    pedantic,  // IEEE fused multiply-adds, whatever the library's defaults and environment say.
    tf32,
    half,  // 16-bit operands on tensor cores, with f32 accumulators.
  };

  ElementType type = ElementType::f32;  // Of a and b.
  Math math = Math::pedantic;
  int m = 0;
  int n = 0;
  int k = 0;
  int batch_count = 1;
  Matrix a;
  Matrix b;
  Matrix c;
  std::byte* workspace = nullptr;
  size_t workspace_bytes = 0;
  bool accumulates = false;  // Whether the product is added to c.
};

struct Command {
  std::variant<KernelLaunch, Gemm, Fill> work;
  std::string_view name;  // A string literal, used in error messages.
};

}  // namespace temper::gpu

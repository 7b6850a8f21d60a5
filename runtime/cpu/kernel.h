// The base class of the CPU kernels, and the factory function of each op family.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "runtime/base/thread_pool.h"
#include "runtime/cpu/instruction_set.h"
#include "runtime/graph/device.h"

namespace temper::cpu {

struct Processor {
  InstructionSet set;
  size_t thread_count;
};

// run() allocates nothing and uses little stack: all large buffers are in the workspace.
class CpuKernel : public Kernel {
 public:
  explicit CpuKernel(std::string name, size_t workspace_bytes = 0)
      : Kernel({.name = "cpu_" + std::move(name), .workspace_bytes = workspace_bytes}) {}

  virtual void run(const Operands& operands, ThreadPool& pool) const = 0;
};

// Likewise, for the nodes of a Fusion.
class FusedCpuKernel : public Kernel {
 public:
  using Kernel::Kernel;

  virtual void run(std::span<const Operands> nodes, ThreadPool& pool) const = 0;
};

using KernelPointer = std::unique_ptr<const CpuKernel>;

KernelPointer prepare_elementwise(const KernelRequest& request, InstructionSet set);  // And `cast`.
KernelPointer prepare_softmax(const KernelRequest& request, InstructionSet set);
KernelPointer prepare_reduction(const KernelRequest& request, InstructionSet set);
KernelPointer prepare_cumsum(const KernelRequest& request, InstructionSet set);
KernelPointer prepare_concat(const KernelRequest& request);
KernelPointer prepare_top_k(const KernelRequest& request, Processor processor);
KernelPointer prepare_take_along_axis(const KernelRequest& request);
KernelPointer prepare_dense_attention(const KernelRequest& request, Processor processor);
KernelPointer prepare_norm(const KernelRequest& request, InstructionSet set);
KernelPointer prepare_rope(const KernelRequest& request, InstructionSet set);
KernelPointer prepare_gather(const KernelRequest& request, InstructionSet set);
KernelPointer prepare_dot(const KernelRequest& request, Processor processor);
KernelPointer prepare_float_linear(const KernelRequest& request, Processor processor);
KernelPointer prepare_indexed_linear(const KernelRequest& request, Processor processor);
KernelPointer prepare_cache_write(const KernelRequest& request, InstructionSet set);
KernelPointer prepare_attention(const KernelRequest& request, Processor processor);
FusedKernel prepare_fused_kernel(const Fusion& fusion, Processor processor);

// Returns a BitwiseKernel<Bits> for `request`, where Bits is an unsigned integer of the size of an
// output element.
template <template <class> class BitwiseKernel>
KernelPointer make_kernel_for_element_size(const KernelRequest& request) {
  const int64_t bytes = get_block_bytes(request.output.element);
  if (bytes == 1) return std::make_unique<BitwiseKernel<uint8_t>>(request);
  if (bytes == 2) return std::make_unique<BitwiseKernel<uint16_t>>(request);
  return std::make_unique<BitwiseKernel<uint32_t>>(request);
}

// The largest batch of a `linear` that streams float weights.
inline constexpr int64_t kMaxStreamedFloatTokens = 16;

// The minimum work, a few microseconds, that is worth giving to another thread.
inline constexpr int64_t kValuesPerGrain = 16'384;
inline constexpr int64_t kMultiplyAddsPerGrain = 131'072;

// These return the number of loop items per grain, given the size of one item.
constexpr int64_t get_elementwise_grain(int64_t value_count) {
  return std::max<int64_t>(1, kValuesPerGrain / std::max<int64_t>(1, value_count));
}
constexpr int64_t get_matmul_grain(int64_t row_count, int64_t column_count, int64_t depth) {
  const auto at_least_one = [](int64_t extent) { return std::max<int64_t>(1, extent); };
  return at_least_one(kMultiplyAddsPerGrain / at_least_one(row_count) / at_least_one(column_count) /
                      at_least_one(depth));
}

template <class T>
T* pointer_cast(std::byte* memory) {
  return reinterpret_cast<T*>(memory);
}
template <class T>
const T* pointer_cast(const std::byte* memory) {
  return reinterpret_cast<const T*>(memory);
}

inline int64_t get_byte_count(ElementType type, int64_t value_count) {
  return value_count / get_block_size(type) * get_block_bytes(type);
}

}  // namespace temper::cpu

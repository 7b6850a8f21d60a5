#include "runtime/cpu/cpu_device.h"

#include <cstring>

#include "runtime/base/error.h"
#include "runtime/cpu/blocked_linear.h"
#include "runtime/cpu/deferred_packing.h"
#include "runtime/cpu/host_allocator.h"
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/packing.h"
#include "runtime/cpu/simd/routines.h"

namespace temper {
namespace cpu {
namespace {

// A matmul with K = 0, whose inputs are empty.
class ZeroFill final : public CpuKernel {
 public:
  explicit ZeroFill(const KernelRequest& request)
      : CpuKernel("zeros"), bytes_(request.output.get_size_bytes()) {}

  void run(const Operands& operands, ThreadPool& /*pool*/) const override {
    std::memset(operands.output, 0, bytes_);
  }

 private:
  size_t bytes_;
};

KernelPointer prepare_matmul(const KernelRequest& request, Processor processor) {
  if (request.inputs[0].shape.back() == 0) return std::make_unique<ZeroFill>(request);
  if (request.op == Op::dot) return prepare_dot(request, processor);
  if (is_float(request.inputs[1].element)) return prepare_float_linear(request, processor);
  return prepare_quantized_linear(request, processor);
}

KernelPointer prepare_kernel(const KernelRequest& request, Processor processor) {
  switch (request.op) {
    case Op::cast:
    case Op::add... Op::gelu_erf: return prepare_elementwise(request, processor.set);
    case Op::softmax: return prepare_softmax(request, processor.set);
    case Op::sum:
    case Op::mean:
    case Op::max: return prepare_reduction(request, processor.set);
    case Op::cumsum: return prepare_cumsum(request, processor.set);
    case Op::concat: return prepare_concat(request);
    case Op::top_k: return prepare_top_k(request, processor);
    case Op::take_along_axis: return prepare_take_along_axis(request);
    case Op::dense_attention: return prepare_dense_attention(request, processor);
    case Op::indexed_linear: return prepare_indexed_linear(request, processor);
    case Op::dot:
    case Op::linear: return prepare_matmul(request, processor);
    case Op::rms_norm:
    case Op::layer_norm: return prepare_norm(request, processor.set);
    case Op::rope: return prepare_rope(request, processor.set);
    case Op::gather: return prepare_gather(request, processor.set);
    case Op::cache_write: return prepare_cache_write(request, processor.set);
    case Op::attention: return prepare_attention(request, processor);
    case Op::input:
    case Op::weights:
    case Op::state:
    case Op::permute:
    case Op::slice:
    case Op::reshape: break;
  }
  fail(ErrorCode::internal, "{} is a leaf or a view, and has no kernel", get_name(request.op));
}

class CpuStream final : public Stream {
 public:
  explicit CpuStream(ThreadPool& pool) : pool_(pool) {}

  void launch(const Kernel& kernel, const Operands& operands) override {
    static_cast<const CpuKernel&>(kernel).run(operands, pool_);
  }
  void launch_fused(const Kernel& kernel, std::span<const Operands> nodes) override {
    static_cast<const FusedCpuKernel&>(kernel).run(nodes, pool_);
  }
  void upload(DevicePointer to, const std::byte* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void download(std::byte* to, DevicePointer from, size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void copy_from_peer(DevicePointer /*to*/, Device& source, DevicePointer /*from*/,
                      size_t /*bytes*/) override {
    fail(ErrorCode::internal, "the cpu is no peer of {}, which has to download", source.get_name());
  }
  void fill(DevicePointer to, std::byte value, size_t bytes) override {
    std::fill_n(to, bytes, value);
  }
  void wait_for(Stream& other) override { other.synchronize(); }
  void synchronize() override {}

 private:
  ThreadPool& pool_;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(size_t threads, InstructionSet set) : pool_(threads), set_(set) {}

  std::string get_name() const override { return "cpu"; }
  size_t get_alignment() const override { return HostAllocator::kAlignment; }
  uint64_t get_available_memory() const override { return allocator_.get_available_bytes(); }
  DevicePointer allocate(size_t bytes) override { return allocator_.allocate(bytes); }
  void release(DevicePointer memory, size_t bytes) noexcept override {
    allocator_.release(memory, bytes);
  }

  std::unique_ptr<const Kernel> prepare(const KernelRequest& request) const override {
    return translate_bad_alloc(
        [&] { return prepare_kernel(request, {set_, pool_.get_thread_count()}); });
  }
  FusedKernel prepare_fused(const Fusion& fusion) const override {
    return translate_bad_alloc(
        [&] { return prepare_fused_kernel(fusion, {set_, pool_.get_thread_count()}); });
  }
  std::vector<int64_t> get_batch_thresholds() const override {
    return {kMaxSmallBatchTokens, kMaxStreamedFloatTokens};
  }
  std::unique_ptr<Stream> open_stream() override {
    return translate_bad_alloc([&] { return std::make_unique<CpuStream>(pool_); });
  }
  bool can_copy_from(Device& /*source*/) override { return false; }

  size_t get_packed_bytes(const TensorType& matrix) const override {
    const PackedLayout packing(matrix, set_);
    return packing.get_panel_count() * packing.get_panel_bytes();
  }
  void pack_weights(const TensorType& matrix, const std::byte* rows, DevicePointer to) override {
    allocator_.populate(to, get_packed_bytes(matrix), pool_);
    PackedLayout(matrix, set_).pack(rows, to, pool_);
  }
  std::unique_ptr<DeferredPacking> defer_packing(const TensorType& matrix, const std::byte* rows,
                                                 DevicePointer to) override {
    return translate_bad_alloc(
        [&] { return std::make_unique<CpuDeferredPacking>(*this, matrix, rows, to); });
  }

 private:
  ThreadPool pool_;
  InstructionSet set_;
  HostAllocator allocator_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Device> open_cpu_device(const CpuOptions& options) {
  return translate_bad_alloc([&] {
    const auto supported = get_supported_instruction_sets();
    const InstructionSet set = options.instruction_set.value_or(supported.front());
    if (std::ranges::find(supported, set) == supported.end()) {
      fail(ErrorCode::unsupported, "this processor cannot run the {} kernels; its best are {}",
           get_name(set), get_name(supported.front()));
    }
    return std::make_unique<cpu::CpuDevice>(options.threads, set);
  });
}

}  // namespace temper

#include "runtime/model/convert/calibration_device.h"

#include "runtime/base/error.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/deferred_packing.h"
#include "runtime/cpu/kernel.h"
#include "runtime/quantize/approximate_matmul.h"

namespace temper {
namespace {

using cpu::pointer_cast;

class ApproximateLinear final : public cpu::CpuKernel {
 public:
  explicit ApproximateLinear(const KernelRequest& request)
      : CpuKernel("approximate_linear"),
        value_count_(request.inputs[0].shape.get_product()),
        matrix_{request.inputs[1].element, request.inputs[1].shape} {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    approximate_matmul(get_supported_instruction_sets().front(),
                       {pointer_cast<float>(operands.inputs[0]), value_count_}, matrix_,
                       cpu::get_unpacked_rows(operands).matrix,
                       pointer_cast<float>(operands.output), pool);
  }

 private:
  size_t value_count_;
  TensorType matrix_;
};

class CalibrationDevice final : public Device {
 public:
  explicit CalibrationDevice(uint64_t thread_count)
      : cpu_(open_cpu_device({.threads = thread_count})) {}

  std::unique_ptr<const Kernel> prepare(const KernelRequest& request) const override {
    if (request.op != Op::linear || !is_float(request.inputs[1].element))
      return cpu_->prepare(request);
    return std::make_unique<ApproximateLinear>(request);
  }

  size_t get_packed_bytes(const TensorType& /*matrix*/) const override { return 0; }
  void pack_weights(const TensorType& /*matrix*/, const std::byte* /*rows*/,
                    DevicePointer /*to*/) override {
    fail(ErrorCode::internal, "calibration packs no weights");
  }
  std::unique_ptr<DeferredPacking> defer_packing(const TensorType& matrix, const std::byte* rows,
                                                 DevicePointer to) override {
    return std::make_unique<cpu::CpuDeferredPacking>(*this, matrix, rows, to);
  }

  std::string get_name() const override { return cpu_->get_name(); }
  size_t get_alignment() const override { return cpu_->get_alignment(); }
  uint64_t get_available_memory() const override { return cpu_->get_available_memory(); }
  DevicePointer allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  void release(DevicePointer memory, size_t bytes) noexcept override {
    cpu_->release(memory, bytes);
  }
  std::unique_ptr<Stream> open_stream() override { return cpu_->open_stream(); }
  bool can_copy_from(Device& source) override { return cpu_->can_copy_from(source); }

 private:
  std::unique_ptr<Device> cpu_;
};

}  // namespace

std::unique_ptr<Device> open_calibration_device(uint64_t thread_count) {
  return std::make_unique<CalibrationDevice>(thread_count);
}

}  // namespace temper

// Tests of batches that are padded to a shape whose memory was reserved at load.
#include <gtest/gtest.h>

#include <array>

#include "runtime/base/units.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/kernel.h"
#include "runtime/model/model_testing.h"

namespace temper {
namespace {

constexpr int64_t kCostlyTokenCount = 5;
constexpr size_t kCostlyWorkspaceBytes = 64 * kMiB;

class CostlyKernel final : public cpu::CpuKernel {
 public:
  CostlyKernel() : CpuKernel("costly", kCostlyWorkspaceBytes) {}

  void run(const Operands& /*operands*/, ThreadPool& /*pool*/) const override {
    ADD_FAILURE() << "a pass exceeded the reserved memory";
  }
};

// Stands in for a GPU on which a batch of kCostlyTokenCount tokens needs the largest arena.
class CostlyBatchDevice final : public Device {
 public:
  std::unique_ptr<const Kernel> prepare(const KernelRequest& request) const override {
    const bool is_costly = request.op == Op::rope && request.output.shape[0] == kCostlyTokenCount;
    return is_costly ? std::make_unique<CostlyKernel>() : cpu_->prepare(request);
  }

  std::string get_name() const override { return "gpu 0"; }
  uint64_t get_available_memory() const override { return kGiB; }
  bool can_copy_from(Device& /*source*/) override { return false; }
  size_t get_alignment() const override { return cpu_->get_alignment(); }
  std::unique_ptr<Stream> open_stream() override { return cpu_->open_stream(); }
  DevicePointer allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  void release(DevicePointer memory, size_t bytes) noexcept override {
    cpu_->release(memory, bytes);
  }
  void pack_weights(const TensorType& matrix, const std::byte* rows, DevicePointer to) override {
    cpu_->pack_weights(matrix, rows, to);
  }
  size_t get_packed_bytes(const TensorType& matrix) const override {
    return cpu_->get_packed_bytes(matrix);
  }

 private:
  std::unique_ptr<Device> cpu_ = open_cpu_device({.threads = 1});
};

TEST(BatchPadding, ReturnsOnlyTheRequestedRows) {
  const ModelFile file = make_synthetic_model("tiny-llama", "q8_0");
  const std::vector<Token> tokens = make_random_tokens(kCostlyTokenCount);
  const std::array chunks = {Chunk{0, std::span(tokens).first(3), 1},
                             Chunk{1, std::span(tokens).last(2), 1}};
  const std::unique_ptr<Device> host = open_cpu_device({.threads = 1});
  CostlyBatchDevice gpu;
  const std::array<Device*, 2> devices = {host.get(), &gpu};
  // The padded shape has a row for every token if they are hidden states, and two if logits.
  for (const OutputKind kind : {OutputKind::hidden, OutputKind::logits}) {
    const auto compute_rows = [&](std::span<Device* const> used_devices) {
      Model model(file, used_devices, {.context_length = 16, .sequence_count = 2, .batch_size = 8});
      const std::span<const float> rows = model.forward(chunks, {.output_kind = kind});
      return std::vector(rows.begin(), rows.end());
    };
    EXPECT_EQ(compute_rows(devices), compute_rows(std::span(devices).first(1)));
  }
}

}  // namespace
}  // namespace temper

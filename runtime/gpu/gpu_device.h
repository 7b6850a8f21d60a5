// The GPU backend: a Device for one GPU, implemented over the Driver interface.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/gpu/dispatch/dispatch.h"
#include "runtime/gpu/driver.h"
#include "runtime/gpu/features.h"
#include "runtime/graph/device.h"

namespace temper::gpu {

enum class PeerCopyPolicy : uint8_t { probed, never };

struct GpuOptions {
  PeerCopyPolicy peer_copy_policy = PeerCopyPolicy::probed;
  // Selects only kernels that give a token the same bits in any batch.
  bool is_deterministic = false;
  Thresholds thresholds;
};

class GpuDevice final : public Device {
 public:
  // `index` is the GPU's index in its device set.
  GpuDevice(std::unique_ptr<Driver> driver, size_t index, const GpuOptions& options = {});

  std::string get_name() const override;
  size_t get_alignment() const override { return Driver::kAlignment; }
  uint64_t get_available_memory() const override { return driver_->get_free_memory(); }
  DevicePointer allocate(size_t bytes) override;
  void release(DevicePointer memory, size_t bytes) noexcept override;

  std::unique_ptr<const Kernel> prepare(const KernelRequest& request) const override;
  FusedKernel prepare_fused(const Fusion& fusion) const override;
  std::vector<int64_t> get_batch_thresholds() const override;
  std::unique_ptr<Stream> open_stream() override;
  // The first call for each `source` copies a test pattern over the link.
  bool can_copy_from(Device& source) override;

  // Quantized weights get the layout of kernels/packed_weights.h. Float weights stay row-major.
  size_t get_packed_bytes(const TensorType& matrix) const override;
  void pack_weights(const TensorType& matrix, const std::byte* rows,
                    DevicePointer destination) override;

  Driver& get_driver() const { return *driver_; }
  const Features& get_features() const { return features_; }
  // Messages to show the user once: an unknown capability, or invalid properties that were
  // replaced.
  const std::vector<std::string>& get_notices() const { return notices_; }
  // Returns the kernels that are rejected for `request` before one is selected.
  std::vector<RejectedKernel> get_rejected_kernels(const KernelRequest& request) const;

 private:
  bool probe_peer_link(GpuDevice& source);

  std::unique_ptr<Driver> driver_;
  size_t index_;
  PeerCopyPolicy peer_copy_policy_;
  std::vector<std::string> notices_;
  Features features_;
  std::mutex links_mutex_;
  std::map<const Device*, bool> is_link_usable_;
};

}  // namespace temper::gpu

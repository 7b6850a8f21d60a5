// The backend's Stream and Kernel.
#pragma once

#include <memory>
#include <vector>

#include "runtime/gpu/driver.h"
#include "runtime/gpu/launch_batch.h"
#include "runtime/graph/device.h"

namespace temper::gpu {

class GpuKernel final : public Kernel {
 public:
  explicit GpuKernel(LaunchPlan plan);

  const std::shared_ptr<const LaunchPlan>& get_plan() const { return plan_; }

 private:
  std::shared_ptr<const LaunchPlan> plan_;
};

// A copy to or from pageable memory blocks the host until the stream is idle. Small copies are
// therefore staged in pinned memory, and a download reaches the caller's memory at the next
// synchronize().
class GpuStream final : public Stream {
 public:
  explicit GpuStream(Driver& driver);
  ~GpuStream() override;

  void launch(const Kernel& kernel, const Operands& operands) override;
  void launch_fused(const Kernel& kernel, std::span<const Operands> nodes) override;
  void upload(DevicePointer to, const std::byte* from, size_t bytes) override;
  void download(std::byte* to, DevicePointer from, size_t bytes) override;
  void copy_from_peer(DevicePointer to, Device& source, DevicePointer from, size_t bytes) override;
  void fill(DevicePointer to, std::byte value, size_t bytes) override;
  void wait_for(Stream& other) override;
  void synchronize() override;

 private:
  struct PinnedMemoryDeleter {
    Driver* driver;
    size_t bytes;
    void operator()(std::byte* memory) const noexcept { driver->release_pinned(memory, bytes); }
  };
  struct StagingChunk {
    std::unique_ptr<std::byte, PinnedMemoryDeleter> memory;
    size_t used_bytes = 0;
  };
  struct PendingDownload {
    std::byte* to;
    const std::byte* from;
    size_t bytes;
  };

  // Returns `bytes` of pinned memory, valid until the next synchronize().
  std::byte* allocate_staging(size_t bytes);
  // Waits for the driver's stream, completes the pending downloads and frees the staging memory for
  // reuse.
  void finish_queued_work();

  Driver& driver_;
  std::vector<StagingChunk> chunks_;
  OwnedStream stream_;
  LaunchBatch batch_;
  std::vector<PendingDownload> pending_downloads_;
  bool is_downloading_ = false;  // Whether queued work will still change the caller's memory.
};

}  // namespace temper::gpu

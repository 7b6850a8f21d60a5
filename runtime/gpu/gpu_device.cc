#include "runtime/gpu/gpu_device.h"

#include <array>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/base/random.h"
#include "runtime/base/thread_pool.h"
#include "runtime/base/units.h"
#include "runtime/gpu/dispatch/fused_dispatch.h"
#include "runtime/gpu/dispatch/kernel_selectors.h"
#include "runtime/gpu/gpu_stream.h"
#include "runtime/gpu/weight_packing.h"

namespace temper::gpu {

GpuDevice::GpuDevice(std::unique_ptr<Driver> driver, size_t index, const GpuOptions& options)
    : driver_(std::move(driver)),
      index_(index),
      peer_copy_policy_(options.peer_copy_policy),
      features_(detect_features(*driver_, notices_)) {
  features_.is_deterministic = options.is_deterministic;
  features_.thresholds = options.thresholds;
}

std::string GpuDevice::get_name() const {
  return fmt::format("gpu {} ({})", index_, driver_->get_properties().model);
}

DevicePointer GpuDevice::allocate(size_t bytes) {
  try {
    return driver_->allocate(bytes);
  } catch (const Error& error) {
    fail(error.code(), "{} cannot allocate {}: {}", get_name(), format_bytes(bytes), error.what());
  }
}

void GpuDevice::release(DevicePointer memory, size_t bytes) noexcept {
  driver_->release(memory, bytes);
}

std::unique_ptr<const Kernel> GpuDevice::prepare(const KernelRequest& request) const {
  return std::make_unique<GpuKernel>(select_kernel(request, {features_, *driver_}));
}

FusedKernel GpuDevice::prepare_fused(const Fusion& fusion) const {
  std::optional<LaunchPlan> plan = select_fused_kernel(fusion, {features_, *driver_});
  if (!plan) return {};
  return {std::make_unique<GpuKernel>(std::move(*plan))};
}

std::vector<RejectedKernel> GpuDevice::get_rejected_kernels(const KernelRequest& request) const {
  std::vector<RejectedKernel> kernels;
  select_kernel(request, {features_, *driver_}, &kernels);
  return kernels;
}

std::vector<int64_t> GpuDevice::get_batch_thresholds() const {
  const Thresholds& thresholds = features_.thresholds;
  std::vector<int64_t> token_counts = {
      selectors::kMaxDecodeTokenCount, thresholds.min_rounding_token_count - 1,
      thresholds.min_dequantizing_token_count - 1, thresholds.min_bf16_converting_token_count - 1};
  std::erase(token_counts, 0);
  return token_counts;
}

std::unique_ptr<Stream> GpuDevice::open_stream() { return std::make_unique<GpuStream>(*driver_); }

bool GpuDevice::can_copy_from(Device& source) {
  auto* source_gpu = dynamic_cast<GpuDevice*>(&source);
  if (source_gpu == nullptr || peer_copy_policy_ == PeerCopyPolicy::never) return false;
  const std::scoped_lock lock(links_mutex_);
  auto link = is_link_usable_.find(source_gpu);
  if (link == is_link_usable_.end())
    link = is_link_usable_.emplace(source_gpu, probe_peer_link(*source_gpu)).first;
  return link->second;
}

// Returns whether a test pattern copied from `source` arrives intact. Some mainboards report peer
// access but deliver stale data.
bool GpuDevice::probe_peer_link(GpuDevice& source) {
  const DeviceId source_id = source.driver_->get_id();
  if (source_id.system != driver_->get_id().system ||
      !driver_->enable_peer_access(source_id.ordinal))
    return false;

  constexpr size_t kBytes = 4096;
  std::array<std::byte, kBytes> sent{};
  std::array<std::byte, kBytes> received{};
  Random random(index_, source.index_);
  for (std::byte& byte : sent) byte = static_cast<std::byte>(random.next());
  try {
    const DeviceMemory source_memory(source, kBytes);
    const DeviceMemory destination(*this, kBytes);
    source.pack_weights({ElementType::f32, {kBytes / sizeof(float)}}, sent.data(),
                        source_memory.get());
    const OwnedStream stream = gpu::open_stream(*driver_);
    driver_->copy_from_peer(stream.get(), destination.get(), source_id.ordinal, source_memory.get(),
                            kBytes);
    driver_->download(stream.get(), received.data(), destination.get(), kBytes);
    driver_->synchronize(stream.get());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
  }
  if (sent != received) {
    log(LogLevel::debug, "copies from {} to {} failed their test, and will go through the host",
        source.get_name(), get_name());
  }
  return sent == received;
}

size_t GpuDevice::get_packed_bytes(const TensorType& matrix) const {
  return gpu::get_packed_bytes(matrix);
}

void GpuDevice::pack_weights(const TensorType& matrix, const std::byte* rows,
                             DevicePointer destination) {
  const OwnedStream stream = gpu::open_stream(*driver_);
  const auto upload = [&](size_t offset, const std::byte* source, size_t bytes) {
    driver_->upload(stream.get(), destination + offset, source, bytes);
    driver_->synchronize(stream.get());
  };
  const size_t total_bytes = get_packed_bytes(matrix);
  if (is_float(matrix.element)) return upload(0, rows, total_bytes);

  const size_t tile_bytes = get_tile_bytes(matrix);
  const size_t part_bytes = std::min(round_up(kMaxPackedUploadBytes, tile_bytes), total_bytes);
  const auto part = std::make_unique_for_overwrite<std::byte[]>(part_bytes);
  const auto grain = static_cast<int64_t>(divide_rounding_up<size_t>(kMiB, tile_bytes));
  ThreadPool pool(total_bytes <= kMiB ? 1 : 0);
  for (size_t offset = 0; offset < total_bytes; offset += part_bytes) {
    const size_t bytes = std::min(part_bytes, total_bytes - offset);
    const auto first_tile = static_cast<int64_t>(offset / tile_bytes);
    pool.parallel_for(static_cast<int64_t>(bytes / tile_bytes), grain,
                      [&](int64_t begin, int64_t end) {
                        pack_tiles(matrix, rows, first_tile + begin,
                                   {&part[begin * tile_bytes], (end - begin) * tile_bytes});
                      });
    upload(offset, part.get(), bytes);
  }
}

}  // namespace temper::gpu

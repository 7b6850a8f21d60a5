#include "runtime/gpu/gpu_stream.h"

#include <algorithm>
#include <cstring>
#include <exception>

#include "runtime/base/arithmetic.h"
#include "runtime/base/units.h"
#include "runtime/gpu/gpu_device.h"

namespace temper::gpu {
namespace {

// Larger copies are not staged: their transfer time dominates, and the driver pipelines them.
constexpr size_t kMaxStagedCopyBytes = kMiB;
constexpr size_t kMinChunkBytes = 16 * kKiB;
constexpr size_t kMaxChunkBytes = 4 * kMiB;

OperandPointers copy_pointers(const Operands& operands) {
  OperandPointers pointers{.output = operands.output, .workspace = operands.workspace};
  std::ranges::copy(operands.inputs, pointers.inputs.begin());
  return pointers;
}

}  // namespace

GpuKernel::GpuKernel(LaunchPlan plan)
    : Kernel({std::string(plan.name), plan.precision, plan.uses_tensor_cores, plan.workspace_bytes,
              plan.family, static_cast<uint32_t>(plan.steps.size()), plan.operand_rounding}),
      plan_(std::make_shared<const LaunchPlan>(std::move(plan))) {}

GpuStream::GpuStream(Driver& driver)
    : driver_(driver), stream_(open_stream(driver)), batch_(driver, stream_.get()) {}

GpuStream::~GpuStream() {
  try {
    synchronize();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a destructor cannot throw.
  }
}

void GpuStream::launch(const Kernel& kernel, const Operands& operands) {
  batch_.add(static_cast<const GpuKernel&>(kernel).get_plan(), copy_pointers(operands));
}

void GpuStream::launch_fused(const Kernel& kernel, std::span<const Operands> nodes) {
  OperandPointers pointers = copy_pointers(nodes.back());
  pointers.nodes.reserve(nodes.size());
  for (const Operands& node : nodes) pointers.nodes.push_back(copy_pointers(node));
  batch_.add(static_cast<const GpuKernel&>(kernel).get_plan(), std::move(pointers));
}

std::byte* GpuStream::allocate_staging(size_t bytes) {
  bytes = round_up<size_t>(bytes, 16);
  const auto get_capacity = [](const StagingChunk& chunk) {
    return chunk.memory.get_deleter().bytes;
  };
  auto chunk = std::ranges::find_if(chunks_, [&](const StagingChunk& candidate) {
    return candidate.used_bytes + bytes <= get_capacity(candidate);
  });
  if (chunk == chunks_.end()) {
    const size_t last_capacity = chunks_.empty() ? 0 : get_capacity(chunks_.back());
    if (last_capacity == kMaxChunkBytes) {
      synchronize();
    } else {
      const size_t size =
          std::clamp(std::max(4 * last_capacity, bytes), kMinChunkBytes, kMaxChunkBytes);
      StagingChunk new_chunk{{driver_.allocate_pinned(size), {&driver_, size}}};
      chunks_.push_back(std::move(new_chunk));
    }
    chunk = chunks_.end() - 1;
  }
  chunk->used_bytes += bytes;
  return chunk->memory.get() + chunk->used_bytes - bytes;
}

void GpuStream::upload(DevicePointer to, const std::byte* from, size_t bytes) {
  if (is_downloading_) synchronize();
  batch_.submit();
  if (bytes <= kMaxStagedCopyBytes)
    from = static_cast<std::byte*>(std::memcpy(allocate_staging(bytes), from, bytes));
  driver_.upload(stream_.get(), to, from, bytes);
}

void GpuStream::download(std::byte* to, DevicePointer from, size_t bytes) {
  batch_.submit();
  if (bytes <= kMaxStagedCopyBytes) {
    std::byte* pinned = allocate_staging(bytes);
    driver_.download(stream_.get(), pinned, from, bytes);
    pending_downloads_.push_back({to, pinned, bytes});
  } else {
    if (!pending_downloads_.empty()) synchronize();
    driver_.download(stream_.get(), to, from, bytes);
  }
  is_downloading_ = true;
}

void GpuStream::copy_from_peer(DevicePointer to, Device& source, DevicePointer from, size_t bytes) {
  batch_.submit();
  const int ordinal = static_cast<GpuDevice&>(source).get_driver().get_id().ordinal;
  driver_.copy_from_peer(stream_.get(), to, ordinal, from, bytes);
}

void GpuStream::fill(DevicePointer to, std::byte value, size_t bytes) {
  batch_.submit();
  driver_.submit(stream_.get(), {Fill{to, value, bytes}, "a fill"});
}

void GpuStream::wait_for(Stream& other) {
  auto* peer = dynamic_cast<GpuStream*>(&other);
  if (peer == nullptr || peer->is_downloading_ ||
      peer->driver_.get_id().system != driver_.get_id().system) {
    return other.synchronize();
  }
  batch_.submit();
  peer->batch_.submit();
  driver_.wait_for_stream(stream_.get(), peer->stream_.get());
}

void GpuStream::synchronize() {
  try {
    batch_.submit();
  } catch (...) {
    finish_queued_work();
    throw;
  }
  finish_queued_work();
}

void GpuStream::finish_queued_work() {
  is_downloading_ = false;
  for (StagingChunk& chunk : chunks_) chunk.used_bytes = 0;
  try {
    driver_.synchronize(stream_.get());
  } catch (...) {
    pending_downloads_.clear();
    throw;
  }
  for (const PendingDownload& pending_download : pending_downloads_)
    std::memcpy(pending_download.to, pending_download.from, pending_download.bytes);
  pending_downloads_.clear();
}

}  // namespace temper::gpu

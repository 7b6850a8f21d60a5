// Tracks, during placement, which devices have a copy of each value, and each device's live bytes.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <vector>

#include "runtime/schedule/planning.h"

namespace temper {

// Later readers are not placed yet, so every copy of a value counts as live until the last read on
// any device. The memory planner later frees each copy at its own last read.
class BufferTracker {
 public:
  BufferTracker(std::span<Device* const> devices, NodeTable& table, Plan& plan)
      : table_(table), plan_(plan), live_bytes_(devices.size()) {
    for (const Device* device : devices) alignments_.push_back(device->get_alignment());
  }

  // Returns the buffer with the value of `owner` on `device`, or kNoBuffer.
  BufferIndex find_buffer(NodeId owner, DeviceIndex device) const {
    const BufferIndex first = table_[owner].buffer;
    if (first == kNoBuffer || plan_.buffers[first].device == device) return first;
    const auto copy = copies_.find(make_key(owner, device));
    return copy == copies_.end() ? kNoBuffer : copy->second;
  }

  // Adds a buffer that stores no node's value, such as a workspace.
  BufferIndex add_scratch(NodeId node, DeviceIndex device, uint64_t bytes) {
    plan_.buffers.push_back({0, bytes, device, node, 0, 0});
    next_copy_.push_back(kNoBuffer);
    return static_cast<BufferIndex>(plan_.buffers.size() - 1);
  }

  BufferIndex add_persistent_tensor(NodeId owner, DeviceIndex device, uint64_t bytes) {
    table_[owner].buffer = add_scratch(owner, device, bytes);
    plan_.buffers.back().offset = Buffer::kPersistent;
    return table_[owner].buffer;
  }

  BufferIndex add_buffer(NodeId owner, DeviceIndex device, uint64_t bytes) {
    const BufferIndex buffer = add_scratch(owner, device, bytes);
    live_bytes_[device] += get_aligned_size(bytes, device);
    BufferIndex& first = table_[owner].buffer;
    if (first == kNoBuffer) return first = buffer;
    copies_.emplace(make_key(owner, device), buffer);
    next_copy_[buffer] = next_copy_[first];
    return next_copy_[first] = buffer;
  }

  // Call after the last read of the value of `owner`.
  void release_value(NodeId owner) {
    const BufferIndex first = table_[owner].buffer;
    for (BufferIndex index = first; index != kNoBuffer; index = next_copy_[index]) {
      const Buffer& buffer = plan_.buffers[index];
      if (!buffer.is_persistent())
        live_bytes_[buffer.device] -= get_aligned_size(buffer.bytes, buffer.device);
      if (index != first) copies_.erase(make_key(owner, buffer.device));
    }
  }

  uint64_t get_aligned_size(uint64_t bytes, DeviceIndex device) const {
    return align_up(bytes, alignments_[device]);
  }

  // The sum overflows only for a graph that fits on no device, which the capacity check rejects
  // independently.
  uint64_t get_live_bytes(DeviceIndex device) const { return live_bytes_[device]; }

  void reserve(size_t buffer_count) {
    plan_.buffers.reserve(buffer_count);
    next_copy_.reserve(buffer_count);
  }

 private:
  static uint64_t make_key(NodeId owner, DeviceIndex device) {
    return uint64_t{to_index(owner)} << 32 | device;
  }

  NodeTable& table_;
  Plan& plan_;
  std::vector<uint64_t> alignments_;
  std::vector<uint64_t> live_bytes_;
  std::vector<BufferIndex> next_copy_;  // By buffer: the next buffer with the same value.
  boost::unordered_flat_map<uint64_t, BufferIndex> copies_;  // Live copies, except the first.
};

}  // namespace temper

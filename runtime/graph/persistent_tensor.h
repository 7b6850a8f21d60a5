// A tensor that persists on one device across runs. `weights` and `state` nodes are bound to one.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "runtime/graph/device.h"

namespace temper {

// Concurrent runs may share weights, but only one run at a time may use a state.
class PersistentTensor {
 public:
  // Returns the size on `device` of a `weights` or `state` tensor of `type`.
  static size_t get_storage_bytes(Op op, const Device& device, const TensorType& type);

  // Each factory allocates device memory unless `address` is given. `address` must point to
  // get_storage_bytes() bytes on that device, aligned as it requires, and must outlive the result.
  //
  // Copies `rows`, which are row-major blocks as in a model file, into the device's packed layout.
  static PersistentTensor create_weights(Device& device, const TensorType& type,
                                         std::span<const std::byte> rows,
                                         DevicePointer address = nullptr);
  // Like create_weights(), but lets the device defer packing. Runs then read `rows`, more slowly,
  // until pack_rows() has packed all of them.
  static PersistentTensor create_unpacked_weights(Device& device, const TensorType& type,
                                                  std::span<const std::byte> rows,
                                                  DevicePointer address = nullptr);
  // Creates an uninitialized state.
  static PersistentTensor create_state(Device& device, const TensorType& type,
                                       DevicePointer address = nullptr);

  // Packs at least `row_count` more rows, or all remaining rows, and returns their source bytes. No
  // run may be using the weights.
  std::span<const std::byte> pack_rows(int64_t row_count);
  bool is_packed() const { return deferred_packing_ == nullptr; }
  const DeferredPacking* get_deferred_packing() const { return deferred_packing_.get(); }

  // These transfer the entire contents of a state.
  void write(std::span<const std::byte> bytes);
  void read(std::span<std::byte> bytes) const;

  Op get_op() const { return op_; }
  const TensorType& get_type() const { return type_; }
  Device& get_device() const { return *device_; }
  DevicePointer get_memory() const { return memory_; }

 private:
  PersistentTensor(Op op, Device& device, const TensorType& type, DevicePointer address);
  void check_state_access(size_t bytes) const;

  Op op_;
  Device* device_;
  TensorType type_;
  DeviceMemory owned_;
  DevicePointer memory_;
  std::unique_ptr<DeferredPacking> deferred_packing_;
};

}  // namespace temper

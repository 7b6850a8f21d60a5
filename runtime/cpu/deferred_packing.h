// Lazy packing of weights on the CPU: kernels pack the remaining rows into scratch as they run.
#pragma once

#include "runtime/cpu/packing.h"
#include "runtime/graph/device.h"

namespace temper::cpu {

class CpuDeferredPacking final : public DeferredPacking {
 public:
  // Packs `matrix` from `rows` to `to` through `device`, a CPU device.
  CpuDeferredPacking(Device& device, const TensorType& matrix, const std::byte* rows,
                     DevicePointer to)
      : device_(device), matrix_(matrix), to_(to), unpacked_{rows, 0} {}

  std::span<const std::byte> pack_rows(int64_t row_count) override;
  bool is_complete() const override { return unpacked_.first_row == matrix_.shape[0]; }

  UnpackedRows get_unpacked_rows() const { return unpacked_; }

 private:
  Device& device_;
  TensorType matrix_;
  DevicePointer to_;
  UnpackedRows unpacked_;
};

// Returns the rows of the `weights` operand that are not packed yet, which may be none.
inline UnpackedRows get_unpacked_rows(const Operands& operands) {
  if (operands.deferred_packing == nullptr) return {};
  return static_cast<const CpuDeferredPacking*>(operands.deferred_packing)->get_unpacked_rows();
}

}  // namespace temper::cpu

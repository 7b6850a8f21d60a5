#include "runtime/cpu/deferred_packing.h"

#include <algorithm>

#include "runtime/base/arithmetic.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/simd/routines.h"

namespace temper::cpu {

static_assert(kCpuPackingRowCount % kMaxPanelWidth == 0);

std::span<const std::byte> CpuDeferredPacking::pack_rows(int64_t row_count) {
  const auto make_rows_type = [&](int64_t count) {
    return TensorType{matrix_.element, {count, matrix_.shape[1]}};
  };
  const int64_t remaining = matrix_.shape[0] - unpacked_.first_row;
  const TensorType packed = make_rows_type(unpacked_.first_row);
  const TensorType next = make_rows_type(
      std::min(remaining, round_up(std::min(row_count, remaining), kCpuPackingRowCount)));
  const std::span source(unpacked_.matrix + packed.get_size_bytes(), next.get_size_bytes());
  device_.pack_weights(next, source.data(), to_ + device_.get_packed_bytes(packed));
  unpacked_.first_row += next.shape[0];
  return source;
}

}  // namespace temper::cpu

// Converts weights from the layout of model files to that of kernels/packed_weights.h, on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/graph/tensor.h"

namespace temper::gpu {

// Larger matrices are packed and uploaded in parts, which bounds the host memory of a load.
inline constexpr size_t kMaxPackedUploadBytes = size_t{16} << 20;

// Returns the size of `matrix` ([rows, columns]) in GPU memory. Float weights are not packed.
size_t get_packed_bytes(const TensorType& matrix);

// Returns the size of one tile of 16 rows of the quantized `matrix`.
size_t get_tile_bytes(const TensorType& matrix);

// Fills `tiles` with consecutive tiles of the quantized `matrix`, from `first_tile` on. `rows` is
// the entire matrix as row-major blocks, at any address.
void pack_tiles(const TensorType& matrix, const std::byte* rows, int64_t first_tile,
                std::span<std::byte> tiles);

}  // namespace temper::gpu

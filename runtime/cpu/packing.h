// The CPU's weight layout: consecutive panels of `panel_width` rows, the last padded with zeros. A
// panel of floats is [width][row]; a panel of blocks is a sequence of PackedBlock.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/base/thread_pool.h"
#include "runtime/cpu/bit_moves.h"
#include "runtime/cpu/instruction_set.h"
#include "runtime/graph/tensor.h"

namespace temper::cpu {

// The rows of a matrix that are not packed yet.
struct UnpackedRows {
  const std::byte* matrix = nullptr;  // The complete row-major matrix.
  int64_t first_row = INT64_MAX;      // A multiple of kCpuPackingRowCount, if any row is left.
};

class PackedLayout {
 public:
  PackedLayout(const TensorType& matrix, InstructionSet set);

  int64_t get_row_count() const { return row_count_; }
  int64_t get_width() const { return width_; }
  int64_t get_panel_width() const { return panel_width_; }
  int64_t get_panel_count() const { return panel_count_; }
  int64_t get_panel_bytes() const { return panel_bytes_; }

  // Packs the row-major matrix `from`, which may have any alignment, into `to`.
  void pack(const std::byte* from, std::byte* to, ThreadPool& pool) const;
  // Packs `count` blocks of each row of `panel`, starting at block `first`, into `to`.
  void pack_panel_range(const std::byte* from, int64_t panel, int64_t first, int64_t count,
                        std::byte* to) const;

  // Returns `count` consecutive panels from panel `first`: in `packed` if they are all packed, and
  // otherwise packed now into `buffer`.
  const std::byte* get_packed_panels(const std::byte* packed, UnpackedRows unpacked, int64_t first,
                                     int64_t count, std::byte* buffer) const;
  // Decodes `row` into f32 values at `to`.
  void decode_row(const std::byte* packed, UnpackedRows unpacked, int64_t row, float* to) const;

  // The position of one row in a panel.
  struct PanelLane {
    int64_t lane;
    int64_t lane_count;
  };
  // These move `count` blocks, or values of a float type, between a row and a panel.
  struct Format {
    int64_t packed_bytes;  // Of one block.
    void (*pack)(const std::byte* row, int64_t count, PanelLane position, std::byte* panel);
    void (*unpack)(const std::byte* panel, int64_t count, PanelLane position, float* row);
    // The table of `pack` for one block, or for 64 bytes of floats.
    const BitMoves& (*get_bit_moves)();
  };

 private:
  Format format_;
  InstructionSet set_;
  int64_t row_count_;
  int64_t width_;
  int64_t blocks_per_row_;  // In a row.
  int64_t block_bytes_;
  int64_t panel_width_;
  int64_t panel_count_;
  int64_t panel_bytes_;
};

}  // namespace temper::cpu

// The blocked float matmul behind `dot` and `linear`.
//
// A task computes one block of the output. For each K block it copies its part of the left operand,
// as f32, into an L2-sized buffer, and multiplies that by each panel of the right operand, which
// stays in L1. Every result is summed in order of k, so it has the same bits for any blocking and
// any batch.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/cpu/kernel.h"
#include "runtime/cpu/scratch.h"
#include "runtime/cpu/strided.h"

namespace temper::cpu {

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// Returns range number `index` of [0, extent) divided into ranges of `size`.
inline Range get_subrange(int64_t extent, int64_t size, int64_t index) {
  return {index * size, std::min(extent, (index + 1) * size)};
}

// Supplies the right operand of a matmul.
class PanelSource {
 public:
  struct Panel {
    const void* values;
    int64_t stride;
    int64_t next_offset;  // Bytes to the same K block of the next panel, or 0 for no prefetch.
  };

  // Returns `k_block` of the panel that starts at `column`, which may be packed into `buffer`.
  virtual Panel get_panel(int64_t column, Range k_block, float* buffer) const = 0;

 protected:
  ~PanelSource() = default;
};

// A right operand that is already packed as consecutive panels.
class PackedPanels final : public PanelSource {
 public:
  PackedPanels(const std::byte* values, int64_t value_bytes, int64_t depth, int64_t panel_width)
      : values_(values), value_bytes_(value_bytes), depth_(depth), panel_width_(panel_width) {}

  Panel get_panel(int64_t column, Range k_block, float* /*buffer*/) const override {
    const std::byte* start =
        values_ + (column * depth_ + k_block.begin * panel_width_) * value_bytes_;
    return {start, panel_width_, depth_ * panel_width_ * value_bytes_};
  }

 private:
  const std::byte* values_;
  int64_t value_bytes_;
  int64_t depth_;
  int64_t panel_width_;
};

class FloatMatmul {
 public:
  static constexpr int64_t kBlockRows = 144;
  static constexpr int64_t kKBlockSize = 256;

  // No extent is 0.
  struct Shape {
    int64_t batch_count;  // The number of matmuls in one parallel loop.
    int64_t row_count;
    int64_t depth;
    int64_t column_count;
    ElementType left_type;
    int64_t row_stride;    // Of the left matrix.
    int64_t depth_stride;  // Of the left matrix.
    ElementType panel_type;
    bool needs_panel_buffer;  // Whether the PanelSource needs its buffer.
  };

  FloatMatmul(const Shape& shape, Processor processor);

  const Shape& get_shape() const { return shape_; }
  int64_t get_panel_width() const { return panel_width_; }
  const PanelRoutines& get_routines() const { return routines_; }
  size_t get_scratch_bytes() const { return scratch_.get_size_bytes(); }

  struct Block {
    Range rows;
    Range column_count;
    float* scratch;
  };

  // Calls visit(batch, block), in parallel, for every output block of every matmul.
  template <class Visitor>
  void for_each_block(ThreadPool& pool, std::byte* workspace, const Visitor& visit) const {
    const auto visit_task = [&](int64_t task, std::byte* scratch) {
      visit(task / block_count_,
            Block{get_subrange(shape_.row_count, block_rows_, task % row_block_count_),
                  get_subrange(shape_.column_count, block_columns_,
                               task % block_count_ / row_block_count_),
                  pointer_cast<float>(scratch)});
    };
    scratch_.for_each(pool, workspace, shape_.batch_count * block_count_, grain_, visit_task);
  }

  // Computes `block` of `out`. The left operand starts `offset` values after `left`.
  void multiply_block(const std::byte* left, int64_t offset, const PanelSource& right,
                      const Block& block, float* out) const;

  // Runs `step`, whose `out` starts at `column`. A last panel that is neither full nor half full
  // goes through a padded copy.
  void multiply_panel(PanelMatmul step, int64_t column) const;

 private:
  int64_t get_panel_buffer_size() const;
  int64_t get_left_copy_size() const;

  Shape shape_;
  FloatReader left_;
  PanelRoutines routines_;
  int64_t panel_width_;
  int64_t row_block_count_;
  int64_t block_rows_;
  int64_t block_columns_;
  int64_t block_count_;
  int64_t grain_;
  int64_t copy_stride_;  // Of the copy of the left matrix; 0 if it is read in place.
  ThreadScratch scratch_;
};

}  // namespace temper::cpu

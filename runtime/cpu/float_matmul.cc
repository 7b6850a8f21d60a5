#include "runtime/cpu/float_matmul.h"

#include <utility>

namespace temper::cpu {
namespace {

// A multiple of the register tile height of every instruction set.
constexpr int64_t kTileRowMultiple = 24;

// Wide blocks amortize the copy of the left operand best, but each thread needs several blocks.
int64_t choose_block_columns(int64_t column_count, int64_t other_block_count, size_t thread_count) {
  const int64_t target_block_count =
      divide_rounding_up(static_cast<int64_t>(4 * thread_count), other_block_count);
  return round_up(
      std::clamp<int64_t>(divide_rounding_up(column_count, target_block_count), 64, 512),
      kMaxPanelWidth);
}

// Returns the row stride of the left operand's copy, or 0 for no copy. A copy pays off only if it
// is read many times and the source rows are whole pages apart, so that they map to the same cache
// sets. The padded rows of the copy never do.
int64_t choose_copy_stride(const FloatMatmul::Shape& shape, const FloatReader& left) {
  constexpr int64_t kPadding = 16;
  const bool avoids_cache_aliasing = shape.row_stride % 1024 != 0;
  if (left.is_contiguous_f32() && (avoids_cache_aliasing || shape.column_count <= kMaxPanelWidth))
    return 0;
  return std::min(shape.depth, FloatMatmul::kKBlockSize) + kPadding;
}

}  // namespace

FloatMatmul::FloatMatmul(const Shape& shape, Processor processor)
    : shape_(shape),
      left_(get_vector_routines(processor.set), shape.left_type, shape.depth_stride),
      routines_(get_float_routines(processor.set).get_panel_routines(shape.panel_type)),
      panel_width_(get_float_routines(processor.set).panel_width),
      row_block_count_(divide_rounding_up(shape.row_count, kBlockRows)),
      block_rows_(std::min(
          shape.row_count,
          round_up(divide_rounding_up(shape.row_count, row_block_count_), kTileRowMultiple))),
      block_columns_(
          std::min(shape.column_count,
                   choose_block_columns(shape.column_count, shape.batch_count * row_block_count_,
                                        processor.thread_count))),
      block_count_(row_block_count_ * divide_rounding_up(shape.column_count, block_columns_)),
      grain_(get_matmul_grain(block_rows_, block_columns_, shape.depth)),
      copy_stride_(choose_copy_stride(shape, left_)),
      scratch_(get_byte_count(ElementType::f32, get_panel_buffer_size() + get_left_copy_size()),
               processor.thread_count,
               divide_rounding_up(shape.batch_count * block_count_, grain_)) {}

int64_t FloatMatmul::get_panel_buffer_size() const {
  return shape_.needs_panel_buffer ? std::min(shape_.depth, kKBlockSize) * panel_width_ : 0;
}

int64_t FloatMatmul::get_left_copy_size() const { return block_rows_ * copy_stride_; }

void FloatMatmul::multiply_block(const std::byte* left, int64_t offset, const PanelSource& right,
                                 const Block& block, float* out) const {
  float* const copy = block.scratch + get_panel_buffer_size();
  const bool is_copied = copy_stride_ > 0;
  for (int64_t index = 0; index * kKBlockSize < shape_.depth; ++index) {
    const Range k_block = get_subrange(shape_.depth, kKBlockSize, index);
    const int64_t start =
        offset + block.rows.begin * shape_.row_stride + k_block.begin * shape_.depth_stride;
    for (int64_t row = 0; is_copied && row < block.rows.size(); ++row) {
      left_.copy(left, start + row * shape_.row_stride, k_block.size(), copy + row * copy_stride_);
    }
    for (int64_t column = block.column_count.begin; column < block.column_count.end;
         column += panel_width_) {
      const PanelSource::Panel panel = right.get_panel(column, k_block, block.scratch);
      multiply_panel({.left = is_copied ? copy : pointer_cast<float>(left) + start,
                      .row_stride = is_copied ? copy_stride_ : shape_.row_stride,
                      .depth_stride = 1,
                      .row_count = block.rows.size(),
                      .depth = k_block.size(),
                      .panel = panel.values,
                      .panel_stride = panel.stride,
                      .out = out + block.rows.begin * shape_.column_count + column,
                      .out_stride = shape_.column_count,
                      .accumulate = index > 0,
                      .next_panel_offset = panel.next_offset},
                     column);
    }
  }
}

void FloatMatmul::multiply_panel(PanelMatmul step, int64_t column) const {
  const int64_t count = shape_.column_count - column;
  if (count >= panel_width_) {
    return (step.next_panel_offset == 0 ? routines_.multiply : routines_.multiply_blocked)(step);
  }
  if (2 * count == panel_width_) return routines_.multiply_half(step);
  alignas(64) float padded[kTileRowMultiple * kMaxPanelWidth] = {};
  float* out = std::exchange(step.out, padded);
  const int64_t out_stride = std::exchange(step.out_stride, panel_width_);
  const float* left = step.left;
  for (int64_t first = 0, rows = step.row_count; first < rows; first += kTileRowMultiple) {
    step.left = left + first * step.row_stride;
    step.row_count = std::min(kTileRowMultiple, rows - first);
    for (int64_t row = 0; step.accumulate && row < step.row_count; ++row) {
      std::copy_n(out + (first + row) * out_stride, count, padded + row * panel_width_);
    }
    routines_.multiply(step);
    for (int64_t row = 0; row < step.row_count; ++row) {
      std::copy_n(padded + row * panel_width_, count, out + (first + row) * out_stride);
    }
  }
}

}  // namespace temper::cpu

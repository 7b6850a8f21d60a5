// `dot`: a batch of FloatMatmuls, whose right operands may have any strides.
#include <utility>

#include "runtime/cpu/float_matmul.h"

namespace temper::cpu {
namespace {

// The matrices of a `dot`, with NumPy's rules for vectors and batches applied.
struct DotOperands {
  explicit DotOperands(const KernelRequest& request)
      : left(request.inputs[0]), right(request.inputs[1]) {
    const size_t matrix_axes = (left.get_rank() > 1 ? 1 : 0) + (right.get_rank() > 1 ? 1 : 0);
    batch = request.output.shape.first(request.output.get_rank() - matrix_axes);
    if (left.get_rank() == 1) {
      left.shape = {1, left.shape[0]};
      left.strides = {0, left.strides[0]};
    }
    if (right.get_rank() == 1) {
      right.shape.push_back(1);
      right.strides.push_back(0);
    }
  }

  int64_t get_row_count() const { return left.shape[left.get_rank() - 2]; }
  int64_t get_depth() const { return left.shape.back(); }
  int64_t get_column_count() const { return right.shape.back(); }
  int64_t get_right_depth_stride() const { return right.strides[right.get_rank() - 2]; }

  Extents get_batch_strides(Layout matrices) const {
    matrices.shape = matrices.shape.first(matrices.get_rank() - 2);
    matrices.strides = matrices.strides.first(matrices.get_rank());
    return get_broadcast_strides(matrices, batch);
  }

  // Returns whether several row blocks would otherwise each pack the same large panels.
  bool should_pack_once() const {
    return get_row_count() > 2 * FloatMatmul::kBlockRows &&
           get_depth() * get_column_count() > 128 * 128;
  }
  // Full panels that are read only once, or from the L1 cache, are not worth packing.
  bool should_read_in_place() const {
    return right.element == ElementType::f32 && right.strides.back() == 1 &&
           (get_row_count() <= 8 || get_right_depth_stride() <= 64 * 64 / get_depth());
  }

  Layout left;
  Layout right;
  Extents batch;
};

// Packs panels of the right operand.
class PanelPacker {
 public:
  PanelPacker(const DotOperands& matrices, InstructionSet set)
      : floats_(get_float_routines(set)),
        rows_(get_vector_routines(set), matrices.right.element, matrices.right.strides.back()),
        columns_(get_vector_routines(set), matrices.right.element,
                 matrices.get_right_depth_stride()),
        width_(matrices.get_column_count()),
        reads_in_place_(matrices.should_read_in_place()) {}

  PanelSource::Panel get_panel(const std::byte* matrix, int64_t offset, int64_t column,
                               Range k_block, float* buffer) const {
    const int64_t remaining_columns = width_ - column;
    if (reads_in_place_ && (remaining_columns >= floats_.panel_width ||
                            2 * remaining_columns == floats_.panel_width)) {
      return {pointer_cast<float>(matrix) + offset + k_block.begin * columns_.get_stride() + column,
              columns_.get_stride()};
    }
    pack(matrix, offset, column, k_block, buffer);
    return {buffer, floats_.panel_width};
  }

  // Packs one K block of the panel at `column`, reading along the axis with the smaller stride.
  void pack(const std::byte* matrix, int64_t offset, int64_t column, Range k_block,
            float* panel) const {
    const int64_t lanes = floats_.panel_width;
    const int64_t count = std::min(lanes, width_ - column);
    offset += column * rows_.get_stride() + k_block.begin * columns_.get_stride();
    if (count == lanes && rows_.is_contiguous_f32()) {
      return floats_.copy_rows(pointer_cast<float>(matrix) + offset, columns_.get_stride(),
                               k_block.size(), panel);
    }
    if (count < lanes) std::fill_n(panel, k_block.size() * lanes, 0.0F);
    if (count > 1 && rows_.get_stride() <= columns_.get_stride()) {
      for (int64_t step = 0; step < k_block.size(); ++step) {
        rows_.copy(matrix, offset + step * columns_.get_stride(), count, panel + step * lanes);
      }
      return;
    }
    alignas(64) float buffer[FloatMatmul::kKBlockSize];
    for (int64_t lane = 0; lane < count; ++lane) {
      const float* values =
          columns_.read(matrix, offset + lane * rows_.get_stride(), k_block.size(), buffer);
      for (int64_t step = 0; step < k_block.size(); ++step)
        panel[step * lanes + lane] = values[step];
    }
  }

 private:
  const FloatRoutines& floats_;
  FloatReader rows_;
  FloatReader columns_;
  int64_t width_;
  bool reads_in_place_;
};

class StridedPanels final : public PanelSource {
 public:
  StridedPanels(const PanelPacker& packer, const std::byte* matrix, int64_t offset)
      : packer_(packer), matrix_(matrix), offset_(offset) {}

  Panel get_panel(int64_t column, Range k_block, float* buffer) const override {
    return packer_.get_panel(matrix_, offset_, column, k_block, buffer);
  }

 private:
  const PanelPacker& packer_;
  const std::byte* matrix_;
  int64_t offset_;
};

size_t get_packed_bytes(const FloatMatmul& matmul) {
  const FloatMatmul::Shape& shape = matmul.get_shape();
  return round_up(shape.column_count, matmul.get_panel_width()) * shape.depth * sizeof(float);
}

class Dot final : public CpuKernel {
 public:
  Dot(const DotOperands& matrices, const FloatMatmul& matmul, InstructionSet set)
      : CpuKernel(matrices.should_pack_once() ? "dot_packed" : "dot_blocked",
                  matmul.get_scratch_bytes() +
                      (matrices.should_pack_once() ? get_packed_bytes(matmul) : 0)),
        matmul_(matmul),
        packer_(matrices, set),
        batches_(matrices.batch, matrices.get_batch_strides(matrices.left),
                 matrices.get_batch_strides(matrices.right)),
        packs_once_(matrices.should_pack_once()) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    if (packs_once_) return run_packed(operands, pool);
    matmul_.for_each_block(pool, operands.workspace, [&](int64_t batch, const Block& block) {
      const auto [left, right] = batches_.get_offsets(batch);
      matmul_.multiply_block(operands.inputs[0], left,
                             StridedPanels(packer_, operands.inputs[1], right), block,
                             get_output(operands, batch));
    });
  }

 private:
  using Block = FloatMatmul::Block;

  float* get_output(const Operands& operands, int64_t batch) const {
    return pointer_cast<float>(operands.output) +
           batch * matmul_.get_shape().row_count * matmul_.get_shape().column_count;
  }

  void run_packed(const Operands& operands, ThreadPool& pool) const {
    std::byte* const memory = operands.workspace + matmul_.get_scratch_bytes();
    const PackedPanels panels(memory, sizeof(float), matmul_.get_shape().depth,
                              matmul_.get_panel_width());
    int64_t packed_offset = -1;
    for (int64_t batch = 0; batch < batches_.size(); ++batch) {
      const StridedIterator::Offsets offsets = batches_.get_offsets(batch);
      if (std::exchange(packed_offset, offsets[1]) != offsets[1]) {
        pack_matrix(operands.inputs[1], offsets[1], pointer_cast<float>(memory), pool);
      }
      matmul_.for_each_block(pool, operands.workspace, [&](int64_t, const Block& block) {
        matmul_.multiply_block(operands.inputs[0], offsets[0], panels, block,
                               get_output(operands, batch));
      });
    }
  }

  void pack_matrix(const std::byte* matrix, int64_t offset, float* panels, ThreadPool& pool) const {
    // Short K blocks, so that adjacent panels find the same rows still in cache.
    constexpr int64_t kSteps = 16;
    const FloatMatmul::Shape& shape = matmul_.get_shape();
    const int64_t lanes = matmul_.get_panel_width();
    const int64_t grain = kSteps * get_elementwise_grain(kSteps * shape.column_count);
    pool.parallel_for(shape.depth, grain, [&](int64_t begin, int64_t end) {
      for (int64_t step = begin; step < end; step += kSteps) {
        for (int64_t column = 0; column < shape.column_count; column += lanes) {
          packer_.pack(matrix, offset, column, {step, std::min(end, step + kSteps)},
                       panels + column * shape.depth + step * lanes);
        }
      }
    });
  }

  FloatMatmul matmul_;
  PanelPacker packer_;
  StridedIterator batches_;
  bool packs_once_;
};

}  // namespace

KernelPointer prepare_dot(const KernelRequest& request, Processor processor) {
  const DotOperands matrices(request);
  const Layout& left = matrices.left;
  const bool is_half_panel_multiple =
      2 * matrices.get_column_count() % get_float_routines(processor.set).panel_width == 0;
  const FloatMatmul matmul(
      {.batch_count = matrices.should_pack_once() ? 1 : matrices.batch.get_product(),
       .row_count = matrices.get_row_count(),
       .depth = matrices.get_depth(),
       .column_count = matrices.get_column_count(),
       .left_type = left.element,
       .row_stride = left.strides[left.get_rank() - 2],
       .depth_stride = left.strides.back(),
       .panel_type = ElementType::f32,
       .needs_panel_buffer = !matrices.should_pack_once() &&
                             !(matrices.should_read_in_place() && is_half_panel_multiple)},
      processor);
  return std::make_unique<Dot>(matrices, matmul, processor.set);
}

}  // namespace temper::cpu

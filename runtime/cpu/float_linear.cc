// `linear` with float weights, which are packed as the panels of a FloatMatmul.
#include <fmt/core.h>

#include "runtime/cpu/deferred_packing.h"
#include "runtime/cpu/float_matmul.h"
#include "runtime/cpu/streamed_row_blocks.h"

namespace temper::cpu {
namespace {

class WeightPanels final : public PanelSource {
 public:
  WeightPanels(const PackedLayout& weights, ElementType type, const Operands& operands)
      : weights_(weights),
        packed_(operands.inputs[1], get_block_bytes(type), weights.get_width(),
                weights.get_panel_width()),
        unpacked_(get_unpacked_rows(operands)) {}

  Panel get_panel(int64_t column, Range k_block, float* buffer) const override {
    if (column < unpacked_.first_row) return packed_.get_panel(column, k_block, buffer);
    weights_.pack_panel_range(unpacked_.matrix, column / weights_.get_panel_width(), k_block.begin,
                              k_block.size(), reinterpret_cast<std::byte*>(buffer));
    return {buffer, weights_.get_panel_width(), 0};
  }

 private:
  const PackedLayout& weights_;
  PackedPanels packed_;
  UnpackedRows unpacked_;
};

class TiledFloatLinear final : public CpuKernel {
 public:
  TiledFloatLinear(const FloatMatmul& matmul, const PackedLayout& weights)
      : CpuKernel(fmt::format("linear_{}_tiled", get_name(matmul.get_shape().panel_type)),
                  matmul.get_scratch_bytes()),
        matmul_(matmul),
        weights_(weights) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    const WeightPanels panels(weights_, matmul_.get_shape().panel_type, operands);
    matmul_.for_each_block(pool, operands.workspace, [&](int64_t, const FloatMatmul::Block& block) {
      matmul_.multiply_block(operands.inputs[0], 0, panels, block,
                             pointer_cast<float>(operands.output));
    });
  }

 private:
  FloatMatmul matmul_;
  PackedLayout weights_;
};

// For few f32 tokens, which are memory-bound: reads each panel sequentially.
class StreamedFloatLinear final : public BlockedLinear {
 public:
  StreamedFloatLinear(const FloatMatmul& matmul, const StreamedRowBlocks& row_blocks,
                      size_t thread_count)
      : BlockedLinear(fmt::format("linear_{}_streamed", get_name(matmul.get_shape().panel_type)),
                      row_blocks.make_blocking(matmul.get_shape().row_count), thread_count),
        matmul_(matmul),
        row_blocks_(row_blocks) {}

  void multiply_block(const Operands& operands, const Block& block) const override {
    const FloatMatmul::Shape& shape = matmul_.get_shape();
    const int64_t row_bytes = get_byte_count(shape.panel_type, shape.depth);
    const int64_t lanes = matmul_.get_panel_width();
    const StreamedRowBlocks::Panels panels = row_blocks_.get_panels(operands, block);
    const int64_t first = block.first_row;
    const auto make_panel_matmul = [&](int64_t column) {
      return PanelMatmul{.left = pointer_cast<float>(operands.inputs[0]),
                         .row_stride = shape.depth,
                         .depth_stride = 1,
                         .row_count = shape.row_count,
                         .depth = shape.depth,
                         .panel = panels.data + (column - first) * row_bytes,
                         .panel_stride = lanes,
                         .out = block.output.data + (column - first),
                         .out_stride = block.output.stride};
    };
    if (shape.row_count == 1 && panels.count == row_blocks_.get_stream_count() &&
        first + panels.count * lanes <= shape.column_count) {
      return matmul_.get_routines().multiply_streams(make_panel_matmul(first));
    }
    for (int64_t column = first; column < first + panels.count * lanes; column += lanes) {
      if (column + lanes <= shape.column_count) {
        matmul_.get_routines().multiply_uncached(make_panel_matmul(column));
      } else {
        matmul_.multiply_panel(make_panel_matmul(column), column);
      }
    }
  }

 private:
  FloatMatmul matmul_;
  StreamedRowBlocks row_blocks_;
};

FloatMatmul make_matmul(const KernelRequest& request, Processor processor) {
  const Layout& weights = request.inputs[1];
  return {{.batch_count = 1,
           .row_count = request.output.get_element_count() / weights.shape[0],
           .depth = weights.shape[1],
           .column_count = weights.shape[0],
           .left_type = request.inputs[0].element,
           .row_stride = weights.shape[1],
           .depth_stride = 1,
           .panel_type = weights.element,
           .needs_panel_buffer = true},
          processor};
}

}  // namespace

std::unique_ptr<const BlockedLinear> prepare_streamed_float_linear(const KernelRequest& request,
                                                                   Processor processor) {
  const FloatMatmul matmul = make_matmul(request, processor);
  if (request.inputs[0].element != ElementType::f32 ||
      matmul.get_shape().row_count > kMaxStreamedFloatTokens) {
    return nullptr;
  }
  const StreamedRowBlocks row_blocks(PackedLayout(request.inputs[1], processor.set), processor);
  return std::make_unique<StreamedFloatLinear>(matmul, row_blocks, processor.thread_count);
}

KernelPointer prepare_float_linear(const KernelRequest& request, Processor processor) {
  if (KernelPointer streamed = prepare_streamed_float_linear(request, processor)) return streamed;
  return std::make_unique<TiledFloatLinear>(make_matmul(request, processor),
                                            PackedLayout(request.inputs[1], processor.set));
}

}  // namespace temper::cpu

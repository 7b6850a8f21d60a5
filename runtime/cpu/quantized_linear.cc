// `linear` with quantized weights: the cache blocking around the arithmetic in simd/quantized.cc.
// Both kernels sum a result's slices in the same order, so it has the same bits in any batch.
#include <fmt/core.h>

#include "runtime/base/arithmetic.h"
#include "runtime/base/units.h"
#include "runtime/cpu/blocked_linear.h"
#include "runtime/cpu/deferred_packing.h"
#include "runtime/cpu/k_blocking.h"
#include "runtime/cpu/packing.h"
#include "runtime/cpu/simd/routines.h"
#include "runtime/cpu/streamed_row_blocks.h"

namespace temper::cpu {
namespace {

using blocks::Q8Activation;

constexpr int64_t kMaxBatchTokens = 256;
// This many panels reuse each K block of a token batch while it is in the L2 cache.
constexpr int64_t kRowBlockPanels = 4;
constexpr int64_t kCachedBytes = 256 * kKiB;

struct QuantizedMatmul {
  QuantizedMatmul(const KernelRequest& request, Processor processor)
      : routines(get_quantized_routines(processor.set, request.inputs[1].element)),
        weights(request.inputs[1], processor.set),
        thread_count(static_cast<int64_t>(processor.thread_count)),
        token_count(request.output.get_element_count() / weights.get_row_count()),
        slice_count(weights.get_width() / kSliceSize),
        batch_tokens(choose_batch_tokens()),
        format(get_name(request.inputs[1].element)) {}

  // A large token batch amortizes the expansion of the weights best, but each thread needs a task.
  int64_t choose_batch_tokens() const {
    int64_t size = kMaxBatchTokens;
    while (size > kMaxSmallBatchTokens &&
           divide_rounding_up(token_count, size) * weights.get_panel_count() < thread_count)
      size /= 2;
    return std::min(size, round_up(token_count, routines.tile_tokens));
  }

  // The last tile is padded with copies of the last token.
  const Q8Activation* get_activations(const Operands& operands, int64_t token) const {
    return pointer_cast<Q8Activation>(operands.inputs[0]) +
           std::min(token, token_count - 1) * slice_count;
  }

  // Stores `count` sums for the rows from `first_row` of `token`, both relative to `block`,
  // omitting the padding of the last panel.
  void store_sums(const float* sums, int64_t count, int64_t token, int64_t first_row,
                  const BlockedLinear::Block& block) const {
    std::copy_n(sums, std::min(count, weights.get_row_count() - block.first_row - first_row),
                block.output.get_row(token) + first_row);
  }

  // For the tiled kernel, whose task is a token batch times a row block of panels.
  int64_t get_k_block_slices() const { return choose_k_block_slices(routines, slice_count); }
  int64_t get_expanded_bytes() const {
    return get_k_block_slices() * routines.expanded_slice_bytes;
  }
  // A small batch stays in cache anyway, and is faster with one sequential stream of weights.
  int64_t get_row_block_panels() const {
    const bool is_large = batch_tokens * slice_count * int64_t{sizeof(StagedSlice)} > kCachedBytes;
    return is_large ? std::clamp<int64_t>(weights.get_panel_count() / (8 * thread_count), 1,
                                          kRowBlockPanels)
                    : 1;
  }
  // A thread's scratch is an expanded K block, a row block's sums, and then space to pack the row
  // block.
  int64_t get_working_bytes() const {
    return get_expanded_bytes() +
           get_byte_count(ElementType::f32,
                          get_row_block_panels() * batch_tokens * weights.get_panel_width());
  }
  LinearBlocking make_tiled_blocking() const {
    return {
        .token_count = token_count,
        .row_count = weights.get_row_count(),
        .block_tokens = batch_tokens,
        .block_rows = get_row_block_panels() * weights.get_panel_width(),
        .grain = get_matmul_grain(batch_tokens, weights.get_panel_width(), weights.get_width()),
        .scratch_bytes = get_working_bytes() + get_row_block_panels() * weights.get_panel_bytes(),
        .staged_bytes = get_staged_bytes(round_up(token_count, routines.tile_tokens))};
  }
  size_t get_staged_bytes(int64_t padded_token_count) const {
    return padded_token_count * slice_count * sizeof(StagedSlice);
  }

  QuantizedRoutines routines;
  PackedLayout weights;
  int64_t thread_count;
  int64_t token_count;
  int64_t slice_count;
  int64_t batch_tokens;  // In one task of the tiled kernel.
  std::string_view format;
};

// For few tokens: reads each panel sequentially. Activations are staged as [slice][token].
class StreamedQuantizedLinear final : public BlockedLinear, QuantizedMatmul {
 public:
  StreamedQuantizedLinear(const QuantizedMatmul& matmul, const StreamedRowBlocks& row_blocks)
      : BlockedLinear(fmt::format("linear_{}_streamed", matmul.format),
                      row_blocks.make_blocking(
                          matmul.token_count,
                          matmul.get_staged_bytes(get_staged_token_count(matmul.token_count))),
                      matmul.thread_count),
        QuantizedMatmul(matmul),
        row_blocks_(row_blocks) {}

  void stage_activations(const Operands& operands, std::byte* destination,
                         ThreadPool& pool) const override {
    auto* staged = pointer_cast<StagedSlice>(destination);
    const int64_t stride = get_staged_token_count(token_count);
    pool.parallel_for(
        slice_count, get_elementwise_grain(stride * 8), [&](int64_t begin, int64_t end) {
          for (int64_t token = 0; token < stride; ++token) {
            routines.stage_activations(get_activations(operands, token) + begin, end - begin,
                                       staged + begin * stride + token, stride);
          }
        });
  }

  void multiply_block(const Operands& operands, const Block& block) const override {
    const StreamedRowBlocks::Panels panels = row_blocks_.get_panels(operands, block);
    const int64_t lanes = weights.get_panel_width();
    const int64_t full_count =
        std::min(panels.count, (weights.get_row_count() - block.first_row) / lanes);
    const auto multiply = [&](int64_t first, int64_t count, FloatRows to) {
      routines.multiply_streamed({.panels = panels.data + first * weights.get_panel_bytes(),
                                  .panel_count = count,
                                  .slice_count = slice_count,
                                  .staged = pointer_cast<StagedSlice>(block.staged),
                                  .token_count = token_count,
                                  .to = to.data,
                                  .to_stride = to.stride});
    };
    multiply(0, full_count, block.output);
    if (full_count == panels.count) return;
    alignas(64) float sums[kMaxSmallBatchTokens * kMaxPanelWidth];
    multiply(full_count, 1, {sums, lanes});
    for (int64_t token = 0; token < token_count; ++token) {
      store_sums(sums + token * lanes, lanes, token, full_count * lanes, block);
    }
  }

 private:
  StreamedRowBlocks row_blocks_;
};

// Expands one K block of a panel, and multiplies a token batch by it, tile by tile. Activations are
// staged in read order: [K block][tile][slice][token].
class TiledQuantizedLinear final : public BlockedLinear, QuantizedMatmul {
 public:
  explicit TiledQuantizedLinear(const QuantizedMatmul& matmul)
      : BlockedLinear(fmt::format("linear_{}_tiled", matmul.format), matmul.make_tiled_blocking(),
                      matmul.thread_count),
        QuantizedMatmul(matmul),
        padded_tokens_(round_up(token_count, routines.tile_tokens)),
        k_block_slices_(get_k_block_slices()) {}

  void stage_activations(const Operands& operands, std::byte* staged,
                         ThreadPool& pool) const override {
    const int64_t tile_tokens = routines.tile_tokens;
    const int64_t stage_grain = tile_tokens * get_elementwise_grain(tile_tokens * slice_count * 8);
    pool.parallel_for(padded_tokens_, stage_grain, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        stage_token(operands, token, pointer_cast<StagedSlice>(staged));
      }
    });
  }

  void multiply_block(const Operands& operands, const Block& block) const override {
    const int64_t first_token = block.first_token;
    std::byte* expanded = block.scratch;
    const int64_t lanes = weights.get_panel_width();
    const int64_t batch = std::min(batch_tokens, padded_tokens_ - first_token);
    const int64_t first_panel = block.first_row / lanes;
    const int64_t end_panel =
        std::min(first_panel + get_row_block_panels(), weights.get_panel_count());
    const std::byte* panels =
        weights.get_packed_panels(operands.inputs[1], get_unpacked_rows(operands), first_panel,
                                  end_panel - first_panel, expanded + get_working_bytes());
    const auto get_k_block = [&](int64_t panel, int64_t slice) {
      return panels + (panel - first_panel) * weights.get_panel_bytes() +
             slice * weights.get_panel_bytes() / slice_count;
    };
    for (int64_t first = 0; first < slice_count; first += k_block_slices_) {
      const int64_t count = std::min(k_block_slices_, slice_count - first);
      const bool is_last = first + count == slice_count;
      auto* sums = pointer_cast<float>(expanded + get_expanded_bytes());
      for (int64_t panel = first_panel; panel < end_panel; ++panel, sums += batch * lanes) {
        routines.expand_k_block(get_k_block(panel, first), count, expanded);
        // Each tile prefetches a part of the next K block.
        const std::byte* next = panel + 1 < end_panel ? get_k_block(panel + 1, first)
                                : is_last             ? get_k_block(end_panel, 0)
                                                      : get_k_block(first_panel, first + count);
        const KBlockMatmul matmul{
            .expanded = expanded,
            .slice_count = count,
            .tiles = pointer_cast<StagedSlice>(block.staged) + get_tile_index(first, first_token),
            .token_count = batch,
            .from = first == 0 ? nullptr : sums,
            .to = sums,
            .to_stride = lanes,
            .prefetch_address = next,
            .prefetch_step =
                weights.get_panel_bytes() / slice_count * routines.tile_tokens / batch};
        if (is_last) {
          multiply_last_k_block(block, matmul, (panel - first_panel) * lanes);
        } else {
          routines.multiply_expanded(matmul);
        }
      }
    }
  }

 private:
  int64_t get_tile_index(int64_t first_slice, int64_t first_token) const {
    return first_slice * padded_tokens_ +
           first_token * std::min(k_block_slices_, slice_count - first_slice);
  }

  void stage_token(const Operands& operands, int64_t token, StagedSlice* staged) const {
    const Q8Activation* from = get_activations(operands, token);
    const int64_t tile_index = token % routines.tile_tokens;
    for (int64_t first = 0; first < slice_count; first += k_block_slices_) {
      routines.stage_activations(from + first, std::min(k_block_slices_, slice_count - first),
                                 staged + get_tile_index(first, token - tile_index) + tile_index,
                                 routines.tile_tokens);
    }
  }

  // Multiplies the last K block of the panel at `first_row` of `block`, storing directly to the
  // output unless the sums include padding.
  void multiply_last_k_block(const Block& block, KBlockMatmul matmul, int64_t first_row) const {
    const int64_t lanes = weights.get_panel_width();
    const int64_t real_tokens = std::min(matmul.token_count, token_count - block.first_token);
    if (real_tokens == matmul.token_count &&
        block.first_row + first_row + lanes <= weights.get_row_count()) {
      matmul.to = block.output.data + first_row;
      matmul.to_stride = block.output.stride;
      return routines.multiply_expanded(matmul);
    }
    routines.multiply_expanded(matmul);
    for (int64_t token = 0; token < real_tokens; ++token) {
      store_sums(matmul.to + token * lanes, lanes, token, first_row, block);
    }
  }

  int64_t padded_tokens_;
  int64_t k_block_slices_;
};

}  // namespace

std::unique_ptr<const BlockedLinear> prepare_quantized_linear(const KernelRequest& request,
                                                              Processor processor) {
  const QuantizedMatmul matmul(request, processor);
  if (matmul.token_count <= kMaxSmallBatchTokens) {
    return std::make_unique<StreamedQuantizedLinear>(
        matmul,
        StreamedRowBlocks(matmul.weights, processor, get_max_stream_panels(matmul.weights)));
  }
  return std::make_unique<TiledQuantizedLinear>(matmul);
}

}  // namespace temper::cpu

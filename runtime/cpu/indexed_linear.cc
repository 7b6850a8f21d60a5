// `indexed_linear`. The rows of the output are sorted by expert and divided into batches, so that a
// batch reads its expert's weights once. One parallel loop covers all batches, each split by weight
// rows. It uses the arithmetic of `linear`, so a result has the bits that `linear` gives it.
//
// The experts are packed as one matrix. If their row count is not a multiple of the panel width,
// two experts share a panel, and each discards the other's lanes.
#include <fmt/core.h>

#include <limits>
#include <utility>

#include "runtime/base/units.h"
#include "runtime/cpu/deferred_packing.h"
#include "runtime/cpu/k_blocking.h"
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/packing.h"
#include "runtime/cpu/scratch.h"
#include "runtime/cpu/simd/routines.h"
#include "runtime/cpu/streamed_row_blocks.h"

namespace temper::cpu {
namespace {

// A row of the output, and the expert that computes it.
struct Assignment {
  int64_t expert;
  int64_t output_row;

  auto operator<=>(const Assignment&) const = default;
};

// Assignments to one expert.
using Batch = std::span<const Assignment>;

constexpr int64_t kMaxBatchTokens = 128;
// From this size on, a quantized batch repays the expansion of its weights for the tiled routines.
constexpr int64_t kMinTiledTokens = 12;
// Every panel reads all activations of a batch, so they must stay in the L2 cache.
constexpr int64_t kMaxBatchBytes = 512 * kKiB;

struct IndexedLinearPlan {
  IndexedLinearPlan(const KernelRequest& request, Processor processor)
      : weights(flatten_to_matrix(request.inputs[1]), processor.set),
        is_quantized(!is_float(request.inputs[1].element)),
        expert_count(request.inputs[1].shape[0]),
        row_count(request.inputs[1].shape[1]),
        width(weights.get_width()),
        slice_count(is_quantized ? width / kSliceSize : 0),
        x_row_count(flatten_to_matrix(request.inputs[0]).shape[0]),
        output_row_count(request.output.get_element_count() / row_count),
        stream_count(get_float_routines(processor.set).stream_count),
        max_step(stream_count *
                 (is_quantized && stream_count > 1 ? get_max_stream_panels(weights) : 1)),
        thread_count(static_cast<int64_t>(processor.thread_count)),
        quantized(is_quantized ? get_quantized_routines(processor.set, request.inputs[1].element)
                               : QuantizedRoutines{}),
        token_bytes(is_quantized ? slice_count * int64_t{sizeof(StagedSlice)}
                                 : width * int64_t{sizeof(float)}),
        max_batch_tokens(token_bytes == 0 || !is_quantized
                             ? kMaxSmallBatchTokens
                             : std::clamp(kMaxBatchBytes / token_bytes / 4 * 4,
                                          kMaxSmallBatchTokens, kMaxBatchTokens)),
        k_block_slices(is_quantized ? choose_k_block_slices(quantized, slice_count) : 0),
        activations_offset(round_up<int64_t>(k_block_slices * quantized.expanded_slice_bytes, 64)),
        sums_offset(activations_offset +
                    round_up<int64_t>(get_padded_batch_tokens() * token_bytes, 64)),
        panels_offset(sums_offset + get_max_sum_count() * int64_t{sizeof(float)}),
        scratch(panels_offset + max_step * weights.get_panel_bytes(), processor.thread_count,
                output_row_count * get_max_split_count()) {}

  int64_t get_padded_batch_tokens() const {
    return std::min(max_batch_tokens, round_up<int64_t>(output_row_count, 4));
  }
  int64_t get_max_sum_count() const {
    const int64_t token_count = get_padded_batch_tokens();
    return std::max(token_count, std::min(token_count, kMinTiledTokens) * max_step) *
           kMaxPanelWidth;
  }
  // Returns the most tasks into which a batch is worth dividing.
  int64_t get_max_split_count() const {
    const int64_t task_rows = stream_count * weights.get_panel_width();
    return divide_rounding_up(row_count, task_rows * get_matmul_grain(1, task_rows, width));
  }

  // The workspace has these arrays, after the threads' scratch.
  struct Workspace {
    Assignment* assignments;
    Batch* batches;
    StagedSlice* staged;  // [row of x][slice]
  };
  size_t get_workspace_bytes() const {
    return scratch.get_size_bytes() + output_row_count * (sizeof(Assignment) + sizeof(Batch)) +
           x_row_count * slice_count * sizeof(StagedSlice);
  }
  Workspace get_workspace(const Operands& operands) const {
    auto* assignments = pointer_cast<Assignment>(operands.workspace + scratch.get_size_bytes());
    auto* batches = reinterpret_cast<Batch*>(assignments + output_row_count);
    return {assignments, batches, reinterpret_cast<StagedSlice*>(batches + output_row_count)};
  }

  PackedLayout weights;
  bool is_quantized;
  int64_t expert_count;
  int64_t row_count;  // Of one expert.
  int64_t width;
  int64_t slice_count;
  int64_t x_row_count;
  int64_t output_row_count;
  int64_t stream_count;
  int64_t max_step;  // In panels.
  int64_t thread_count;
  QuantizedRoutines quantized;
  int64_t token_bytes;
  int64_t max_batch_tokens;
  int64_t k_block_slices;
  // A thread's scratch is an expanded K block, the activations of a batch, its sums, and space to
  // pack `max_step` panels.
  int64_t activations_offset;
  int64_t sums_offset;
  int64_t panels_offset;
  ThreadScratch scratch;
};

class IndexedLinear final : public CpuKernel, IndexedLinearPlan {
 public:
  IndexedLinear(const KernelRequest& request, const IndexedLinearPlan& plan, InstructionSet set)
      : CpuKernel(fmt::format("indexed_linear_{}", get_name(request.inputs[1].element)),
                  plan.get_workspace_bytes()),
        IndexedLinearPlan(plan),
        vectors_(get_vector_routines(set)),
        x_type_(request.inputs[0].element) {
    if (!is_quantized) {
      floats_ = get_float_routines(set).get_panel_routines(request.inputs[1].element);
    }
  }

  void run(const Operands& operands, ThreadPool& pool) const override {
    const std::span<const Batch> batches = make_batches(operands);
    if (batches.empty()) return;
    if (is_quantized) stage_activations(operands, pool);
    // Each task gathers its batch's activations again, so tasks are as large as balance permits.
    const int64_t split_count =
        std::min(get_max_split_count(), divide_rounding_up(8 * thread_count, std::ssize(batches)));
    scratch.for_each(pool, operands.workspace, std::ssize(batches) * split_count, 1,
                     [&](int64_t task, std::byte* memory) {
                       run_task(operands, batches[task / split_count], task % split_count,
                                split_count, memory);
                     });
  }

 private:
  float* get_output_row(const Operands& operands, int64_t row) const {
    return pointer_cast<float>(operands.output) + row * row_count;
  }
  int64_t get_x_row(const Assignment& assignment) const {
    return assignment.output_row / (output_row_count / x_row_count);
  }

  // Lists the batches in the workspace, and writes the output rows that need no multiplication.
  std::span<const Batch> make_batches(const Operands& operands) const {
    const Workspace workspace = get_workspace(operands);
    Assignment* end = workspace.assignments;
    for (int64_t row = 0; row < output_row_count; ++row) {
      const int64_t expert = pointer_cast<int32_t>(operands.inputs[2])[row];
      const bool is_in_range = expert >= 0 && expert < expert_count;
      if (is_in_range && width > 0) {
        *end++ = {expert, row};
      } else {
        std::fill_n(get_output_row(operands, row), row_count,
                    is_in_range ? 0 : std::numeric_limits<float>::quiet_NaN());
      }
    }
    std::sort(workspace.assignments, end);
    Batch* batches_end = workspace.batches;
    for (const Assignment* first = workspace.assignments; first < end;) {
      const Assignment* expert_end = std::ranges::upper_bound(
          first, std::as_const(end), first->expert, {}, &Assignment::expert);
      // Batches of about equal size, in whole tiles of four tokens.
      const int64_t batch_count = divide_rounding_up(expert_end - first, max_batch_tokens);
      const auto size = round_up<int64_t>(divide_rounding_up(expert_end - first, batch_count), 4);
      for (; first < expert_end; first += batches_end++->size()) {
        *batches_end = {first, static_cast<size_t>(std::min(size, expert_end - first))};
      }
    }
    return {workspace.batches, batches_end};
  }

  void stage_activations(const Operands& operands, ThreadPool& pool) const {
    const auto* blocks = pointer_cast<blocks::Q8Activation>(operands.inputs[0]);
    StagedSlice* staged = get_workspace(operands).staged;
    pool.parallel_for(x_row_count * slice_count, get_elementwise_grain(8),
                      [&](int64_t begin, int64_t end) {
                        quantized.stage_activations(blocks + begin, end - begin, staged + begin, 1);
                      });
  }

  // Returns the activations of `batch` in the layout that multiply() reads, in `buffer` if they are
  // not already so.
  const void* gather_activations(const Operands& operands, Batch batch, std::byte* buffer) const {
    const int64_t token_count = std::ssize(batch);
    if (!is_quantized) {
      for (int64_t token = 0; token < token_count; ++token) {
        vectors_.convert_to_f32(
            x_type_, operands.inputs[0] + get_byte_count(x_type_, get_x_row(batch[token]) * width),
            width, pointer_cast<float>(buffer) + token * width);
      }
      return buffer;
    }
    const StagedSlice* staged = get_workspace(operands).staged;
    if (token_count == 1) return staged + get_x_row(batch[0]) * slice_count;
    // A small batch is one tile of one K block. The last tile is padded with the last token.
    const bool is_tiled = token_count >= kMinTiledTokens;
    const int64_t tile_tokens =
        is_tiled ? quantized.tile_tokens : round_up<int64_t>(token_count, 2);
    const int64_t block_slices = is_tiled ? k_block_slices : slice_count;
    const int64_t padded_count = round_up(token_count, tile_tokens);
    for (int64_t token = 0; token < padded_count; ++token) {
      const StagedSlice* row =
          staged + get_x_row(batch[std::min(token, token_count - 1)]) * slice_count;
      const int64_t tile_index = token % tile_tokens;
      for (int64_t first = 0; first < slice_count; first += block_slices) {
        const int64_t count = std::min(block_slices, slice_count - first);
        StagedSlice* to = pointer_cast<StagedSlice>(buffer) + first * padded_count +
                          (token - tile_index) * count + tile_index;
        for (int64_t slice = 0; slice < count; ++slice)
          to[slice * tile_tokens] = row[first + slice];
      }
    }
    return buffer;
  }

  // Computes sums[token][lane] for one panel. `staged` is [K block][tile][slice][token].
  void multiply_tiled(const StagedSlice* staged, int64_t token_count, const std::byte* panel,
                      std::byte* expanded, float* sums) const {
    const int64_t padded_count = round_up(token_count, quantized.tile_tokens);
    const auto get_k_block = [&](int64_t slice) {
      return panel + slice * weights.get_panel_bytes() / slice_count;
    };
    for (int64_t first = 0; first < slice_count; first += k_block_slices) {
      const int64_t count = std::min(k_block_slices, slice_count - first);
      quantized.expand_k_block(get_k_block(first), count, expanded);
      quantized.multiply_expanded(
          {.expanded = expanded,
           .slice_count = count,
           .tiles = staged + first * padded_count,
           .token_count = padded_count,
           .from = first == 0 ? nullptr : sums,
           .to = sums,
           .to_stride = weights.get_panel_width(),
           .prefetch_address = get_k_block(first + count),
           .prefetch_step = divide_rounding_up(
               weights.get_panel_bytes() / slice_count * quantized.tile_tokens, padded_count)});
    }
  }

  // Computes sums[token][panel][lane]. `panel_count` is at most the batch's step.
  void multiply(const void* activations, int64_t token_count, const std::byte* panels,
                int64_t panel_count, std::byte* expanded, float* sums) const {
    const int64_t lanes = weights.get_panel_width();
    if (is_quantized) {
      const auto* staged = static_cast<const StagedSlice*>(activations);
      if (token_count >= kMinTiledTokens)
        return multiply_tiled(staged, token_count, panels, expanded, sums);
      return quantized.multiply_streamed({.panels = panels,
                                          .panel_count = panel_count,
                                          .slice_count = slice_count,
                                          .staged = staged,
                                          .token_count = token_count,
                                          .to = sums,
                                          .to_stride = panel_count * lanes});
    }
    const bool is_streamed = token_count == 1 && panel_count == stream_count;
    for (int64_t panel = 0; panel < (is_streamed ? 1 : panel_count); ++panel) {
      (is_streamed ? floats_.multiply_streams : floats_.multiply_uncached)(
          {.left = static_cast<const float*>(activations),
           .row_stride = width,
           .depth_stride = 1,
           .row_count = token_count,
           .depth = width,
           .panel = panels + panel * weights.get_panel_bytes(),
           .panel_stride = lanes,
           .out = sums + panel * lanes,
           .out_stride = lanes});
    }
  }

  // Returns how many panels multiply() takes at once, in a task of `panel_count` panels.
  int64_t choose_step(int64_t token_count, int64_t panel_count) const {
    if (token_count >= (is_quantized ? kMinTiledTokens : 2)) return 1;
    return std::clamp(panel_count / stream_count * stream_count, stream_count, max_step);
  }

  // Computes part `split` of `split_count` of the weight rows for `batch`.
  void run_task(const Operands& operands, Batch batch, int64_t split, int64_t split_count,
                std::byte* memory) const {
    const int64_t lanes = weights.get_panel_width();
    const int64_t first_row = batch[0].expert * row_count;
    const int64_t first_panel = first_row / lanes;
    const int64_t end_panel = divide_rounding_up(first_row + row_count, lanes);
    const int64_t step = choose_step(std::ssize(batch), (end_panel - first_panel) / split_count);
    const int64_t step_count = divide_rounding_up(end_panel - first_panel, step);
    const auto get_split_start = [&](int64_t index) {
      return first_panel + step_count * index / split_count * step;
    };
    const void* activations = gather_activations(operands, batch, memory + activations_offset);
    auto* sums = pointer_cast<float>(memory + sums_offset);
    for (int64_t panel = get_split_start(split), end = get_split_start(split + 1); panel < end;
         panel += step) {
      const int64_t panel_count = std::min(step, end_panel - panel);
      multiply(activations, std::ssize(batch),
               weights.get_packed_panels(operands.inputs[1], get_unpacked_rows(operands), panel,
                                         panel_count, memory + panels_offset),
               panel_count, memory, sums);
      const int64_t start = panel * lanes - first_row;  // Negative in a shared panel.
      const int64_t first = std::max<int64_t>(start, 0);
      const int64_t count = std::min(start + panel_count * lanes, row_count) - first;
      for (int64_t token = 0; token < std::ssize(batch); ++token) {
        std::copy_n(sums + token * panel_count * lanes + (first - start), count,
                    get_output_row(operands, batch[token].output_row) + first);
      }
    }
  }

  const VectorRoutines& vectors_;
  PanelRoutines floats_{};
  ElementType x_type_;
};

}  // namespace

KernelPointer prepare_indexed_linear(const KernelRequest& request, Processor processor) {
  return std::make_unique<IndexedLinear>(request, IndexedLinearPlan(request, processor),
                                         processor.set);
}

}  // namespace temper::cpu

// The prologue of a fusion (graph/fusion.h), and the kernel that consists of it alone.
//
// In all fused kernels, a null input pointer means that its node is absent, and a null output
// pointer that the value is not stored.
#pragma once

#include "runtime/gpu/kernels/elementwise.h"
#include "runtime/gpu/kernels/quantize.h"
#include "runtime/gpu/kernels/quantized_batch.h"

namespace temper::gpu::kernels {

// Each call has a constant op, so the code of the other elementwise ops is not inlined.
TEMPER_DEVICE float apply_activation(Op op, float x) {
  if (op == Op::silu) return apply_op(Op::silu, x, x);
  return op == Op::gelu_tanh ? apply_op(Op::gelu_tanh, x, x) : apply_op(Op::gelu_erf, x, x);
}

struct RmsNormOperands {
  const float* weight = nullptr;
  float epsilon = 0;
  float* output = nullptr;

  // Returns the factor for `count` values, given this thread's part of their sum of squares. All
  // threads of the block, whose count is a power of two, call it.
  TEMPER_DEVICE float compute_factor(auto& thread, float sum_of_squares, int count) const {
    const float total = ThreadGroups{thread.get_thread_count()}.reduce_sum(thread, sum_of_squares);
    return 1 / sqrtf(total / static_cast<float>(count) + epsilon);
  }
  // The shared memory that compute_factor() uses.
  static constexpr int get_shared_bytes() {
    return ThreadGroups{kMaxThreadsPerBlock}.get_warp_results().get_end_offset();
  }
};

// A block computes one row. A row is read once for each norm and once more, and the later reads hit
// the L1 cache, so its width has no limit. All rows and weights are 16-byte aligned.
struct RowPrologue {
  static constexpr int kLoadCount = 4;  // In flight together, per thread and tensor.
  using Batch = Vec4<float>[kLoadCount];

  // The columns of a row that a block computes. With a norm they are all.
  struct Range {
    int64_t row_offset;
    int first;
    int end;
    bool stores_outputs;  // Of several blocks that compute the same values, one stores them.
  };

  const float* x = nullptr;
  int width = 0;
  RmsNormOperands input_norm;
  bool is_gated = false;  // Whether `other` multiplies the activation, and is not added.
  Op activation = Op::silu;
  float* activation_output = nullptr;
  const float* other = nullptr;
  float* combined_output = nullptr;
  RmsNormOperands norm;
  bool quantizes = false;
  blocks::Q8Activation* quantized_output = nullptr;

  // These do not change between passes, so they can be prefetched before the dependency wait.
  TEMPER_DEVICE void prefetch_weights(auto& thread) const {
    if (input_norm.weight != nullptr) thread.prefetch(input_norm.weight, 4 * width);
    if (norm.weight != nullptr) thread.prefetch(norm.weight, 4 * width);
  }

  // Calls on_codes(column, QuantizedWord) if `quantizes`, and otherwise on_values(column, Vec4),
  // for every fourth column of `range`.
  TEMPER_DEVICE void run(auto& thread, const Range& range, auto on_values, auto on_codes) const {
    const int batch_size = 4 * kLoadCount * thread.get_thread_count();
    const auto compute_factor = [&](const RmsNormOperands& operands, auto compute_batch) {
      if (operands.weight == nullptr) return 1.0F;
      float sum_of_squares = 0;
      for (int first = 0; first < width; first += batch_size) {
        Batch values;
        compute_batch(first, values);
        TEMPER_UNROLL
        for (int i = 0; i < 4 * kLoadCount; ++i) {
          const float value = values[i / 4].values[i % 4];
          if (get_column(thread, first, i / 4) < width) {
            sum_of_squares = fmaf(value, value, sum_of_squares);
          }
        }
      }
      return operands.compute_factor(thread, sum_of_squares, width);
    };
    const float input_factor = compute_factor(input_norm, [&](int first, Batch& values) {
      load_batch(thread, x + range.row_offset, first, width, values);
    });
    const float factor = compute_factor(norm, [&](int first, Batch& values) {
      add_inputs(thread, {range.row_offset, 0, width, false}, first, input_factor, values);
    });

    for (int first = range.first; first < range.end; first += batch_size) {
      Batch values;
      if (is_gated) {
        multiply_inputs(thread, range, first, values);
      } else {
        add_inputs(thread, range, first, input_factor, values);
        normalize(thread, norm, range, first, factor, values);
      }
      emit_batch(thread, range, first, values, on_values, on_codes);
    }
  }

 private:
  static TEMPER_DEVICE int get_column(auto& thread, int first, int index) {
    return first + 4 * (index * thread.get_thread_count() + thread.get_index());
  }

  // Columns from `end` on yield zeros.
  static TEMPER_DEVICE void load_batch(auto& thread, const float* row, int first, int end,
                                       Batch& values) {
    TEMPER_UNROLL
    for (int i = 0; i < kLoadCount; ++i) {
      const int column = get_column(thread, first, i);
      values[i] = column < end ? load_pack<float, 4>(thread, row, column) : Vec4<float>{};
    }
  }

  static TEMPER_DEVICE void store_batch(auto& thread, float* output, const Range& range, int first,
                                        const Batch& values) {
    if (output == nullptr || !range.stores_outputs) return;
    TEMPER_UNROLL
    for (int i = 0; i < kLoadCount; ++i) {
      const int column = get_column(thread, first, i);
      if (column < range.end) store_pack(thread, output, range.row_offset + column, values[i]);
    }
  }

  static TEMPER_DEVICE void normalize(auto& thread, const RmsNormOperands& operands,
                                      const Range& range, int first, float factor, Batch& values) {
    if (operands.weight == nullptr) return;
    Batch weights;
    load_batch(thread, operands.weight, first, range.end, weights);
    TEMPER_UNROLL
    for (int i = 0; i < 4 * kLoadCount; ++i) {
      float& value = values[i / 4].values[i % 4];
      value = value * factor * weights[i / 4].values[i % 4];
    }
    store_batch(thread, operands.output, range, first, values);
  }

  // Computes [input_norm] [input_addition].
  TEMPER_DEVICE void add_inputs(auto& thread, const Range& range, int first, float input_factor,
                                Batch& values) const {
    load_batch(thread, x + range.row_offset, first, range.end, values);
    if (other == nullptr) return;
    Batch addends;
    load_batch(thread, other + range.row_offset, first, range.end, addends);
    normalize(thread, input_norm, range, first, input_factor, values);
    TEMPER_UNROLL
    for (int i = 0; i < 4 * kLoadCount; ++i) {
      values[i / 4].values[i % 4] += addends[i / 4].values[i % 4];
    }
    store_batch(thread, combined_output, range, first, values);
  }

  // Computes input_activation and input_product.
  TEMPER_DEVICE void multiply_inputs(auto& thread, const Range& range, int first,
                                     Batch& values) const {
    Batch factors;
    load_batch(thread, x + range.row_offset, first, range.end, values);
    load_batch(thread, other + range.row_offset, first, range.end, factors);
    TEMPER_UNROLL
    for (int i = 0; i < kLoadCount; ++i) {
      if (get_column(thread, first, i) >= range.end) continue;
      TEMPER_UNROLL
      for (float& value : values[i].values) value = apply_activation(activation, value);
    }
    store_batch(thread, activation_output, range, first, values);
    TEMPER_UNROLL
    for (int i = 0; i < 4 * kLoadCount; ++i) {
      values[i / 4].values[i % 4] *= factors[i / 4].values[i % 4];
    }
    store_batch(thread, combined_output, range, first, values);
  }

  TEMPER_DEVICE void emit_batch(auto& thread, const Range& range, int first, const Batch& values,
                                auto on_values, auto on_codes) const {
    TEMPER_UNROLL
    for (int i = 0; i < kLoadCount; ++i) {
      const int column = get_column(thread, first, i);
      // Quantization shuffles, so a warp with any column in the range takes part as a whole.
      if (column - 4 * (thread.get_index() % kWarpSize) >= range.end) continue;
      if (!quantizes) {
        if (column < range.end) on_values(column, values[i]);
        continue;
      }
      const QuantizedWord word = QuantizedWord::quantize(thread, values[i]);
      if (column >= range.end) continue;
      on_codes(column, word);
      if (quantized_output != nullptr && range.stores_outputs) {
        word.store(thread, quantized_output + (range.row_offset + column) / kSubBlockSize, column);
      }
    }
  }
};

// A block computes `part_size` columns of one row. With `fragments`, it also writes the quantized
// rows as QuantizedBatchMatmul reads them, and `width` is a multiple of 64.
struct FusedRows {
  static constexpr int kMinSmVersion = 30;
  static constexpr int kMinBlocksPerMultiprocessor = 2;

  RowPrologue prologue;
  int64_t row_count;
  int part_size;  // A multiple of 128, or the width.
  ActivationFragments* fragments = nullptr;
  int tiles_per_block = 1;  // These two are as in ArrangeActivations.
  int groups_per_sub_block = 1;

  constexpr int get_part_count() const { return divide_rounding_up(prologue.width, part_size); }
  constexpr int64_t get_item_count(bool has_fragments) const {
    const int64_t padding = has_fragments ? tiles_per_block * kTokensPerMma : 1;
    return round_up(row_count, padding) * get_part_count();
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_block_item(thread, get_item_count(fragments != nullptr), [&](int64_t item) {
      const SplitIndex index = split_index(item, get_part_count());
      const int64_t row = index.quotient;
      const int first = static_cast<int>(index.remainder) * part_size;
      const int end = min_value(first + part_size, prologue.width);
      const auto on_codes = [&](int column, const QuantizedWord& word) {
        if (fragments != nullptr) store_fragment(thread, static_cast<int>(row), column, word);
      };
      if (row < row_count) {
        prologue.run(
            thread, {row * prologue.width, first, end, true}, [](int, Vec4<float>) {}, on_codes);
      } else {
        for_each_in_block(thread, (end - first) / 4, [&](int i) { on_codes(first + 4 * i, {}); });
      }
    });
  }

  // `token` is in the first token block.
  TEMPER_DEVICE void store_fragment(auto& thread, int token, int column,
                                    const QuantizedWord& word) const {
    ActivationFragments& tile =
        fragments[column / kSliceSize * tiles_per_block + token / kTokensPerMma];
    const int step = column % kSliceSize / 16;
    const int lane = token % kTokensPerMma * kFragmentCount + column / 4 % kFragmentCount;
    thread.store(&tile.codes[lane].values[step], word.codes);
    const int pair = token % kTokensPerMma / 2;
    if (column % kSubBlockSize == 0) {
      thread.store(&tile.scales[pair].values[step / 2].values[token % 2], word.scale);
    }
    const bool has_half_groups = groups_per_sub_block == 2;
    if (column % (has_half_groups ? 16 : kSubBlockSize) != 0) return;
    const int group = has_half_groups ? step : step / 2;
    thread.store(&tile.sums[pair][group / 2].values[group % 2].values[token % 2],
                 has_half_groups ? word.half_sum : word.half_sum + word.other_half_sum);
  }
};

}  // namespace temper::gpu::kernels

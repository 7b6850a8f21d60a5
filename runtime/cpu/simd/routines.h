// The inner loops of the CPU kernels: all code that is compiled once per instruction set. They are
// independent of tensors and threads. Pointers need only their element's alignment, and no memory
// beyond the given counts is accessed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "runtime/cpu/bit_moves.h"
#include "runtime/cpu/instruction_set.h"
#include "runtime/graph/blocks/q8_0.h"
#include "runtime/graph/blocks/q8_activation.h"
#include "runtime/graph/element_type.h"
#include "runtime/graph/op.h"

namespace temper::cpu {

// Loops over consecutive values. `to` may alias an f32 input.
struct VectorRoutines {
  using Unary = void (*)(const float* from, int64_t count, float* to);
  using Binary = void (*)(const float* left, const float* right, int64_t count, float* to);

  // `type` is a scalar type or q8_0.
  void (*convert_to_f32)(ElementType type, const std::byte* from, int64_t count, float* to);
  // `type` is a scalar type, q8_0 or q8_activation.
  void (*convert_from_f32)(ElementType type, const float* from, int64_t count, std::byte* to);

  Binary add;
  Binary multiply;
  // An elementwise op but `where` sets one of the two; any other op sets neither.
  struct ElementwiseLoop {
    Unary unary = nullptr;
    Binary binary = nullptr;
  };
  ElementwiseLoop (*get_elementwise_loop)(Op op);

  // (from - shift) * factor
  void (*shift_and_scale)(const float* from, int64_t count, float shift, float factor, float* to);
  // Stores exp(from - maximum), and returns their sum.
  float (*exponentiate)(const float* from, int64_t count, float maximum, float* to);
  float (*reduce_max)(const float* from, int64_t count);
  float (*reduce_sum)(const float* from, int64_t count);
  // Of (from - centre)^2.
  float (*reduce_sum_of_squares)(const float* from, int64_t count, float centre);

  // Rotate the first 2 * pairs values by the (cosine, sine) pairs in `cos_sin`.
  using Rotate = void (*)(const float* from, const float* cos_sin, int64_t pair_count, float* to);
  Rotate rotate_adjacent;
  Rotate rotate_halves;
};

// A panel is a strip of a matrix, two vectors wide, in which each lane is one output column. So no
// matmul needs a cross-lane sum, and each result is summed in order of k however the work is
// divided.
inline constexpr int64_t kMaxPanelWidth = 32;

// out[rows, panel width] = left[rows, depth] x panel[depth, panel width]. Strides are in values.
struct PanelMatmul {
  const float* left;
  int64_t row_stride;
  int64_t depth_stride;
  int64_t row_count;
  int64_t depth;
  const void* panel;
  int64_t panel_stride;
  float* out;
  int64_t out_stride;
  bool accumulate;  // Whether sums start from `out` and not from zero.
  // For multiply_blocked: the byte offset from `panel` to the next panel. It may be out of bounds.
  int64_t next_panel_offset;
};

struct PanelRoutines {
  void (*multiply)(const PanelMatmul& matmul);
  // Touches only the first half of the panel's width, and of the result's.
  void (*multiply_half)(const PanelMatmul& matmul);
  // For one step of a blocked matmul, whose `out` and next panel are not in the L1 or L2 cache.
  void (*multiply_blocked)(const PanelMatmul& matmul);
  // For a few rows and an uncached panel. The next panel follows it in memory.
  void (*multiply_uncached)(const PanelMatmul& matmul);
  // One row of `left` times `stream_count` consecutive panels, with consecutive results.
  void (*multiply_streams)(const PanelMatmul& matmul);
};

struct FloatRoutines {
  int64_t panel_width;
  int64_t stream_count;  // How many panels one token reads at a time.
  PanelRoutines (*get_panel_routines)(ElementType type);  // A float type.
  void (*copy_rows)(const float* from, int64_t stride, int64_t row_count, float* panel);
};

struct LayoutRoutines {
  // Packs `block_count` consecutive source blocks from each row of a full panel.
  void (*move_bits)(const BitMoves& table, const std::byte* rows, int64_t row_bytes,
                    int64_t block_count, std::byte* panel);
  // to[column, row] = from[row, column]
  void (*transpose)(const float* from, int64_t from_stride, int64_t row_count, int64_t column_count,
                    float* to, int64_t to_stride);
};

// A slice is the 32 weights of a row that are multiplied by one block of activations.
inline constexpr int64_t kSliceSize = blocks::Q8Activation::kBlockSize;

// A block of activations, with what one format's kernel needs for each of its groups.
struct StagedSlice {
  int32_t words[kSliceSize / 4];
  float scale;
  int32_t initial_sums[2];  // Initial values of the integer sums, which cancel the code bias.
  float sums[2];
};

// to[token, panel width] = from[token, panel width] + tiles[tile, slice, token] x expanded[slice]
struct KBlockMatmul {
  const std::byte* expanded;  // Aligned to 64 bytes.
  int64_t slice_count;
  const StagedSlice* tiles;
  int64_t token_count;  // A multiple of the tile size.
  const float* from;    // Null for zeros.
  float* to;
  int64_t to_stride;
  // Prefetched, advancing one step per slice of each tile. It may go out of bounds.
  const std::byte* prefetch_address;
  int64_t prefetch_step;
};

inline constexpr int64_t kMaxSmallBatchTokens = 32;

// Returns `token_count`, with the padding that a StreamedMatmul needs.
constexpr int64_t get_staged_token_count(int64_t token_count) {
  return token_count == 1 ? 1 : token_count + token_count % 2;
}

// to[token, panel, panel width] = staged[slice, token] x panels[panel, slice], for uncached panels.
struct StreamedMatmul {
  const std::byte* panels;
  int64_t panel_count;  // Fastest if it is a multiple of FloatRoutines::stream_count.
  int64_t slice_count;
  const StagedSlice* staged;
  int64_t token_count;  // At most kMaxSmallBatchTokens.
  float* to;
  int64_t to_stride;
};

// For one block format. `packed` is a panel as packing.h lays it out.
struct QuantizedRoutines {
  int64_t tile_tokens;
  int64_t expanded_slice_bytes;
  void (*stage_activations)(const blocks::Q8Activation* from, int64_t slice_count, StagedSlice* to,
                            int64_t stride);
  void (*multiply_streamed)(const StreamedMatmul& matmul);
  // `expanded` is aligned to 64 bytes.
  void (*expand_k_block)(const std::byte* packed, int64_t slice_count, std::byte* expanded);
  void (*multiply_expanded)(KBlockMatmul matmul);
};

const VectorRoutines& get_vector_routines(InstructionSet set);
inline const VectorRoutines& get_fastest_vector_routines() {
  return get_vector_routines(get_supported_instruction_sets().front());
}
const FloatRoutines& get_float_routines(InstructionSet set);
const LayoutRoutines& get_layout_routines(InstructionSet set);
QuantizedRoutines get_quantized_routines(InstructionSet set, ElementType type);

}  // namespace temper::cpu

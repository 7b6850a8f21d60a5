// A whole fusion (graph/fusion.h) for one token: the prologue, up to three linears, and their
// epilogues.
//
// There is about one block for each multiprocessor, and it uses at most half of its registers, so a
// block of the next kernel can be resident beside it. That block prefetches its first weights into
// L2 and waits; memory therefore stays busy across the boundary between two kernels. After the
// wait, every block computes the prologue into its shared memory. Its warps then take the chunks of
// its rows in turn, each loading one chunk while it multiplies the previous one, and prefetching a
// fixed distance ahead. Their sums are added in a fixed order. In the
// epilogue a thread has one row.
//
// A block has one segment of consecutive rows, or two if the epilogue combines distant rows: the
// same rows of the gate and up matrices, or the two halves of a RoPE. Each segment then has half
// of the warps.
#pragma once

#include "runtime/gpu/kernels/fused_heads.h"
#include "runtime/gpu/kernels/matvec_chunks.h"

namespace temper::gpu::kernels {

// activation(first branch) * second branch, and its quantization.
struct GateEpilogue {
  Op activation = Op::silu;
  float* activation_output = nullptr;
  float* product_output = nullptr;
  blocks::Q8Activation* quantized_output = nullptr;

  // A warp's lanes have consecutive rows. With quantization, all or none of them are active.
  TEMPER_DEVICE void store(auto& thread, int row, float gate, float up) const {
    const float activated = apply_activation(activation, gate);
    const float product = activated * up;
    if (activation_output != nullptr) thread.store(activation_output + row, activated);
    if (product_output != nullptr) thread.store(product_output + row, product);
    if (quantized_output == nullptr) return;
    const BlockValues<1> value{{product}};
    const float scale = compute_activation_scale(
        ThreadGroups{kSubBlockSize}.reduce_max(thread, value.get_max_magnitude()));
    const int code = value.compute_activation_code(0, invert_scale(scale));
    const float half_sum = ThreadGroups{16}.reduce_sum(thread, static_cast<float>(code));
    blocks::Q8Activation& block = quantized_output[row / kSubBlockSize];
    const int index = row % kSubBlockSize;
    thread.store(&block.values[index], static_cast<int8_t>(code));
    if (index % 16 == 0) thread.store(&block.half_sums[index / 16], static_cast<int16_t>(half_sum));
    if (index == 0) thread.store(&block.scale, scale);
  }
};

// The arguments that do not depend on the kind of weights.
struct FusedMatvecArguments {
  static constexpr int kThreadCount = kMaxThreadsPerBlock;  // Also the most rows of a block.
  static constexpr int kWarpCount = kThreadCount / kWarpSize;

  enum class Pairing : uint8_t { none, gate, rope_halves };

  struct Branch {
    Projection projection;
    ElementType type = ElementType::f32;
    int tile_bytes = 0;
    HeadEpilogue heads;
    Pairing pairing = Pairing::none;  // Of the gate, only the first branch has blocks.
    int segment_size = 0;             // Rows; a multiple of 16.
    int first_block = INT32_MAX;
  };

  // What the epilogue of a row reads from global memory. It is loaded early to hide the latency,
  // and kept in shared memory to leave the registers to the main loop.
  struct RowOperands {
    float addend = 0;
    HeadEpilogue::Rotation rotation;
    int slot = -1;
  };

  RowPrologue prologue;  // Only its width is used if there is a `quantized_input`.
  const ActivationBlock* quantized_input = nullptr;
  Branch branches[kMaxBranchCount];
  GateEpilogue gate;
  SplitCounters split_counters;

  // [warp][row of the block], where the warps of a segment are numbered anew in each tile.
  static constexpr SharedArray<float> get_partial_sums() {
    return {RmsNormOperands::get_shared_bytes(), kWarpCount * kThreadCount};
  }
  static constexpr SharedArray<float> get_row_values() {
    return {get_partial_sums().get_end_offset(), kThreadCount};
  }
  static constexpr SharedArray<RowOperands> get_row_operands() {
    return {get_row_values().get_end_offset(), kThreadCount};
  }
  static constexpr StagedInput get_staged_input(int width) {
    return {get_row_operands().get_end_offset(), width};
  }
};

// The weights are all quantized or all floats. Each type has its own inner loop.
template <bool kIsQuantized>
struct FusedMatvec : FusedMatvecArguments {
  static constexpr int kMinSmVersion = kIsQuantized ? 61 : 30;
  static constexpr int kMinBlocksPerMultiprocessor = 2;
  static constexpr bool kWaitsExplicitly = true;
  // The prefetches of two resident kernels then fit in the 50 MB of an H100's L2.
  static constexpr int kPrefetchBytes = 128 << 10;

  // The segment of this thread's warp.
  struct Segment {
    int branch;
    int first_row;
    int row_count;
    int warp_count;  // A power of two.
    int first_thread;
    const std::byte* weights;
    int byte_count;

    constexpr int get_prefetch_distance() const { return kPrefetchBytes / kWarpCount * warp_count; }
    TEMPER_DEVICE int get_warp(auto& thread) const {
      return (thread.get_index() - first_thread) / kWarpSize;
    }
    // Returns the row whose epilogue this thread computes, or -1.
    TEMPER_DEVICE int get_row(auto& thread) const {
      const int index = thread.get_index() - first_thread;
      return index < row_count ? first_row + index : -1;
    }
    // Prefetches what exists of `size` bytes at `offset`, by one lane of the warp.
    TEMPER_DEVICE void prefetch(auto& thread, int offset, int size) const {
      if (thread.get_index() % kWarpSize != 0 || offset >= byte_count) return;
      thread.prefetch(weights + offset, min_value(size, byte_count - offset));
    }
  };

  TEMPER_DEVICE void operator()(auto& thread) const {
    const Segment segment = find_segment(thread);
    const Branch& branch = branches[segment.branch];
    constexpr int kWarpBytes = kPrefetchBytes / kWarpCount;
    segment.prefetch(thread, segment.get_warp(thread) * kWarpBytes, kWarpBytes);
    if (thread.get_block_index() == 0 && thread.get_index() == 0) prologue.prefetch_weights(thread);
    TEMPER_UNROLL
    for (int warp = 0; warp < kWarpCount; ++warp) {
      thread.store(get_partial_sums(), warp * kThreadCount + thread.get_index(), 0);
    }
    thread.wait_for_dependencies();

    const RowOperands operands = load_row_operands(thread, branch, segment.get_row(thread));
    stage_input(thread);
    thread.store(get_row_operands(), thread.get_index(), operands);
    split_counters.clear(thread);
    thread.barrier();

    const StagedInput input = get_staged_input(prologue.width);
    visit_element_type(branch.type, [&]<class T>(std::type_identity<T>) {
      if constexpr (kIsQuantized && WeightBlock<T>) {
        multiply_chunks(thread, QuantizedChunks<T>{input}, segment);
      } else if constexpr (!kIsQuantized && FloatElement<T>) {
        multiply_chunks(thread, FloatChunks<T>{input}, segment);
      }
    });
    thread.barrier();
    finish_row(thread, branch, segment.get_row(thread));
  }

 private:
  TEMPER_DEVICE Segment find_segment(auto& thread) const {
    const int block = thread.get_block_index();
    int index = block >= branches[2].first_block ? 2 : (block >= branches[1].first_block ? 1 : 0);
    const Branch& first = branches[index];
    const int warp_count = first.pairing == Pairing::none ? kWarpCount : kWarpCount / 2;
    const bool is_second = thread.get_index() >= warp_count * kWarpSize;
    int first_row = (block - first.first_block) * first.segment_size;
    if (first.pairing == Pairing::gate && is_second) index = 1;
    if (first.pairing == Pairing::rope_halves) {
      const int pair_count = first.heads.pair_count;
      first_row += (first_row / pair_count + (is_second ? 1 : 0)) * pair_count;
    }
    const Branch& own = branches[index];
    const int row_count =
        min_value(first.segment_size, static_cast<int>(own.projection.row_count) - first_row);
    // Only packed tiles are padded.
    const int byte_count = kIsQuantized
                               ? divide_rounding_up(row_count, kTileRowCount) * own.tile_bytes
                               : row_count * (own.tile_bytes / kTileRowCount);
    return {index,
            first_row,
            row_count,
            warp_count,
            is_second ? kThreadCount / 2 : 0,
            own.projection.weights + int64_t{first_row / kTileRowCount} * own.tile_bytes,
            byte_count};
  }

  TEMPER_DEVICE void stage_input(auto& thread) const {
    const StagedInput input = get_staged_input(prologue.width);
    const int sub_block_count = prologue.width / kSubBlockSize;
    if constexpr (kIsQuantized) {
      if (sub_block_count % 2 == 1 && thread.get_index() == 0) {
        input.store_block(thread, sub_block_count, {});
      }
      if (quantized_input != nullptr) {
        return for_each_in_block(thread, sub_block_count, [&](int index) {
          const ActivationBlock block = thread.load(quantized_input + index);
          input.store_block(thread, index, block);
        });
      }
    }
    const auto on_values = [&](int column, Vec4<float> values) {
      if (kIsQuantized) return;
      thread.store_vec4(input.get_values(), StagedInput::get_value_index(column), values);
    };
    const auto on_codes = [&](int column, const QuantizedWord& word) {
      thread.store(input.get_codes(), column / 4, word.codes);
      if (column % kSubBlockSize != 0) return;
      thread.store(
          input.get_scales(), column / kSubBlockSize,
          {word.scale,
           {static_cast<int16_t>(word.half_sum), static_cast<int16_t>(word.other_half_sum)}});
    };
    prologue.run(thread, {0, 0, prologue.width, thread.get_block_index() == 0}, on_values,
                 on_codes);
  }

  static TEMPER_DEVICE RowOperands load_row_operands(auto& thread, const Branch& branch, int row) {
    if (row < 0) return {};
    return {branch.projection.load_addend(thread, 0, row),
            branch.heads.load_rotation(thread, 0, row % branch.heads.head_dim),
            branch.heads.load_slot(thread, 0, 1)};
  }

  // The segment's warps take its chunks in turn, counted across its tiles.
  template <class Chunks>
  static TEMPER_DEVICE void multiply_chunks(auto& thread, const Chunks& chunks,
                                            const Segment& segment) {
    constexpr int kChunksPerPrefetch = 4;
    const int chunk_count = chunks.get_chunk_count();
    const int tile_count = divide_rounding_up(segment.row_count, kTileRowCount);
    const int prefetch_bytes =
        round_up(divide_rounding_up(kChunksPerPrefetch * chunks.get_tile_bytes(), chunk_count), 16);
    const int warp = segment.get_warp(thread);
    const int tile_step = segment.warp_count / chunk_count;
    const int chunk_step = segment.warp_count % chunk_count;
    int prefetch_offset = segment.get_prefetch_distance() + warp * prefetch_bytes;
    int next_tile = warp / chunk_count;
    int next_chunk = warp % chunk_count;
    typename Chunks::Registers next_weights;
    const auto load_next_chunk = [&] {
      if (next_tile >= tile_count) return;
      const int offset = next_tile * chunks.get_tile_bytes();
      chunks.load(thread, segment.weights + offset, segment.row_count - next_tile * kTileRowCount,
                  next_chunk, next_weights);
    };

    load_next_chunk();
    typename Chunks::Sums sums = {};
    for (unsigned iteration = 0; next_tile < tile_count; ++iteration) {
      const typename Chunks::Registers weights = next_weights;
      const int tile = next_tile;
      const int chunk = next_chunk;
      const bool wraps = chunk + chunk_step >= chunk_count;
      next_tile += tile_step + (wraps ? 1 : 0);
      next_chunk += chunk_step - (wraps ? chunk_count : 0);
      load_next_chunk();
      if (iteration % kChunksPerPrefetch == 0) {
        segment.prefetch(thread, prefetch_offset, prefetch_bytes);
        prefetch_offset += segment.warp_count * prefetch_bytes;
      }
      chunks.accumulate(thread, weights, chunk, sums);
      if (next_tile == tile) continue;
      const int first_index = (chunk & (segment.warp_count - 1)) * kThreadCount +
                              segment.first_thread + tile * kTileRowCount;
      Chunks::reduce(thread, sums, [&](int row, float sum) {
        thread.store(get_partial_sums(), first_index + row, sum);
      });
    }
  }

  // Runs the epilogue for `row` of `branch`, which is -1 in a thread without one.
  TEMPER_DEVICE void finish_row(auto& thread, const Branch& branch, int row) const {
    const RowOperands operands = thread.load(get_row_operands(), thread.get_index());
    float value = 0;
    if (row >= 0) {
      TEMPER_UNROLL
      for (int warp = 0; warp < kWarpCount; ++warp) {
        value += thread.load(get_partial_sums(), warp * kThreadCount + thread.get_index());
      }
      value = branch.projection.store(thread, 0, row, value, operands.addend);
      thread.store(get_row_values(), thread.get_index(), value);
    }
    thread.barrier();
    if (row < 0) return;
    const int partner = branch.pairing == Pairing::none
                            ? thread.get_index() + operands.rotation.distance
                            : thread.get_index() ^ kThreadCount / 2;
    const float partner_value = thread.load(get_row_values(), partner);
    if (branch.pairing == Pairing::gate) return gate.store(thread, row, value, partner_value);
    const HeadEpilogue& heads = branch.heads;
    heads.store(thread, 0, row / heads.head_dim, row % heads.head_dim, operands.slot,
                operands.rotation.apply(value, partner_value));
  }
};

}  // namespace temper::gpu::kernels

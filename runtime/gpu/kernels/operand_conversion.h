// Converts the operands of a `linear` with many tokens to 16 bits, for a product on tensor cores.
// OperandRounding in runtime/graph/device.h defines the results.
//
// Almost every row fits f16 as it is. So a row is converted in one pass that also finds its largest
// magnitude, and only a row that needs a divisor is converted again.
//
// Quantized rows are written with the columns of each sub-block permuted: position 8t + 4h + i has
// column 16h + 4t + i. A lane then stores 16 bytes from one fragment of the packed weights, and the
// product is unchanged because both operands have that order.
#pragma once

#include "runtime/gpu/kernels/thread_group.h"
#include "runtime/gpu/kernels/weight_sub_block.h"

namespace temper::gpu::kernels {

// Returns the larger of `max_magnitude` and the magnitude of `value`, if that is finite.
TEMPER_DEVICE float include_magnitude(float max_magnitude, float value) {
  return fabsf(value) < kInfinity ? fmaxf(max_magnitude, fabsf(value)) : max_magnitude;
}

// Returns log2 of the divisor of a row whose largest finite magnitude is `max_magnitude`.
TEMPER_DEVICE int choose_row_exponent(float max_magnitude) {
  const bool fits = max_magnitude == 0 || (max_magnitude >= 0x1p-10F && max_magnitude < 0x1p15F);
  return fits ? 0 : ilogbf(max_magnitude) - 14;
}

// Eight consecutive values of a converted row.
struct ValueOctet {
  static constexpr int kSize = 8;

  Vec4<float> halves[2];
};

// One thread's share of the conversion of one row.
struct RowRounding {
  int exponent = 0;
  float max_magnitude = 0;

  TEMPER_DEVICE void store(auto& thread, Float16* destination, ValueOctet octet) {
    Vec4<uint32_t> words;
    TEMPER_UNROLL
    for (int i = 0; i < ValueOctet::kSize; ++i)
      max_magnitude = include_magnitude(max_magnitude, octet.halves[i / 4].values[i % 4]);
    if (exponent != 0) {
      TEMPER_UNROLL
      for (int i = 0; i < ValueOctet::kSize; ++i) {
        float& value = octet.halves[i / 4].values[i % 4];
        value = ldexpf(value, -exponent);
      }
    }
    TEMPER_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Vec4<float>& half = octet.halves[i / 2];
      const int first = i % 2 * 2;
      words.values[i] = thread.pack_f16(half.values[first], half.values[first + 1]);
    }
    thread.store(reinterpret_cast<Vec4<uint32_t>*>(destination), words);
  }
};

// Row r of the source is values[r] * 2^exponents[r].
struct ScaledF16Rows {
  Float16* values;
  int32_t* exponents;
  int64_t row_count;
  int64_t row_size;  // A multiple of 8.
};

// Converts f32, bf16 or q8_activation rows, with one thread group per row.
struct ConvertRowsToF16 {
  static constexpr int kMinSmVersion = 70;

  Source source;
  ScaledF16Rows output;
  ThreadGroups groups;

  TEMPER_DEVICE void operator()(auto& thread) const {
    groups.for_each(thread, output.row_count, [&](int64_t row, int thread_rank, bool is_active) {
      RowRounding rounding;
      const auto convert_row = [&] {
        const int64_t end = is_active ? (row + 1) * output.row_size : 0;
        for (int64_t index = row * output.row_size + int64_t{thread_rank} * ValueOctet::kSize;
             index < end; index += int64_t{groups.size} * ValueOctet::kSize) {
          rounding.store(thread, output.values + index, load_octet(thread, index));
        }
      };
      convert_row();
      rounding.exponent = choose_row_exponent(groups.reduce_max(thread, rounding.max_magnitude));
      if (is_active && thread_rank == 0) thread.store(output.exponents + row, rounding.exponent);
      if (rounding.exponent != 0) convert_row();
    });
  }

  // Returns the values for the output from `index` on.
  TEMPER_DEVICE ValueOctet load_octet(auto& thread, int64_t index) const {
    if (source.type == ElementType::f32) {
      return {{load_pack<float, 4>(thread, source.data, index),
               load_pack<float, 4>(thread, source.data, index + 4)}};
    }
    ValueOctet octet;
    if (source.type == ElementType::bf16) {
      const Vec4<uint32_t> words = load_pack<uint32_t, 4>(thread, source.data, index / 2);
      TEMPER_UNROLL
      for (int i = 0; i < ValueOctet::kSize; ++i)
        octet.halves[i / 4].values[i % 4] = unpack_float<BFloat16>(thread, words, i);
      return octet;
    }
    const auto* block =
        reinterpret_cast<const blocks::Q8Activation*>(source.data) + index / kSubBlockSize;
    const float scale = thread.load(&block->scale);
    TEMPER_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int64_t word = half * int64_t{kFragmentCount} + index / ValueOctet::kSize % 4;
      const uint32_t codes = load_pack<uint32_t, 1>(thread, block->values, word).values[0];
      TEMPER_UNROLL
      for (int i = 0; i < 4; ++i)
        octet.halves[half].values[i] = scale * static_cast<float>(get_signed_byte(codes, i));
    }
    return octet;
  }
};

// Converts packed weights. A block takes a tile of 16 rows, and each of its warps a slice at a
// time.
struct DequantizeToF16 {
  static constexpr int kMinSmVersion = 70;

  PackedMatrix weights;
  int64_t first_tile;  // The tile of `weights` that has the first row of `output`.
  ScaledF16Rows output;

  // The largest magnitude that each warp has found in each row.
  static constexpr SharedArray<float> get_maxima() {
    return {0, kMaxThreadsPerBlock / kWarpSize * kTileRowCount};
  }
  constexpr int64_t get_tile_count() const {
    return divide_rounding_up(output.row_count, kTileRowCount);
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    const int pair = thread.get_index() % kWarpSize / kFragmentCount;
    for_each_block_item(thread, get_tile_count(), [&](int64_t tile) {
      RowRounding roundings[2];
      // Both passes share one copy of each format's code.
      for (bool is_first_pass = true;; is_first_pass = false) {
        visit_element_type(weights.type, [&]<class T>(std::type_identity<T>) {
          if constexpr (WeightBlock<T>) convert_tile<T>(thread, tile, pair, roundings);
        });
        if (!is_first_pass) break;
        choose_exponents(thread, tile, pair, roundings);
        if ((roundings[0].exponent | roundings[1].exponent) == 0) break;
      }
    });
  }

  template <class Block>
  TEMPER_DEVICE void convert_tile(auto& thread, int64_t tile, int pair,
                                  RowRounding (&roundings)[2]) const {
    using Layout = PackedLayout<Block>;
    const TileLayout layout = Layout::make_tile_layout(weights.sub_block_count);
    const std::byte* tile_data = weights.data + (first_tile + tile) * layout.tile_bytes;
    const int fragment = thread.get_index() % kFragmentCount;
    const int warp_count = thread.get_thread_count() / kWarpSize;
    SliceRegisters<Block, 1> next;
    const auto load_slice = [&](int64_t slice) {
      if (slice >= layout.slice_count) return;
      next.load(thread, Layout::locate_slice(layout, tile_data, slice, pair), fragment);
    };
    int64_t slice = thread.get_index() / kWarpSize;
    for (load_slice(slice); slice < layout.slice_count; slice += warp_count) {
      const SliceRegisters<Block, 1> current = next;
      load_slice(slice + warp_count);
      TEMPER_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int64_t row = tile * kTileRowCount + pair + int64_t{i / 2} * kRowPairCount;
        const int64_t column = slice * kSliceSize + int64_t{i % 2} * kSubBlockSize +
                               int64_t{fragment} * ValueOctet::kSize;
        if (row >= output.row_count || column >= output.row_size) continue;
        roundings[i / 2].store(thread, output.values + row * output.row_size + column,
                               dequantize_fragment(thread, current, i / 2, i % 2));
      }
    }
  }

  template <class Block>
  static TEMPER_DEVICE ValueOctet dequantize_fragment(auto& thread,
                                                      const SliceRegisters<Block, 1>& slice,
                                                      int row, int sub_block_index) {
    WeightSubBlock sub_block{.scales = slice.get_scales(thread, row, sub_block_index)};
    ValueOctet octet;
    TEMPER_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int word = half * kFragmentCount;
      sub_block.codes[word] = subtract_bias<PackedLayout<Block>::kBias>(
          slice.get_codes(0, 2 * sub_block_index + half, row));
      octet.halves[half] = dequantize_word(sub_block, word);
    }
    return octet;
  }

  TEMPER_DEVICE void choose_exponents(auto& thread, int64_t tile, int pair,
                                      RowRounding (&roundings)[2]) const {
    TEMPER_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float max_magnitude =
          ThreadGroups{kFragmentCount}.reduce_max(thread, roundings[row].max_magnitude);
      if (thread.get_index() % kFragmentCount != 0) continue;
      const int first = thread.get_index() / kWarpSize * kTileRowCount;
      thread.store(get_maxima(), first + row * kRowPairCount + pair, max_magnitude);
    }
    thread.barrier();
    TEMPER_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int row_in_tile = row * kRowPairCount + pair;
      float max_magnitude = 0;
      for (int warp = 0; warp < thread.get_thread_count() / kWarpSize; ++warp) {
        max_magnitude =
            fmaxf(max_magnitude, thread.load(get_maxima(), warp * kTileRowCount + row_in_tile));
      }
      roundings[row].exponent = choose_row_exponent(max_magnitude);
      const int64_t output_row = tile * kTileRowCount + row_in_tile;
      if (thread.get_index() == pair * kFragmentCount && output_row < output.row_count)
        thread.store(output.exponents + output_row, roundings[row].exponent);
    }
    thread.barrier();
  }
};

// Multiplies each product by the divisors of its token and its weight row. A thread accesses its
// products only if one of their divisors is not 1.
struct RescaleProducts {
  static constexpr int kMinSmVersion = 70;
  static constexpr int kTokensPerThread = 16;
  static constexpr int kRowsPerThread = 4;

  float* products;  // [tokens, rows]
  const int32_t* token_exponents;
  const int32_t* row_exponents;  // Null if the weights were not converted.
  int64_t token_count;
  int64_t row_count;

  // A thread's rows are this far apart, so that a warp's accesses coalesce.
  constexpr int64_t get_row_step() const { return divide_rounding_up(row_count, kRowsPerThread); }
  constexpr int64_t get_item_count() const {
    return divide_rounding_up(token_count, kTokensPerThread) * get_row_step();
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, get_item_count(), [&](int64_t item) {
      const int64_t first_token = item / get_row_step() * kTokensPerThread;
      const int64_t end_token = min_value(first_token + kTokensPerThread, token_count);
      int any_token_exponent = 0;
      TEMPER_UNROLL
      for (int i = 0; i < kTokensPerThread; ++i)
        any_token_exponent |=
            thread.load(token_exponents + min_value(first_token + i, end_token - 1));
      for (int64_t row = item % get_row_step(); row < row_count; row += get_row_step()) {
        const int row_exponent = row_exponents == nullptr ? 0 : thread.load(row_exponents + row);
        if ((any_token_exponent | row_exponent) == 0) continue;
        for (int64_t token = first_token; token < end_token; ++token) {
          const int exponent = thread.load(token_exponents + token) + row_exponent;
          float* product = products + token * row_count + row;
          if (exponent != 0) thread.store(product, ldexpf(thread.load(product), exponent));
        }
      }
    });
  }
};

// Writes the high bf16 terms of `x`, and after them the low terms. The high term is truncated,
// which cannot overflow.
struct SplitIntoBf16Pairs {
  static constexpr int kMinSmVersion = 80;

  const float* x;
  BFloat16* terms;
  int64_t value_count;  // A multiple of 4.

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, value_count / 4, [&](int64_t item) {
      const Vec4<float> values = load_pack<float, 4>(thread, x, 4 * item);
      Vec4<BFloat16> high;
      Vec4<BFloat16> low;
      TEMPER_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float value = values.values[i];
        high.values[i] = {static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16)};
        const float truncated = to_float(high.values[i]);
        low.values[i] = from_float<BFloat16>(value == truncated ? 0 : value - truncated);
      }
      store_pack(thread, terms, 4 * item, high);
      store_pack(thread, terms, value_count + 4 * item, low);
    });
  }
};

}  // namespace temper::gpu::kernels

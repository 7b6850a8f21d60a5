// Gathers rows of a table and converts them to f32.
#pragma once

#include "runtime/gpu/kernels/weight_sub_block.h"

namespace temper::gpu::kernels {

// Each thread processes one value of a float table, or one sub-block of a quantized table.
struct Gather {
  static constexpr int kMinSmVersion = 0;

  Source table;
  const int32_t* ids;
  float* output;
  int64_t row_count;
  int64_t items_per_row;
  int64_t item_count;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, item_count, [&](int64_t item) {
      const int64_t id = thread.load(ids + item / items_per_row);
      const bool is_in_range = id >= 0 && id < row_count;
      const int64_t column = item % items_per_row;
      if (is_float(table.type)) {
        return thread.store(
            output + item,
            is_in_range ? load_float(thread, table, id * items_per_row + column) : kNan);
      }
      const PackedMatrix matrix{table.data, table.type, items_per_row};
      const WeightSubBlock sub_block = is_in_range ? load_sub_block(thread, matrix, id, column)
                                                   : WeightSubBlock{.scales = {.scale = kNan}};
      TEMPER_UNROLL
      for (int word = 0; word < kSubBlockWordCount; ++word) {
        store_pack(thread, output, (item * kSubBlockWordCount + word) * 4,
                   dequantize_word(sub_block, word));
      }
    });
  }
};

}  // namespace temper::gpu::kernels

// Kernels that write 8-bit blocks: activation quantization and KV cache writes.
#pragma once

#include "runtime/gpu/kernels/thread_group.h"
#include "runtime/gpu/kernels/weight_sub_block.h"
#include "runtime/graph/blocks/q8_activation.h"

namespace temper::gpu::kernels {

// Returns the scale of a block, given the result of BlockValues::get_max_magnitude().
constexpr float compute_block_scale(float max_magnitude) {
  return is_finite(max_magnitude) ? max_magnitude / 127 : kNan;
}

// As compute_block_scale(), but a subnormal scale becomes 0.
constexpr float compute_activation_scale(float max_magnitude) {
  const float scale = compute_block_scale(max_magnitude);
  return scale < std::numeric_limits<float>::min() ? 0 : scale;
}

// Returns the factor that turns activations into codes, or 0 if `scale` is 0 or NaN.
constexpr float invert_scale(float scale) { return scale > 0 ? 1 / scale : 0; }

TEMPER_DEVICE int round_to_code(float value) {
  return static_cast<int>(fminf(fmaxf(rintf(value), -127), 127));
}

// kCount values of one block before quantization.
template <int kCount>
struct BlockValues {
  float values[kCount];

  static TEMPER_DEVICE BlockValues load(auto& thread, const float* first, int64_t stride) {
    BlockValues block;
    TEMPER_UNROLL
    for (int i = 0; i < kCount; ++i) block.values[i] = thread.load(first + i * stride);
    return block;
  }

  // Returns infinity if any value is not finite.
  TEMPER_DEVICE float get_max_magnitude() const {
    float max_magnitude = 0;
    TEMPER_UNROLL
    for (const float value : values) {
      max_magnitude = is_finite(value) ? fmaxf(max_magnitude, fabsf(value)) : kInfinity;
    }
    return max_magnitude;
  }

  // Returns the code of value `index`, or 0 if `scale` is 0 or NaN.
  TEMPER_DEVICE int compute_code(int index, float scale) const {
    return scale > 0 ? round_to_code(values[index] / scale) : 0;
  }
  // Likewise, given the result of invert_scale().
  TEMPER_DEVICE int compute_activation_code(int index, float factor) const {
    return factor > 0 ? round_to_code(values[index] * factor) : 0;
  }
};

// One thread's part of a block of activations that 8 adjacent lanes quantize together.
struct QuantizedWord {
  uint32_t codes = 0;
  float scale = 0;
  float half_sum = 0;  // Of the codes of this thread's half of the block.
  float other_half_sum = 0;

  // All lanes of the warp call it.
  static TEMPER_DEVICE QuantizedWord quantize(auto& thread, const Vec4<float>& pack) {
    const BlockValues<4> values{{pack.values[0], pack.values[1], pack.values[2], pack.values[3]}};
    QuantizedWord word;
    word.scale = compute_activation_scale(
        ThreadGroups{kSubBlockWordCount}.reduce_max(thread, values.get_max_magnitude()));
    const float factor = invert_scale(word.scale);
    int code_sum = 0;
    TEMPER_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int code = values.compute_activation_code(i, factor);
      word.codes |= (static_cast<uint32_t>(code) & 0xffU) << 8 * i;
      code_sum += code;
    }
    word.half_sum = ThreadGroups{4}.reduce_sum(thread, static_cast<float>(code_sum));
    word.other_half_sum = thread.shuffle_xor(word.half_sum, 4);
    return word;
  }

  // Stores this part of `block`. `column` is that of its first value, in the block or in the row.
  TEMPER_DEVICE void store(auto& thread, blocks::Q8Activation* block, int column) const {
    const int first = column % kSubBlockSize;
    thread.store(reinterpret_cast<uint32_t*>(&block->values[first]), codes);
    if (first % 16 == 0)
      thread.store(&block->half_sums[first / 16], static_cast<int16_t>(half_sum));
    if (first == 0) thread.store(&block->scale, scale);
  }
};

// Quantizes activations with one thread per block of 32 values.
struct QuantizeActivations {
  static constexpr int kMinSmVersion = 0;

  const float* x;
  blocks::Q8Activation* output;
  int64_t block_count;
  int64_t stride;  // Between the values of a block.
  StridedAxes block_axes;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, block_count, [&](int64_t index) {
      const auto values =
          BlockValues<kSubBlockSize>::load(thread, x + block_axes.get_offsets(index).first, stride);
      blocks::Q8Activation block{.scale = compute_activation_scale(values.get_max_magnitude())};
      const float factor = invert_scale(block.scale);
      TEMPER_UNROLL
      for (int i = 0; i < kSubBlockSize; ++i) {
        const int code = values.compute_activation_code(i, factor);
        block.values[i] = static_cast<int8_t>(code);
        block.half_sums[i / 16] = static_cast<int16_t>(block.half_sums[i / 16] + code);
      }
      thread.store(output + index, block);
    });
  }
};

// Quantizes contiguous, 16-byte aligned activations with 8 threads per block of 32 values.
struct Vec4QuantizeActivations {
  static constexpr int kMinSmVersion = 30;

  const float* x;
  blocks::Q8Activation* output;
  int64_t block_count;

  static constexpr ThreadGroups get_groups() { return {kSubBlockWordCount}; }

  TEMPER_DEVICE void operator()(auto& thread) const {
    get_groups().for_each(thread, block_count, [&](int64_t index, int thread_rank, bool is_active) {
      const int first = 4 * thread_rank;
      Vec4<float> pack{};
      if (is_active) pack = load_pack<float, 4>(thread, x, index * kSubBlockSize + first);
      const QuantizedWord word = QuantizedWord::quantize(thread, pack);
      if (is_active) word.store(thread, output + index, first);
    });
  }
};

// Finds the last token that writes each slot. `last_token_by_slot` must be initialized to -1.
struct ClaimSlots {
  static constexpr int kMinSmVersion = 0;

  const int32_t* slots;
  int32_t* last_token_by_slot;
  int64_t token_count;
  int64_t slot_count;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, token_count, [&](int64_t token) {
      const int64_t slot = thread.load(slots + token);
      if (slot < 0 || slot >= slot_count) return;
      thread.atomic_max(last_token_by_slot + slot, static_cast<int32_t>(token));
    });
  }
};

// Each thread writes one value of a float cache, or one block of a q8_0 cache.
struct CacheWrite {
  static constexpr int kMinSmVersion = 0;

  const float* rows;
  const int32_t* slots;
  const int32_t*
      last_token_by_slot;  // From ClaimSlots. If null, each thread scans the later tokens' slots.
  Destination cache;
  int64_t token_count;
  int64_t head_count;
  int64_t items_per_row;
  int64_t page_size;
  int64_t slot_count;

  // Calls body(item, destination_item) for each item of `rows` that is stored.
  TEMPER_DEVICE void for_each_stored_item(auto& thread, auto body) const {
    for_each_item(thread, token_count * head_count * items_per_row, [&](int64_t item) {
      const int64_t token = item / items_per_row / head_count;
      const int64_t slot = thread.load(slots + token);
      if (slot < 0 || slot >= slot_count || !is_last_writer(thread, token, slot)) return;
      const int64_t head = item / items_per_row % head_count;
      const int64_t row = (slot / page_size * head_count + head) * page_size + slot % page_size;
      body(item, row * items_per_row + item % items_per_row);
    });
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_stored_item(thread, [&](int64_t item, int64_t destination_item) {
      if (is_float(cache.type))
        return store_float(thread, cache, destination_item, thread.load(rows + item));

      const auto values = BlockValues<kSubBlockSize>::load(thread, rows + item * kSubBlockSize, 1);
      blocks::Q8_0 block{};
      block.scale = thread.f32_to_f16(compute_block_scale(values.get_max_magnitude()));
      const float scale = thread.f16_to_f32(block.scale);
      TEMPER_UNROLL
      for (int i = 0; i < kSubBlockSize; ++i) {
        block.twos_complement[i] = static_cast<uint8_t>(values.compute_code(i, scale));
      }
      thread.store(reinterpret_cast<blocks::Q8_0*>(cache.data) + destination_item, block);
    });
  }

  TEMPER_DEVICE bool is_last_writer(auto& thread, int64_t token, int64_t slot) const {
    if (last_token_by_slot != nullptr) return thread.load(last_token_by_slot + slot) == token;
    for (int64_t later_token = token + 1; later_token < token_count; ++later_token) {
      if (thread.load(slots + later_token) == slot) return false;
    }
    return true;
  }
};

}  // namespace temper::gpu::kernels

#include "runtime/quantize/codec.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/cpu/simd/routines.h"
#include "runtime/graph/visit_type.h"
#include "runtime/quantize/block_search.h"
#include "runtime/quantize/codebook_search.h"

namespace temper {
namespace {

bool is_finite(Float16 value) {
  constexpr uint16_t kExponent = 0x7c00;
  return (value.bits & kExponent) != kExponent;
}

// The OCP specification reserves the largest scale for NaN.
bool is_finite(PowerOfTwoScale scale) { return scale.bits != UINT8_MAX; }

template <class Block>
void decode_block(const Block& block, float* values) {
  for (int word = 0; word < Block::kBlockSize / 4; ++word) {
    const int group = word * 4 / Block::kGroupSize;
    const float scale = to_float(block.scale) * static_cast<float>(block.get_group_scale(group));
    float minimum = 0;
    if constexpr (Block::kHasMinimum) {
      minimum = to_float(block.minimum) * static_cast<float>(block.get_group_minimum(group));
    }
    const uint32_t codes = block.get_codes(word);
    for (int shift = 0; shift < 32; shift += 8) {
      const int code = Block::get_level(static_cast<int>(codes >> shift & 0xffU));
      *values++ = scale * static_cast<float>(code) + minimum;
    }
  }
}

}  // namespace

void decode_weights(ElementType type, const std::byte* bytes, std::span<float> values) {
  if (is_float(type))
    return cpu::get_fastest_vector_routines().convert_to_f32(type, bytes, std::ssize(values),
                                                             values.data());
  visit_quantized(type, [&]<class Block>(std::type_identity<Block>) {
    const auto* block = reinterpret_cast<const Block*>(bytes);
    for (size_t offset = 0; offset < values.size(); offset += Block::kBlockSize)
      decode_block(*block++, &values[offset]);
  });
}

size_t count_leading_finite(std::span<const float> values) {
  if (std::isfinite(
          cpu::get_fastest_vector_routines().reduce_sum(values.data(), std::ssize(values))))
    return values.size();
  return std::ranges::find_if(values, [](float value) { return !std::isfinite(value); }) -
         values.begin();
}

size_t count_leading_finite(ElementType type, std::span<const std::byte> bytes) {
  const size_t count = bytes.size() / get_block_bytes(type);
  if (is_float(type)) {
    std::array<float, 2048> chunk;
    for (size_t first = 0; first < count; first += chunk.size()) {
      const std::span values = std::span(chunk).first(std::min(chunk.size(), count - first));
      decode_weights(type, &bytes[first * get_block_bytes(type)], values);
      if (const size_t finite_count = count_leading_finite(values); finite_count < values.size())
        return first + finite_count;
    }
    return count;
  }
  return visit_quantized(type, [&]<class Block>(std::type_identity<Block>) -> size_t {
    const std::span blocks(reinterpret_cast<const Block*>(bytes.data()), count);
    const auto is_corrupted = [](const Block& block) {
      if constexpr (Block::kHasMinimum) return !is_finite(block.scale) || !is_finite(block.minimum);
      return !is_finite(block.scale);
    };
    return (std::ranges::find_if(blocks, is_corrupted) - blocks.begin()) * Block::kBlockSize;
  });
}

WeightEncoder::WeightEncoder(ElementType type, InstructionSet set)
    : type_(type),
      set_(set),
      layout_(is_float(type) || has_codebook(type) ? nullptr : &get_block_layout(type)) {}

bool WeightEncoder::encode(std::span<const float> values, std::byte* bytes,
                           std::span<const float> importance,
                           std::span<const std::byte> prefetch_bytes) const {
  if (has_codebook(type_)) return search_codebook_blocks(type_, values, importance, bytes);
  if (layout_ != nullptr)
    return search_blocks(set_, *layout_, values, importance, bytes, prefetch_bytes);
  cpu::get_vector_routines(set_).convert_from_f32(type_, values.data(), std::ssize(values), bytes);
  return count_leading_finite(type_, {bytes, values.size() * get_block_bytes(type_)}) ==
         values.size();
}

}  // namespace temper

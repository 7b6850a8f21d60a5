#include "runtime/quantize/block_layout.h"

#include <array>
#include <bit>

#include "runtime/graph/visit_type.h"

namespace temper {
namespace {

// Calls `visitor` with each field of `layout` and its value in `block`, in the order of
// BitRun::field.
template <class Block, class See>
void visit_fields(const Block& block, BlockLayout& layout, const See& visitor) {
  for (int value = 0; value < Block::kBlockSize; ++value) {
    const auto code = static_cast<int>(block.get_codes(value / 4) >> (value % 4 * 8) & 0xffU);
    visitor(layout.codes[value], code - Block::kCodeBias);
  }
  constexpr int kGroupCount = Block::kBlockSize / Block::kGroupSize;
  for (int group = 0; group < kGroupCount; ++group) {
    visitor(layout.group_scales[group], block.get_group_scale(group));
  }
  if constexpr (Block::kHasMinimum) {
    for (int group = 0; group < kGroupCount; ++group) {
      visitor(layout.group_offsets[group], -block.get_group_minimum(group));
    }
  }
}

// Records that `bit` of `field` is at `bit_position` of a word. Calls come in ascending
// `bit_position`.
void add_bit(std::vector<BitRun>& runs, int bit_position, int field, int bit) {
  const int shift = 16 + bit - bit_position;
  if (runs.empty() || runs.back().field != field || runs.back().shift != shift) {
    runs.push_back({field, shift, 0});
  }
  runs.back().mask |= 1 << bit_position;
}

template <class Block>
BlockLayout probe_layout() {
  BlockLayout layout{.bytes = sizeof(Block), .scale_offset = offsetof(Block, scale)};
  layout.codes.resize(Block::kBlockSize);
  layout.group_scales.resize(Block::kBlockSize / Block::kGroupSize);
  layout.word_runs.resize(sizeof(Block) / 2);
  if constexpr (Block::kHasMinimum) {
    layout.minimum_offset = offsetof(Block, minimum);
    layout.group_offsets.resize(layout.group_scales.size());
  }
  // The first iteration sets no bit.
  for (int bit_position = -1; bit_position < static_cast<int>(8 * sizeof(Block)); ++bit_position) {
    std::array<uint8_t, sizeof(Block)> raw{};
    if (bit_position >= 0) raw[bit_position / 8] = 1U << bit_position % 8;
    int index = -1;
    visit_fields(std::bit_cast<Block>(raw), layout, [&](BitField& field, int value) {
      ++index;
      if (bit_position < 0) field.zero = field.low = field.high = value;
      const int weight = value - field.zero;
      if (weight == 0) return;
      (weight < 0 ? field.low : field.high) += weight;
      add_bit(layout.word_runs[bit_position / 16], bit_position % 16, index,
              std::countr_zero(static_cast<unsigned>(weight)));
    });
  }
  return layout;
}

}  // namespace

const BlockLayout& get_block_layout(ElementType type) {
  return *visit_quantized(type, [&]<class Block>(std::type_identity<Block>) -> const BlockLayout* {
    if constexpr (Block::kHasCodebook) {
      fail(ErrorCode::internal, "the levels of {} are not bit fields", get_name(type));
    } else {
      static const BlockLayout kLayout = probe_layout<Block>();
      return &kLayout;
    }
  });
}

}  // namespace temper

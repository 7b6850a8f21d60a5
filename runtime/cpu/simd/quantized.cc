// QuantizedRoutines: one matrix kernel for every block format.
//
// A lane is a row of the weights. Each step broadcasts four activations and multiplies them by four
// codes of every row; at the end of a group the integer dot products are converted to float and
// scaled. A single token is memory-bound, and unpacks codes as it reads them. A small batch shares
// each slice, which is expanded as it is read. A large batch is compute-bound, so a K block of the
// panel is expanded into the L1 cache, and the sums stay in registers. All three call
// multiply_slice(), and so give the same bits.
#include <algorithm>

#include "runtime/cpu/packed_block.h"
#include "runtime/cpu/simd/routines.h"
#include "runtime/cpu/simd/targets.h"
#include "runtime/graph/visit_type.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/quantized.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/byte_dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileTokens = 4;

template <class Block>
alignas(16) constexpr auto kBiasedLevels = [] {
  std::array<uint8_t, 16> levels{};
  for (int code = 0; code < 16; ++code)
    levels[code] = static_cast<uint8_t>(Block::get_level(code) + Block::kLevelBias);
  return levels;
}();

// One slice of a panel, as it is stored. `half` picks one of the panel's two vectors.
template <class Block>
struct PackedSlice {
  using Packed = PackedBlock<Block>;
  const std::byte* block;
  int slice;

  template <class T>
  HWY_INLINE const T* get_field(int64_t offset, int half) const {
    return reinterpret_cast<const T*>(block + offset * kPanelWidth) + half * kLanes;
  }

  HWY_INLINE Integers get_plane_bits(BitPlane plane, int word, int half) const {
    const int64_t offset = Packed::get_word_offset(slice, plane.get_stored_word(word));
    auto bits = hn::LoadU(kU32, get_field<uint32_t>(offset, half));
    const int shift = plane.get_shift(word) - plane.lowest_bit;
    if (shift > 0) bits = hn::ShiftRightSame(bits, shift);
    if (shift < 0) bits = hn::ShiftLeftSame(bits, -shift);
    return hn::BitCast(kI32, hn::And(bits, hn::Set(kU32, plane.get_mask() << plane.lowest_bit)));
  }

  HWY_INLINE Integers get_codes(int word, int digit, int half) const {
    Integers codes = get_plane_bits(Packed::kLow, word, half);
    if constexpr (Packed::kHigh.bits > 0)
      codes = hn::Or(codes, get_plane_bits(Packed::kHigh, word, half));
    if constexpr (Block::kHasCodebook) {
      // The digit of the table is loop-invariant.
      const auto levels = hn::LoadDup128(hn::ScalableTag<uint8_t>(), kBiasedLevels<Block>.data());
      return hn::TableLookupBytes(ByteDot<Block>::get_digit(hn::BitCast(kI32, levels), digit),
                                  codes);
    }
    return ByteDot<Block>::get_digit(codes, digit);
  }

  // Exact, as the product of an f16 and a byte.
  HWY_INLINE Floats get_factor(int64_t block_factor_offset, int64_t group_factor_offset, int group,
                               int half) const {
    const Floats block_factor = load(get_field<typename Packed::Scale>(block_factor_offset, half));
    if constexpr (!Packed::kHasGroupScales) return block_factor;
    const int index = slice * Packed::kGroupsPerSlice + group;
    Integers group_factor = hn::PromoteTo(
        kI32, hn::LoadU(kNarrow<int8_t>, get_field<int8_t>(group_factor_offset + index, half)));
    if constexpr (Packed::kHasNibbles) {
      const Integers nibble = hn::Set(kI32, 15);
      group_factor =
          hn::And(block_factor_offset == Packed::kScaleOffset ? group_factor
                                                              : hn::ShiftRight<4>(group_factor),
                  nibble);
    }
    if (block_factor_offset != Packed::kScaleOffset) group_factor = hn::Neg(group_factor);
    return hn::Mul(block_factor, hn::ConvertTo(kF32, group_factor));
  }
  HWY_INLINE Floats get_scale(int group, int half) const {
    return get_factor(Packed::kScaleOffset, Packed::kGroupScalesOffset, group, half);
  }
  HWY_INLINE Floats get_minimum(int group, int half) const {
    return get_factor(Packed::kMinimumOffset, Packed::kGroupMinimumsOffset, group, half);
  }
};

template <class Block>
struct ExpandedSlice {
  static constexpr int kGroups = PackedBlock<Block>::kGroupsPerSlice;
  Integers words[ByteDot<Block>::kDigitCount][kSliceWords][2];
  Floats factors[Block::kHasMinimum ? 2 * kGroups : kGroups][2];

  HWY_INLINE Integers get_codes(int word, int digit, int half) const {
    return words[digit][word][half];
  }
  HWY_INLINE Floats get_scale(int group, int half) const { return factors[group][half]; }
  HWY_INLINE Floats get_minimum(int group, int half) const {
    return factors[kGroups + group][half];
  }
};

// Adds a group to `term`, the slice's dot product before scaling by the activation scale.
template <class Block, class Slice>
HWY_INLINE void add_group(Integers centred, const Slice& weights, int group, int half,
                          const StagedSlice& token, Floats& term) {
  constexpr int kOffCentre = ByteDot<Block>::kCentre - Block::kLevelBias;
  Floats dot = hn::ConvertTo(kF32, centred);
  if constexpr (kOffCentre != 0) {
    dot = hn::MulAdd(splat(float{kOffCentre}), splat(token.sums[group]), dot);
  }
  const Floats scale = weights.get_scale(group, half);
  // The minimum comes first, since it need not wait for the dot.
  if constexpr (Block::kHasMinimum) {
    const Floats sum = splat(token.sums[group]);
    const Floats minimum = weights.get_minimum(group, half);
    term = group == 0 ? hn::Mul(sum, minimum) : hn::MulAdd(sum, minimum, term);
  }
  term = group == 0 && !Block::kHasMinimum ? hn::Mul(dot, scale) : hn::MulAdd(dot, scale, term);
}

// Accumulates one digit of a group's codes into `dots`.
template <class Block, int kTokens, class Slice>
HWY_INLINE void multiply_digit(const Slice& weights, int group, int digit,
                               const StagedSlice* tokens, Integers (&dots)[2 * kTokens]) {
  using Dot = ByteDot<Block>;
  constexpr int kGroupWords = Block::kGroupSize / 4;
  Integers partial[kTokens][2];
  TEMPER_UNROLL
  for (int token = 0; token < kTokens; ++token) {
    partial[token][0] = partial[token][1] =
        hn::Set(kI32, digit == 0 && Dot::kCentre != 0 ? tokens[token].initial_sums[group] : 0);
  }
  TEMPER_UNROLL
  for (int step = 0; step < kGroupWords; ++step) {
    const int word = group * kGroupWords + step;
    const Integers low = weights.get_codes(word, digit, 0);
    const Integers high = weights.get_codes(word, digit, 1);
    TEMPER_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      const Integers activations = hn::Set(kI32, tokens[token].words[word]);
      partial[token][0] = Dot::accumulate(partial[token][0], low, activations);
      partial[token][1] = Dot::accumulate(partial[token][1], high, activations);
    }
  }
  TEMPER_UNROLL
  for (int index = 0; index < 2 * kTokens; ++index) {
    const Integers dot = Dot::widen_sums(partial[index / 2][index % 2]);
    dots[index] = digit == 0 ? dot : hn::Add(hn::ShiftLeft<4>(dots[index]), dot);
  }
}

template <class Block, int kTokens, class Slice>
HWY_INLINE void multiply_slice(const Slice& weights, const StagedSlice* tokens,
                               Floats* HWY_RESTRICT sums) {
  constexpr int kGroups = PackedBlock<Block>::kGroupsPerSlice;
  Floats terms[2 * kTokens];
  TEMPER_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    Integers dots[2 * kTokens];
    multiply_digit<Block, kTokens>(weights, group, 0, tokens, dots);
    if constexpr (ByteDot<Block>::kDigitCount == 2) {
      // Prevents the compiler from spilling all broadcast activations for the second digit.
      asm("" : "+r"(tokens));
      multiply_digit<Block, kTokens>(weights, group, 1, tokens, dots);
    }
    TEMPER_UNROLL
    for (int index = 0; index < 2 * kTokens; ++index) {
      const StagedSlice& token = tokens[index / 2];
      add_group<Block>(dots[index], weights, group, index % 2, token, terms[index]);
      if (group < kGroups - 1) continue;
      sums[index] = hn::MulAdd(terms[index], splat(token.scale), sums[index]);
    }
  }
}

template <class Block>
void stage_activations(const blocks::Q8Activation* from, int64_t slice_count, StagedSlice* to,
                       int64_t stride) {
  constexpr int kGroups = PackedBlock<Block>::kGroupsPerSlice;
  for (int64_t slice = 0; slice < slice_count; ++slice) {
    const blocks::Q8Activation& block = from[slice];
    StagedSlice& staged = to[slice * stride];
    std::memcpy(staged.words, block.values, sizeof(block.values));
    staged.scale = block.scale;
    TEMPER_UNROLL
    for (int64_t group = 0; group < kGroups; ++group) {
      const int sum = block.half_sums[group] + (kGroups == 1 ? block.half_sums[1] : 0);
      const int8_t* values = block.values + group * Block::kGroupSize;
      int first = 0;
      TEMPER_UNROLL
      for (int value = 0; value < Block::kGroupSize; value += 4) {
        first += values[value] + values[value + 1];
      }
      staged.initial_sums[group] = ByteDot<Block>::get_initial_sum(first, sum - first);
      staged.sums[group] = static_cast<float>(sum);
    }
  }
}

template <class Block>
constexpr int64_t kBlockBytes = PackedBlock<Block>::kBytes * kPanelWidth;
template <class Block>
constexpr int64_t kSliceBytes = kBlockBytes<Block> / PackedBlock<Block>::kSliceCount;

template <class Block>
HWY_INLINE PackedSlice<Block> get_slice(const std::byte* panel, uint64_t slice) {
  constexpr int kSlices = PackedBlock<Block>::kSliceCount;
  return {panel + slice / kSlices * kBlockBytes<Block>, static_cast<int>(slice % kSlices)};
}

template <class Block>
HWY_INLINE void expand_slice(const PackedSlice<Block>& from,
                             ExpandedSlice<Block>& HWY_RESTRICT to) {
  constexpr int kGroups = ExpandedSlice<Block>::kGroups;
  TEMPER_UNROLL
  for (int half = 0; half < 2; ++half) {
    TEMPER_UNROLL
    for (int index = 0; index < ByteDot<Block>::kDigitCount * kSliceWords; ++index) {
      const int word = index % kSliceWords;
      const int digit = index / kSliceWords;
      to.words[digit][word][half] = from.get_codes(word, digit, half);
    }
    TEMPER_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      to.factors[group][half] = from.get_scale(group, half);
      if constexpr (Block::kHasMinimum)
        to.factors[kGroups + group][half] = from.get_minimum(group, half);
    }
  }
}

template <class Block>
void expand_k_block(const std::byte* packed, int64_t slice_count, std::byte* expanded) {
  for (int64_t slice = 0; slice < slice_count; ++slice) {
    expand_slice(get_slice<Block>(packed, slice),
                 reinterpret_cast<ExpandedSlice<Block>*>(expanded)[slice]);
  }
}

// Divides the panels of `matmul` into streams of equal length, and reads those in turn, a slice at
// a time. Calls multiply(weights, tokens, sums) for each slice, where `sums` belongs to its panel.
template <class Block, int kMaxTokens, class Multiply>
HWY_INLINE void multiply_streams(const StreamedMatmul matmul, const Multiply& multiply) {
  constexpr int kSlices = PackedBlock<Block>::kSliceCount;
  // A block's fields are not read in order, so the entire block must be prefetched.
  constexpr int64_t kPrefetchDistance = kBlockBytes<Block> + kStreamPrefetchDistance;
  const int64_t stream_count = matmul.panel_count % kStreamCount == 0 ? kStreamCount : 1;
  const int64_t token_count = kMaxTokens == 1 ? 1 : matmul.token_count;
  const int64_t staged_count = get_staged_token_count(token_count);
  const int64_t stream_panels = matmul.panel_count / stream_count;
  const int64_t stream_bytes = stream_panels * (matmul.slice_count / kSlices) * kBlockBytes<Block>;
  int64_t offset = 0;
  for (int64_t panel = 0; panel < stream_panels; ++panel) {
    Floats sums[kStreamCount][2 * kMaxTokens];
    for (auto& stream_sums : sums) std::fill_n(stream_sums, 2 * staged_count, hn::Zero(kF32));
    for (int64_t first = 0; first < matmul.slice_count; first += kSlices) {
      for (int slice = 0; slice < kSlices; ++slice) {
        int64_t distance = kPrefetchDistance + slice * kSliceBytes<Block>;
        // Past its end, a stream continues with the same stream of the panels that follow.
        if (offset + distance >= stream_bytes) distance += (stream_count - 1) * stream_bytes;
        for (int64_t stream = 0; stream < stream_count; ++stream) {
          const std::byte* block = matmul.panels + stream * stream_bytes + offset;
          prefetch<kSliceBytes<Block>>(block, distance);
          multiply(PackedSlice<Block>{block, slice}, matmul.staged + (first + slice) * staged_count,
                   sums[stream]);
        }
      }
      offset += kBlockBytes<Block>;
    }
    for (int64_t stream = 0; stream < stream_count; ++stream) {
      float* to = matmul.to + (stream * stream_panels + panel) * kPanelWidth;
      for (int64_t index = 0; index < 2 * token_count; ++index)
        store(sums[stream][index], to + index / 2 * matmul.to_stride + index % 2 * kLanes);
    }
  }
}

template <class Block>
HWY_NOINLINE void multiply_single_token(const StreamedMatmul& matmul) {
  multiply_streams<Block, 1>(
      matmul, [](const PackedSlice<Block>& weights, const StagedSlice* token, Floats* sums) HWY_ATTR
      __attribute__((always_inline)) { multiply_slice<Block, 1>(weights, token, sums); });
}

template <class Block>
HWY_NOINLINE void multiply_small_batch(const StreamedMatmul& matmul) {
  const int64_t token_count = get_staged_token_count(matmul.token_count);
  multiply_streams<Block, kMaxSmallBatchTokens>(
      matmul, [token_count](const PackedSlice<Block>& packed, const StagedSlice* tokens,
                            Floats* sums) HWY_ATTR __attribute__((always_inline)) {
        ExpandedSlice<Block> weights;
        expand_slice(packed, weights);
        int64_t token = 0;
        for (; token + kTileTokens <= token_count; token += kTileTokens) {
          // The slice does not fit in 16 registers, and a spilled vector is reloaded for each
          // token.
          if constexpr (!kHas32Registers) asm("" : "+m"(weights));
          multiply_slice<Block, kTileTokens>(weights, tokens + token, sums + 2 * token);
        }
        if (token < token_count)
          multiply_slice<Block, 2>(weights, tokens + token, sums + 2 * token);
      });
}

template <class Block>
void multiply_streamed(const StreamedMatmul& matmul) {
  matmul.token_count == 1 ? multiply_single_token<Block>(matmul)
                          : multiply_small_batch<Block>(matmul);
}

template <class Block>
void multiply_expanded(const KBlockMatmul matmul) {
  const auto* expanded = reinterpret_cast<const ExpandedSlice<Block>*>(matmul.expanded);
  const StagedSlice* tile = matmul.tiles;
  int64_t prefetch_offset = 0;
  for (int64_t token = 0; token < matmul.token_count; token += kTileTokens) {
    Floats sums[2 * kTileTokens];
    TEMPER_UNROLL
    for (int index = 0; index < 2 * kTileTokens; ++index) {
      sums[index] = matmul.from == nullptr
                        ? hn::Zero(kF32)
                        : load(matmul.from + token * kPanelWidth + index * kLanes);
    }
    for (int64_t slice = 0; slice < matmul.slice_count; ++slice) {
      // The integer sums fill 16 registers, so there the float ones are kept in memory.
      if constexpr (!kHas32Registers) asm("" : "+m"(sums));
      prefetch<2 * kCacheLine>(matmul.prefetch_address, prefetch_offset);
      multiply_slice<Block, kTileTokens>(expanded[slice], tile, sums);
      prefetch_offset += matmul.prefetch_step;
      tile += kTileTokens;
    }
    TEMPER_UNROLL
    for (int index = 0; index < 2 * kTileTokens; ++index) {
      store(sums[index], matmul.to + (token + index / 2) * matmul.to_stride + index % 2 * kLanes);
    }
  }
}

QuantizedRoutines get_routines(ElementType type) {
  return visit_quantized(type, []<class Block>(std::type_identity<Block>) {
    return QuantizedRoutines{kTileTokens,
                             sizeof(ExpandedSlice<Block>),
                             stage_activations<Block>,
                             multiply_streamed<Block>,
                             expand_k_block<Block>,
                             multiply_expanded<Block>};
  });
}

}  // namespace
}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

QuantizedRoutines get_quantized_routines(InstructionSet set, ElementType type) {
  return TEMPER_VERSION_FOR(set, get_routines)(type);
}

}  // namespace temper::cpu
#endif

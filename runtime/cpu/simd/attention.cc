// AttentionRoutines. Each row routine is followed by the panel routine that has the same bits.
#include <array>
#include <bit>

#include "runtime/cpu/simd/attention_routines.h"
#include "runtime/cpu/simd/targets.h"
#include "runtime/graph/visit_type.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/attention.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

constexpr float kMaskedScore = -std::numeric_limits<float>::infinity();

template <class T>
constexpr int64_t kValuesPerElement =
    std::is_same_v<T, blocks::Q8_0> ? blocks::Q8_0::kBlockSize : 1;

template <class T>
constexpr int64_t get_element_bytes(int64_t value_count) {
  return value_count * int64_t{sizeof(T)} / kValuesPerElement<T>;
}

template <class T>
HWY_INLINE const T* get_row(const std::byte* cache, const RowBlock& block, int64_t row) {
  return reinterpret_cast<const T*>(cache + block.offsets[row]);
}

// In the row routines, each 128-bit block of a vector has the partial sums of one query's score.
constexpr int kQueriesPerVector = kLanes / kScoreChainCount;

// The row routines store scores as [row][slot]. Slots beyond the query count have zero queries.
constexpr int get_slot_count(int64_t query_count) {
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::max<int64_t>(query_count, kQueriesPerVector))));
}

void interleave_queries(const float* queries, int64_t query_count, int64_t head_dim, float* to) {
  const hn::Full128<float> chains;
  const int64_t slot_count = get_slot_count(query_count);
  const int64_t full_size = head_dim / kScoreChainCount * kScoreChainCount;
  std::fill_n(to, slot_count * pad_head_dim(head_dim), 0.0F);
  for (int64_t slot = 0; slot < query_count; ++slot, queries += head_dim, to += kScoreChainCount) {
    for (int64_t index = 0; index < full_size; index += kScoreChainCount) {
      hn::StoreU(hn::LoadU(chains, queries + index), chains, to + index * slot_count);
    }
    std::copy(queries + full_size, queries + head_dim, to + full_size * slot_count);
  }
}

// Converts the key of `row` to f32 at `to`, padded with zeros, and prefetches the next call's key.
template <class T>
HWY_INLINE void load_key(const RowBlock& block, int64_t row, float* HWY_RESTRICT to) {
  constexpr int64_t kChunkSize = blocks::Q8_0::kBlockSize;
  const T* key = get_row<T>(block.keys, block, row);
  const int64_t head_dim = block.head_dim;
  const int64_t next = block.next_head_offset + block.next_offsets[row];
  for (int64_t byte = 0; byte < get_element_bytes<T>(head_dim); byte += kCacheLine) {
    prefetch<kCacheLine>(block.keys, next + byte);
  }
  int64_t index = 0;
  for (; index + kChunkSize <= head_dim; index += kChunkSize) {
    TEMPER_UNROLL
    for (int64_t lane = 0; lane < kChunkSize; lane += kLanes) {
      store(load_at(key, index + lane), to + index + lane);
    }
  }
  if constexpr (kValuesPerElement<T> == 1) {
    for (; index + kLanes <= head_dim; index += kLanes) store(load(key + index), to + index);
    if (index < head_dim) store(load_first(key + index, head_dim - index), to + index);
  }
}

// Returns the indices that transpose [query][4] lanes to [4][query].
HWY_INLINE auto make_score_permutation() {
  static constexpr auto kIndices = [] {
    std::array<int32_t, kLanes> indices{};
    for (int lane = 0; lane < kLanes; ++lane) {
      indices[lane] = lane % kQueriesPerVector * 4 + lane / kQueriesPerVector;
    }
    return indices;
  }();
  return hn::SetTableIndices(kF32, kIndices.data());
}

template <class T, int kSlots>
void compute_row_scores(const RowBlock& block, float* scores) {
  constexpr int kVectors = kSlots / kQueriesPerVector;
  constexpr int kRows = std::min<int>(kKeyTileRows, (kHas32Registers ? 16 : 8) / kVectors);
  const auto permutation = make_score_permutation();
  const int64_t head_dim = block.head_dim;
  const int64_t key_stride = pad_head_dim(head_dim);
  float* const keys = block.key_buffer;

  for (int64_t first = 0; first < block.row_count; first += kRows) {
    for (int row = 0; row < kRows; ++row) load_key<T>(block, first + row, keys + row * key_stride);

    Floats sums[kRows * kVectors];
    TEMPER_UNROLL
    for (Floats& sum : sums) sum = hn::Zero(kF32);
    for (int64_t index = 0; index < head_dim; index += kScoreChainCount) {
      Floats queries[kVectors];
      TEMPER_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        queries[vector] = load(block.queries + index * kSlots + vector * kLanes);
        pin_to_register(queries[vector]);
      }
      TEMPER_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Floats key = hn::LoadDup128(kF32, keys + row * key_stride + index);
        TEMPER_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          Floats& sum = sums[row * kVectors + vector];
          sum = hn::MulAdd(key, queries[vector], sum);
        }
      }
    }
    TEMPER_UNROLL
    for (int sum = 0; sum < kRows * kVectors; sum += 4) {
      store(hn::TableLookupLanes(reduce_blocks_of_four(sums + sum, Plus{}), permutation),
            scores + first * kSlots + int64_t{sum} * kQueriesPerVector);
    }
  }
}

// Stores in `sums` the partial sums of the scores of kRows keys that start at element `first`.
template <int kRows>
HWY_INLINE void compute_score_chain(const float* keys, int64_t head_dim, const float* queries,
                                    int64_t first, Floats* HWY_RESTRICT sums) {
  // The first product differs from one that is added to zero only in the sign of a zero score.
  TEMPER_UNROLL
  for (int sum = 0; sum < 2 * kRows; ++sum) {
    sums[sum] = hn::Mul(splat(keys[sum / 2 * head_dim + first]),
                        load(queries + first * kPanelWidth + sum % 2 * kLanes));
  }
  for (int64_t index = first + kScoreChainCount; index < head_dim; index += kScoreChainCount) {
    const Floats low = load(queries + index * kPanelWidth);
    const Floats high = load(queries + index * kPanelWidth + kLanes);
    TEMPER_UNROLL
    for (int64_t row = 0; row < kRows; ++row) {
      const Floats key = splat(keys[row * head_dim + index]);
      sums[2 * row] = hn::MulAdd(key, low, sums[2 * row]);
      sums[2 * row + 1] = hn::MulAdd(key, high, sums[2 * row + 1]);
    }
  }
}

// Adds the four partial sums as reduce_blocks_of_four() does: (0 + 2) + (1 + 3).
template <int kRows>
HWY_INLINE void compute_score_tile(const float* keys, int64_t head_dim, const float* queries,
                                   float* scores) {
  alignas(64) float odd_sums[kRows * kPanelWidth];
  Floats sums[2 * kRows];
  const auto add_from = [&](const float* from) HWY_ATTR {
    TEMPER_UNROLL
    for (int sum = 0; sum < 2 * kRows; ++sum)
      sums[sum] = hn::Add(load(from + sum * kLanes), sums[sum]);
  };
  for (int64_t first = 0; first < kScoreChainCount; ++first) {
    compute_score_chain<kRows>(keys, head_dim, queries, first, sums);
    float* pair_sums = first % 2 == 0 ? scores : odd_sums;
    if (first >= 2) add_from(pair_sums);
    if (first == 3) add_from(pair_sums = scores);
    TEMPER_UNROLL
    for (int sum = 0; sum < 2 * kRows; ++sum) store(sums[sum], pair_sums + sum * kLanes);
  }
}

void compute_panel_scores(const float* keys, int64_t row_count, int64_t head_dim,
                          const float* queries, float* scores) {
  int64_t row = 0;
  for (; row < count_full_tile_rows(row_count); row += kTileRows) {
    compute_score_tile<kTileRows>(keys + row * head_dim, head_dim, queries,
                                  scores + row * kPanelWidth);
  }
  for (; row + 4 <= row_count; row += 4) {
    compute_score_tile<4>(keys + row * head_dim, head_dim, queries, scores + row * kPanelWidth);
  }
  for (; row < row_count; ++row) {
    compute_score_tile<1>(keys + row * head_dim, head_dim, queries, scores + row * kPanelWidth);
  }
}

// Replaces kCount vectors of `scores` by exp(score - maximum), and adds them in order to `totals`.
// Even vectors use index 0 of `maximums` and `totals`, and odd ones index 1.
template <int kCount>
HWY_INLINE void convert_to_weights(float* scores, const Floats (&maximums)[2],
                                   Floats (&totals)[2]) {
  Floats weights[kCount];
  TEMPER_UNROLL
  for (int vector = 0; vector < kCount; ++vector) {
    weights[vector] = hn::Sub(load(scores + vector * kLanes), maximums[vector % 2]);
  }
  exp_below_overflow(weights);
  TEMPER_UNROLL
  for (int vector = 0; vector < kCount; ++vector) {
    store(weights[vector], scores + vector * kLanes);
    totals[vector % 2] = hn::Add(totals[vector % 2], weights[vector]);
  }
}

// Raises softmax.maximum to the largest of the `maximums` of each slot, and rescales the totals and
// sums. Entry i of softmax.maximum is that of slot i % kSlots, so that it can be loaded as a
// vector.
template <int kSlots>
void raise_row_maximum(Floats maximums, const RowBlock& block, RowSoftmax& softmax, float* sums) {
  const Floats previous = hn::LoadDup128(kF32, softmax.maximum);
  float lanes[kLanes];
  store(maximums, lanes);
  for (int lane = kSlots; lane < kLanes; ++lane) {
    lanes[lane % kSlots] = std::max(lanes[lane % kSlots], lanes[lane]);
  }
  for (int entry = 0; entry < kMaxRowQueries; ++entry) {
    softmax.maximum[entry] = lanes[entry % kSlots];
  }
  store(exp_below_overflow(hn::Sub(previous, hn::LoadDup128(kF32, softmax.maximum))), lanes);
  for (int64_t query = 0; query < block.query_count; ++query, sums += block.head_dim) {
    const Floats factor = splat(lanes[query]);
    softmax.total[query] *= lanes[query];
    transform(
        block.head_dim, sums, [=](Floats sum) HWY_ATTR { return hn::Mul(sum, factor); }, sums);
  }
}

void transform_scores(float* scores, int64_t count, ScoreTransform score_transform) {
  const Floats softcap = splat(score_transform.softcap);
  for (int64_t index = 0; index < count; index += kLanes) {
    Floats score = hn::Mul(load(scores + index), splat(score_transform.scale));
    if (score_transform.softcap != 0)
      score = hn::Mul(softcap, compute_tanh(hn::Div(score, softcap)));
    store(score, scores + index);
  }
}

// Applies `score_transform` to `scores` if it has a softcap, and returns the scale that is left.
HWY_INLINE float apply_softcap(float* scores, int64_t count, ScoreTransform score_transform) {
  if (score_transform.softcap == 0) return score_transform.scale;
  transform_scores(scores, count, score_transform);
  return 1;
}

template <int kSlots>
void update_row_softmax(float* scores, const RowBlock& block, RowSoftmax& softmax, float* sums) {
  const int64_t count = block.row_count * kSlots;
  const Floats scale = splat(apply_softcap(scores, count, block.transform));
  Floats maximum = hn::LoadDup128(kF32, softmax.maximum);
  Floats maximums = maximum;
  for (int64_t index = 0; index < count; index += kLanes) {
    const Floats score = hn::IfThenElse(hn::FirstN(kF32, count - index),
                                        hn::Mul(load(scores + index), scale), splat(kMaskedScore));
    store(score, scores + index);
    maximums = hn::Max(score, maximums);
  }
  if (!hn::AllTrue(kF32, hn::Eq(maximums, maximum))) {
    raise_row_maximum<kSlots>(maximums, block, softmax, sums);
    maximum = hn::LoadDup128(kF32, softmax.maximum);
  }
  Floats unused_totals[] = {maximum, maximum};
  int64_t converted = 0;
  for (; converted + 4 * kLanes <= count; converted += 4 * kLanes) {
    convert_to_weights<4>(scores + converted, {maximum, maximum}, unused_totals);
  }
  for (; converted < count; converted += kLanes)
    convert_to_weights<1>(scores + converted, {maximum, maximum}, unused_totals);
  const hn::CappedTag<float, kSlots> slots;
  auto total = hn::LoadU(slots, softmax.total);
  for (int64_t index = 0; index < count; index += kSlots) {
    total = hn::Add(total, hn::LoadU(slots, scores + index));
  }
  hn::StoreU(total, slots, softmax.total);
}

// Scales and masks a panel of `scores`, and raises `maximums` to them.
HWY_INLINE void scale_panel_scores(float* scores, int64_t row_count, float scale,
                                   const RowMask* mask, Floats (&maximums)[2]) {
  for (int32_t row = 0; row < row_count; ++row, scores += kPanelWidth) {
    TEMPER_UNROLL
    for (int half = 0; half < 2; ++half) {
      Floats score = hn::Mul(load(scores + half * kLanes), splat(scale));
      if (mask != nullptr) {
        const Integers rows = hn::Set(kI32, row);
        const auto is_in_range =
            hn::AndNot(hn::Lt(rows, hn::LoadU(kI32, mask->first + half * kLanes)),
                       hn::Lt(rows, hn::LoadU(kI32, mask->end + half * kLanes)));
        score = hn::IfThenElse(hn::RebindMask(kF32, is_in_range), score, splat(kMaskedScore));
      }
      store(score, scores + half * kLanes);
      maximums[half] = hn::Max(score, maximums[half]);
    }
  }
}

void update_panel_softmax(float* scores, int64_t row_count, ScoreTransform score_transform,
                          const RowMask* mask, PanelSoftmax& softmax, float* sums,
                          int64_t head_dim) {
  const float scale = apply_softcap(scores, row_count * kPanelWidth, score_transform);
  Floats maximums[] = {load(softmax.maximum), load(softmax.maximum + kLanes)};
  // The unmasked case gets its own copy of the loop.
  if (mask == nullptr) {
    scale_panel_scores(scores, row_count, scale, nullptr, maximums);
  } else {
    scale_panel_scores(scores, row_count, scale, mask, maximums);
  }

  Floats totals[2];
  TEMPER_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Floats previous = load(softmax.maximum + half * kLanes);
    store(maximums[half], softmax.maximum + half * kLanes);
    totals[half] = load(softmax.total + half * kLanes);
    if (hn::AllTrue(kF32, hn::Eq(maximums[half], previous))) continue;
    // A lane whose maximum is unchanged is rescaled by exactly 1.
    const Floats factor = exp_below_overflow(hn::Sub(previous, maximums[half]));
    totals[half] = hn::Mul(totals[half], factor);
    for (int64_t index = half * kLanes; index < head_dim * kPanelWidth; index += kPanelWidth) {
      store(hn::Mul(load(sums + index), factor), sums + index);
    }
  }
  int64_t row = 0;
  for (; row + 2 <= row_count; row += 2)
    convert_to_weights<4>(scores + row * kPanelWidth, maximums, totals);
  if (row < row_count) convert_to_weights<2>(scores + row * kPanelWidth, maximums, totals);
  store(totals[0], softmax.total);
  store(totals[1], softmax.total + kLanes);
}

// Adds the weighted values of the kVectors vectors from `index` to `sums`, in order of position as
// PanelRoutines::multiply does for panels.
template <class T, int kQueries, int kVectors>
HWY_INLINE void accumulate_columns(const RowBlock& block, int64_t index, const float* weights,
                                   float* sums) {
  // The passes over the columns prefetch the next call's values at an even rate, in address order.
  constexpr int64_t kStepBytes = get_element_bytes<T>(kVectors * kLanes);
  const std::byte* next = block.values + block.next_head_offset;
  const int64_t row_bytes = get_element_bytes<T>(block.head_dim);
  int64_t next_row = index * block.row_count / block.head_dim;
  int64_t next_byte = get_element_bytes<T>(index * block.row_count % block.head_dim);
  const auto get_sum_address = [&](int sum) {
    return sums + sum / kVectors * block.head_dim + index + sum % kVectors * kLanes;
  };
  Floats tile[kQueries * kVectors];
  TEMPER_UNROLL
  for (int sum = 0; sum < kQueries * kVectors; ++sum) tile[sum] = load(get_sum_address(sum));
  for (int64_t row = 0; row < block.row_count; ++row) {
    prefetch<kStepBytes>(next, block.next_offsets[next_row] + next_byte);
    next_byte += kStepBytes;
    if (next_byte >= row_bytes) {
      next_byte -= row_bytes;
      ++next_row;
    }
    Floats values[kVectors];
    TEMPER_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      values[vector] = load_at(get_row<T>(block.values, block, row), index + vector * kLanes);
    }
    TEMPER_UNROLL
    for (int sum = 0; sum < kQueries * kVectors; ++sum) {
      const Floats weight = splat(weights[row * get_slot_count(kQueries) + sum / kVectors]);
      tile[sum] = hn::MulAdd(weight, values[sum % kVectors], tile[sum]);
    }
  }
  TEMPER_UNROLL
  for (int sum = 0; sum < kQueries * kVectors; ++sum) store(tile[sum], get_sum_address(sum));
}

// accumulate_columns() for the partial last vector, which starts at `index`.
template <class T>
void accumulate_tail(const RowBlock& block, int64_t index, const float* weights, float* sums) {
  const int64_t count = block.head_dim - index;
  const int64_t slot_count = get_slot_count(block.query_count);
  Floats values[kPositionBlockSize];
  for (int64_t row = 0; row < block.row_count; ++row) {
    values[row] = load_first(get_row<T>(block.values, block, row) + index, count);
  }
  for (int64_t query = 0; query < block.query_count; ++query, sums += block.head_dim) {
    Floats sum = load_first(sums + index, count);
    for (int64_t row = 0; row < block.row_count; ++row) {
      sum = hn::MulAdd(splat(weights[row * slot_count + query]), values[row], sum);
    }
    store_first(sum, count, sums + index);
  }
}

template <class T, int kQueries>
void accumulate_values(const RowBlock& block, const float* weights, float* sums) {
  int64_t index = 0;
  if constexpr (kHas32Registers || kQueries <= 2) {
    for (; index + 4 * kLanes <= block.head_dim; index += 4 * kLanes) {
      accumulate_columns<T, kQueries, 4>(block, index, weights, sums);
    }
  }
  for (; index + 2 * kLanes <= block.head_dim; index += 2 * kLanes) {
    accumulate_columns<T, kQueries, 2>(block, index, weights, sums);
  }
  if constexpr (kValuesPerElement<T> == 1) {
    if (index + kLanes <= block.head_dim) {
      accumulate_columns<T, kQueries, 1>(block, index, weights, sums);
      index += kLanes;
    }
    if (index < block.head_dim) accumulate_tail<T>(block, index, weights, sums);
  }
}

template <class T, int kQueries>
void attend_queries(const RowBlock& block, RowSoftmax& softmax, float* sums) {
  constexpr int kSlots = get_slot_count(kQueries);
  alignas(64) float scores[kPositionBlockSize * kSlots];
  compute_row_scores<T, kSlots>(block, scores);
  update_row_softmax<kSlots>(scores, block, softmax, sums);
  accumulate_values<T, kQueries>(block, scores, sums);
}

template <class T>
void attend_rows(const RowBlock& block, RowSoftmax& softmax, float* sums) {
  constexpr std::array kByQueryCount{attend_queries<T, 1>, attend_queries<T, 2>,
                                     attend_queries<T, 3>, attend_queries<T, 4>};
  kByQueryCount[block.query_count - 1](block, softmax, sums);
}

AttentionRoutines::AttendRows get_row_routine(ElementType cache_type) {
  if (cache_type == ElementType::q8_0) return attend_rows<blocks::Q8_0>;
  return visit_float(cache_type, []<class T>(std::type_identity<T>) {
    return AttentionRoutines::AttendRows{attend_rows<T>};
  });
}

// Merges a split into the earlier ones. Merging an empty split is exact.
struct SplitMerge {
  HWY_INLINE SplitMerge(Floats merged_maximum, Floats split_maximum)
      : maximum(hn::Max(split_maximum, merged_maximum)),
        merged_factor(exp_below_overflow(hn::Sub(merged_maximum, maximum))),
        split_factor(exp_below_overflow(hn::Sub(split_maximum, maximum))) {}

  HWY_INLINE Floats operator()(Floats merged_sum, Floats split_sum) const {
    return hn::MulAdd(merged_sum, merged_factor, hn::Mul(split_sum, split_factor));
  }

  Floats maximum;
  Floats merged_factor;
  Floats split_factor;
};

void merge_query(const QuerySoftmax& split, const float* split_sums, int64_t head_dim,
                 QuerySoftmax& merged, float* merged_sums) {
  const SplitMerge merge(splat(merged.maximum[0]), splat(split.maximum[0]));
  merged.maximum[0] = hn::GetLane(merge.maximum);
  merged.total[0] = hn::GetLane(merge(splat(merged.total[0]), splat(split.total[0])));
  transform(head_dim, merged_sums, merge, merged_sums, split_sums);
}

void merge_panel(const PanelSoftmax& split, const float* split_sums, int64_t head_dim,
                 PanelSoftmax& merged, float* merged_sums) {
  for (int64_t column = 0; column < kPanelWidth; column += kLanes) {
    const SplitMerge merge(load(merged.maximum + column), load(split.maximum + column));
    store(merge.maximum, merged.maximum + column);
    store(merge(load(merged.total + column), load(split.total + column)), merged.total + column);
    for (int64_t index = column; index < head_dim * kPanelWidth; index += kPanelWidth) {
      store(merge(load(merged_sums + index), load(split_sums + index)), merged_sums + index);
    }
  }
}

const AttentionRoutines& get_routines() {
  static constexpr AttentionRoutines kRoutines{
      interleave_queries, get_row_routine,      merge_query, compute_panel_scores,
      transform_scores,   update_panel_softmax, merge_panel};
  return kRoutines;
}

}  // namespace
}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

const AttentionRoutines& get_attention_routines(InstructionSet set) {
  return TEMPER_VERSION_FOR(set, get_routines)();
}

}  // namespace temper::cpu
#endif

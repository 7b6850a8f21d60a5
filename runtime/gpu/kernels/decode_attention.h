// Attention for decoding, where each key and value is used by only a few queries.
//
// A block takes one token and up to four query heads of one KV head. Its threads form groups that
// are as wide as a head: a thread holds 8 columns of each query and of each weighted sum in
// registers, and loads those columns of a key or value in 16 bytes. Each group runs its own online
// softmax over four positions at a time, so the main loop has no barrier and no shared memory.
// The groups' results are combined at the end. With split-KV, a block takes every nth tile of the
// positions and leaves a partial result for MergeAttention. If there are `counters`, only the
// splits that have positions take part, and the last of them to finish does the merge.
#pragma once

#include "runtime/gpu/kernels/flash_attention.h"
#include "runtime/gpu/kernels/thread_group.h"

namespace temper::gpu::kernels {

// `Element` is the 16-bit type of the cache.
template <class Element>
struct DecodeAttention {
  static constexpr int kMinSmVersion = 30;
  static constexpr int kThreadCount = kMaxThreadsPerBlock;
  static constexpr int kHeadCount = 4;
  static constexpr int kColumnCount = 8;    // Per thread.
  static constexpr int kPositionCount = 4;  // Per group and tile.

  using Columns = Vec4<float>[kColumnCount / 4];

  // The registers of one thread.
  struct State {
    Columns queries[kHeadCount];
    Columns sums[kHeadCount];
    RunningSoftmax softmaxes[kHeadCount];
  };

  // The queries of one block: `head_count` consecutive ones from index `first_query`.
  struct Queries {
    TokenRange range;
    int64_t kv_head;
    int64_t first_query;
    int head_count;
    int split_count;  // Of the splits that take part.
  };

  AttentionProblem problem;
  int log2_group_size;  // A group has at least head_dim / 8 threads, and at most a warp.
  int64_t heads_per_kv_head;
  PartialAttention partial;
  int32_t* counters = nullptr;  // One for each token, KV head and head tile; initially 0.
  int64_t head_tile_count = divide_rounding_up(heads_per_kv_head, kHeadCount);

  constexpr int get_group_count() const { return kThreadCount >> log2_group_size; }
  constexpr int get_tile_size() const { return get_group_count() * kPositionCount; }
  constexpr int64_t get_item_count() const {
    return problem.token_count * problem.kv_head_count * head_tile_count * partial.split_count;
  }
  // [head][vec4 of the columns][thread], and [head][group].
  static constexpr SharedArray<float> get_sums() {
    return {0, kHeadCount * kColumnCount * kThreadCount};
  }
  constexpr SharedArray<RunningSoftmax> get_softmaxes() const {
    return {get_sums().get_end_offset(), kHeadCount * get_group_count()};
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_block_item(thread, get_item_count(), [&](int64_t item) {
      const auto [query_tile, split] = split_index(item, partial.split_count);
      const auto [kv_index, head_tile] = split_index(query_tile, head_tile_count);
      const auto [token, kv_head] = split_index(kv_index, problem.kv_head_count);
      const int64_t first_head = head_tile * kHeadCount;
      const TokenRange range = thread.load(problem.ranges + token);
      const Queries queries{
          range, kv_head, kv_index * heads_per_kv_head + first_head,
          static_cast<int>(min_value<int64_t>(heads_per_kv_head - first_head, kHeadCount)),
          count_active_splits(range)};
      if (split >= queries.split_count) return;
      process_split(thread, queries, static_cast<int>(split));
      if (counters == nullptr || queries.split_count == 1) return;
      if (!thread.arrive_last(counters + query_tile, queries.split_count)) return;
      const MergeAttention merge{problem, partial};
      for_each_in_block(thread, queries.head_count * static_cast<int>(problem.head_dim),
                        [&](int i) {
                          merge.merge_value(thread, queries.first_query * problem.head_dim + i,
                                            queries.split_count);
                        });
    });
  }

  constexpr int count_active_splits(TokenRange range) const {
    if (counters == nullptr) return partial.split_count;
    if (!problem.is_valid_range(range)) return 1;
    return min_value(divide_rounding_up(range.end - range.first, get_tile_size()),
                     partial.split_count);
  }

  TEMPER_DEVICE void process_split(auto& thread, const Queries& queries, int split) const {
    const int group = thread.get_index() >> log2_group_size;
    const int column = (thread.get_index() - (group << log2_group_size)) * kColumnCount;
    State state = load_queries(thread, queries, column);

    const int64_t first = queries.range.first + int64_t{split} * get_tile_size();
    const int64_t end = problem.is_valid_range(queries.range) ? queries.range.end : first;
    // A warp's groups iterate together, because they shuffle together.
    const int warp_offset = ((thread.get_index() & -kWarpSize) >> log2_group_size) * kPositionCount;
    const int group_offset = group * kPositionCount;
    for (int64_t tile = first; tile + warp_offset < end;
         tile += int64_t{partial.split_count} * get_tile_size()) {
      accumulate(thread, queries, tile + group_offset, column, state);
    }

    const auto active_group_count = static_cast<int>(min_value<int64_t>(
        divide_rounding_up(max_value<int64_t>(end - first, 0), kPositionCount), get_group_count()));
    if (group < active_group_count) store_group_result(thread, group, column, state);
    thread.barrier();
    for_each_in_block(thread, 2 * queries.head_count << log2_group_size, [&](int item) {
      combine_groups(thread, queries, split, active_group_count, item);
    });
    thread.barrier();
  }

  TEMPER_DEVICE State load_queries(auto& thread, const Queries& queries, int column) const {
    State state{};
    TEMPER_UNROLL
    for (int head = 0; head < kHeadCount; ++head) {
      state.softmaxes[head].max_score = -kInfinity;
      if (head >= queries.head_count || column >= problem.head_dim) continue;
      const int64_t offset = (queries.first_query + head) * problem.head_dim + column;
      state.queries[head][0] = load_pack<float, 4>(thread, problem.queries, offset);
      state.queries[head][1] = load_pack<float, 4>(thread, problem.queries, offset + 4);
    }
    return state;
  }

  // Adds the four positions from `first` on to `state`. Those beyond the range are not loaded,
  // since they may contain NaN.
  TEMPER_DEVICE void accumulate(auto& thread, const Queries& queries, int64_t first, int column,
                                State& state) const {
    int64_t rows[kPositionCount];
    TEMPER_UNROLL
    for (int i = 0; i < kPositionCount; ++i) {
      rows[i] =
          first + i < queries.range.end
              ? problem.find_row_offset(thread, queries.range.sequence, queries.kv_head, first + i)
              : -1;
    }
    Vec4<uint32_t> keys[kPositionCount] = {};
    Vec4<uint32_t> values[kPositionCount] = {};
    TEMPER_UNROLL
    for (int i = 0; i < kPositionCount; ++i) {
      if (rows[i] < 0 || column >= problem.head_dim) continue;
      keys[i] = load_pack<uint32_t, 4>(thread, problem.keys.data, (rows[i] + column) >> 1);
      values[i] = load_pack<uint32_t, 4>(thread, problem.values.data, (rows[i] + column) >> 1);
    }

    float scores[kPositionCount][kHeadCount] = {};
    compute_dots(thread, keys, state, scores);
    TEMPER_UNROLL
    for (int i = 0; i < kPositionCount; ++i) {
      // A position within the range has no row only if its page index is invalid.
      const float missing_score = first + i < queries.range.end ? kNan : -kInfinity;
      TEMPER_UNROLL
      for (float& score : scores[i]) score = rows[i] < 0 ? missing_score : score * problem.scale;
    }
    if (problem.softcap != 0) {
      TEMPER_UNROLL
      for (int i = 0; i < kPositionCount * kHeadCount; ++i) {
        float& score = scores[i / kHeadCount][i % kHeadCount];
        if (rows[i / kHeadCount] >= 0) score = apply_softcap(score, problem.softcap);
      }
    }
    update_softmaxes(scores, state);
    TEMPER_UNROLL
    for (int i = 0; i < kPositionCount * kColumnCount; ++i) {
      const int index = i % kColumnCount;
      const float value = unpack_float<Element>(thread, values[i / kColumnCount], index);
      TEMPER_UNROLL
      for (int head = 0; head < kHeadCount; ++head) {
        float& sum = state.sums[head][index / 4].values[index % 4];
        sum = fmaf(scores[i / kColumnCount][head], value, sum);
      }
    }
  }

  // Gives every thread of a group the dot of each key with each query.
  TEMPER_DEVICE void compute_dots(auto& thread, const Vec4<uint32_t> (&keys)[kPositionCount],
                                  const State& state,
                                  float (&dots)[kPositionCount][kHeadCount]) const {
    TEMPER_UNROLL
    for (int i = 0; i < kPositionCount * kColumnCount; ++i) {
      const int index = i % kColumnCount;
      const float key = unpack_float<Element>(thread, keys[i / kColumnCount], index);
      TEMPER_UNROLL
      for (int head = 0; head < kHeadCount; ++head) {
        float& dot = dots[i / kColumnCount][head];
        dot = fmaf(state.queries[head][index / 4].values[index % 4], key, dot);
      }
    }
    for (int mask = 1; mask < 1 << log2_group_size; mask *= 2) {
      TEMPER_UNROLL
      for (int i = 0; i < kPositionCount * kHeadCount; ++i) {
        float& dot = dots[i / kHeadCount][i % kHeadCount];
        dot += thread.shuffle_xor(dot, mask);
      }
    }
  }

  // Replaces `scores` by their weights, and rescales `state` to the new maximum scores.
  static TEMPER_DEVICE void update_softmaxes(float (&scores)[kPositionCount][kHeadCount],
                                             State& state) {
    TEMPER_UNROLL
    for (int head = 0; head < kHeadCount; ++head) {
      RunningSoftmax& softmax = state.softmaxes[head];
      float max_score = softmax.max_score;
      TEMPER_UNROLL
      for (const auto& position : scores) max_score = fmaxf(max_score, position[head]);
      const float factor = expf(softmax.max_score - get_softmax_shift(max_score));
      softmax = {max_score, softmax.exp_sum * factor};
      TEMPER_UNROLL
      for (auto& position : scores) {
        position[head] = expf(position[head] - get_softmax_shift(max_score));
        softmax.exp_sum += position[head];
      }
      TEMPER_UNROLL
      for (int i = 0; i < kColumnCount; ++i) state.sums[head][i / 4].values[i % 4] *= factor;
    }
  }

  TEMPER_DEVICE void store_group_result(auto& thread, int group, int column,
                                        const State& state) const {
    TEMPER_UNROLL
    for (int i = 0; i < 2 * kHeadCount; ++i) {
      thread.store_vec4(get_sums(), 4 * (i * kThreadCount + thread.get_index()),
                        state.sums[i / 2][i % 2]);
    }
    if (column != 0) return;
    TEMPER_UNROLL
    for (int head = 0; head < kHeadCount; ++head) {
      thread.store(get_softmaxes(), head * get_group_count() + group, state.softmaxes[head]);
    }
  }

  // Combines four columns of one head over the first `group_count` groups, and stores them. `item`
  // indexes [head][vec4 of the columns][thread of a group].
  TEMPER_DEVICE void combine_groups(auto& thread, const Queries& queries, int split,
                                    int group_count, int item) const {
    const int vec4_index = item >> log2_group_size;
    const int thread_rank = item - (vec4_index << log2_group_size);
    const int head = vec4_index / 2;
    const int column = thread_rank * kColumnCount + vec4_index % 2 * 4;
    if (column >= problem.head_dim) return;

    const auto load_softmax = [&](int group) {
      return thread.load(get_softmaxes(), head * get_group_count() + group);
    };
    RunningSoftmax softmax{-kInfinity, 0};
    for (int group = 0; group < group_count; ++group) {
      softmax.max_score = fmaxf(softmax.max_score, load_softmax(group).max_score);
    }
    Vec4<float> sums{};
    for (int group = 0; group < group_count; ++group) {
      const float factor = softmax.merge(load_softmax(group));
      const Vec4<float> group_sums = thread.load_vec4(
          get_sums(), 4 * (vec4_index * kThreadCount + (group << log2_group_size) + thread_rank));
      TEMPER_UNROLL
      for (int i = 0; i < 4; ++i)
        sums.values[i] = fmaf(group_sums.values[i], factor, sums.values[i]);
    }

    const int64_t query = queries.first_query + head;
    if (queries.split_count > 1) {
      const int64_t part = query * partial.split_count + split;
      if (column == 0) thread.store(partial.softmaxes + part, softmax);
      return store_pack(thread, partial.sums, part * problem.head_dim + column, sums);
    }
    TEMPER_UNROLL
    for (float& sum : sums.values) {
      sum = group_count > 0
                ? problem.normalize(thread, query, sum, softmax.max_score, softmax.exp_sum)
                : AttentionProblem::get_fill_value(queries.range);
    }
    store_pack(thread, problem.output, query * problem.head_dim + column, sums);
  }
};

}  // namespace temper::gpu::kernels

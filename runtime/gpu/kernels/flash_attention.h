// Paged flash attention: scores stay in shared memory and the softmax is computed online.
//
// A block processes a query tile of at most 16 queries: a few consecutive tokens and the query
// heads of one KV head. Consecutive tokens of one sequence whose ranges overlap form a run. The
// block iterates over the run's positions one KV tile at a time, so each key and value is read once
// for all queries of the run. A sliding window only raises the first position. KV tiles start at
// multiples of their size, so a token's result does not depend on the other tokens.
//
// Decoding has too few queries to occupy a GPU. The KV tiles are then distributed round-robin over
// several blocks (split-KV), which write partial results to the workspace for MergeAttention.
#pragma once

#include "runtime/base/arithmetic.h"
#include "runtime/gpu/kernels/attention.h"

namespace temper::gpu::kernels {

// Returns the value to subtract from scores. If every score is minus infinity, all weights become
// 0.
constexpr float get_softmax_shift(float max_score) {
  return max_score == -kInfinity ? 0 : max_score;
}

// The online softmax state: the maximum score so far, and the sum of exp(score - max_score).
struct alignas(8) RunningSoftmax {
  float max_score;
  float exp_sum;

  // Adds `part`, whose maximum is at most `max_score`. Returns the factor for its weighted sums.
  TEMPER_DEVICE float merge(RunningSoftmax part) {
    const float factor = expf(part.max_score - get_softmax_shift(max_score));
    exp_sum = fmaf(part.exp_sum, factor, exp_sum);
    return factor;
  }
};

struct PartialAttention {
  static constexpr int kMaxSplitCount = 32;

  int split_count = 1;
  float* sums = nullptr;                // [queries, splits, width]
  RunningSoftmax* softmaxes = nullptr;  // [queries, splits]
};

struct FlashTiling {
  struct Bounds {
    int32_t first;
    int32_t end;
  };
  struct Rescale {
    float max_score;
    float factor;
  };

  int token_count;
  int head_count;
  int position_count;
  int head_dim;  // A multiple of 4.

  constexpr int get_row_count() const { return token_count * head_count; }
  // The row pitch is an odd number of vec4s, so the vec4s of eight positions occupy different
  // banks.
  constexpr int get_pitch() const { return (head_dim / 4 | 1) * 4; }

  constexpr SharedArray<float> get_queries() const { return {0, get_row_count() * head_dim}; }
  constexpr SharedArray<float> get_sums() const {
    return {get_queries().get_end_offset(), get_row_count() * head_dim};
  }
  constexpr SharedArray<float> get_kv_tile() const {
    return {get_sums().get_end_offset(), position_count * get_pitch()};
  }
  constexpr SharedArray<float> get_scores() const {
    return {get_kv_tile().get_end_offset(), get_row_count() * position_count};
  }
  constexpr SharedArray<float> get_weights() const {
    return {get_scores().get_end_offset(), get_row_count() * position_count};
  }
  constexpr SharedArray<Bounds> get_bounds() const {
    return {get_weights().get_end_offset(), get_row_count()};
  }
  constexpr SharedArray<RunningSoftmax> get_softmaxes() const {
    return {get_bounds().get_end_offset(), get_row_count()};
  }
  constexpr SharedArray<Rescale> get_rescales() const {
    return {get_softmaxes().get_end_offset(), get_row_count()};
  }
  constexpr int get_shared_bytes() const { return get_rescales().get_end_offset(); }
};

struct FlashAttention {
  static constexpr int kMinSmVersion = 0;
  static constexpr int kThreadCount = 128;

  // The queries of one block. Row r is head `head + r % head_count` of token `token + r /
  // head_count`.
  struct QueryTile {
    int64_t token;
    int64_t head;
    int64_t kv_head;
    int token_count;
    int head_count;
    int split;
  };

  // A range of query rows and the positions of one KV tile.
  struct KvStep {
    int first_row;
    int row_count;
    int64_t sequence;
    int64_t position;
    int position_count;
  };

  AttentionProblem problem;
  FlashTiling tiling;
  PartialAttention partial;

  constexpr int64_t get_tiles_per_group() const {
    return divide_rounding_up(problem.get_group_size(), tiling.head_count);
  }
  constexpr int64_t get_query_tile_count() const {
    return divide_rounding_up(problem.token_count, tiling.token_count) * problem.kv_head_count *
           get_tiles_per_group() * partial.split_count;
  }

  constexpr QueryTile get_query_tile(int64_t index) const {
    const int64_t tile_index = index / partial.split_count;
    const int64_t head_in_group = tile_index % get_tiles_per_group() * tiling.head_count;
    const int64_t kv_head = tile_index / get_tiles_per_group() % problem.kv_head_count;
    const int64_t token =
        tile_index / get_tiles_per_group() / problem.kv_head_count * tiling.token_count;
    return {token,
            kv_head * problem.get_group_size() + head_in_group,
            kv_head,
            static_cast<int>(min_value<int64_t>(problem.token_count - token, tiling.token_count)),
            static_cast<int>(
                min_value<int64_t>(problem.get_group_size() - head_in_group, tiling.head_count)),
            static_cast<int>(index % partial.split_count)};
  }

  constexpr int64_t get_query_index(const QueryTile& query_tile, int row) const {
    return (query_tile.token + row / query_tile.head_count) * problem.head_count + query_tile.head +
           row % query_tile.head_count;
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for (int64_t index = thread.get_block_index(); index < get_query_tile_count();
         index += thread.get_block_count()) {
      const QueryTile query_tile = get_query_tile(index);
      load_queries(thread, query_tile);
      thread.barrier();
      for (int token = 0; token < query_tile.token_count;)
        token = process_token_run(thread, query_tile, token);
      store_outputs(thread, query_tile);
      thread.barrier();
    }
  }

  TEMPER_DEVICE void load_queries(auto& thread, const QueryTile& query_tile) const {
    for_each_in_block(
        thread, query_tile.token_count * query_tile.head_count * tiling.head_dim, [&](int item) {
          const int row = item / tiling.head_dim;
          const int64_t source_index =
              get_query_index(query_tile, row) * tiling.head_dim + item % tiling.head_dim;
          thread.store(tiling.get_queries(), item, thread.load(problem.queries + source_index));
          thread.store(tiling.get_sums(), item, 0.0F);
          if (item % tiling.head_dim != 0) return;
          const TokenRange range =
              thread.load(problem.ranges + query_tile.token + row / query_tile.head_count);
          thread.store(tiling.get_bounds(), row, FlashTiling::Bounds{range.first, range.end});
          thread.store(tiling.get_softmaxes(), row, RunningSoftmax{-kInfinity, 0});
        });
  }

  // Accumulates attention for the run that starts at `token`. Returns the first token after the
  // run.
  TEMPER_DEVICE int process_token_run(auto& thread, const QueryTile& query_tile, int token) const {
    TokenRange run = thread.load(problem.ranges + query_tile.token + token);
    int end = token + 1;
    if (!problem.is_valid_range(run)) return end;
    for (; end < query_tile.token_count; ++end) {
      const TokenRange next = thread.load(problem.ranges + query_tile.token + end);
      const bool overlaps = next.first <= run.end && run.first <= next.end;
      if (!problem.is_valid_range(next) || next.sequence != run.sequence || !overlaps) break;
      run = {run.sequence, min_value(run.first, next.first), max_value(run.end, next.end)};
    }

    int64_t tile = run.first / tiling.position_count;
    tile +=
        (query_tile.split - tile % partial.split_count + partial.split_count) % partial.split_count;
    for (; tile * tiling.position_count < run.end; tile += partial.split_count) {
      const auto first = max_value<int64_t>(tile * tiling.position_count, run.first);
      const auto stop = min_value<int64_t>((tile + 1) * tiling.position_count, run.end);
      const KvStep step{token * query_tile.head_count, (end - token) * query_tile.head_count,
                        run.sequence, first, static_cast<int>(stop - first)};
      load_kv_tile(thread, problem.keys, query_tile, step);
      thread.barrier();
      compute_scores(thread, step);
      thread.barrier();
      load_kv_tile(thread, problem.values, query_tile, step);
      compute_weights(thread, step);
      thread.barrier();
      accumulate(thread, step);
      thread.barrier();
    }
    return end;
  }

  TEMPER_DEVICE void load_kv_tile(auto& thread, Source cache, const QueryTile& query_tile,
                                  const KvStep& step) const {
    const int vec4_count = tiling.head_dim / 4;
    for_each_in_block(thread, step.position_count * vec4_count, [&](int item) {
      const int position = item / vec4_count;
      const int column = item % vec4_count * 4;
      const int64_t row = problem.find_row_offset(thread, step.sequence, query_tile.kv_head,
                                                  step.position + position);
      thread.store_vec4(tiling.get_kv_tile(), position * tiling.get_pitch() + column,
                        load_cache_values<4>(thread, cache, row, column));
    });
  }

  TEMPER_DEVICE void compute_scores(auto& thread, const KvStep& step) const {
    for_each_in_block(thread, step.row_count * step.position_count, [&](int item) {
      const int row = step.first_row + item / step.position_count;
      const int position = item % step.position_count;
      const FlashTiling::Bounds bounds = thread.load(tiling.get_bounds(), row);
      float result = -kInfinity;
      if (step.position + position >= bounds.first && step.position + position < bounds.end) {
        float dot = 0;
        for (int column = 0; column < tiling.head_dim; column += 4) {
          const auto query = thread.load_vec4(tiling.get_queries(), row * tiling.head_dim + column);
          const auto key =
              thread.load_vec4(tiling.get_kv_tile(), position * tiling.get_pitch() + column);
          TEMPER_UNROLL
          for (int i = 0; i < 4; ++i) dot = fmaf(query.values[i], key.values[i], dot);
        }
        result = apply_softcap(dot * problem.scale, problem.softcap);
      }
      thread.store(tiling.get_scores(), row * tiling.position_count + position, result);
    });
  }

  TEMPER_DEVICE void compute_weights(auto& thread, const KvStep& step) const {
    for_each_in_block(thread, step.row_count * step.position_count, [&](int item) {
      const int row = step.first_row + item / step.position_count;
      const int row_offset = row * tiling.position_count;
      const float old_max_score = thread.load(tiling.get_softmaxes(), row).max_score;
      float max_score = old_max_score;
      for (int i = 0; i < step.position_count; ++i)
        max_score = fmaxf(max_score, thread.load(tiling.get_scores(), row_offset + i));
      const int score_index = row_offset + item % step.position_count;
      thread.store(
          tiling.get_weights(), score_index,
          expf(thread.load(tiling.get_scores(), score_index) - get_softmax_shift(max_score)));
      if (score_index != row_offset) return;
      thread.store(
          tiling.get_rescales(), row,
          FlashTiling::Rescale{max_score, expf(old_max_score - get_softmax_shift(max_score))});
    });
  }

  // Adds the weighted values to the sums. Positions outside a row's range are skipped instead of
  // weighted by 0, because their values may be NaN.
  TEMPER_DEVICE void accumulate(auto& thread, const KvStep& step) const {
    const int vec4_count = tiling.head_dim / 4;
    for_each_in_block(thread, step.row_count * vec4_count, [&](int item) {
      const int row = step.first_row + item / vec4_count;
      const int column = item % vec4_count * 4;
      const FlashTiling::Rescale rescale = thread.load(tiling.get_rescales(), row);
      const FlashTiling::Bounds bounds = thread.load(tiling.get_bounds(), row);
      const int end =
          static_cast<int>(min_value<int64_t>(bounds.end - step.position, step.position_count));
      auto sums = thread.load_vec4(tiling.get_sums(), row * tiling.head_dim + column);
      TEMPER_UNROLL
      for (float& sum : sums.values) sum *= rescale.factor;
      float exp_sum = 0;
      for (int position = static_cast<int>(max_value<int64_t>(bounds.first - step.position, 0));
           position < end; ++position) {
        const float weight =
            thread.load(tiling.get_weights(), row * tiling.position_count + position);
        const auto value =
            thread.load_vec4(tiling.get_kv_tile(), position * tiling.get_pitch() + column);
        TEMPER_UNROLL
        for (int i = 0; i < 4; ++i) sums.values[i] = fmaf(weight, value.values[i], sums.values[i]);
        exp_sum += weight;
      }
      thread.store_vec4(tiling.get_sums(), row * tiling.head_dim + column, sums);
      if (column != 0) return;
      exp_sum = fmaf(thread.load(tiling.get_softmaxes(), row).exp_sum, rescale.factor, exp_sum);
      thread.store(tiling.get_softmaxes(), row, RunningSoftmax{rescale.max_score, exp_sum});
    });
  }

  TEMPER_DEVICE void store_outputs(auto& thread, const QueryTile& query_tile) const {
    for_each_in_block(
        thread, query_tile.token_count * query_tile.head_count * tiling.head_dim, [&](int item) {
          const int row = item / tiling.head_dim;
          const int column = item % tiling.head_dim;
          const float sum = thread.load(tiling.get_sums(), item);
          const RunningSoftmax softmax = thread.load(tiling.get_softmaxes(), row);
          const int64_t part =
              get_query_index(query_tile, row) * partial.split_count + query_tile.split;
          if (partial.split_count > 1) {
            thread.store(partial.sums + part * tiling.head_dim + column, sum);
            if (column == 0) thread.store(partial.softmaxes + part, softmax);
            return;
          }
          const TokenRange range =
              thread.load(problem.ranges + query_tile.token + row / query_tile.head_count);
          thread.store(
              problem.output + part * tiling.head_dim + column,
              problem.is_valid_range(range)
                  ? problem.normalize(thread, part, sum, softmax.max_score, softmax.exp_sum)
                  : AttentionProblem::get_fill_value(range));
        });
  }
};

// Combines the partial results of the KV splits, with one thread per output value.
struct MergeAttention {
  static constexpr int kMinSmVersion = 0;

  AttentionProblem problem;
  PartialAttention partial;

  constexpr int64_t get_output_count() const {
    return problem.token_count * problem.head_count * problem.head_dim;
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, get_output_count(),
                  [&](int64_t index) { merge_value(thread, index, partial.split_count); });
  }

  // Computes output value `index` from the first `split_count` splits.
  TEMPER_DEVICE void merge_value(auto& thread, int64_t index, int split_count) const {
    const int64_t query = index / problem.head_dim;
    const TokenRange range = thread.load(problem.ranges + query / problem.head_count);
    const int64_t first = query * partial.split_count;
    const auto for_each_split = [&](auto body) {
      TEMPER_UNROLL
      for (int split = 0; split < PartialAttention::kMaxSplitCount; ++split) {
        if (split < split_count) body(split);
      }
    };
    // All loads are issued before any is used, so that they cost one memory latency.
    RunningSoftmax softmaxes[PartialAttention::kMaxSplitCount] = {};
    float sums[PartialAttention::kMaxSplitCount] = {};
    const float* first_sum = partial.sums + (first - query) * problem.head_dim + index;
    for_each_split([&](int split) {
      softmaxes[split] = thread.load(partial.softmaxes + first + split);
      sums[split] = thread.load(first_sum + split * problem.head_dim);
    });
    RunningSoftmax softmax{-kInfinity, 0};
    for_each_split([&](int split) {
      softmax.max_score = fmaxf(softmax.max_score, softmaxes[split].max_score);
    });
    float sum = 0;
    for_each_split(
        [&](int split) { sum = fmaf(sums[split], softmax.merge(softmaxes[split]), sum); });
    thread.store(problem.output + index,
                 problem.is_valid_range(range)
                     ? problem.normalize(thread, query, sum, softmax.max_score, softmax.exp_sum)
                     : AttentionProblem::get_fill_value(range));
  }
};

}  // namespace temper::gpu::kernels

// Flash attention on f16 tensor cores, for passes with many tokens.
//
// The queries of one KV head form rows, token by token. A block takes 64 rows, and each of its four
// warps keeps 16 of them, with their scores and sums, in registers. Consecutive tokens of one
// sequence whose ranges overlap form a run, and the block reads each key and value of a run once.
// Shared memory has one tile of keys and one of values. cp.async loads the values while ldmatrix
// and mma multiply the keys, and the next keys while they multiply the values.
//
// A weight of 0 does not cancel a non-finite value in another token's range, and a bf16 or q8_0
// cache may exceed the range of f16. So a query with any non-finite result gets NaN throughout, as
// does one with an invalid range or page, and PortableAttention then recomputes those queries.
#pragma once

#include <numbers>

#include "runtime/gpu/kernels/flash_attention.h"
#include "runtime/gpu/kernels/operand_conversion.h"

namespace temper::gpu::kernels {

// The head dimension is a multiple of 8, and is padded with zeros to kHeadDim. The page size is a
// power of two. To save registers, indices of queries and of cache rows have 32 bits, and each item
// has its own block.
template <int kHeadDim>
struct MmaAttention {
  static constexpr int kMinSmVersion = 80;
  static constexpr int kMinBlocksPerMultiprocessor = 1;
  static constexpr int kThreadCount = 4 * kWarpSize;
  static constexpr int kRowsPerWarp = 16;
  static constexpr int kRowCount = 4 * kRowsPerWarp;
  static constexpr int kTileSize = kHeadDim > 128 ? 32 : 64;  // In positions.
  // In words. With this padding, 16 bytes of each of eight rows occupy 32 different banks.
  static constexpr int kPitch = kHeadDim / 2 + 4;
  // Eight threads copy 128 consecutive bytes of a row.
  static constexpr int kRowsPerCopy = kThreadCount / 8;
  static constexpr int kCopyCount = kTileSize / kRowsPerCopy;
  static constexpr float kLog2E = std::numbers::log2e_v<float>;
  static constexpr float kLn2 = std::numbers::ln2_v<float>;

  static constexpr SharedArray<uint32_t> get_key_tile() { return {0, kTileSize * kPitch}; }
  static constexpr SharedArray<uint32_t> get_value_tile() {
    return {get_key_tile().get_end_offset(), kTileSize * kPitch};
  }

  // Queries that do not fit in registers are kept here, each fragment for its own thread.
  static constexpr bool kHasSharedQueries = kHeadDim > 128;
  static constexpr SharedArray<uint32_t> get_query_fragments() {
    return {get_value_tile().get_end_offset(), kHasSharedQueries ? kRowCount * kHeadDim / 2 : 0};
  }
  static TEMPER_DEVICE int get_fragment_index(auto& thread, int k) {
    return 4 * (k * kThreadCount + thread.get_index());
  }

  // The tokens from `first_token` up to `end_token`, and the union of their ranges.
  struct TokenRun {
    int first_token;
    int end_token;
    TokenRange range;
    int kv_head;
    bool is_readable;
  };

  // One of a lane's two rows. Scores are in base 2.
  struct QueryRow {
    int query;  // -1 if the row is not in the run.
    uint32_t first;
    uint32_t end;
    float score_factor;
    float max_score = -kInfinity;
    float exp_sum = 0;  // Of this lane's positions.
  };

  // In the arrays, lane 4g + t has elements 2 * r + {0, 1} of row g + 8 * r, in mma's layouts.
  struct Registers {
    QueryRow rows[2];
    Vec4<uint32_t> queries[kHeadDim / 16];
    float sums[kHeadDim / 8][4] = {};
  };
  using Scores = float[kTileSize / 8][4];

  AttentionProblem problem;
  // The runs of 64 rows are distributed over this many blocks, by their first tokens.
  int split_count = 1;
  int page_shift = std::countr_zero(static_cast<uint64_t>(problem.page_size));
  int token_count = static_cast<int>(problem.token_count);
  int head_dim = static_cast<int>(problem.head_dim);
  int kv_head_count = static_cast<int>(problem.kv_head_count);
  int group_size = kv_head_count == 0 ? 0 : static_cast<int>(problem.get_group_size());
  int row_tile_count = divide_rounding_up(token_count * group_size, kRowCount);

  constexpr int64_t get_block_count() const {
    return int64_t{row_tile_count} * kv_head_count * split_count;
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    const int kv_head = thread.get_block_index() % kv_head_count;
    const int tile = thread.get_block_index() / kv_head_count;
    // Later tokens have longer ranges, so they start first.
    const int first_row = (row_tile_count - 1 - tile % row_tile_count) * kRowCount;
    const int first_token = first_row / group_size;
    const int end_token = min_value((first_row + kRowCount - 1) / group_size + 1, token_count);
    for (int token = first_token + tile / row_tile_count; token < end_token;) {
      if (token > first_token && continues_run(thread, token)) {
        token += split_count;
        continue;
      }
      const TokenRun run = find_run(thread, token, end_token, kv_head);
      token += round_up(run.end_token - token, split_count);
      process_run(thread, run, first_row + thread.get_index() / kWarpSize * kRowsPerWarp);
    }
  }

  // Returns whether `token` may be in the run of the token before it.
  TEMPER_DEVICE bool continues_run(auto& thread, int token) const {
    const TokenRange previous = thread.load(problem.ranges + token - 1);
    const TokenRange range = thread.load(problem.ranges + token);
    return range.sequence == previous.sequence && range.first <= previous.end &&
           previous.first <= range.end && problem.is_valid_range(previous) &&
           problem.is_valid_range(range);
  }

  static TEMPER_DEVICE int reduce_min(auto& thread, int value) {
    TEMPER_UNROLL
    for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
      value = min_value(value,
                        std::bit_cast<int>(thread.shuffle_xor(std::bit_cast<float>(value), mask)));
    }
    return value;
  }

  // Returns the run that starts at `token`. Each warp computes it, with a token for each lane.
  TEMPER_DEVICE TokenRun find_run(auto& thread, int token, int end_token, int kv_head) const {
    const int lane = thread.get_index() % kWarpSize;
    TokenRange range = thread.load(problem.ranges + token);
    if (!problem.is_valid_range(range)) return {token, token + 1, range, kv_head, false};

    int count = end_token - token;
    for (int i = lane + 1; i < count; i += kWarpSize) {
      if (!continues_run(thread, token + i)) count = i;
    }
    count = reduce_min(thread, count);
    for (int i = lane + 1; i < count; i += kWarpSize) {
      const TokenRange next = thread.load(problem.ranges + token + i);
      range = {range.sequence, min_value(range.first, next.first), max_value(range.end, next.end)};
    }
    range = {range.sequence, reduce_min(thread, range.first), -reduce_min(thread, -range.end)};

    int are_pages_valid = 1;
    for (int64_t entry = (range.first >> page_shift) + int64_t{lane};
         entry <= (range.end - 1) >> page_shift; entry += kWarpSize) {
      const int page = thread.load(get_table(range) + entry);
      if (page < 0 || page >= problem.page_count) are_pages_valid = 0;
    }
    return {token, token + count, range, kv_head, reduce_min(thread, are_pages_valid) != 0};
  }

  constexpr const int32_t* get_table(TokenRange range) const {
    return problem.tables + range.sequence * problem.max_pages_per_sequence;
  }

  TEMPER_DEVICE void process_run(auto& thread, const TokenRun& run, int warp_row) const {
    const bool has_rows = warp_row < run.end_token * group_size &&
                          warp_row + kRowsPerWarp > run.first_token * group_size;
    const auto end = static_cast<uint32_t>(run.is_readable ? run.range.end : 0);
    uint32_t position = static_cast<uint32_t>(run.range.first) / kTileSize * kTileSize;
    int cache_rows[kCopyCount] = {};
    const auto load_keys = [&](uint32_t first_position) {
      TEMPER_UNROLL
      for (int copy = 0; copy < kCopyCount; ++copy) {
        cache_rows[copy] = find_cache_row(
            thread, run, first_position + copy * kRowsPerCopy + thread.get_index() / 8);
      }
      load_tile(thread, problem.keys, get_key_tile(), cache_rows);
    };
    if (position < end) load_keys(position);
    Registers registers;
    load_queries(thread, run, warp_row, registers);

    for (; position < end; position += kTileSize) {
      thread.wait_for_copies();
      thread.barrier();
      load_tile(thread, problem.values, get_value_tile(), cache_rows);
      Scores scores = {};
      if (has_rows) multiply_keys(thread, registers, scores);
      thread.wait_for_copies();
      thread.barrier();
      if (position + kTileSize < end) load_keys(position + kTileSize);
      if (!has_rows) continue;
      TEMPER_UNROLL
      for (int r = 0; r < 2; ++r) {
        finish_scores(thread, registers.rows[r], r, position, scores);
        update_softmax(thread, registers, r, scores);
      }
      multiply_values(thread, scores, registers);
    }
    TEMPER_UNROLL
    for (int r = 0; r < 2; ++r) store_row(thread, registers, r);
  }

  // Returns the index of the row of `position` in the caches, or -1 outside the run's range.
  TEMPER_DEVICE int find_cache_row(auto& thread, const TokenRun& run, uint32_t position) const {
    if (position < static_cast<uint32_t>(run.range.first) ||
        position >= static_cast<uint32_t>(run.range.end)) {
      return -1;
    }
    const int page = thread.load(get_table(run.range) + (position >> page_shift));
    const auto row_in_page = static_cast<int>(position & ((1U << page_shift) - 1));
    return ((page * kv_head_count + run.kv_head) << page_shift) + row_in_page;
  }

  TEMPER_DEVICE void load_tile(auto& thread, Source cache, SharedArray<uint32_t> tile,
                               const int (&cache_rows)[kCopyCount]) const {
    const int first_index = thread.get_index() / 8 * kPitch + thread.get_index() % 8 * 4;
    const int first_column = thread.get_index() % 8 * 8;
    if (cache.type == ElementType::f16) {
      TEMPER_UNROLL
      for (int copy = 0; copy < kCopyCount; ++copy) {
        const Float16* source = reinterpret_cast<const Float16*>(cache.data) +
                                (int64_t{max_value(cache_rows[copy], 0)} * head_dim + first_column);
        TEMPER_UNROLL
        for (int column = 0; column < kHeadDim; column += 64) {
          thread.copy_async(tile, first_index + copy * kRowsPerCopy * kPitch + column / 2,
                            reinterpret_cast<const Vec4<uint32_t>*>(source + column),
                            cache_rows[copy] >= 0 && first_column + column < head_dim);
        }
      }
      return;
    }
    TEMPER_NO_UNROLL
    for (int chunk = 0; chunk < kCopyCount * kHeadDim / 64; ++chunk) {
      const int copy = chunk % kCopyCount;
      const int column = chunk / kCopyCount * 64;
      const auto row = static_cast<int>(
          select_word<kCopyCount>(reinterpret_cast<const uint32_t*>(cache_rows), copy));
      Vec4<uint32_t> words{};
      if (row >= 0 && first_column + column < head_dim)
        words = convert_chunk(thread, cache, int64_t{row} * head_dim, first_column + column);
      thread.store_vec4(tile, first_index + copy * kRowsPerCopy * kPitch + column / 2, words);
    }
  }

  // Returns eight values of a bf16 or q8_0 cache in f16. One that overflows becomes NaN, because an
  // infinite key could give a finite result.
  static TEMPER_DEVICE Vec4<uint32_t> convert_chunk(auto& thread, Source cache, int64_t row,
                                                    int column) {
    const auto check_range = [](float value) { return fabsf(value) <= 65504 ? value : kNan; };
    Vec4<uint32_t> words;
    TEMPER_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const Vec4<float> pack =
          cache.type == ElementType::bf16
              ? load_cache_values<4>(thread, {cache.data, ElementType::bf16}, row, column + 2 * i)
              : load_cache_values<4>(thread, {cache.data, ElementType::q8_0}, row, column + 2 * i);
      words.values[i] = thread.pack_f16(check_range(pack.values[0]), check_range(pack.values[1]));
      words.values[i + 1] =
          thread.pack_f16(check_range(pack.values[2]), check_range(pack.values[3]));
    }
    return words;
  }

  // Returns the offset of the lane's first value of `query`, in the queries or the output.
  TEMPER_DEVICE int64_t get_offset(auto& thread, int query) const {
    return int64_t{query} * head_dim + (thread.get_index() % 4 * 2);
  }

  TEMPER_DEVICE void load_queries(auto& thread, const TokenRun& run, int warp_row,
                                  Registers& registers) const {
    TEMPER_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = warp_row + thread.get_index() % kWarpSize / 4 + 8 * r;
      const int token = row / group_size;
      const bool is_in_run = token >= run.first_token && token < run.end_token;
      const int query =
          is_in_run ? (token * kv_head_count + run.kv_head) * group_size + row % group_size : -1;
      const int exponent = load_query(thread, query, r, registers);
      const TokenRange range = is_in_run ? thread.load(problem.ranges + token) : run.range;
      const float scale = problem.softcap > 0 ? problem.scale : problem.scale * kLog2E;
      registers.rows[r] = {query, static_cast<uint32_t>(range.first),
                           static_cast<uint32_t>(range.end),
                           run.is_readable ? ldexpf(scale, exponent) : kNan};
    }
    TEMPER_UNROLL
    for (int k = 0; kHasSharedQueries && k < kHeadDim / 16; ++k)
      thread.store_vec4(get_query_fragments(), get_fragment_index(thread, k), registers.queries[k]);
  }

  // Rounds `query` into row `r` of the fragments, and returns log2 of its divisor.
  TEMPER_DEVICE int load_query(auto& thread, int query, int r, Registers& registers) const {
    Pack<float, 2> pairs[kHeadDim / 8] = {};
    const int column_count = query < 0 ? 0 : head_dim;
    TEMPER_UNROLL
    for (int column = 0; column < kHeadDim; column += 8) {
      if (column >= column_count) continue;
      pairs[column / 8] =
          load_pack<float, 2>(thread, problem.queries + get_offset(thread, query), column);
    }
    float max_magnitude = 0;
    TEMPER_UNROLL
    for (int i = 0; i < kHeadDim / 4; ++i)
      max_magnitude = include_magnitude(max_magnitude, pairs[i / 2].values[i % 2]);
    const int exponent = choose_row_exponent(ThreadGroups{4}.reduce_max(thread, max_magnitude));
    // 2^-exponent may be outside the range of f32, but its two factors are not.
    const float factors[] = {ldexpf(1, -exponent / 2), ldexpf(1, exponent / 2 - exponent)};
    TEMPER_UNROLL
    for (int i = 0; i < kHeadDim / 8; ++i) {
      registers.queries[i / 2].values[i % 2 * 2 + r] =
          thread.pack_f16(pairs[i].values[0] * factors[0] * factors[1],
                          pairs[i].values[1] * factors[0] * factors[1]);
    }
    return exponent;
  }

  static TEMPER_DEVICE void multiply_keys(auto& thread, const Registers& registers,
                                          Scores& scores) {
    const int lane = thread.get_index() % kWarpSize;
    const int first_word = (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 4;
    TEMPER_UNROLL
    for (int k = 0; k < kHeadDim / 16; ++k) {
      const Vec4<uint32_t> queries =
          kHasSharedQueries ? thread.load_vec4(get_query_fragments(), get_fragment_index(thread, k))
                            : registers.queries[k];
      TEMPER_UNROLL
      for (int n = 0; n < kTileSize / 8; n += 2) {
        const Vec4<uint32_t> keys =
            thread.load_matrices(get_key_tile(), first_word + 8 * n * kPitch + 8 * k);
        thread.mma(M16n8k16F16{}, queries.values, keys.values, scores[n]);
        thread.mma(M16n8k16F16{}, queries.values, keys.values + 2, scores[n + 1]);
      }
    }
  }

  // Calls body(element, column) for the lane's elements of row `r` in mma accumulators. `column` is
  // relative to the lane's first column.
  template <int kTileCount>
  static TEMPER_DEVICE void for_each_element(float (&tiles)[kTileCount][4], int r, auto body) {
    TEMPER_UNROLL
    for (int i = 0; i < 2 * kTileCount; ++i) body(tiles[i / 2][2 * r + i % 2], i / 2 * 8 + i % 2);
  }

  // Scales, caps and masks the scores of row `r` in the tile at `position`.
  TEMPER_DEVICE void finish_scores(auto& thread, const QueryRow& row, int r, uint32_t position,
                                   Scores& scores) const {
    for_each_element(scores, r, [&](float& score, int /*column*/) { score *= row.score_factor; });
    if (problem.softcap > 0) {
      const float inverse_cap = 1 / problem.softcap;
      for_each_element(scores, r, [&](float& score, int /*column*/) {
        score = tanhf(score * inverse_cap) * problem.softcap * kLog2E;
      });
    }
    if (position >= row.first && position + kTileSize <= row.end) return;
    const uint32_t first_distance = position + thread.get_index() % 4 * 2 - row.first;
    for_each_element(scores, r, [&](float& score, int column) {
      if (first_distance + column >= row.end - row.first) score = -kInfinity;
    });
  }

  // Replaces the scores of row `r` by their softmax terms, and rescales the row's sums.
  static TEMPER_DEVICE void update_softmax(auto& thread, Registers& registers, int r,
                                           Scores& scores) {
    QueryRow& row = registers.rows[r];
    float max_score = row.max_score;
    for_each_element(scores, r,
                     [&](float score, int /*column*/) { max_score = fmaxf(max_score, score); });
    max_score = ThreadGroups{4}.reduce_max(thread, max_score);
    const float shift = get_softmax_shift(max_score);
    const float factor = thread.exp2(row.max_score - shift);
    row.max_score = max_score;
    row.exp_sum *= factor;
    for_each_element(registers.sums, r, [&](float& sum, int /*column*/) { sum *= factor; });
    for_each_element(scores, r, [&](float& score, int /*column*/) {
      score = thread.exp2(score - shift);
      row.exp_sum += score;
    });
  }

  static TEMPER_DEVICE void multiply_values(auto& thread, const Scores& terms,
                                            Registers& registers) {
    const int lane = thread.get_index() % kWarpSize;
    const int first_word = lane % 16 * kPitch + lane / 16 * 4;
    TEMPER_UNROLL
    for (int k = 0; k < kTileSize / 16; ++k) {
      uint32_t weights[4];
      TEMPER_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto& tile = terms[2 * k + i / 2];
        weights[i] = thread.pack_f16(tile[i % 2 * 2], tile[i % 2 * 2 + 1]);
      }
      TEMPER_UNROLL
      for (int n = 0; n < kHeadDim / 8; n += 2) {
        const Vec4<uint32_t> values =
            thread.load_transposed_matrices(get_value_tile(), first_word + 16 * k * kPitch + 4 * n);
        thread.mma(M16n8k16F16{}, weights, values.values, registers.sums[n]);
        thread.mma(M16n8k16F16{}, weights, values.values + 2, registers.sums[n + 1]);
      }
    }
  }

  TEMPER_DEVICE void store_row(auto& thread, Registers& registers, int r) const {
    const QueryRow& row = registers.rows[r];
    // A non-finite number times 0 is NaN, which reaches all outputs through their divisor.
    float exp_sum = fmaf(row.score_factor, 0, row.exp_sum);
    for_each_element(registers.sums, r,
                     [&](float sum, int /*column*/) { exp_sum = fmaf(sum, 0, exp_sum); });
    exp_sum = ThreadGroups{4}.reduce_sum(thread, exp_sum);
    if (row.query < 0) return;
    const float factor = problem.normalize(thread, row.query, 1, row.max_score * kLn2, exp_sum);
    float* output = problem.output + get_offset(thread, row.query);
    TEMPER_UNROLL
    for (int column = 0; column < kHeadDim; column += 8) {
      if (column >= head_dim) continue;
      const auto& tile = registers.sums[column / 8];
      store_pack(thread, output, column,
                 Pack<float, 2>{{tile[2 * r] * factor, tile[2 * r + 1] * factor}});
    }
  }
};

// Recomputes in IEEE f32 the queries for which MmaAttention has stored NaN.
struct RecomputeNanQueries : PortableAttention {
  static constexpr int kMinSmVersion = 80;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, problem.token_count * problem.head_count, [&](int64_t query) {
      if (!is_finite(thread.load(problem.output + query * problem.head_dim)))
        process_query(thread, query);
    });
  }
};

}  // namespace temper::gpu::kernels

// Attention over a paged KV cache: the shared problem description, and the portable kernel for any
// head dimension.
#pragma once

#include "runtime/gpu/kernels/weight_sub_block.h"
#include "runtime/graph/attention_extents.h"

namespace temper::gpu::kernels {

inline constexpr float kLowestFloat = std::numeric_limits<float>::lowest();

// Returns the scaled `score` after `softcap`, which is 0 for none.
TEMPER_DEVICE float apply_softcap(float score, float softcap) {
  return softcap == 0 ? score : softcap * tanhf(score / softcap);
}

// Returns a weighted `sum` divided by the sum of its weights, `exp_sum`, and that of the score
// `sink`. The weights are relative to `max_score`.
TEMPER_DEVICE float normalize_with_sink(float sum, float max_score, float exp_sum, float sink) {
  const float new_max_score = fmaxf(max_score, sink);
  const float factor = expf(max_score - new_max_score);
  return sum * factor / fmaf(exp_sum, factor, expf(sink - new_max_score));
}

struct AttentionProblem : AttentionExtents {
  const float* queries;
  Source keys;
  Source values;
  const int32_t* tables;
  const TokenRange* ranges;
  float* output;
  float scale;
  float softcap;       // 0 for none.
  const float* sinks;  // Null for none.

  // Returns an output of `query`, which indexes [token][head], given its online softmax.
  TEMPER_DEVICE float normalize(auto& thread, int64_t query, float sum, float max_score,
                                float exp_sum) const {
    if (sinks == nullptr) return sum / exp_sum;
    return normalize_with_sink(sum, max_score, exp_sum, thread.load(sinks + query % head_count));
  }

  // Returns the output for an unreadable `range`: 0 if it is empty, otherwise NaN.
  static constexpr float get_fill_value(TokenRange range) {
    return range.end <= range.first ? 0 : kNan;
  }

  // Returns the element offset of the row of `position` in the key and value caches, or -1 if its
  // page index is out of range.
  TEMPER_DEVICE int64_t find_row_offset(auto& thread, int64_t sequence, int64_t kv_head,
                                        int64_t position) const {
    const int64_t page =
        thread.load(tables + sequence * max_pages_per_sequence + position / page_size);
    if (page < 0 || page >= page_count) return -1;
    return ((page * kv_head_count + kv_head) * page_size + position % page_size) * head_dim;
  }
};

// Loads kCount (1 or 4) values at `column` of the cache row at offset `row`. A `row` of -1 yields
// NaN, which propagates to the output.
template <int kCount>
TEMPER_DEVICE Pack<float, kCount> load_cache_values(auto& thread, Source cache, int64_t row,
                                                    int64_t column) {
  const int64_t index = row + column;
  if (row >= 0 && is_float(cache.type)) return load_floats<kCount>(thread, cache, index);
  float scale = kNan;
  uint32_t codes = 0;
  const int first = static_cast<int>(column % kSubBlockSize);
  if (row >= 0) {
    using blocks::Q8_0;
    const Q8_0& block =
        thread.load(reinterpret_cast<const Q8_0*>(cache.data) + index / kSubBlockSize);
    scale = thread.f16_to_f32(block.scale);
    codes = subtract_bias<Q8_0::kCodeBias>(block.get_codes(first / 4));
  }
  Pack<float, kCount> pack;
  TEMPER_UNROLL
  for (int i = 0; i < kCount; ++i) {
    pack.values[i] = scale * static_cast<float>(get_signed_byte(codes, (first + i) % 4));
  }
  return pack;
}

// One thread per query. It finds the maximum score in a first pass and accumulates directly into
// the output in a second.
struct PortableAttention {
  static constexpr int kMinSmVersion = 0;

  AttentionProblem problem;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, problem.token_count * problem.head_count,
                  [&](int64_t query) { process_query(thread, query); });
  }

  TEMPER_DEVICE void process_query(auto& thread, int64_t query) const {
    const TokenRange range = thread.load(problem.ranges + query / problem.head_count);
    const bool is_readable = problem.is_valid_range(range);
    float* output = problem.output + query * problem.head_dim;
    for (int64_t i = 0; i < problem.head_dim; ++i) {
      thread.store(output + i, is_readable ? 0 : AttentionProblem::get_fill_value(range));
    }
    if (is_readable) compute_query(thread, query, range, output);
  }

  TEMPER_DEVICE void compute_query(auto& thread, int64_t query, TokenRange range,
                                   float* output) const {
    const int64_t kv_head = query % problem.head_count / problem.get_group_size();
    const auto for_each_score = [&](auto body) {
      for (int64_t position = range.first; position < range.end; ++position) {
        const int64_t row = problem.find_row_offset(thread, range.sequence, kv_head, position);
        float dot = 0;
        for (int64_t i = 0; i < problem.head_dim; ++i) {
          dot = fmaf(thread.load(problem.queries + query * problem.head_dim + i),
                     load_cache_values<1>(thread, problem.keys, row, i).values[0], dot);
        }
        body(row, apply_softcap(dot * problem.scale, problem.softcap));
      }
    };
    float max_score = kLowestFloat;  // Finite, so that a score of -inf has a weight of 0.
    for_each_score([&](int64_t, float score) { max_score = fmaxf(max_score, score); });
    float total = 0;
    for_each_score([&](int64_t row, float score) {
      const float weight = expf(score - max_score);
      total += weight;
      for (int64_t i = 0; i < problem.head_dim; ++i) {
        const float value = load_cache_values<1>(thread, problem.values, row, i).values[0];
        thread.store(output + i, fmaf(weight, value, thread.load(output + i)));
      }
    });
    for (int64_t i = 0; i < problem.head_dim; ++i)
      thread.store(output + i,
                   problem.normalize(thread, query, thread.load(output + i), max_score, total));
  }
};

}  // namespace temper::gpu::kernels

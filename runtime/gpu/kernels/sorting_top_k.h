// `top_k` of long rows, such as logits, by a tournament of bitonic sorts.
//
// A block loads one tile of a row's rank keys into shared memory, sorts runs of at least k keys,
// and merges pairs of runs, keeping the larger half, until one is left. The k largest keys of all
// tiles form the row of the next launch, so 128,256 logits take three launches for k = 64.
#pragma once

#include "runtime/base/arithmetic.h"
#include "runtime/gpu/kernels/selection.h"

namespace temper::gpu::kernels {

struct SortingTopK {
  static constexpr int kMinSmVersion = 0;
  static constexpr int kMaxTileSize = 2048;
  static constexpr int kMaxK = 256;

  TopKProblem problem;
  int64_t key_count;  // Per row, in this launch.
  int tile_size;      // These two are powers of two.
  int run_size;
  const uint64_t* input_keys = nullptr;  // Null in the first launch, which reads the values.
  uint64_t* output_keys = nullptr;       // Null in the last, which stores indices.

  constexpr int64_t get_tile_count() const { return divide_rounding_up(key_count, tile_size); }
  constexpr SharedArray<uint64_t> get_keys() const { return {0, tile_size}; }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_block_item(thread, problem.row_count * get_tile_count(), [&](int64_t item) {
      const SplitIndex index = split_index(item, get_tile_count());
      load_tile(thread, index.quotient, index.remainder * tile_size);
      for (int size = 2; size <= run_size; size *= 2) {
        compare_pairs(thread, size / 2, size - 1, run_size);
        merge_runs(thread, size / 4, run_size);
      }
      for (int spacing = run_size; spacing < tile_size; spacing *= 2) {
        keep_larger_halves(thread, spacing);
        merge_runs(thread, run_size / 2, 2 * spacing);
      }
      for_each_in_block(thread, static_cast<int>(problem.k), [&](int rank) {
        const uint64_t key = thread.load(get_keys(), rank);
        if (output_keys != nullptr) return thread.store(output_keys + item * problem.k + rank, key);
        thread.store(problem.output + item * problem.k + rank, get_index_of_rank_key(key));
      });
      thread.barrier();
    });
  }

 private:
  // Pads with 0, which is below every key.
  TEMPER_DEVICE void load_tile(auto& thread, int64_t row, int64_t first) const {
    constexpr int kLoadCount = kMaxTileSize / kMaxThreadsPerBlock;
    const int64_t start = problem.row_axes.get_offsets(row).first;
    uint64_t keys[kLoadCount] = {};
    TEMPER_UNROLL
    for (int i = 0; i < kLoadCount; ++i) {
      const int index = i * kMaxThreadsPerBlock + thread.get_index();
      if (index >= tile_size || first + index >= key_count) continue;
      keys[i] = input_keys == nullptr ? problem.load_key(thread, start, first + index)
                                      : thread.load(input_keys + row * key_count + first + index);
    }
    TEMPER_UNROLL
    for (int i = 0; i < kLoadCount; ++i) {
      const int index = i * kMaxThreadsPerBlock + thread.get_index();
      if (index < tile_size) thread.store(get_keys(), index, keys[i]);
    }
    thread.barrier();
  }

  // Returns the position of key `index` of the runs that start `spacing` apart.
  constexpr int locate_key(int index, int spacing) const {
    const int rank = index & (run_size - 1);
    return (index - rank) * (spacing / run_size) + rank;
  }

  // In the runs that start `spacing` apart, orders each key whose position has bit `bit` clear with
  // the key at that position xor `mask`.
  TEMPER_DEVICE void compare_pairs(auto& thread, int bit, int mask, int spacing) const {
    for_each_in_block(thread, tile_size / spacing * run_size / 2, [&](int pair) {
      const int position = locate_key(2 * pair - (pair & (bit - 1)), spacing);
      const uint64_t first = thread.load(get_keys(), position);
      const uint64_t second = thread.load(get_keys(), position ^ mask);
      if (first >= second) return;
      thread.store(get_keys(), position, second);
      thread.store(get_keys(), position ^ mask, first);
    });
    thread.barrier();
  }

  // Sorts each bitonic sequence of 2 * `distance` keys, largest first.
  TEMPER_DEVICE void merge_runs(auto& thread, int distance, int spacing) const {
    for (; distance > 0; distance /= 2) compare_pairs(thread, distance, distance, spacing);
  }

  // Replaces every second run by a bitonic sequence of the larger half of it and the next run.
  TEMPER_DEVICE void keep_larger_halves(auto& thread, int spacing) const {
    for_each_in_block(thread, tile_size / (2 * spacing) * run_size, [&](int index) {
      const int position = locate_key(index, 2 * spacing);
      const uint64_t other = thread.load(get_keys(), (position + spacing) ^ (run_size - 1));
      thread.store(get_keys(), position, max_value(thread.load(get_keys(), position), other));
    });
    thread.barrier();
  }
};

}  // namespace temper::gpu::kernels

// The ops that select elements of strided tensors: `concat`, `top_k` and `take_along_axis`.
#pragma once

#include "runtime/gpu/kernels/scalars.h"
#include "runtime/gpu/kernels/thread_group.h"
#include "runtime/graph/strided_problems.h"

namespace temper::gpu::kernels {

// Copies one input of a `concat`, with one thread per element.
struct StridedCopy {
  static constexpr int kMinSmVersion = 0;

  Source x;
  Destination output;
  int64_t output_offset;
  int64_t value_count;
  StridedAxes axes;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, value_count, [&](int64_t index) {
      const StridedAxes::Offsets offsets = axes.get_offsets(index);
      store_bits(thread, output, output_offset + offsets.second,
                 load_bits(thread, x, offsets.first));
    });
  }
};

// One thread per output element.
struct TakeAlongAxis {
  static constexpr int kMinSmVersion = 0;

  Source x;
  const int32_t* indices;
  Destination output;
  int64_t value_count;
  int64_t extent;  // Of `x` along the axis.
  int64_t stride;
  StridedAxes axes;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, value_count, [&](int64_t item) {
      const StridedAxes::Offsets offsets = axes.get_offsets(item);
      int64_t index = thread.load(indices + offsets.second);
      if (index < 0) index += extent;
      store_bits(thread, output, item,
                 index >= 0 && index < extent ? load_bits(thread, x, offsets.first + index * stride)
                                              : get_out_of_range_bits(x.type));
    });
  }
};

struct TopKProblem {
  Source x;
  int32_t* output;
  int64_t row_count;
  int64_t width;
  int64_t stride;  // Between the values of a row.
  int64_t k;
  StridedAxes row_axes;

  // Returns the rank key of value `index` of the row at the offset `start`.
  TEMPER_DEVICE uint64_t load_key(auto& thread, int64_t start, int64_t index) const {
    const int64_t offset = start + index * stride;
    return get_rank_key(is_integral(x.type) ? get_sort_key(load_scalar<int32_t>(thread, x, offset))
                                            : get_sort_key(load_scalar<float>(thread, x, offset)),
                        index);
  }
};

// One thread group per row, for a small k. Each thread holds the largest remaining key of its own
// values. A round takes the largest of those, and only its thread scans its values again.
struct GroupTopK {
  static constexpr int kMinSmVersion = 30;

  TopKProblem problem;
  ThreadGroups groups;

  TEMPER_DEVICE void operator()(auto& thread) const {
    groups.for_each(thread, problem.row_count, [&](int64_t row, int thread_rank, bool is_active) {
      const int64_t start = problem.row_axes.get_offsets(row).first;
      const auto find_largest_key = [&](uint64_t limit) {
        uint64_t largest = 0;
        for (int64_t i = thread_rank; is_active && i < problem.width; i += groups.size) {
          const uint64_t key = problem.load_key(thread, start, i);
          if (key <= limit) largest = max_value(largest, key);
        }
        return largest;
      };
      const auto reduce_max = [&](uint32_t word) {
        return groups.reduce_words(thread, word,
                                   [](uint32_t a, uint32_t b) { return max_value(a, b); });
      };
      uint64_t key = find_largest_key(UINT64_MAX);
      for (int64_t rank = 0; rank < problem.k; ++rank) {
        const auto high = static_cast<uint32_t>(key >> 32);
        const bool has_largest_value = reduce_max(high) == high;
        const uint32_t low = has_largest_value ? static_cast<uint32_t>(key) : 0;
        if (reduce_max(low) != low || key == 0) continue;
        thread.store(problem.output + row * problem.k + rank, get_index_of_rank_key(key));
        if (rank + 1 < problem.k) key = find_largest_key(key - 1);
      }
    });
  }
};

// One thread per row. It keeps the indices of the k largest keys in a min-heap in its output, and
// then sorts that heap.
struct HeapTopK {
  static constexpr int kMinSmVersion = 0;

  TopKProblem problem;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, problem.row_count, [&](int64_t row) {
      const int64_t start = problem.row_axes.get_offsets(row).first;
      int32_t* heap = problem.output + row * problem.k;
      const auto load_entry = [&](int64_t slot) {
        return problem.load_key(thread, start, thread.load(heap + slot));
      };
      // Stores `key` at `slot` of a heap of `size` entries, or as far below it as it belongs.
      const auto sift_down = [&](uint64_t key, int64_t slot, int64_t size) {
        for (int64_t child = 2 * slot + 1; child < size; slot = child, child = 2 * child + 1) {
          if (child + 1 < size && load_entry(child + 1) < load_entry(child)) ++child;
          if (key < load_entry(child)) break;
          thread.store(heap + slot, thread.load(heap + child));
        }
        thread.store(heap + slot, get_index_of_rank_key(key));
      };
      for (int64_t slot = problem.k; slot-- > 0;) {
        sift_down(problem.load_key(thread, start, slot), slot, problem.k);
      }
      for (int64_t index = problem.k; index < problem.width; ++index) {
        const uint64_t key = problem.load_key(thread, start, index);
        if (key > load_entry(0)) sift_down(key, 0, problem.k);
      }
      for (int64_t size = problem.k; --size > 0;) {
        const uint64_t key = load_entry(size);
        thread.store(heap + size, thread.load(heap));
        sift_down(key, 0, size);
      }
    });
  }
};

}  // namespace temper::gpu::kernels

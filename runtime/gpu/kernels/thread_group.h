// A thread group is a range of threads that reduce one item together: a row, or one output of a
// matmul.
#pragma once

#include <bit>

#include "runtime/gpu/kernels/device_intrinsics.h"

namespace temper::gpu::kernels {

struct ThreadGroups {
  // Threads per group, a power of two. A group of one requires no GPU feature. A group larger than
  // a warp is an entire block.
  int size = 1;

  constexpr SharedArray<float> get_warp_results() const {
    return {0, size > kWarpSize ? size / kWarpSize : 0};
  }

  // Calls body(item, thread_rank, is_active) for `item_count` items. Groups beyond the last item
  // are called too, because shuffles require complete warps; they have is_active false and must not
  // access memory.
  TEMPER_DEVICE void for_each(auto& thread, int64_t item_count, auto body) const {
    const int64_t group_count = thread.get_thread_count() / size;
    for (int64_t first = thread.get_block_index() * group_count; first < item_count;
         first += thread.get_block_count() * group_count) {
      const int64_t item = first + thread.get_index() / size;
      body(min_value(item, item_count - 1), thread.get_index() % size, item < item_count);
    }
  }

  // Returns the reduction of `value` by `combine` over the group, in a fixed order, to every
  // thread.
  TEMPER_DEVICE float reduce(auto& thread, float value, auto combine) const {
    for (int mask = min_value(size, kWarpSize) / 2; mask > 0; mask /= 2) {
      value = combine(value, thread.shuffle_xor(value, mask));
    }
    if (size <= kWarpSize) return value;
    const SharedArray<float> results = get_warp_results();
    if (thread.get_index() % kWarpSize == 0)
      thread.store(results, thread.get_index() / kWarpSize, value);
    thread.barrier();
    value = thread.load(results, 0);
    for (int warp = 1; warp < results.size; ++warp)
      value = combine(value, thread.load(results, warp));
    thread.barrier();
    return value;
  }

  // reduce() for any `Value` of 32 bits.
  template <class Value>
  TEMPER_DEVICE Value reduce_words(auto& thread, Value value, auto combine) const {
    return std::bit_cast<Value>(reduce(thread, std::bit_cast<float>(value), [&](float a, float b) {
      return std::bit_cast<float>(combine(std::bit_cast<Value>(a), std::bit_cast<Value>(b)));
    }));
  }

  TEMPER_DEVICE float reduce_sum(auto& thread, float value) const {
    return reduce(thread, value, [](float left, float right) { return left + right; });
  }

  TEMPER_DEVICE float reduce_max(auto& thread, float value) const {
    return reduce(thread, value, [](float left, float right) { return fmaxf(left, right); });
  }
};

}  // namespace temper::gpu::kernels

// `sum`, `mean`, `max` and `cumsum`. Each computes in `Value`, which is float or int32_t.
#pragma once

#include "runtime/gpu/kernels/scalars.h"
#include "runtime/gpu/kernels/thread_group.h"
#include "runtime/graph/op.h"

namespace temper::gpu::kernels {

// One thread group per output.
template <class Value>
struct AxisReduction {
  static constexpr int kMinSmVersion = 0;

  Op op;
  Source x;
  Destination output;
  int64_t output_count;
  int64_t term_count;  // Of one output.
  StridedAxes output_axes;
  StridedAxes term_axes;
  ThreadGroups groups;

  TEMPER_DEVICE void operator()(auto& thread) const {
    const auto combine = [&](Value left, Value right) {
      return op == Op::max ? get_maximum(left, right) : add_scalars(left, right);
    };
    groups.for_each(thread, output_count, [&](int64_t item, int thread_rank, bool is_active) {
      const int64_t start = output_axes.get_offsets(item).first;
      Value total = op == Op::max ? from_float<Value>(-kInfinity) : 0;
      for (int64_t i = thread_rank; is_active && i < term_count; i += groups.size) {
        total =
            combine(total, load_scalar<Value>(thread, x, start + term_axes.get_offsets(i).first));
      }
      total = groups.reduce_words(thread, total, combine);
      if (op == Op::mean) total /= static_cast<Value>(term_count);
      if (is_active && thread_rank == 0) store_scalar(thread, output, item, total);
    });
  }
};

// One thread group per line, which is the elements that differ only in their index along the axis.
// Each thread takes a segment of consecutive elements: it sums them, gets the sum of the earlier
// segments, and then reads them again.
template <class Value>
struct Cumsum {
  static constexpr int kMinSmVersion = 0;

  Source x;
  Destination output;
  int64_t line_count;
  int64_t length;
  StridedAxes::Offsets step;  // Between the elements of a line, in `x` and in `output`.
  StridedAxes line_axes;
  ThreadGroups groups;  // At most a warp.

  TEMPER_DEVICE void operator()(auto& thread) const {
    groups.for_each(thread, line_count, [&](int64_t line, int thread_rank, bool is_active) {
      const StridedAxes::Offsets start = line_axes.get_offsets(line);
      const int64_t first = length * thread_rank / groups.size;
      const int64_t end = is_active ? length * (thread_rank + 1) / groups.size : first;
      const auto add_element = [&](Value total, int64_t i) {
        return add_scalars(total, load_scalar<Value>(thread, x, start.first + i * step.first));
      };
      Value total = 0;
      for (int64_t i = first; groups.size > 1 && i < end; ++i) total = add_element(total, i);
      Value prefix = 0;
      for (int mask = 1; mask < groups.size; mask *= 2) {
        const auto other =
            std::bit_cast<Value>(thread.shuffle_xor(std::bit_cast<float>(total), mask));
        if ((thread_rank & mask) != 0) prefix = add_scalars(prefix, other);
        total = add_scalars(total, other);
      }
      for (int64_t i = first; i < end; ++i) {
        prefix = add_element(prefix, i);
        store_scalar(thread, output, start.second + i * step.second, prefix);
      }
    });
  }
};

}  // namespace temper::gpu::kernels

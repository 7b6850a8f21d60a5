// Reductions along the last axis, with one thread group per row. A row is read up to three times;
// the later reads hit the cache.
#pragma once

#include "runtime/gpu/kernels/scalars.h"
#include "runtime/gpu/kernels/thread_group.h"

namespace temper::gpu::kernels {

struct Softmax {
  static constexpr int kMinSmVersion = 0;

  Source x;
  Destination output;
  int64_t row_count;
  int64_t row_size;
  int64_t stride;  // Between the values of a row.
  StridedAxes row_axes;
  ThreadGroups groups;

  TEMPER_DEVICE void operator()(auto& thread) const {
    groups.for_each(thread, row_count, [&](int64_t row, int thread_rank, bool is_active) {
      const int64_t start = row_axes.get_offsets(row).first;
      const auto for_each_value = [&](auto body) {
        for (int64_t i = thread_rank; is_active && i < row_size; i += groups.size) {
          body(i, load_scalar<float>(thread, x, start + i * stride));
        }
      };
      float max_score = -kInfinity;
      for_each_value([&](int64_t, float value) { max_score = fmaxf(max_score, value); });
      max_score = groups.reduce_max(thread, max_score);
      float exp_sum = 0;
      for_each_value([&](int64_t, float value) { exp_sum += expf(value - max_score); });
      exp_sum = groups.reduce_sum(thread, exp_sum);
      for_each_value([&](int64_t i, float value) {
        store_scalar(thread, output, row * row_size + i, expf(value - max_score) / exp_sum);
      });
    });
  }
};

// Layer norm if `bias` is not null, otherwise RMS norm.
struct Norm {
  static constexpr int kMinSmVersion = 0;

  const float* x;
  const float* weight;
  const float* bias;
  float* output;
  int64_t row_count;
  int64_t row_size;
  float epsilon;
  ThreadGroups groups;

  // Returns sqrt(mean + epsilon) of the squares whose partial sums the group's threads pass.
  TEMPER_DEVICE float compute_deviation(auto& thread, float sum_of_squares) const {
    return sqrtf(groups.reduce_sum(thread, sum_of_squares) / static_cast<float>(row_size) +
                 epsilon);
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    groups.for_each(thread, row_count, [&](int64_t row, int thread_rank, bool is_active) {
      const auto for_each_value = [&](auto body) {
        for (int64_t i = thread_rank; is_active && i < row_size; i += groups.size) {
          body(i, thread.load(x + row * row_size + i));
        }
      };
      float mean = 0;
      if (bias != nullptr) {
        for_each_value([&](int64_t, float value) { mean += value; });
        mean = groups.reduce_sum(thread, mean) / static_cast<float>(row_size);
      }
      float sum_of_squares = 0;
      for_each_value([&](int64_t, float value) {
        sum_of_squares = fmaf(value - mean, value - mean, sum_of_squares);
      });
      const float deviation = compute_deviation(thread, sum_of_squares);
      for_each_value([&](int64_t i, float value) {
        const float scaled = (value - mean) / deviation * thread.load(weight + i);
        thread.store(output + row * row_size + i,
                     bias != nullptr ? scaled + thread.load(bias + i) : scaled);
      });
    });
  }
};

// An RMS norm that keeps its 16-byte aligned row in registers. It issues all its loads together, so
// a row costs one memory latency.
struct Vec4RmsNorm : Norm {
  static constexpr int kMinSmVersion = 30;
  static constexpr bool kWaitsExplicitly = true;
  static constexpr int kMaxLoadCount = 8;  // Per thread.

  TEMPER_DEVICE void operator()(auto& thread) const {
    const auto size = static_cast<int>(row_size);
    if (thread.get_block_index() == 0 && thread.get_index() == 0) thread.prefetch(weight, 4 * size);
    thread.wait_for_dependencies();
    groups.for_each(thread, row_count, [&](int64_t row, int thread_rank, bool is_active) {
      const auto for_each_load = [&](auto body) {
        TEMPER_UNROLL
        for (int i = 0; i < kMaxLoadCount; ++i) {
          const int column = 4 * (i * groups.size + thread_rank);
          if (is_active && column < size) body(i, column);
        }
      };
      Vec4<float> values[kMaxLoadCount] = {};
      Vec4<float> weights[kMaxLoadCount] = {};
      for_each_load([&](int i, int column) {
        values[i] = load_pack<float, 4>(thread, x, row * row_size + column);
        weights[i] = load_pack<float, 4>(thread, weight, column);
      });
      float sum_of_squares = 0;
      for_each_load([&](int i, int /*column*/) {
        TEMPER_UNROLL
        for (const float value : values[i].values)
          sum_of_squares = fmaf(value, value, sum_of_squares);
      });
      const float deviation = compute_deviation(thread, sum_of_squares);
      for_each_load([&](int i, int column) {
        TEMPER_UNROLL
        for (int j = 0; j < 4; ++j) {
          values[i].values[j] = values[i].values[j] / deviation * weights[i].values[j];
        }
        store_pack(thread, output, row * row_size + column, values[i]);
      });
    });
  }
};

}  // namespace temper::gpu::kernels

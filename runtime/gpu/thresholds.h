// The sizes at which kernel selection changes from one kernel to another. Any positive values give
// correct results. `temper devices --bench` times the kernels on both sides of each.
#pragma once

#include <algorithm>
#include <cstdint>

namespace temper::gpu {

struct Thresholds {
  // From this many tokens, attention and products with float weights round their operands for
  // tensor cores.
  int64_t min_rounding_token_count = 33;
  // From this many tokens, converting weights to f16 costs less than it saves: against the integer
  // kernels for quantized weights, and against a second term of the activations for bf16 weights.
  int64_t min_dequantizing_token_count = 128;
  int64_t min_bf16_converting_token_count = 512;
  // A matrix that is larger in f16 is converted and multiplied in parts.
  int64_t max_converted_weight_bytes = int64_t{128} << 20;

  // A dot goes to cuBLASLt if M, N and K all reach the first extent. Without 16-byte alignment, one
  // of them must also reach the second.
  int64_t min_cublaslt_extent = 64;
  int64_t min_unaligned_cublaslt_extent = 129;
  // The same for 3xTF32, whose operands are split into a workspace first.
  int64_t min_split_tf32_extent = 128;
  int64_t max_split_tf32_bytes = int64_t{1} << 30;

  // A dot within these limits gets one block for each product.
  int64_t min_small_dot_batch_count = 8;
  int64_t max_small_dot_extent = 128;
  int max_small_dot_bytes = 72 << 10;  // Of shared memory.

  // Returns thresholds that exclude no kernel for being too costly on a small request.
  static constexpr Thresholds make_permissive() {
    return {.min_rounding_token_count = 1,
            .min_dequantizing_token_count = 1,
            .min_bf16_converting_token_count = 1,
            .min_cublaslt_extent = 2,
            .min_unaligned_cublaslt_extent = 2,
            .min_split_tf32_extent = 2,
            .min_small_dot_batch_count = 1};
  }

  // Returns the default thresholds for requests whose extents are `divisor` times smaller.
  static constexpr Thresholds make_scaled(int64_t divisor) {
    Thresholds scaled;
    for (const auto extent :
         {&Thresholds::min_rounding_token_count, &Thresholds::min_dequantizing_token_count,
          &Thresholds::min_bf16_converting_token_count, &Thresholds::min_cublaslt_extent,
          &Thresholds::min_unaligned_cublaslt_extent, &Thresholds::min_split_tf32_extent,
          &Thresholds::min_small_dot_batch_count}) {
      scaled.*extent = std::max(scaled.*extent / divisor, make_permissive().*extent);
    }
    // Otherwise every small dot would count as a batch, and get that one kernel.
    scaled.min_small_dot_batch_count = std::max<int64_t>(scaled.min_small_dot_batch_count, 2);
    scaled.max_converted_weight_bytes =
        std::max<int64_t>(scaled.max_converted_weight_bytes / divisor / divisor, 1);
    return scaled;
  }
};

}  // namespace temper::gpu

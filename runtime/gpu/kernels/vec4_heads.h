// RoPE and cache writes with 16-byte loads. Their results equal those of the portable kernels.
#pragma once

#include "runtime/gpu/kernels/elementwise.h"
#include "runtime/gpu/kernels/quantize.h"

namespace temper::gpu::kernels {

// The head dimension and the pair count are multiples of 4.
struct Vec4Rope : Rope {
  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, value_count / 4, [&](int64_t item) {
      const int64_t index = 4 * item;
      const int64_t head = index / head_dim;
      const int64_t column = index - head * head_dim;
      Vec4<float> values = load_pack<float, 4>(thread, x, index);
      if (column < 2 * pair_count) {
        const float* angles = cos_sin + head / head_count * pair_count * 2;
        values = pairing == RopePairing::adjacent
                     ? rotate_adjacent(values, load_pack<float, 4>(thread, angles, column))
                     : rotate_halves(thread, values, angles, index, column);
      }
      store_pack(thread, output, index, values);
    });
  }

  static TEMPER_DEVICE float rotate(float value, float partner, const float* pair_cos_sin,
                                    bool is_second) {
    const float sin_term = partner * pair_cos_sin[1];
    return fmaf(value, pair_cos_sin[0], is_second ? sin_term : -sin_term);
  }

  static TEMPER_DEVICE Vec4<float> rotate_adjacent(Vec4<float> pairs, Vec4<float> angles) {
    Vec4<float> rotated;
    TEMPER_UNROLL
    for (int i = 0; i < 4; ++i) {
      rotated.values[i] =
          rotate(pairs.values[i], pairs.values[i ^ 1], &angles.values[i & 2], i % 2 == 1);
    }
    return rotated;
  }

  TEMPER_DEVICE Vec4<float> rotate_halves(auto& thread, Vec4<float> values, const float* angles,
                                          int64_t index, int64_t column) const {
    const bool is_second = column >= pair_count;
    const int64_t pair = is_second ? column - pair_count : column;
    const Vec4<float> partners =
        load_pack<float, 4>(thread, x, is_second ? index - pair_count : index + pair_count);
    const Vec4<float> pair_angles[] = {load_pack<float, 4>(thread, angles, 2 * pair),
                                       load_pack<float, 4>(thread, angles, 2 * pair + 4)};
    TEMPER_UNROLL
    for (int i = 0; i < 4; ++i) {
      values.values[i] = rotate(values.values[i], partners.values[i],
                                &pair_angles[i / 2].values[i % 2 * 2], is_second);
    }
    return values;
  }
};

// Each thread writes four values of a float cache.
struct Vec4CacheWrite : CacheWrite {
  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_stored_item(thread, [&](int64_t item, int64_t destination_item) {
      store_floats(thread, cache, 4 * destination_item,
                   load_pack<float, 4>(thread, rows, 4 * item));
    });
  }
};

}  // namespace temper::gpu::kernels

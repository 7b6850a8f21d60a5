// The RoPE and cache write of a fusion's branch, and the kernel for branches without a linear.
#pragma once

#include "runtime/gpu/kernels/fused_rows.h"
#include "runtime/graph/fusion_limits.h"

namespace temper::gpu::kernels {

struct HeadEpilogue {
  // How RoPE computes one column: cosine * its value + sine * the value `distance` columns on.
  struct Rotation {
    int distance = 0;  // 0 if the column is copied.
    float cosine = 0;
    float sine = 0;

    TEMPER_DEVICE float apply(float value, float partner) const {
      return distance == 0 ? value : fmaf(value, cosine, partner * sine);
    }
  };

  int head_count = 1;
  int head_dim = 1;
  const float* cos_sin = nullptr;
  int pair_count = 0;
  RopePairing pairing = RopePairing::adjacent;
  float* rope_output = nullptr;
  Destination cache{};  // Of a float type.
  const int32_t* slots = nullptr;
  int page_size = 1;
  int64_t slot_count = 0;

  TEMPER_DEVICE Rotation load_rotation(auto& thread, int64_t token, int column) const {
    if (column >= 2 * pair_count) return {};
    const bool is_adjacent = pairing == RopePairing::adjacent;
    const bool is_second = is_adjacent ? column % 2 == 1 : column >= pair_count;
    const int pair = is_adjacent ? column / 2 : column - (is_second ? pair_count : 0);
    const int distance = is_adjacent ? 1 : pair_count;
    const float* angle = cos_sin + (token * pair_count + pair) * 2;
    const float sine = thread.load(angle + 1);
    return {is_second ? -distance : distance, thread.load(angle), is_second ? sine : -sine};
  }

  // Returns the slot of `token`, or -1 if there is no cache or a later token overwrites the slot.
  TEMPER_DEVICE int load_slot(auto& thread, int token, int token_count) const {
    if (slots == nullptr) return -1;
    const int slot = thread.load(slots + token);
    bool is_overwritten = false;
    for (int later = token + 1; later < token_count; ++later) {
      is_overwritten |= thread.load(slots + later) == slot;
    }
    return is_overwritten ? -1 : slot;
  }

  // Stores `value`, which has been rotated if there is a RoPE.
  TEMPER_DEVICE void store(auto& thread, int64_t token, int head, int column, int slot,
                           float value) const {
    if (rope_output != nullptr) {
      thread.store(rope_output + (token * head_count + head) * head_dim + column, value);
    }
    if (slot < 0 || slot >= slot_count) return;
    const int64_t page = slot / page_size;
    const int64_t row = (page * head_count + head) * page_size + slot % page_size;
    store_float(thread, cache, row * head_dim + column, value);
  }
};

// The counters with which the attention kernel after a fused kernel merges its splits. The fused
// kernel clears them, which saves a launch.
struct SplitCounters {
  int32_t* counters = nullptr;
  int count = 0;

  TEMPER_DEVICE void clear(auto& thread) const {
    if (thread.get_block_index() != 0) return;
    for_each_in_block(thread, count, [&](int index) { thread.store(counters + index, 0); });
  }
};

// A block computes [head_norm] [rope] [cache_write] for one head of one token. Its thread count is
// a power of two.
struct FusedHeads {
  static constexpr int kMinSmVersion = 30;

  struct Branch {
    const float* x = nullptr;
    RmsNormOperands norm;
    HeadEpilogue heads;
    int64_t first_item = INT64_MAX;  // Items are [branch][head][token].
  };

  Branch branches[kMaxBranchCount];
  int token_count;
  int64_t item_count;
  SplitCounters split_counters;

  TEMPER_DEVICE void operator()(auto& thread) const {
    split_counters.clear(thread);
    for_each_block_item(thread, item_count, [&](int64_t item) {
      const Branch& branch =
          branches[item >= branches[2].first_item ? 2 : (item >= branches[1].first_item ? 1 : 0)];
      const auto [head, token] = split_index(item - branch.first_item, token_count);
      compute_head(thread, branch, static_cast<int>(token), static_cast<int>(head));
    });
  }

  TEMPER_DEVICE void compute_head(auto& thread, const Branch& branch, int token, int head) const {
    const HeadEpilogue& heads = branch.heads;
    const RmsNormOperands& norm = branch.norm;
    const int64_t offset = (int64_t{token} * heads.head_count + head) * heads.head_dim;
    const float* x = branch.x + offset;
    const int slot = heads.load_slot(thread, token, token_count);
    float factor = 1;
    if (norm.weight != nullptr) {
      float sum_of_squares = 0;
      for_each_in_block(thread, heads.head_dim, [&](int column) {
        const float value = thread.load(x + column);
        sum_of_squares = fmaf(value, value, sum_of_squares);
      });
      factor = norm.compute_factor(thread, sum_of_squares, heads.head_dim);
    }
    const auto load_normalized = [&](int column) {
      const float value = thread.load(x + column);
      return norm.weight == nullptr ? value : value * factor * thread.load(norm.weight + column);
    };
    for_each_in_block(thread, heads.head_dim, [&](int column) {
      const HeadEpilogue::Rotation rotation = heads.load_rotation(thread, token, column);
      const float value = load_normalized(column);
      const float partner = load_normalized(column + rotation.distance);
      if (norm.output != nullptr) thread.store(norm.output + offset + column, value);
      heads.store(thread, token, head, column, slot, rotation.apply(value, partner));
    });
  }
};

}  // namespace temper::gpu::kernels

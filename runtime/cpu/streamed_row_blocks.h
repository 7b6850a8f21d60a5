// Divides the weights of a small-batch `linear` among threads, in row blocks of as many panels as a
// core reads fastest concurrently.
#pragma once

#include <algorithm>
#include <bit>

#include "runtime/base/units.h"
#include "runtime/cpu/blocked_linear.h"
#include "runtime/cpu/deferred_packing.h"
#include "runtime/cpu/packing.h"
#include "runtime/cpu/simd/routines.h"

namespace temper::cpu {

// Returns how many consecutive panels are worth reading as one stream. The hardware prefetcher
// needs some tens of KiB to reach its full rate on a new stream.
inline int64_t get_max_stream_panels(const PackedLayout& weights) {
  constexpr int64_t kMaxStreamBytes = 128 * kKiB;
  return std::clamp<int64_t>(kMaxStreamBytes / std::max<int64_t>(weights.get_panel_bytes(), 1), 1,
                             8);
}

class StreamedRowBlocks {
 public:
  struct Panels {
    const std::byte* data;
    int64_t count;
  };

  // Each stream of a block has at most `max_stream_panels` panels.
  StreamedRowBlocks(const PackedLayout& weights, Processor processor, int64_t max_stream_panels = 1)
      : weights_(weights),
        stream_count_(get_float_routines(processor.set).stream_count),
        block_panels_(
            choose_block_panels(static_cast<int64_t>(processor.thread_count), max_stream_panels)) {}

  int64_t get_stream_count() const { return stream_count_; }

  LinearBlocking make_blocking(int64_t token_count, size_t staged_bytes = 0) const {
    const int64_t block_rows = block_panels_ * weights_.get_panel_width();
    return {.token_count = token_count,
            .row_count = weights_.get_row_count(),
            .block_tokens = token_count,
            .block_rows = block_rows,
            .grain = get_matmul_grain(token_count, block_rows, weights_.get_width()),
            .scratch_bytes = block_panels_ * weights_.get_panel_bytes(),
            .staged_bytes = staged_bytes};
  }

  // Returns the weights of `block`, which it may pack into the block's scratch.
  Panels get_panels(const Operands& operands, const BlockedLinear::Block& block) const {
    const int64_t first = block.first_row / weights_.get_panel_width();
    const int64_t count = std::min(block_panels_, weights_.get_panel_count() - first);
    return {weights_.get_packed_panels(operands.inputs[1], get_unpacked_rows(operands), first,
                                       count, block.scratch),
            count};
  }

 private:
  int64_t choose_block_panels(int64_t thread_count, int64_t max_stream_panels) const {
    constexpr int64_t kMinBlocksPerThread = 4;
    const int64_t thread_panels = weights_.get_panel_count() / thread_count;
    if (stream_count_ == 1 || thread_panels < stream_count_) return 1;
    // A power of two, so that two matrices can share the tiles of a fused kernel.
    const auto stream_panels = std::clamp<int64_t>(
        thread_panels / stream_count_ / kMinBlocksPerThread, 1, max_stream_panels);
    return stream_count_ * static_cast<int64_t>(std::bit_floor<uint64_t>(stream_panels));
  }

  PackedLayout weights_;
  int64_t stream_count_;
  int64_t block_panels_;  // A multiple of `stream_count_`, or 1 if that would leave threads idle.
};

}  // namespace temper::cpu

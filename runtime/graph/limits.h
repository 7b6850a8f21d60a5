// Hard limits on a graph. Exceeding one throws `limit_exceeded` before any large allocation.
#pragma once

#include <cstdint>

namespace temper {

struct Limits {
  // Steps and buffers have 32-bit ids, and a node may need a few dozen of them.
  static constexpr uint64_t kMaxNodeLimit = 64'000'000;

  // The largest language models have some 10,000 nodes.
  uint64_t nodes = 32'000'000;
  // Planned working memory, over all devices. By default only the devices' own memory limits it.
  uint64_t bytes = UINT64_MAX;

  void check_node_count(uint64_t required) const;
  void check_bytes(uint64_t required) const;
};

}  // namespace temper

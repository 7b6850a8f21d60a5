// CUDA graph replay behind the Stream interface.
//
// Decoding repeats the same launches on the same memory for every token, and submitting them
// individually takes longer than running them. A stream therefore batches consecutive launches. The
// second time that a batch occurs it is captured as a graph, which is launched from then on.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/gpu/dispatch/launch_plan.h"
#include "runtime/gpu/driver.h"

namespace temper::gpu {

class LaunchBatch {
 public:
  LaunchBatch(Driver& driver, DriverStream* stream) : driver_(driver), stream_(stream) {}

  void add(const std::shared_ptr<const LaunchPlan>& plan, OperandPointers pointers);
  // Submits the batched launches. The batch is empty afterwards, even if this throws.
  void submit();

 private:
  struct Launch {
    // Owned, so that the address cannot be reused by another plan.
    std::shared_ptr<const LaunchPlan> plan;
    OperandPointers pointers;

    bool operator==(const Launch&) const = default;
  };

  // The entry of a batch that occurred once has only `hash`.
  struct CacheEntry {
    uint64_t hash = 0;
    std::vector<Launch> launches;
    std::unique_ptr<CapturedGraph> graph;
  };

  // Returns the graph of the current batch, or null if the batch is short, is new or cannot be
  // captured.
  const CapturedGraph* find_or_capture_graph();
  template <class Callback>
  void for_each_command(Callback callback) const;

  Driver& driver_;
  DriverStream* stream_;
  std::vector<Launch> launches_;
  std::vector<CacheEntry> cache_;  // Most recently used first.
};

}  // namespace temper::gpu

// The caller's arguments to one run of a plan.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <stop_token>
#include <vector>

#include "runtime/graph/persistent_tensor.h"
#include "runtime/schedule/plan.h"

namespace temper {

// Every input and persistent tensor must be bound, in any order. Outputs are downloaded only if
// bound. Host memory is row-major, has exactly the tensor's size, and is not accessed after the run
// returns or throws.
struct Bindings {
  struct Input {
    NodeId node;
    std::span<const std::byte> bytes;
  };
  struct Output {
    NodeId node;
    std::span<std::byte> bytes;
  };
  struct Persistent {
    NodeId node;
    const PersistentTensor* tensor;
  };

  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Persistent> persistent_tensors;
};

// One computed node of a traced run. Views that share memory are not computed, and not reported.
struct TracedNode {
  NodeId node;
  const Launch& launch;
  std::span<const std::byte> value;  // Row-major; valid during the call.
};

struct RunOptions {
  // Checked between steps: the run then throws `cancelled`, and states may be partly written.
  std::stop_token stop;
  // Fills memory that no live tensor occupies with NaN patterns, to expose stale reads.
  bool poison = false;
  // If set, the run is traced: each tensor has a separate allocation of its exact size until its
  // last use, and this is called after each node. An exception from it ends the run and propagates.
  std::function<void(const TracedNode&)> trace;
};

}  // namespace temper

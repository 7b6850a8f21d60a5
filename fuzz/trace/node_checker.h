// Checks the values of a trace against the reference.
//
// A node whose inputs were exposed has its op's own bound, computed from the target's values of
// those inputs, so errors do not accumulate and the first wrong node is named. Any other node has
// the bound that is propagated from its nearest exposed ancestors.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fuzz/trace/contract.h"
#include "fuzz/trace/trace.h"
#include "reference/sample.h"

namespace temper::fuzz {

struct NodeViolation {
  enum class Kind : uint8_t {
    order,      // The node was computed twice, too early or not at all.
    precision,  // Its kernel's precision is not permitted.
    value,      // Its value is outside its bound.
  };

  Kind kind;
  size_t node;
  std::string message;
  std::optional<reference::Mismatch> mismatch;  // For a wrong value.
};

struct NodeVerdict {
  std::optional<NodeViolation> violation;
  reference::ComparisonStats stats;
};

// Returns a violation if `node` was computed in the precision `used`, which `permitted` excludes.
std::optional<NodeViolation> find_precision_violation(size_t node, Precision used,
                                                      Precision permitted);

// Call check_entry() and then store_entry() for each entry of one trace. It keeps one value per
// node, regardless of `repeat`, until the node's last consumer is stored.
class NodeChecker {
 public:
  struct Options {
    Contract contract;
    // If false, a node that is neither a leaf nor a view must be exposed before its consumers.
    bool allows_unexposed_nodes = false;
    bool may_use_gpu = false;  // For an unexposed node.
    ThreadPool* pool = nullptr;
    reference::SampleOptions sample;  // By default every value is checked.
  };

  // `graph` must outlive the checker.
  NodeChecker(const TraceGraph& graph, Options options);

  NodeVerdict check_entry(const TraceEntry& entry);
  // Returns the inputs of the entry that was just checked, until the next call of another function.
  std::span<const reference::TensorRef> get_inputs() const { return inputs_; }
  // Makes the entry's value the one that the node's consumers are checked from.
  void store_entry(const TraceEntry& entry);

  // Computes the value of `node` if it is unexposed. Returns a violation if that is not permitted.
  std::optional<NodeViolation> resolve_node(size_t node);
  // Returns the value of a resolved `node` that is retained, or has a consumer still to be stored.
  reference::TensorRef get_value(size_t node) const { return states_[node].value.center; }
  uint64_t get_completed_repeat_count(size_t node) const { return states_[node].repeat_count; }

 private:
  struct NodeState {
    reference::BoundedTensor value;  // Empty for a leaf that is not retained.
    uint64_t repeat_count = 0;       // Completed so far.
    size_t pending_consumer_count = 0;
  };

  bool is_complete(size_t node) const;

  reference::Operation load_operation(size_t node, const Attributes& attributes,
                                      const KernelInfo& kernel);
  Precision get_permitted_precision(size_t node) const;
  void propagate_repeats(size_t node, uint64_t repeat_count);
  void store_value(size_t node, reference::BoundedTensor value);

  const TraceGraph& graph_;
  Options options_;
  std::vector<NodeState> states_;
  // Of the operation that was loaded last.
  std::vector<reference::TensorRef> inputs_;
  std::vector<const reference::Uncertainty*> uncertainties_;
  std::vector<SharedBytes> loaded_leaves_;
};

}  // namespace temper::fuzz

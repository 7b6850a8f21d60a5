// Matches the pattern of graph/fusion.h against consecutive nodes of a graph.
#pragma once

#include <array>
#include <boost/container/static_vector.hpp>
#include <optional>

#include "runtime/graph/fusion.h"
#include "runtime/schedule/planning.h"

namespace temper {

struct MatchedNode {
  NodeId node;
  uint32_t position;  // In Analysis::order.
  FusionRole role;
  uint8_t branch = 0;
  uint8_t value_input = 0;
  uint8_t last_reader = 0;  // The index of the last matched node that reads it, or 0.
  uint32_t read_count = 0;  // By matched nodes.
};

using FusionMatch = boost::container::static_vector<MatchedNode, kMaxFusedNodeCount>;

// Only leaves and views lie between the nodes of a match, so computing them together changes no
// dependency.
class FusionMatcher {
 public:
  FusionMatcher(const PlanRequest& request, const Analysis& analysis);

  // Returns the longest match that starts at `position` of the order and can run on `device`. It is
  // valid until the next call.
  const FusionMatch& find_match(size_t position, DeviceIndex device);
  // A quick test that is false for most nodes at which no match starts.
  bool can_start_match(NodeId node) const { return is_fusable(analysis_.get_signature(node)); }

  // Returns the device that `node` must run on, if there is one.
  std::optional<DeviceIndex> find_required_device(NodeId node) const;

 private:
  static constexpr int kOutside = -1;

  bool is_fusable(const NodeSignature& signature) const {
    return is_fusable_by_signature_[&signature - analysis_.signatures.data()] != 0;
  }
  bool has_fusable_operands(NodeId node) const;
  bool can_run_on(NodeId node, DeviceIndex device) const;
  int find_producer(NodeId input) const;
  const Layout& get_input_layout(const MatchedNode& node, size_t input) const;

  // Each of these sets the role of `node` and returns true, or returns false if it does not match.
  bool match_node(MatchedNode& node);
  bool match_prologue(MatchedNode& node, Op op, int producer);
  bool match_linear(MatchedNode& node, int producer);
  bool match_head_op(MatchedNode& node, Op op, int producer);
  bool match_epilogue(MatchedNode& node, Op op, int producer);
  bool match_product(MatchedNode& node, int first_producer, int second_producer);
  bool is_branch_end(int index, FusionRole max_role) const;

  const Graph& graph_;
  const Analysis& analysis_;
  size_t device_count_;
  std::vector<uint8_t> is_fusable_by_signature_;

  FusionMatch match_;
  boost::container::static_vector<int, kMaxBranchCount> branch_ends_;  // Indices in `match_`.
  std::optional<NodeId> linear_input_;
  std::optional<int64_t> head_token_count_;
  int activation_ = kOutside;
};

}  // namespace temper

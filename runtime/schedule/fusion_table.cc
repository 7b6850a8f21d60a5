#include "runtime/schedule/fusion_table.h"

#include "runtime/base/error.h"

namespace temper {
namespace {

// An activation is fused only together with its product.
bool has_incomplete_gate(const Fusion& fusion) {
  return fusion.has_role(FusionRole::activation) && !fusion.has_role(FusionRole::product);
}

FusedLaunch make_fused_launch(Fusion fusion, FusedKernel fused, DeviceIndex device) {
  FusedLaunch launch{.stored_node_mask = fused.stored_node_mask};
  const std::shared_ptr<const Kernel> kernel = std::move(fused.kernel);
  for (FusedNode& node : fusion.nodes) {
    if (node.is_read_later || node.role == FusionRole::cache_write) {
      launch.stored_node_mask |= 1U << launch.nodes.size();
    }
    launch.nodes.push_back({std::move(node.request), kernel, device});
  }
  return launch;
}

}  // namespace

std::optional<uint32_t> FusionTable::find_launch_index(const FusionMatch& match,
                                                       DeviceIndex device) {
  key_.assign(1, device);
  for (const MatchedNode& node : match) {
    key_.push_back(uint64_t{analysis_.signature_index_by_node[to_index(node.node)]} << 32 |
                   static_cast<uint64_t>(node.role) << 24 | uint64_t{node.last_reader} << 16 |
                   uint64_t{node.branch} << 8 | uint64_t{node.value_input} << 1 |
                   (has_reader_outside(node) ? 1 : 0));
  }
  auto entry = launch_indices_.find(key_);
  if (entry == launch_indices_.end()) {
    entry = launch_indices_.emplace(key_, create_launch(match, device)).first;
  }
  return entry->second;
}

bool FusionTable::has_reader_outside(const MatchedNode& node) const {
  return analysis_.get_signature(node.node).is_output ||
         table_[analysis_.get_owner(node.node)].remaining_read_count > node.read_count;
}

std::optional<uint32_t> FusionTable::create_launch(const FusionMatch& match, DeviceIndex device) {
  Fusion fusion;
  for (const MatchedNode& node : match) {
    fusion.nodes.push_back(
        {launches_.make_kernel_request(node.node), node.role, node.branch, node.value_input,
         has_reader_outside(node) || match[node.last_reader].role == FusionRole::attention});
  }
  for (; fusion.nodes.size() >= 2; fusion.nodes.pop_back()) {
    if (has_incomplete_gate(fusion)) continue;
    for (size_t index = 0; index < fusion.nodes.size(); ++index) {
      fusion.nodes[index].is_read_later |= match[index].last_reader >= fusion.nodes.size();
    }
    FusedKernel fused;
    try {
      fused = request_.devices[device]->prepare_fused(fusion);
    } catch (const Error& error) {
      fail(error.code(), "{} and the {} nodes after it on {}: {}",
           request_.graph.describe(match.front().node), fusion.nodes.size() - 1,
           request_.devices[device]->get_name(), error.what());
    }
    if (!fused.kernel) continue;
    plan_.fused_launches.push_back(make_fused_launch(std::move(fusion), std::move(fused), device));
    return static_cast<uint32_t>(plan_.fused_launches.size() - 1);
  }
  return std::nullopt;
}

}  // namespace temper

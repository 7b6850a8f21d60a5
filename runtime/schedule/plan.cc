#include "runtime/schedule/plan.h"

namespace temper {
namespace {

template <class... Vectors>
uint64_t sum_capacity_bytes(const Vectors&... vectors) {
  return ((vectors.capacity() * sizeof(typename Vectors::value_type)) + ...);
}

}  // namespace

uint64_t Plan::count_gpu_nodes() const {
  uint64_t count = 0;
  for (const Launch& launch : launches) count += launch.device == kHost ? 0 : launch.node_count;
  for (const FusedLaunch& fused : fused_launches) {
    for (const Launch& node : fused.nodes) count += node.device == kHost ? 0 : node.node_count;
  }
  return count;
}

uint64_t Plan::get_host_bytes() const {
  // An upper bound on the size of a Kernel object of either backend.
  constexpr uint64_t kKernelBytes = 1024;
  uint64_t bytes = sizeof(Plan) + sum_capacity_bytes(steps, operands, buffers, launches, footprints,
                                                     inputs, outputs, persistent_tensors, types,
                                                     fused_launches, fused_nodes);
  for (const Launch& launch : launches)
    bytes += sum_capacity_bytes(launch.request.inputs) + kKernelBytes;
  for (const FusedLaunch& fused : fused_launches) {
    bytes += sum_capacity_bytes(fused.nodes);
    for (const Launch& node : fused.nodes) {
      bytes += sum_capacity_bytes(node.request.inputs) + kKernelBytes;
    }
  }
  for (const NodeNames::Range& range : names.get_ranges())
    bytes += sizeof(range) + range.name.size();
  return bytes;
}

}  // namespace temper

#include "runtime/gpu/dispatch/launch_plan.h"

#include <algorithm>
#include <bit>

#include "runtime/base/arithmetic.h"

namespace temper::gpu {
namespace {

constexpr int64_t kBlockThreads = kernels::kMaxThreadsPerBlock;

}  // namespace

Grid make_grid_for_blocks(const DeviceInfo& device, int64_t item_count, int thread_count,
                          int shared_bytes) {
  return {std::clamp<int64_t>(item_count, 1, device.features.max_block_count), thread_count,
          shared_bytes};
}

Grid make_grid_for_items(const DeviceInfo& device, int64_t item_count) {
  const auto thread_count = static_cast<int>(std::clamp<int64_t>(item_count, 1, kBlockThreads));
  return make_grid_for_blocks(device, divide_rounding_up(item_count, thread_count), thread_count,
                              0);
}

Grid make_grid_for_groups(const DeviceInfo& device, int64_t item_count,
                          kernels::ThreadGroups thread_groups) {
  if (thread_groups.size == 1) return make_grid_for_items(device, item_count);
  const int64_t groups_per_block = thread_groups.size > kernels::kWarpSize
                                       ? 1
                                       : std::min(item_count, kBlockThreads / thread_groups.size);
  const int thread_count =
      round_up(static_cast<int>(groups_per_block) * thread_groups.size, kernels::kWarpSize);
  return make_grid_for_blocks(device, divide_rounding_up(item_count, groups_per_block),
                              thread_count, thread_groups.get_warp_results().get_end_offset());
}

int choose_block_size(int64_t thread_count) {
  return round_up(static_cast<int>(std::clamp<int64_t>(thread_count, 1, kBlockThreads)),
                  kernels::kWarpSize);
}

kernels::ThreadGroups choose_thread_groups(int64_t work_count, int64_t work_per_thread,
                                           int max_group_size) {
  const auto group_size =
      static_cast<uint64_t>(std::clamp<int64_t>(work_count / work_per_thread, 1, max_group_size));
  return {static_cast<int>(std::bit_floor(group_size))};
}

kernels::StridedAxes merge_axes(const Extents& shape, const Extents& first, const Extents& second) {
  kernels::StridedAxes merged;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    if (merged.rank > 0) {
      auto& [extent, stride] = merged.axes[merged.rank - 1];
      if (first[axis] == stride.first * extent && second[axis] == stride.second * extent) {
        extent *= shape[axis];
        continue;
      }
    }
    merged.axes[merged.rank++] = {shape[axis], {first[axis], second[axis]}};
  }
  return merged;
}

bool is_vec4_readable(const Layout& layout, const Extents& shape) {
  const Extents strides = get_broadcast_strides(layout, shape);
  const kernels::StridedAxes merged_axes = merge_axes(shape, strides, strides);
  if (merged_axes.rank == 0 || layout.offset % 4 != 0) return false;
  if (merged_axes.axes[0].extent % 4 != 0 || merged_axes.axes[0].stride.first != 1) return false;
  return std::all_of(
      merged_axes.axes + 1, merged_axes.axes + merged_axes.rank,
      [](const kernels::StridedAxes::Axis& axis) { return axis.stride.first % 4 == 0; });
}

}  // namespace temper::gpu

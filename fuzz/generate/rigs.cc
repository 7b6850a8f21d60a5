#include "fuzz/generate/rigs.h"

#include <algorithm>

#include "fuzz/generate/random_choices.h"
#include "runtime/base/units.h"
#include "runtime/gpu/sim/device_model.h"

namespace temper::fuzz {
namespace {

using gpu::Capability;

constexpr Capability kRealCapabilities[] = {
    {3, 5}, {5, 0}, {5, 2}, {5, 3}, {6, 0}, {6, 1},  {6, 2},  {7, 0},  {7, 2},  {7, 5},
    {8, 0}, {8, 6}, {8, 7}, {8, 9}, {9, 0}, {10, 0}, {10, 3}, {11, 0}, {12, 0}, {12, 1},
};

std::string draw_gpu_name(Random& random) {
  if (random.next_bool(0.15)) return std::string(random.choose(get_known_gpu_names()));
  // Each of these capabilities selects kernels that few others do.
  if (random.next_bool(0.3)) return pick_one(random, {"6.1", "7.0", "7.5", "7.5", "9.0", "10.0"});
  if (random.next_bool(0.7)) return to_string(random.choose(kRealCapabilities));
  const auto major = static_cast<int>(random.next_in_range(3, random.next_bool(0.8) ? 16 : 999));
  return to_string(Capability{major, static_cast<int>(random.next_below(10))});
}

}  // namespace

std::span<const Capability> get_real_capabilities() { return kRealCapabilities; }

RigSpec draw_simulated_rig(Random& random, const Features& features) {
  RigSpec rig{RigKind::simulated};
  const bool has_small_memory = features.has(Feature::tight_memory) && random.next_bool(0.2);
  for (int group_count = pick_one(random, {1, 1, 2, 2, 3, 4}); group_count > 0; --group_count) {
    GpuGroup group{.device = draw_gpu_name(random)};
    while (gpu::sim::find_device_model(group.device)->capability < features.min_capability) {
      group.device = draw_gpu_name(random);
    }
    if (random.next_bool(0.2)) {
      group.count =
          static_cast<uint32_t>(draw_log_uniform(random, 2, random.next_bool(0.9) ? 8 : 64));
    }
    if (has_small_memory && random.next_bool(0.8))
      group.memory = draw_log_uniform(random, 256, 1 << 18);
    rig.gpu_groups.push_back(std::move(group));
  }
  return rig;
}

void draw_gpu_quirks(Random& random, const Features& features, Case& test_case) {
  if (test_case.rig.kind == RigKind::cpu) return;
  if (features.has(Feature::gpu_thresholds) && random.next_bool(0.2)) {
    test_case.threshold_divisor = pick_one<uint64_t>(random, {8, 64, 512, 512});
  }
  if (test_case.rig.kind != RigKind::simulated) return;
  if (features.has(Feature::stream_orders) && random.next_bool(0.6)) {
    test_case.stream_order_seed = random.next_below(1000);
  }
  if (!features.has(Feature::misreporting_gpus)) return;
  if (random.next_bool(0.15)) test_case.compiled_capability = random.choose(kRealCapabilities);
  gpu::PropertyOverrides& reported = test_case.faults.properties;
  // Gives the smallest grids, in which each block loops over several tiles.
  if (random.next_bool(0.2)) reported.multiprocessor_count = 1;
  for (auto* property : {&reported.shared_memory, &reported.multiprocessor_count,
                         &reported.warp_size, &reported.threads_per_block}) {
    if (random.next_bool(0.04)) {
      *property =
          pick_one<int64_t>(random, {0, -1, 1, 64, 1000, INT32_MAX, 4'294'967'297, INT64_MAX});
    }
  }
}

void draw_fault(Random& random, Case& test_case) {
  // A forward pass has about 25 nodes per layer, and a request takes a few passes.
  const uint64_t work =
      test_case.model ? 100 * test_case.model->layer_count * (test_case.model->requests.size() + 1)
                      : test_case.get_node_count();
  const auto node_count = static_cast<int64_t>(std::min<uint64_t>(work, 1 << 20));
  const auto draw_up_to = [&](int64_t count) {
    return static_cast<uint64_t>(random.next_bool(0.5)
                                     ? random.next_in_range(0, count)
                                     : draw_log_uniform(random, 1, count + 1) - 1);
  };
  Faults& faults = test_case.faults;
  switch (test_case.rig.kind == RigKind::cpu ? 0 : random.next_below(7)) {
    case 1: faults.fail_allocation = draw_up_to(2 + node_count / 4); break;
    case 2: faults.fail_launch = draw_up_to(node_count / 2); break;
    case 3: faults.fail_copy = draw_up_to(2 * node_count); break;
    case 4: faults.lose_device = draw_up_to(2 * node_count); break;
    case 5: faults.corrupt_peer_copies = true; break;
    default: faults.fail_host_allocation = draw_up_to(80 + 6 * node_count);
  }
}

bool has_small_gpu(const RigSpec& rig) {
  return std::ranges::any_of(
      rig.gpu_groups, [](const GpuGroup& group) { return group.memory.value_or(kGiB) < kGiB; });
}

}  // namespace temper::fuzz

#include "fuzz/campaign/device_groups.h"

#include <algorithm>

namespace temper::fuzz {
namespace {

// All ordinals are probed, because an unusable GPU can precede usable ones.
constexpr int kMaxDeviceCount = 64;

constexpr const char* kGeneratedRigs = "generated rigs";

RigSpec make_single_gpu_rig(RigKind kind, GpuGroup gpu) {
  gpu.count = 1;
  return {kind, {std::move(gpu)}};
}

Case make_probe_case() {
  Case test_case;
  test_case.graphs[0].nodes = {make_leaf_node("x", Op::input, {ElementType::f32, {1}})};
  return test_case;
}

RigSpec find_real_gpus(Target& target, const std::stop_token& stop) {
  // A GPU that fails in any other way counts as present, so that its group reports the failure.
  const auto is_present = [&](RigSpec rig) {
    Case test_case = make_probe_case();
    test_case.rig = std::move(rig);
    return target.run(test_case, stop).skip_reason != SkipReason::devices_absent;
  };
  RigSpec found{RigKind::cuda};
  if (!is_present(found)) return found;
  for (int ordinal = 0; ordinal < kMaxDeviceCount; ++ordinal) {
    const GpuGroup gpu{.device = std::to_string(ordinal)};
    if (is_present({RigKind::cuda, {gpu}})) found.gpu_groups.push_back(gpu);
  }
  return found;
}

void add_device_groups(const RigSpec& rig, std::vector<DeviceGroup>& groups) {
  for (const GpuGroup& gpu : rig.gpu_groups) {
    RigSpec single_gpu_rig = make_single_gpu_rig(rig.kind, gpu);
    std::string name = to_string(single_gpu_rig);
    if (std::ranges::count(groups, name, &DeviceGroup::name) > 0) continue;
    groups.push_back({std::move(name), std::move(single_gpu_rig)});
  }
  if (rig.get_gpu_count() > 1) groups.push_back({"all GPUs", rig});
}

}  // namespace

std::vector<DeviceGroup> find_device_groups(const Campaign& campaign, Target& target,
                                            const std::set<std::string>& quarantined_gpus,
                                            const std::stop_token& stop) {
  const std::optional<RigSpec>& rig = campaign.overrides.rig;
  if (campaign.profiles.empty()) return {};
  if (campaign.kind == CampaignKind::fuzz) {
    return {{rig ? to_string(*rig) : kGeneratedRigs, rig, /*is_managed=*/false}};
  }
  std::vector<DeviceGroup> groups;
  if (rig) {
    const DeviceGroup full_group{to_string(*rig), rig};
    Case test_case = make_probe_case();
    run_with_overrides(target, test_case, {.rig = get_active_rig(full_group, quarantined_gpus)},
                       stop);
    add_device_groups(*rig, groups);
    if (!groups.empty()) return groups;
    if (rig->kind == RigKind::cpu) return {full_group};
  } else {
    groups.push_back({kGeneratedRigs, std::nullopt});
  }
  // An external target interprets rigs in its own way.
  if (campaign.target == kOwnTarget) add_device_groups(find_real_gpus(target, stop), groups);
  if (groups.empty()) groups.push_back({to_string(*rig), rig});
  return groups;
}

std::optional<RigSpec> get_active_rig(const DeviceGroup& group,
                                      const std::set<std::string>& quarantined_gpus) {
  if (!group.rig) return std::nullopt;
  RigSpec rig = *group.rig;
  const size_t removed_count = std::erase_if(rig.gpu_groups, [&](const GpuGroup& gpu) {
    return quarantined_gpus.contains(to_string(make_single_gpu_rig(group.rig->kind, gpu)));
  });
  // A single remaining GPU already has its own group.
  return removed_count > 0 && rig.get_gpu_count() < 2 ? RigSpec{} : rig;
}

}  // namespace temper::fuzz

#include "runtime/model/placement.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/graph/persistent_tensor.h"

namespace temper {
namespace {

size_t get_device_index(Pin pin) { return pin == Pin::host ? kHost : static_cast<size_t>(pin) + 1; }

struct GpuBudget {
  Pin pin;
  uint64_t available_bytes;
  std::vector<uint64_t> stage_bytes;
  uint64_t working_bytes = 0;  // The maximum over the placements tried so far.
};

// Returns the GPUs by descending free memory. The first gets the output, which is the largest
// stage. The experts of the layers below `first_expert_layer` are not counted.
std::vector<GpuBudget> measure_gpus(const ModelSetup& setup, std::span<const Leaf> leaves,
                                    size_t first_expert_layer) {
  std::vector<GpuBudget> gpus;
  for (const Device* device : std::span(setup.devices).subspan(1)) {
    GpuBudget gpu{pin_to_gpu(static_cast<int32_t>(gpus.size())), device->get_available_memory(),
                  std::vector<uint64_t>(setup.spec.config.layer_count + 1)};
    for (const Leaf& leaf : leaves) {
      if (!leaf.stage || (leaf.is_expert && *leaf.stage < first_expert_layer)) continue;
      gpu.stage_bytes[*leaf.stage] += get_allocation_size(*device, leaf);
    }
    gpus.push_back(std::move(gpu));
  }
  std::ranges::stable_sort(gpus, std::greater(), &GpuBudget::available_bytes);
  return gpus;
}

struct StageRange {
  size_t first;
  size_t end;
};

// Assigns `stages` from the last one backwards, filling each GPU to `fraction` of its capacity.
std::vector<Pin> fill_gpus(std::span<const GpuBudget> gpus, StageRange stages, double fraction) {
  std::vector<Pin> placement(gpus.front().stage_bytes.size(), Pin::host);
  for (const GpuBudget& gpu : gpus) {
    const uint64_t capacity =
        gpu.available_bytes - std::min(gpu.working_bytes, gpu.available_bytes);
    auto remaining_bytes = static_cast<uint64_t>(static_cast<long double>(capacity) * fraction);
    while (stages.end > stages.first && gpu.stage_bytes[stages.end - 1] <= remaining_bytes) {
      remaining_bytes -= gpu.stage_bytes[--stages.end];
      placement[stages.end] = gpu.pin;
    }
  }
  return placement;
}

// Bisects for the smallest fraction that places as many stages as the full capacity does.
std::vector<Pin> balance_stages(std::span<const GpuBudget> gpus, StageRange stages) {
  const auto count_host_stages = [&](double fraction) {
    return std::ranges::count(fill_gpus(gpus, stages, fraction), Pin::host);
  };
  const auto min_host_count = count_host_stages(1);
  double low = 0;
  double high = 1;
  for (int halving = 0; halving < 40; ++halving) {
    const double middle = std::midpoint(low, high);
    (count_host_stages(middle) == min_host_count ? high : low) = middle;
  }
  return fill_gpus(gpus, stages, high);
}

class PlacementSearch {
 public:
  explicit PlacementSearch(ModelSetup& setup)
      : setup_(setup),
        layer_count_(setup.spec.config.layer_count),
        leaves_(setup
                    .make_graph(Placement::make_host_only(setup.spec.config.layer_count),
                                setup.worst_case_shapes.front())
                    .leaves) {}

  Placement run(const OffloadCounts& limits) {
    const size_t first_expert_layer = get_first_layer(limits.expert_layer_count);
    Placement placement = offload_layers(limits.layer_count, first_expert_layer);
    const bool is_complete = get_first_layer(limits.layer_count) == 0
                                 ? std::ranges::count(placement.stages, Pin::host) == 0
                                 : count_gpu_layers(placement) == limits.layer_count;
    if (is_complete || limits.expert_layer_count == 0) return placement;
    placement = offload_layers(limits.layer_count, layer_count_);
    offload_experts(placement, first_expert_layer);
    return placement;
  }

 private:
  size_t get_first_layer(int64_t trailing_count) const {
    return layer_count_ - std::min<size_t>(trailing_count, layer_count_);
  }

  // Repeats balance_stages() until the result fits, because working memory depends on the
  // placement. Each failed attempt raises a GPU's `working_bytes` to one of finitely many values,
  // so the loop terminates.
  Placement fit_stages(StageRange stages, size_t first_expert_layer) {
    std::vector<GpuBudget> gpus = measure_gpus(setup_, leaves_, first_expert_layer);
    while (true) {
      Placement placement{balance_stages(gpus, stages)};
      for (const Leaf& leaf : leaves_) {
        if (leaf.is_expert && leaf.kind == Leaf::Kind::matrix && *leaf.stage < first_expert_layer &&
            placement.stages[*leaf.stage] != Pin::host) {
          placement.host_tensors.insert(leaf.name);
        }
      }
      const std::vector<MemoryRequirement> requirements =
          compute_memory_requirements(setup_, placement);
      bool fits = true;
      for (GpuBudget& gpu : gpus) {
        const MemoryRequirement& requirement = requirements[get_device_index(gpu.pin)];
        fits &= requirement.get_total_bytes() <= gpu.available_bytes;
        gpu.working_bytes = std::max(gpu.working_bytes, requirement.working_bytes);
      }
      if (fits) return placement;
    }
  }

  // The experts of the layers below `first_expert_layer` stay on the host.
  Placement offload_layers(int64_t gpu_layer_count, size_t first_expert_layer) {
    const size_t first_layer = get_first_layer(gpu_layer_count);
    if (first_layer == 0) {
      Placement all_on_gpus = fit_stages({0, layer_count_ + 1}, first_expert_layer);
      if (all_on_gpus.stages.front() != Pin::host) return all_on_gpus;
    }
    return fit_stages({first_layer, layer_count_}, first_expert_layer);
  }

  // Moves expert matrices of `placement` from the host to the GPU of their stage while they fit,
  // from the last one back to `first_expert_layer`.
  void offload_experts(Placement& placement, size_t first_expert_layer) {
    const std::vector<MemoryRequirement> initial = compute_memory_requirements(setup_, placement);
    std::vector<uint64_t> free_bytes(initial.size());
    for (size_t device = 1; device < initial.size(); ++device) {
      const uint64_t available_bytes = setup_.devices[device]->get_available_memory();
      free_bytes[device] =
          available_bytes - std::min(available_bytes, initial[device].get_total_bytes());
    }
    std::vector<const Leaf*> moved;
    for (const Leaf& leaf : std::views::reverse(leaves_)) {
      if (!placement.host_tensors.contains(leaf.name) || *leaf.stage < first_expert_layer) continue;
      const size_t device = get_device_index(placement.stages[*leaf.stage]);
      const uint64_t bytes = get_allocation_size(*setup_.devices[device], leaf);
      const bool fits = bytes <= free_bytes[device];
      free_bytes[device] = fits ? free_bytes[device] - bytes : 0;
      if (!fits) continue;
      placement.host_tensors.erase(leaf.name);
      moved.push_back(&leaf);
    }
    // The experts' biases and working memory may take more than was left.
    while (const std::optional<size_t> device = find_overcommitted_gpu(placement)) {
      const auto last = std::ranges::find_if(moved.rbegin(), moved.rend(), [&](const Leaf* leaf) {
        return get_device_index(placement.stages[*leaf->stage]) == *device;
      });
      if (moved.empty()) return;
      const auto evicted = std::prev((last == moved.rend() ? moved.rbegin() : last).base());
      placement.host_tensors.insert((*evicted)->name);
      moved.erase(evicted);
    }
  }

  std::optional<size_t> find_overcommitted_gpu(const Placement& placement) {
    const std::vector<MemoryRequirement> requirements =
        compute_memory_requirements(setup_, placement);
    for (size_t device = 1; device < requirements.size(); ++device) {
      if (requirements[device].get_total_bytes() > setup_.devices[device]->get_available_memory()) {
        return device;
      }
    }
    return std::nullopt;
  }

  ModelSetup& setup_;
  size_t layer_count_;
  std::vector<Leaf> leaves_;
};

}  // namespace

uint64_t get_allocation_size(const Device& device, const Leaf& leaf) {
  const Op op = leaf.kind == Leaf::Kind::matrix ? Op::weights : Op::state;
  return round_up(PersistentTensor::get_storage_bytes(op, device, leaf.type),
                  device.get_alignment());
}

std::vector<MemoryRequirement> compute_memory_requirements(ModelSetup& setup,
                                                           const Placement& placement) {
  std::vector<MemoryRequirement> requirements(setup.devices.size());
  const std::vector<uint64_t> unlimited(requirements.size(), UINT64_MAX);
  for (const BatchShape& shape : setup.worst_case_shapes) {
    const ModelGraph graph = setup.make_graph(placement, shape);
    const std::vector<DeviceFootprint> footprints = setup.scheduler.dry_run(graph.graph, unlimited);
    for (size_t device = 0; device < requirements.size(); ++device) {
      requirements[device].working_bytes =
          std::max(requirements[device].working_bytes, footprints[device].arena_bytes);
    }
    if (&shape != &setup.worst_case_shapes.front()) continue;
    for (const Leaf& leaf : graph.leaves) {
      const size_t device = get_device_index(graph.graph.get_node(leaf.node).device);
      (leaf.kind == Leaf::Kind::cache ? requirements[device].cache_bytes
                                      : requirements[device].weight_bytes) +=
          get_allocation_size(*setup.devices[device], leaf);
    }
  }
  return requirements;
}

Placement choose_placement(ModelSetup& setup, const OffloadCounts& limits) {
  Placement placement = limits.layer_count == 0
                            ? Placement::make_host_only(setup.spec.config.layer_count)
                            : PlacementSearch(setup).run(limits);
  const MemoryRequirement requirement = compute_memory_requirements(setup, placement)[kHost];
  const uint64_t available = setup.host_memory_limit;
  if (requirement.get_total_bytes() > available) {
    fail(ErrorCode::out_of_memory,
         "the model needs {} of the host's memory ({} of weights, {} of KV cache and {} to work "
         "in), and {} is free; use a shorter context, fewer sequences or a smaller format",
         format_bytes(requirement.get_total_bytes()), format_bytes(requirement.weight_bytes),
         format_bytes(requirement.cache_bytes), format_bytes(requirement.working_bytes),
         format_bytes(available));
  }
  return placement;
}

int64_t count_gpu_layers(const Placement& placement) {
  return std::count_if(placement.stages.begin(), placement.stages.end() - 1,
                       [](Pin pin) { return pin != Pin::host; });
}

OffloadCounts count_offloaded_layers(const ModelConfig& config, const Placement& placement) {
  OffloadCounts counts{count_gpu_layers(placement)};
  for (int64_t layer = 0; layer < config.layer_count && config.experts.count > 0; ++layer) {
    const std::string prefix = make_layer_name(layer, "");
    const auto next = placement.host_tensors.lower_bound(prefix);
    const bool has_host_tensor = next != placement.host_tensors.end() && next->starts_with(prefix);
    if (placement.stages[layer] != Pin::host && !has_host_tensor) ++counts.expert_layer_count;
  }
  return counts;
}

OffloadCounts get_offload_limits(const ModelSetup& setup) {
  return {setup.gpu_layer_count, setup.gpu_expert_layer_count};
}

MemoryPlan plan_memory(const ModelFile& file, std::span<Device* const> devices,
                       const ModelOptions& options) {
  return translate_bad_alloc([&] {
    ModelSetup setup(file, devices, options);
    const Placement placement = choose_placement(setup, get_offload_limits(setup));
    const OffloadCounts counts = count_offloaded_layers(setup.spec.config, placement);
    return MemoryPlan{placement, compute_memory_requirements(setup, placement),
                      setup.spec.config.layer_count, counts.layer_count,
                      counts == get_offload_limits(setup)};
  });
}

bool fits_without_spilling(const ModelFile& file, std::span<Device* const> devices,
                           const ModelOptions& options) {
  try {
    const MemoryPlan plan = plan_memory(file, devices, options);
    return devices.size() == 1 || (std::ranges::count(plan.placement.stages, Pin::host) == 0 &&
                                   plan.placement.host_tensors.empty());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
    return false;
  }
}

}  // namespace temper

#include <fmt/core.h>

#include <algorithm>
#include <memory>

#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/table.h"
#include "runtime/formats/json_writer.h"
#include "runtime/model/launch_count.h"

namespace temper::cli {
namespace {

struct PlanFlags {
  ModelFlags model;
  int64_t parallel = 1;
  bool json = false;
};

ExitStatus run_plan(const PlanFlags& flags) {
  const ModelFile file = flags.model.open_file();
  ModelOptions options = flags.model.get_options();
  options.sequence_count = flags.parallel;
  const Rig rig = flags.model.open_rig();
  const MemoryPlan memory_plan = plan_memory(file, rig.devices(), options);

  const std::vector<uint64_t> launch_counts =
      count_decode_launches(file, rig.devices(), options, memory_plan.placement);

  const size_t host_expert_count = memory_plan.placement.host_tensors.size();
  Table table = {{"DEVICE", "LAYERS", "WEIGHTS", "KV CACHE", "WORKING", "AVAILABLE"}};
  for (size_t index = 0; const Device* device : rig.devices()) {
    const Pin pin = index == kHost ? Pin::host : pin_to_gpu(static_cast<int32_t>(index - 1));
    const uint64_t available_bytes =
        index == kHost ? get_host_memory_limit(*device, options) : device->get_available_memory();
    const uint64_t launch_count = launch_counts[index];
    const MemoryRequirement& usage = memory_plan.requirements[index++];
    const auto layer_count = std::ranges::count(
        std::span(memory_plan.placement.stages).first(memory_plan.layer_count), pin);
    const bool has_output = memory_plan.placement.stages.back() == pin;
    if (flags.json) {
      const JsonObjectText line{
          {"device", device->get_name()},
          {"layers", layer_count},
          {"output", has_output},
          {"weights", usage.weight_bytes},
          {"cache", usage.cache_bytes},
          {"working", usage.working_bytes},
          {"available", available_bytes},
          {"decode_launch_count", launch_count},
          {"spilled_expert_tensors", pin == Pin::host ? host_expert_count : 0}};
      fmt::print("{}\n", line.get_text());
    }
    table.push_back({device->get_name(),
                     fmt::format("{}{}", layer_count, has_output ? " + output" : ""),
                     format_bytes(usage.weight_bytes), format_bytes(usage.cache_bytes),
                     format_bytes(usage.working_bytes), format_bytes(available_bytes)});
  }
  if (flags.json) return ExitStatus::ok;
  print_table(table);
  if (host_expert_count > 0) {
    fmt::print("{} expert tensors of the GPUs' layers stay on the cpu.\n", host_expert_count);
  }
  return ExitStatus::ok;
}

}  // namespace

void add_plan_command(Command& root) {
  const auto flags = std::make_shared<PlanFlags>();
  Command command =
      root.add_command("plan", "Show a model's memory use on each device, without loading it",
                       "synthetic:gemma-3-12b:q4_k_m --rig sim:2xgtx1080ti");
  flags->model.add_to(command);
  command.add_option("--parallel", flags->parallel, "Sequences at once");
  command.add_flag("--json", flags->json,
                   "Print a JSON object for each device, with sizes in bytes");
  command.set_action([flags] { return run_plan(*flags); });
}

}  // namespace temper::cli

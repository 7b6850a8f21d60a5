#include "runtime/schedule/memory_plan.h"

#include <algorithm>

#include "runtime/schedule/arena.h"
#include "runtime/schedule/planning.h"

namespace temper {
namespace {

// Until offsets are assigned, Buffer::offset stores a LiveRangeIndex or one of these values.
constexpr uint64_t kUnallocated = Buffer::kUnstored - 1;
constexpr uint64_t kEmpty = Buffer::kUnstored - 2;

void compute_live_ranges(Plan& plan) {
  for (Buffer& buffer : plan.buffers) {
    buffer.first_step = UINT32_MAX;
    if (buffer.is_in_arena()) buffer.offset = buffer.bytes == 0 ? kEmpty : kUnallocated;
  }
  for (StepIndex step = 0; step < plan.steps.size(); ++step) {
    for (const BufferIndex operand : plan.get_operands(step)) {
      Buffer& buffer = plan.buffers[operand];
      buffer.first_step = std::min(buffer.first_step, step);
      buffer.last_step = step;
    }
  }
}

// Returns an input buffer that the output of `step` may overwrite: its live range ends at `step`,
// and every read of it in the step is elementwise. Otherwise returns kNoBuffer.
BufferIndex find_overwritable_input(const Plan& plan, StepIndex step) {
  if (plan.steps[step].kind != StepKind::launch) return kNoBuffer;
  const Launch& launch = plan.launches[plan.steps[step].detail];
  if (launch.overwritable_input_mask == 0) return kNoBuffer;
  const auto inputs = plan.get_operands(step).first(launch.request.inputs.size());
  const Buffer& output = plan.buffers[plan.get_operands(step)[inputs.size()]];
  for (const BufferIndex candidate : inputs) {
    const Buffer& buffer = plan.buffers[candidate];
    bool can_overwrite =
        buffer.last_step == step && buffer.offset < kEmpty && buffer.bytes == output.bytes;
    for (size_t position = 0; position < inputs.size(); ++position) {
      can_overwrite &=
          inputs[position] != candidate || (launch.overwritable_input_mask >> position & 1) != 0;
    }
    if (can_overwrite) return candidate;
  }
  return kNoBuffer;
}

// Returns the live ranges of each device. A chain of in-place results shares one live range.
std::vector<LiveRanges> collect_live_ranges(Plan& plan, std::span<Device* const> devices) {
  std::vector<LiveRanges> live_ranges_by_device(devices.size());
  std::vector<uint64_t> alignments;
  for (const Device* device : devices) alignments.push_back(device->get_alignment());
  for (StepIndex step = 0; step < plan.steps.size(); ++step) {
    const auto operands = plan.get_operands(step);
    const BufferIndex overwritten = find_overwritable_input(plan, step);
    if (overwritten != kNoBuffer) {
      const size_t output = plan.launches[plan.steps[step].detail].request.inputs.size();
      plan.buffers[operands[output]].offset = plan.buffers[overwritten].offset;
    }
    for (const BufferIndex operand : operands) {
      Buffer& buffer = plan.buffers[operand];
      if (buffer.offset != kUnallocated) continue;
      buffer.offset = live_ranges_by_device[buffer.device].record_allocation(
          align_up(buffer.bytes, alignments[buffer.device]));
    }
    for (auto operand = operands.begin(); operand != operands.end(); ++operand) {
      const Buffer& buffer = plan.buffers[*operand];
      if (buffer.last_step == step && buffer.offset < kEmpty && *operand != overwritten &&
          std::find(operands.begin(), operand, *operand) == operand) {
        live_ranges_by_device[buffer.device].record_free(
            static_cast<LiveRangeIndex>(buffer.offset));
      }
    }
  }
  return live_ranges_by_device;
}

}  // namespace

void plan_memory(Plan& plan, std::span<Device* const> devices, std::span<const uint64_t> budgets) {
  compute_live_ranges(plan);
  std::vector<LiveRanges> live_ranges_by_device = collect_live_ranges(plan, devices);
  std::vector<OffsetAssignment> assignments(devices.size());
  for (DeviceIndex device = 0; device < devices.size(); ++device) {
    const LiveRanges live_ranges = std::move(live_ranges_by_device[device]);
    const uint64_t peak = live_ranges.get_peak_bytes();
    assignments[device] =
        peak <= budgets[device] ? assign_offsets(live_ranges) : OffsetAssignment{{}, peak};
    plan.footprints.push_back({assignments[device].bytes, peak});
  }
  for (Buffer& buffer : plan.buffers) {
    if (!buffer.is_in_arena()) continue;
    const std::vector<uint64_t>& offsets = assignments[buffer.device].offsets;
    buffer.offset = buffer.offset < offsets.size() ? offsets[buffer.offset] : 0;
  }
}

}  // namespace temper

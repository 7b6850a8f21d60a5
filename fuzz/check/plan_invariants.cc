#include "fuzz/check/plan_invariants.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/graph/analysis.h"

namespace temper::fuzz {
namespace {

constexpr uint32_t kNone = UINT32_MAX;

struct InvariantViolation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Arena bytes that are live from step `first` to `last`, for one buffer and its in-place
// successors.
struct LiveRange {
  uint64_t bytes;
  StepIndex first;
  StepIndex last;
  uint64_t offset = 0;
};

uint64_t compute_peak_bytes(std::span<const LiveRange> live_ranges) {
  std::vector<LiveRange> by_last_step(live_ranges.begin(), live_ranges.end());
  std::ranges::sort(by_last_step, {}, &LiveRange::last);
  auto ended = by_last_step.begin();
  uint64_t live = 0;
  uint64_t peak = 0;
  for (const LiveRange& live_range : live_ranges) {
    for (; ended->last < live_range.first; ++ended) live -= ended->bytes;
    peak = std::max(peak, live += live_range.bytes);
  }
  return peak;
}

// Returns the arena size if each of `live_ranges`, largest first, takes the lowest free offset.
uint64_t compute_largest_first_arena_size(std::vector<LiveRange> live_ranges) {
  std::ranges::stable_sort(live_ranges, std::greater(), &LiveRange::bytes);
  std::vector<LiveRange> placed;  // By offset.
  uint64_t arena = 0;
  for (LiveRange live_range : live_ranges) {
    for (const LiveRange& other : placed) {
      if (other.first > live_range.last || other.last < live_range.first) continue;
      if (other.offset >= live_range.offset + live_range.bytes) break;
      live_range.offset = std::max(live_range.offset, other.offset + other.bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, live_range.offset, {}, &LiveRange::offset),
                  live_range);
    arena = std::max(arena, live_range.offset + live_range.bytes);
  }
  return arena;
}

class InvariantChecker {
 public:
  InvariantChecker(const Graph& graph, const Plan& plan, std::span<Device* const> devices)
      : graph_(graph), plan_(plan), devices_(devices), uses_(plan.buffers.size()) {
    for (StepIndex step = 0; step < plan.steps.size(); ++step) {
      for (const BufferIndex operand : plan.get_operands(step)) {
        BufferUses& uses = uses_[operand];
        uses.last = step;
        if (!plan.get_launches(step).empty()) uses.first_launch = std::min(uses.first_launch, step);
      }
    }
  }

  void check() {
    check_memory();
    check_host_size();
    if (devices_.size() == 1) return;
    check_copies();
    if (!do_gpus_have_spare_capacity()) return;
    check_placement();
    check_overlap();
  }

 private:
  struct BufferUses {
    StepIndex first_launch = kNone;
    StepIndex last = 0;
    uint32_t live_range = kNone;
  };

  void check_memory() {
    std::vector<std::vector<LiveRange>> live_ranges(devices_.size());
    for (StepIndex step = 0; step < plan_.steps.size(); ++step) {
      if (const BufferIndex input = find_overwritten_input(step); input != kNone) {
        const uint32_t live_range = uses_[get_output_buffer(step)].live_range =
            uses_[input].live_range;
        live_ranges[plan_.buffers[input].device][live_range].last =
            uses_[get_output_buffer(step)].last;
      }
      for (const BufferIndex operand : plan_.get_operands(step)) {
        const Buffer& buffer = plan_.buffers[operand];
        if (!buffer.is_in_arena() || buffer.bytes == 0 || uses_[operand].live_range != kNone)
          continue;
        const uint64_t alignment = devices_[buffer.device]->get_alignment();
        require(buffer.offset % alignment == 0, buffer.node, "is not aligned in its arena");
        uses_[operand].live_range = static_cast<uint32_t>(live_ranges[buffer.device].size());
        live_ranges[buffer.device].push_back(
            {round_up(buffer.bytes, alignment), step, uses_[operand].last});
      }
    }
    for (DeviceIndex device = 0; device < devices_.size(); ++device) {
      check_arena(device, live_ranges[device]);
    }
  }

  // Returns the input that the launch at `step` overwrites in place, or kNone. An elementwise op
  // must reuse an input of its output's type that it reads last and in full.
  BufferIndex find_overwritten_input(StepIndex step) const {
    if (plan_.steps[step].kind != StepKind::launch) return kNone;
    const KernelRequest& request = plan_.launches[plan_.steps[step].detail].request;
    if (get_definition(request.op).kind != OpKind::elementwise) return kNone;
    const auto inputs = plan_.get_operands(step).first(request.inputs.size());
    const Buffer& output = plan_.buffers[get_output_buffer(step)];
    bool could_overwrite = false;
    for (const BufferIndex input : inputs) {
      if (uses_[input].live_range == kNone || uses_[input].last != step) continue;
      if (output.bytes > 0 && plan_.buffers[input].offset == output.offset) return input;
      bool is_read_in_full = plan_.buffers[input].bytes == output.bytes;
      for (size_t position = 0; position < inputs.size(); ++position) {
        const Layout& read = request.inputs[position];
        is_read_in_full &= inputs[position] != input || (read.element == request.output.element &&
                                                         read.shape == request.output.shape &&
                                                         read.is_contiguous() && read.offset == 0);
      }
      could_overwrite |= is_read_in_full;
    }
    require(!could_overwrite, output.node,
            "does not overwrite in place the input that it is the last to read");
    return kNone;
  }

  void check_arena(DeviceIndex device, const std::vector<LiveRange>& live_ranges) const {
    constexpr size_t kMaxPackedRangeCount = 1000;  // This packing takes quadratic time.
    const DeviceFootprint& footprint = plan_.footprints[device];
    const uint64_t peak = compute_peak_bytes(live_ranges);
    if (footprint.peak_live_bytes != peak) {
      throw InvariantViolation(fmt::format("peak live bytes on device '{2}' are {0}; expected {1}",
                                           footprint.peak_live_bytes, peak,
                                           devices_[device]->get_name()));
    }
    if (footprint.arena_bytes <= peak + peak / 100 || live_ranges.size() > kMaxPackedRangeCount)
      return;
    if (const uint64_t packed = compute_largest_first_arena_size(live_ranges);
        footprint.arena_bytes > packed) {
      throw InvariantViolation(fmt::format(
          "arena size on device '{2}' is {0} bytes; expected at most {1} (largest-first packing)",
          footprint.arena_bytes, packed, devices_[device]->get_name()));
    }
  }

  // The plan cache relies on host_bytes() to enforce its size limit.
  void check_host_size() const {
    uint64_t min_bytes =
        std::span(plan_.steps).size_bytes() + std::span(plan_.buffers).size_bytes();
    for (const Launch& launch : plan_.launches) {
      min_bytes += sizeof(launch) + std::span(launch.request.inputs).size_bytes();
    }
    if (plan_.get_host_bytes() >= min_bytes) return;
    throw InvariantViolation(
        fmt::format("the plan reports a host size of {} bytes; expected at least {}",
                    plan_.get_host_bytes(), min_bytes));
  }

  void check_copies() const {
    std::vector<std::pair<NodeId, DeviceIndex>> transfers;
    // The source device of each copied buffer.
    std::vector<DeviceIndex> origins(plan_.buffers.size(), kHost);
    for (StepIndex step = 0; step < plan_.steps.size(); ++step) {
      const StepKind kind = plan_.steps[step].kind;
      if (kind != StepKind::copy && kind != StepKind::upload) continue;
      const auto operands = plan_.get_operands(step);
      const Buffer& to = plan_.buffers[operands.back()];
      transfers.emplace_back(to.node, to.device);
      if (kind == StepKind::upload) continue;
      const DeviceIndex from = origins[operands[1]] = plan_.buffers[operands[0]].device;
      const DeviceIndex origin = origins[operands[0]];
      require(from != kHost || origin == kHost ||
                  !devices_[to.device]->can_copy_from(*devices_[origin]),
              to.node, "is copied through the host, although its GPUs have peer access");
    }
    std::ranges::sort(transfers);
    if (const auto duplicate = std::ranges::adjacent_find(transfers);
        duplicate != transfers.end()) {
      require(false, duplicate->first, "is copied to one device twice");
    }
  }

  // Whether every GPU could store all buffers at once, with a margin for kernel workspaces.
  bool do_gpus_have_spare_capacity() const {
    constexpr uint64_t kMargin = 64;
    uint64_t bytes = 0;
    for (const Buffer& buffer : plan_.buffers) bytes += buffer.bytes + devices_[1]->get_alignment();
    return std::ranges::all_of(devices_, [&](const Device* device) {
      return bytes <= device->get_available_memory() / kMargin;
    });
  }

  // A node without a pin or a persistent input must be on the GPU of its newest input.
  void check_placement() const {
    std::vector<BufferIndex> originals(plan_.node_count, kNone);
    for (auto buffer = static_cast<BufferIndex>(plan_.buffers.size()); buffer-- > 0;) {
      originals[to_index(plan_.buffers[buffer].node)] = buffer;
    }
    for (StepIndex step = 0; step < plan_.steps.size(); ++step) {
      const NodeId node = plan_.steps[step].node;
      if (plan_.steps[step].kind != StepKind::launch) continue;
      const Launch& launch = plan_.launches[plan_.steps[step].detail];
      if (graph_.get_node(node).device != Pin::none || find_colocated_input(graph_, node)) continue;
      require(launch.device != kHost, node, "is on the CPU, although the GPUs have free memory");

      std::optional<BufferIndex> newest;
      for (const BufferIndex input : plan_.get_operands(step).first(launch.request.inputs.size())) {
        const NodeId value = plan_.buffers[input].node;
        const BufferIndex original = originals[to_index(value)];
        const bool is_uploaded_for_this = graph_.get_node(value).op == Op::input &&
                                          graph_.get_node(value).device == Pin::none &&
                                          uses_[original].first_launch == step;
        if (plan_.buffers[original].device == kHost || is_uploaded_for_this) continue;
        newest = std::max(newest.value_or(0), original);
      }
      require(!newest || plan_.buffers[*newest].device == launch.device, node,
              "is not on the device of its newest input");
    }
  }

  // A copy must not be queued behind a recent launch that does not access its source.
  void check_overlap() const {
    constexpr StepIndex kLookbackStepCount = 12;
    for (StepIndex step = 0; step < plan_.steps.size(); ++step) {
      const Step& copy = plan_.steps[step];
      if (copy.kind != StepKind::copy ||
          copy.stream == get_copy_stream(get_stream_device(copy.stream)))
        continue;
      for (StepIndex distance = 1; distance <= std::min(step, kLookbackStepCount); ++distance) {
        if (std::ranges::count(plan_.get_operands(step - distance), plan_.get_operands(step)[0]) >
            0)
          break;
        require(plan_.get_launches(step - distance).empty(), copy.node,
                "is copied after an unrelated launch instead of overlapping it");
      }
    }
  }

  BufferIndex get_output_buffer(StepIndex step) const {
    return plan_.get_operands(step)[plan_.launches[plan_.steps[step].detail].request.inputs.size()];
  }

  void require(bool condition, NodeId node, std::string_view violation) const {
    if (!condition)
      throw InvariantViolation(fmt::format("node {} {}", plan_.names.describe(node), violation));
  }

  const Graph& graph_;
  const Plan& plan_;
  std::span<Device* const> devices_;
  std::vector<BufferUses> uses_;  // By buffer.
};

}  // namespace

std::optional<std::string> find_invariant_violation(const Graph& graph, const Plan& plan,
                                                    std::span<Device* const> devices) {
  try {
    InvariantChecker(graph, plan, devices).check();
    return std::nullopt;
  } catch (const InvariantViolation& violation) {
    return violation.what();
  }
}

}  // namespace temper::fuzz

// Vector clocks order the streams. For each device, a map of byte ranges records which buffer's
// value each range contains, its last write and its reads.
#include "fuzz/check/plan_checker.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/container/small_vector.hpp>
#include <map>
#include <stdexcept>

namespace temper::fuzz {
namespace {

struct MemoryViolation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Access {
  StreamIndex stream;
  StepIndex step;
};

struct ByteRange {
  uint64_t end;
  BufferIndex buffer;
  Access write;
  boost::container::small_vector<Access, 2> reads;  // The latest read by each stream.
};

// Keyed by start offset. The ranges never overlap.
using ByteRangeMap = std::map<uint64_t, ByteRange>;

uint64_t get_accessed_bytes(const Layout& layout) {
  if (layout.get_element_count() == 0) return 0;
  int64_t end = layout.offset + 1;
  for (size_t axis = 0; axis < layout.get_rank(); ++axis) {
    end += (layout.shape[axis] - 1) * layout.strides[axis];
  }
  return static_cast<uint64_t>(end / get_block_size(layout.element) *
                               get_block_bytes(layout.element));
}

class MemorySafetyChecker {
 public:
  explicit MemorySafetyChecker(const Plan& plan)
      : plan_(plan), arenas_(plan.footprints.size()), clocks_(2 * plan.footprints.size()) {}

  void run() {
    for (step_ = 0; step_ < plan_.steps.size(); ++step_) {
      const Step& step = plan_.steps[step_];
      const auto operands = plan_.get_operands(step_);
      stream_ = step.stream;
      get_clock(stream_)[stream_] = step_ + 1;
      switch (step.kind) {
        case StepKind::wait: apply_wait(step.detail); break;
        case StepKind::upload: check_write(require_local(operands[0])); break;
        case StepKind::download: check_read(require_local(operands[0])); break;
        case StepKind::copy: check_copy(operands[0], operands[1]); break;
        case StepKind::launch: check_launch(plan_.launches[step.detail], operands); break;
        case StepKind::fused_launch: check_fused_launch(operands); break;
      }
    }
  }

 private:
  // Returns the vector clock of `stream`: per stream, the count of steps known to have completed.
  std::vector<StepIndex>& get_clock(StreamIndex stream) {
    clocks_.at(stream).resize(clocks_.size());
    return clocks_[stream];
  }

  void apply_wait(StreamIndex other) {
    std::ranges::transform(get_clock(stream_), get_clock(other), get_clock(stream_).begin(),
                           std::ranges::max);
  }

  void check_copy(BufferIndex source, BufferIndex destination) {
    const Buffer& from = plan_.buffers[source];
    const Buffer& to = plan_.buffers[destination];
    require(from.node == to.node && from.bytes == to.bytes, destination,
            "does not match the copy's source");
    require_local(to.device == kHost ? source : destination);
    check_read(source);
    check_write(destination);
  }

  void check_launch(const Launch& launch, std::span<const BufferIndex> operands) {
    const KernelRequest& request = launch.request;
    const BufferIndex output = operands[request.inputs.size()];
    for (const BufferIndex operand : operands) {
      require(plan_.buffers[require_local(operand)].device == launch.device, operand,
              "is not on the kernel's device");
    }
    for (size_t position = 0; position < request.inputs.size(); ++position) {
      const BufferIndex input = operands[position];
      require(get_accessed_bytes(request.inputs[position]) <= plan_.buffers[input].bytes, input,
              "is read out of bounds");
      check_read(input);
      require(!do_overlap(input, output) || is_in_place(request, position, input, output), input,
              "is overwritten while the kernel reads it");
    }
    require(request.output.get_size_bytes() == plan_.buffers[output].bytes, output,
            "has the wrong size");
    check_write(output);
    if (launch.get_workspace_bytes() == 0) return;
    const BufferIndex workspace = operands.back();
    require(operands.size() == request.inputs.size() + 2 &&
                plan_.buffers[workspace].bytes >= launch.get_workspace_bytes(),
            workspace, "is too small a workspace");
    for (const BufferIndex other : operands.first(operands.size() - 1)) {
      require(!do_overlap(other, workspace), other, "shares bytes with the kernel's workspace");
    }
    check_write(workspace);
  }

  // A fused kernel may access its operands in any order, so none that it writes overlaps another.
  void check_fused_launch(std::span<const BufferIndex> operands) {
    std::vector<BufferIndex> written;
    plan_.for_each_node(step_, [&](const Launch& launch, auto inputs, BufferIndex output) {
      const KernelRequest& request = launch.request;
      require(plan_.buffers[output].device == launch.device, output,
              "is not on the kernel's device");
      for (size_t position = 0; position < inputs.size(); ++position) {
        const BufferIndex input = inputs[position];
        require(get_accessed_bytes(request.inputs[position]) <= plan_.buffers[input].bytes, input,
                "is read out of bounds");
        if (std::ranges::count(written, input) == 0) check_read(input);
      }
      require(request.output.get_size_bytes() == plan_.buffers[output].bytes, output,
              "has the wrong size");
      written.push_back(output);
    });
    if (const size_t bytes = plan_.get_launches(step_).front().get_workspace_bytes(); bytes > 0) {
      require(operands.back() != written.back() && plan_.buffers[operands.back()].bytes >= bytes,
              operands.back(), "is too small a workspace");
      written.push_back(operands.back());
    }
    for (const BufferIndex output : written) {
      for (const BufferIndex other : operands) {
        require(require_local(other) == output || !do_overlap(other, output), other,
                "shares bytes with another operand of a fused kernel");
      }
      if (plan_.buffers[output].offset != Buffer::kUnstored) check_write(output);
    }
  }

  bool is_in_place(const KernelRequest& request, size_t position, BufferIndex input,
                   BufferIndex output) const {
    const Layout& layout = request.inputs[position];
    return get_definition(request.op).kind == OpKind::elementwise && layout.is_contiguous() &&
           layout.shape == request.output.shape &&
           plan_.buffers[input].offset + layout.get_offset_bytes() == plan_.buffers[output].offset;
  }

  bool do_overlap(BufferIndex first, BufferIndex second) const {
    const Buffer& one = plan_.buffers[first];
    const Buffer& other = plan_.buffers[second];
    return one.is_in_arena() && other.is_in_arena() &&
           std::max(one.offset, other.offset) <
               std::min(one.offset + one.bytes, other.offset + other.bytes);
  }

  // Returns `index`, after checking that the buffer is on the current stream's device.
  BufferIndex require_local(BufferIndex index) const {
    require(plan_.buffers[index].device == get_stream_device(stream_), index,
            "is on another device");
    return index;
  }

  // Returns the range map that contains buffer `index`, and the buffer's offset in it.
  std::pair<ByteRangeMap&, uint64_t> locate_buffer(BufferIndex index) {
    const Buffer& buffer = plan_.buffers[index];
    if (buffer.is_persistent()) {
      ByteRangeMap& memory = persistent_tensors_[index];
      memory.try_emplace(0, ByteRange{buffer.bytes, index, {0, kInitialStep}});
      return {memory, 0};
    }
    require(buffer.is_in_arena(), index, "is used outside the fused kernel that does not store it");
    const uint64_t arena_bytes = plan_.footprints[buffer.device].arena_bytes;
    require(buffer.offset <= arena_bytes && buffer.bytes <= arena_bytes - buffer.offset, index,
            "lies outside its arena");
    return {arenas_[buffer.device], buffer.offset};
  }

  void check_read(BufferIndex index) {
    const uint64_t bytes = plan_.buffers[index].bytes;
    if (bytes == 0) return;
    const auto [memory, begin] = locate_buffer(index);
    const auto range = memory.find(begin);
    require(range != memory.end() && range->second.buffer == index &&
                range->second.end == begin + bytes,
            index, "is read, but is not written yet or is overwritten already");
    require_after(range->second.write, index, "is read with no wait for its write");
    auto& reads = range->second.reads;
    const auto same_stream_read = std::ranges::find(reads, stream_, &Access::stream);
    (same_stream_read == reads.end() ? reads.emplace_back() : *same_stream_read) = {stream_, step_};
  }

  void check_write(BufferIndex index) {
    const uint64_t bytes = plan_.buffers[index].bytes;
    if (bytes == 0) return;
    const auto [memory, begin] = locate_buffer(index);
    const auto last = split_at(memory, begin + bytes);
    auto first = split_at(memory, begin);
    for (auto range = first; range != last; ++range) {
      constexpr std::string_view kRace = "is written with no wait for an earlier use of its bytes";
      require_after(range->second.write, index, kRace);
      for (const Access& access : range->second.reads) require_after(access, index, kRace);
    }
    if (first != last && first->first == begin) ++first;  // Keeps the map's node.
    memory.insert_or_assign(memory.erase(first, last), begin,
                            ByteRange{begin + bytes, index, {stream_, step_}});
  }

  // Splits the range that spans `offset`, and returns the first range at or after `offset`.
  static ByteRangeMap::iterator split_at(ByteRangeMap& memory, uint64_t offset) {
    const auto after = memory.lower_bound(offset);
    if (after == memory.begin() || std::prev(after)->second.end <= offset) return after;
    ByteRange& head = std::prev(after)->second;
    const auto tail = memory.emplace_hint(after, offset, head);
    head.end = offset;
    return tail;
  }

  void require_after(Access access, BufferIndex index, std::string_view violation) {
    require(access.step == kInitialStep || access.step < get_clock(stream_)[access.stream], index,
            violation);
  }

  void require(bool condition, BufferIndex index, std::string_view violation) const {
    if (condition) return;
    const Buffer& buffer = plan_.buffers[index];
    throw MemoryViolation(
        fmt::format("step {} of the plan, for node {}: the buffer of {} on device {} {}", step_,
                    plan_.names.describe(plan_.steps[step_].node),
                    plan_.names.describe(buffer.node), buffer.device, violation));
  }

  static constexpr StepIndex kInitialStep = UINT32_MAX;

  const Plan& plan_;
  std::vector<ByteRangeMap> arenas_;
  std::map<BufferIndex, ByteRangeMap> persistent_tensors_;
  std::vector<std::vector<StepIndex>> clocks_;
  StepIndex step_ = 0;
  StreamIndex stream_ = 0;
};

}  // namespace

std::optional<std::string> find_memory_violation(const Plan& plan) {
  try {
    MemorySafetyChecker(plan).run();
    return std::nullopt;
  } catch (const MemoryViolation& violation) {
    return violation.what();
  }
}

}  // namespace temper::fuzz

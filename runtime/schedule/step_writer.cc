#include "runtime/schedule/step_writer.h"

#include <algorithm>

namespace temper {
namespace {

// Enough to overlap a copy with a few kernels. More would only extend the destination's live range.
constexpr StepIndex kMaxOverlappedSteps = 16;

}  // namespace

void StepWriter::append_copy(BufferIndex source, BufferIndex destination, bool overlap) {
  const NodeId node = plan_.buffers[source].node;
  const DeviceIndex from = plan_.buffers[source].device;
  const DeviceIndex to = plan_.buffers[destination].device;
  const auto end = static_cast<StepIndex>(plan_.steps.size());
  const StepIndex start = overlap ? find_earliest_copy_start(source) : end;
  const DeviceIndex gpu = to == kHost ? from : to;
  const StreamIndex stream = start < end ? get_copy_stream(gpu) : get_compute_stream(gpu);

  append_wait(stream, get_compute_stream(from), node, {});
  append_wait(stream, get_compute_stream(to), node, {});
  append(StepKind::copy, stream, node, std::array{source, destination});
  if (start < end) move_steps_earlier(end, start);
  append_wait(get_compute_stream(from), stream, node, {&source, 1});
  append_wait(get_compute_stream(to), stream, node, {&destination, 1});
}

void StepWriter::append_wait(StreamIndex stream, StreamIndex other, NodeId node,
                             std::span<const BufferIndex> retained_buffers) {
  if (stream != other) append(StepKind::wait, stream, node, retained_buffers, other);
}

bool StepWriter::is_written_by(StepIndex step, BufferIndex buffer) const {
  const auto operands = plan_.get_operands(step);
  if (!plan_.get_launches(step).empty()) {
    bool is_written = false;
    plan_.for_each_node(
        step, [&](const Launch&, auto, BufferIndex output) { is_written |= output == buffer; });
    return is_written;
  }
  return plan_.steps[step].kind != StepKind::download && !operands.empty() &&
         operands.back() == buffer;
}

// Returns the earliest launch step before which `source` is ready. Only launches are worth
// overlapping.
StepIndex StepWriter::find_earliest_copy_start(BufferIndex source) const {
  const auto end = static_cast<StepIndex>(plan_.steps.size());
  StepIndex start = end;
  for (StepIndex step = end; step-- > end - std::min(end, kMaxOverlappedSteps);) {
    if (is_written_by(step, source)) break;
    if (!plan_.get_launches(step).empty()) start = step;
  }
  return start;
}

// Moves the last steps, from `first_moved` on, to `position`.
void StepWriter::move_steps_earlier(StepIndex first_moved, StepIndex position) {
  auto& steps = plan_.steps;
  auto& operands = plan_.operands;
  const uint32_t begin = position == 0 ? 0 : steps[position - 1].operands_end;
  const uint32_t middle = steps[first_moved - 1].operands_end;
  const auto end = static_cast<uint32_t>(operands.size());
  for (StepIndex step = position; step < first_moved; ++step)
    steps[step].operands_end += end - middle;
  for (StepIndex step = first_moved; step < steps.size(); ++step) {
    steps[step].operands_end -= middle - begin;
  }
  std::rotate(operands.begin() + begin, operands.begin() + middle, operands.end());
  std::rotate(steps.begin() + position, steps.begin() + first_moved, steps.end());
}

}  // namespace temper

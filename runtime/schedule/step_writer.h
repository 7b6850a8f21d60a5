// Appends steps to a plan, with the waits that copies between devices need.
#pragma once

#include <span>

#include "runtime/schedule/plan.h"

namespace temper {

// Accesses to each device's memory are ordered by its compute stream. A copy forks from the compute
// streams of both devices and joins both again, and both buffers are live in between. The memory
// planner can therefore treat the steps as one sequence.
class StepWriter {
 public:
  explicit StepWriter(Plan& plan) : plan_(plan) {}

  void append(StepKind kind, StreamIndex stream, NodeId node, std::span<const BufferIndex> operands,
              uint32_t detail = 0) {
    for (const BufferIndex operand : operands) plan_.operands.push_back(operand);
    plan_.steps.push_back(
        Step{stream, node, static_cast<uint32_t>(plan_.operands.size()), detail, kind});
  }

  // Appends a copy whose `destination` is ready for the next step. With `overlap`, the copy is
  // moved to an earlier position on a copy stream, if `source` is ready there.
  void append_copy(BufferIndex source, BufferIndex destination, bool overlap);

 private:
  void append_wait(StreamIndex stream, StreamIndex other, NodeId node,
                   std::span<const BufferIndex> retained_buffers);
  bool is_written_by(StepIndex step, BufferIndex buffer) const;
  StepIndex find_earliest_copy_start(BufferIndex source) const;
  void move_steps_earlier(StepIndex first_moved, StepIndex position);

  Plan& plan_;
};

}  // namespace temper

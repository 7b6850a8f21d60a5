#include "fuzz/check/plan_checker.h"

#include <gmock/gmock.h>

#include "fuzz/check/failure.h"
#include "fuzz/check/kernel_choice.h"
#include "fuzz/check/plan_invariants.h"
#include "runtime/rig/rig.h"
#include "runtime/schedule/planning.h"

namespace temper::fuzz {
namespace {

using testing::HasSubstr;
using testing::Optional;

// b = a + a and c = b . a on one GPU, then d = b + c on another. The copy of b overlaps c.
class PlanChecker : public testing::Test {
 protected:
  PlanChecker() {
    const NodeId a = graph.add_leaf(Op::input, {ElementType::f32, {8, 8}});
    const NodeId b = graph.add(Op::add, {a, a}, {}, {.device = pin_to_gpu(0)});
    const NodeId c = graph.add(Op::dot, {b, a}, {}, {.device = pin_to_gpu(0)});
    graph.add(Op::add, {b, c}, {}, {.device = pin_to_gpu(1)});
    NodeTable table;
    const std::vector<uint64_t> budgets(3, 1 << 20);
    plan = make_plan({graph, rig.devices(), budgets, Precision::ieee, {}}, table);
  }

  Buffer& find_buffer(uint32_t node, DeviceIndex device) {
    return *std::ranges::find_if(plan.buffers, [&](const Buffer& buffer) {
      return buffer.node == NodeId{node} && buffer.device == device;
    });
  }

  // Turns the first wait of `stream` for `other` into a no-op.
  void remove_wait(StreamIndex stream, StreamIndex other) {
    std::ranges::find_if(plan.steps, [&](const Step& step) {
      return step.kind == StepKind::wait && step.stream == stream && step.detail == other;
    })->detail = stream;
  }

  Rig rig = open_rig(parse_rig("sim:2x6.1"));
  Graph graph;
  Plan plan;
};

TEST_F(PlanChecker, AcceptsAValidPlan) { EXPECT_EQ(find_memory_violation(plan), std::nullopt); }

TEST_F(PlanChecker, FindsACopyThatDoesNotWaitForItsSource) {
  remove_wait(get_copy_stream(2), get_compute_stream(1));
  EXPECT_THAT(find_memory_violation(plan),
              Optional(HasSubstr("#1 on device 1 is read with no wait")));
}

TEST_F(PlanChecker, FindsReuseOfBytesThatAnotherStreamStillReads) {
  remove_wait(get_compute_stream(1), get_copy_stream(2));
  EXPECT_EQ(find_memory_violation(plan), std::nullopt);
  // An additional upload, which overwrites b.
  plan.buffers.push_back(find_buffer(1, 1));
  plan.operands.push_back(static_cast<BufferIndex>(plan.buffers.size() - 1));
  plan.steps.insert(plan.steps.end(),
                    Step{get_compute_stream(1), NodeId{0},
                         static_cast<uint32_t>(plan.operands.size()), 0, StepKind::upload});
  remove_wait(get_compute_stream(1), get_compute_stream(2));
  EXPECT_THAT(find_memory_violation(plan), Optional(HasSubstr("is written with no wait")));
}

TEST_F(PlanChecker, FindsAValueOverwrittenBeforeItsLastRead) {
  find_buffer(1, 1).offset = find_buffer(0, 1).offset;
  EXPECT_THAT(find_memory_violation(plan), Optional(HasSubstr("#0 on device 1 is read, but")));
}

TEST_F(PlanChecker, FindsADotInPlace) {
  find_buffer(2, 1).offset = find_buffer(0, 1).offset;
  EXPECT_THAT(find_memory_violation(plan),
              Optional(HasSubstr("is overwritten while the kernel reads it")));
}

TEST_F(PlanChecker, FindsABufferOutsideItsArena) {
  --plan.footprints[2].arena_bytes;
  EXPECT_THAT(find_memory_violation(plan), Optional(HasSubstr("lies outside its arena")));
}

TEST_F(PlanChecker, FindsMemoryThatIsWastedOrMiscounted) {
  const auto find_violation = [&] { return find_invariant_violation(graph, plan, rig.devices()); };
  EXPECT_EQ(find_violation(), std::nullopt);
  plan.footprints[1].arena_bytes += 256;
  EXPECT_THAT(find_violation(), Optional(HasSubstr("largest-first packing")));
  plan.footprints[1].peak_live_bytes += 256;
  EXPECT_THAT(find_violation(), Optional(HasSubstr("peak live bytes")));
  find_buffer(3, 2).offset = 1024;
  EXPECT_THAT(find_violation(), Optional(HasSubstr("#3 does not overwrite in place")));
  find_buffer(0, 1).offset += 4;
  EXPECT_THAT(find_violation(), Optional(HasSubstr("#0 is not aligned")));
}

TEST_F(PlanChecker, FindsANodePlacedAwayFromItsInputs) {
  Graph unpinned;
  const NodeId a = unpinned.add_leaf(Op::input, {ElementType::f32, {8, 8}});
  const NodeId b = unpinned.add(Op::add, {a, a});
  unpinned.add(Op::add, {b, unpinned.add(Op::dot, {b, a})});
  EXPECT_THAT(find_invariant_violation(unpinned, plan, rig.devices()),
              Optional(HasSubstr("#3 is not on the device of its newest input")));
}

TEST_F(PlanChecker, FindsASuboptimalKernelSelection) {
  check_kernel_choices(plan, rig.devices());
  const auto dot = std::ranges::find_if(
      plan.launches, [](const Launch& launch) { return launch.request.op == Op::dot; });
  dot->request.precision = Precision::tf32;
  const Rig newer = open_rig(parse_rig("sim:2x8.0"));
  EXPECT_THAT([&] { check_kernel_choices(plan, newer.devices()); },
              testing::ThrowsMessage<Failure>(HasSubstr("expected 'dot_mma_tf32'")));
}

}  // namespace
}  // namespace temper::fuzz

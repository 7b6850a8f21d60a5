// Which nodes the scheduler fuses. fuzz/check/fused_kernels_test.cc checks their values.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "runtime/rig/rig.h"
#include "runtime/schedule/scheduler.h"

namespace temper {
namespace {

using enum ElementType;
using testing::ElementsAre;

class FusionTest : public testing::Test {
 protected:
  NodeId add_input(const Extents& shape) { return graph_.add_leaf(Op::input, {f32, shape}); }
  NodeId add_norm(NodeId x, Pin pin = Pin::none) {
    return graph_.add(Op::rms_norm, {x, add_input({64})}, {}, {.device = pin});
  }
  NodeId add_quantization(NodeId x) { return graph_.add(Op::cast, {x}, {.type = q8_activation}); }
  NodeId add_linear(NodeId x, ElementType type = q4_0, Pin pin = Pin::none) {
    return graph_.add(Op::linear, {x, graph_.add_leaf(Op::weights, {type, {64, 64}}, pin)});
  }

  // Adds a feed-forward block with its residual, and returns its norm.
  NodeId add_feed_forward(int64_t token_count) {
    const NodeId x = add_input({token_count, 64});
    const NodeId norm = add_norm(x);
    const NodeId quantized = add_quantization(norm);
    const NodeId gate = add_linear(quantized);
    const NodeId up = add_linear(quantized);
    const NodeId product = graph_.add(Op::mul, {graph_.add(Op::silu, {gate}), up});
    graph_.add(Op::add, {x, add_linear(add_quantization(product))});
    return norm;
  }

  // Returns the ops of each launch step, with parentheses around those that are not stored.
  std::vector<std::string> list_steps(std::string_view rig_text, const RigOptions& options = {}) {
    const Rig rig = open_rig(parse_rig(rig_text), options);
    const auto plan = Scheduler(rig.devices()).plan(graph_);
    std::vector<std::string> steps;
    for (StepIndex step = 0; step < plan->steps.size(); ++step) {
      std::string text;
      plan->for_each_node(step, [&](const Launch& launch, auto, BufferIndex output) {
        const std::string name(get_name(launch.request.op));
        text += plan->buffers[output].offset == Buffer::kUnstored ? " (" + name + ")" : " " + name;
      });
      if (!text.empty()) steps.push_back(text.substr(1));
    }
    return steps;
  }

  Graph graph_;
};

TEST_F(FusionTest, OneTokenTakesTwoStepsForAFeedForwardBlock) {
  add_feed_forward(1);
  EXPECT_THAT(list_steps("sim:6.1"),
              ElementsAre("(rms_norm) (cast) (linear) (linear) (silu) (mul) cast", "(linear) add"));
  EXPECT_THAT(list_steps("cpu"),
              ElementsAre("(rms_norm) cast (linear) (linear) (silu) (mul) cast", "(linear) add"));
  EXPECT_EQ(list_steps("sim:h100", {.is_deterministic = true}).size(), 9);
}

TEST_F(FusionTest, DeviceTakesTheLongestPrefixThatItHasAKernelFor) {
  add_feed_forward(8);
  EXPECT_THAT(list_steps("sim:h100"),
              ElementsAre("(rms_norm) (cast) linear linear", "(silu) (mul) (cast) (linear) add"));
  EXPECT_THAT(list_steps("sim:6.1"), ElementsAre("(rms_norm) cast", "linear", "linear",
                                                 "(silu) (mul) cast", "linear", "add"));
}

TEST_F(FusionTest, ValueThatIsReadLaterOrIsAnOutputIsStored) {
  const NodeId x = add_input({1, 64});
  const NodeId sum = graph_.add(Op::add, {x, x});
  const NodeId norm = add_norm(sum);
  add_linear(add_quantization(norm));
  EXPECT_THAT(list_steps("sim:h100"), ElementsAre("(add) (rms_norm) (cast) linear"));
  graph_.mark_as_output(norm);
  graph_.add(Op::softmax, {sum});
  EXPECT_THAT(list_steps("sim:h100"), ElementsAre("add rms_norm (cast) linear", "softmax"));
}

TEST_F(FusionTest, AddendThatIsComputedInTheStepEndsIt) {
  const NodeId norm = add_norm(add_input({1, 64}));
  graph_.add(Op::add, {add_linear(norm, f16), norm});
  EXPECT_THAT(list_steps("sim:h100"), ElementsAre("rms_norm linear", "add"));
}

TEST_F(FusionTest, ViewOfPartOfAValueEndsTheStep) {
  const NodeId norm = add_norm(add_input({2, 64}));
  add_quantization(graph_.add(Op::slice, {norm}, {.start = {1, 0}, .stop = {2, 64}}));
  EXPECT_THAT(list_steps("cpu"), ElementsAre("rms_norm", "cast"));
}

TEST_F(FusionTest, NodesOfDifferentDevicesAreNotFused) {
  const NodeId quantized = add_quantization(add_norm(add_input({1, 64}), Pin::host));
  add_linear(quantized);
  add_linear(quantized, q4_0, pin_to_gpu(1));
  EXPECT_THAT(list_steps("sim:2x8.0"), ElementsAre("rms_norm", "cast linear", "linear"));
}

}  // namespace
}  // namespace temper

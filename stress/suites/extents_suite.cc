// The `extents` suite: runs that exceed 16-bit and 32-bit indices. It has 65,537 batches on each
// tiled kernel, and a result of more than 2^31 values (5 GiB).
#include "runtime/base/float16.h"
#include "runtime/rig/rig.h"
#include "runtime/schedule/scheduler.h"
#include "stress/suites/suites.h"

namespace temper::stress {
namespace {

using enum ElementType;

struct TiledDot {
  std::string_view rig;
  ElementType type;
  Precision precision;
  std::string_view kernel;
};

constexpr TiledDot kTiledDots[] = {
    {"sim:6.1", f32, Precision::ieee, "dot_fma"},
    {"sim:7.0", f16, Precision::ieee, "dot_mma_m8n8k4_f16"},
    {"sim:7.5", f16, Precision::ieee, "dot_mma_m16n8k8_f16"},
    {"sim:8.0", f16, Precision::ieee, "dot_mma_m16n8k16_f16"},
    {"sim:8.9", bf16, Precision::ieee, "dot_mma_m16n8k16_bf16"},
    {"sim:9.0", f32, Precision::tf32, "dot_mma_tf32"},
    {"sim:12.0", f32, Precision::tf32x3, "dot_mma_tf32x3"},
};

void check_batches(SuiteContext& context, const TiledDot& dot, int64_t batch_count) {
  fuzz::Case test_case{.about = fmt::format("{} batches on {}", batch_count, dot.kernel),
                       .rig = parse_rig(dot.rig),
                       .f32_default = dot.precision};
  test_case.graphs[0].seed = context.get_seed();
  test_case.graphs[0].nodes = {
      fuzz::make_leaf_node("a", Op::input, {dot.type, {batch_count, 5, 2}}),
      fuzz::make_leaf_node("b", Op::input, {dot.type, {2, 5}}),
      fuzz::make_op_node("c", Op::dot, {"a", "b"})};
  test_case.graphs[0].nodes[2].expect.kernel = dot.kernel;
  context.check_case(test_case);
}

// Checks the last row of a broadcast sum of small integers directly, because the reference would
// need 16 GiB.
void check_outer_sum(SuiteContext& context, int64_t row_count, int64_t column_count) {
  constexpr int64_t kDepth = 4;
  const auto make_integers = [](int64_t count, int64_t period) {
    std::vector<Float16> values(count);
    for (int64_t i = 0; i < count; ++i)
      values[i] = from_float<Float16>(static_cast<float>(i % period));
    return values;
  };
  const std::vector<Float16> left = make_integers(row_count * kDepth, 1021);
  const std::vector<Float16> right = make_integers(column_count * kDepth, 1019);

  Graph graph;
  const NodeId a = graph.add_leaf(Op::input, {f16, {row_count, 1, kDepth}});
  const NodeId b = graph.add_leaf(Op::input, {f16, {column_count, kDepth}});
  const NodeId sum = graph.add(Op::add, {a, b}, {}, {.device = pin_to_gpu(0)});
  const NodeId last_row =
      graph.add(Op::slice, {sum},
                {.start = {row_count - 1, 0, 0}, .stop = {row_count, column_count, kDepth}});
  const NodeId result = graph.add(Op::cast, {last_row}, {.type = f32}, {.device = pin_to_gpu(0)});

  const Rig rig = open_rig(parse_rig("sim:6.1"), {.thread_count = 1});
  Scheduler scheduler(rig.devices());
  std::vector<float> actual(right.size());
  scheduler.run(
      *scheduler.plan(graph),
      {.inputs = {{a, std::as_bytes(std::span(left))}, {b, std::as_bytes(std::span(right))}},
       .outputs = {{result, std::as_writable_bytes(std::span(actual))}}});
  std::vector<float> expected(right.size());
  for (size_t i = 0; i < right.size(); ++i) {
    expected[i] = to_float(left[(row_count - 1) * kDepth + i % kDepth]) + to_float(right[i]);
  }
  context.expect(actual == expected, "large_sum",
                 fmt::format("the last row of a sum of {} values is correct",
                             row_count * column_count * kDepth));
}

}  // namespace

void run_extents_suite(SuiteContext& context) {
  for (const TiledDot& dot : kTiledDots)
    check_batches(context, dot, context.is_quick() ? 600 : 65'537);
  check_outer_sum(context, context.is_quick() ? 33 : 65'537, 8'192);
}

}  // namespace temper::stress

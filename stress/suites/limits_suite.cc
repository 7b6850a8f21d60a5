// The `limits` suite: every limit at N - 1, N and N + 1. It covers Temper's own limits, and those
// at which other schedulers abort.
#include "runtime/base/units.h"
#include "stress/suites/graph_families.h"
#include "stress/suites/suites.h"
#include "stress/suites/workload.h"

namespace temper::stress {
namespace {

using fuzz::Case;

// Returns a chain of `node_count` nodes, which needs 2 * `value_count` floats of memory.
Case make_chain_case(std::string about, uint64_t node_count, int64_t value_count = 4) {
  Case test_case{.about = std::move(about)};
  test_case.graphs[0].nodes = {
      fuzz::make_leaf_node("x", Op::input, {ElementType::f32, {value_count}}),
      fuzz::make_op_node("sum", Op::add, {"x", "x"})};
  test_case.graphs[0].nodes[1].repeat = node_count - 1;
  return test_case;
}

void check_limit(SuiteContext& context, Case test_case, bool exceeds_limit, ErrorCode error) {
  if (exceeds_limit) test_case.graphs[0].expect = {{error}};
  context.check_case(test_case);
}

// `excess` is the graph's requirement minus the limit.
void check_own_limits(SuiteContext& context, int64_t excess) {
  const auto describe_limit = [&](std::string_view limit) {
    return fmt::format("{} {:+}", limit, excess);
  };
  const auto compute_limit = [&](uint64_t required) {
    return required - static_cast<uint64_t>(excess);
  };
  const bool exceeds_limit = excess > 0;

  Case node_limit_case = make_chain_case(describe_limit("limits.nodes"), 1000);
  node_limit_case.limits.nodes = compute_limit(1000);
  check_limit(context, node_limit_case, exceeds_limit, ErrorCode::limit_exceeded);

  Case byte_limit_case = make_chain_case(describe_limit("limits.bytes"), 10, 1024);
  byte_limit_case.limits.bytes = compute_limit(8 * kKiB);
  check_limit(context, byte_limit_case, exceeds_limit, ErrorCode::limit_exceeded);

  Case gpu_memory_case = make_chain_case(describe_limit("GPU memory, with no pin"), 10, 1024);
  gpu_memory_case.rig = parse_rig(fmt::format("sim:8.0@{}", compute_limit(8 * kKiB)));
  context.expect(
      (context.check_case(gpu_memory_case).gpu_node_count == 9) != exceeds_limit, "gpu_placement",
      "the graph is entirely on the GPU if and only if it fits: " + gpu_memory_case.about);
  gpu_memory_case.about = describe_limit("GPU memory");
  gpu_memory_case.graphs[0].nodes[1].device = pin_to_gpu(0);
  check_limit(context, gpu_memory_case, exceeds_limit, ErrorCode::out_of_memory);

  Case rank_case = make_chain_case(describe_limit("rank"), 2);
  rank_case.graphs[0].nodes[0].shape =
      std::vector<int64_t>(kMaxRank + static_cast<size_t>(excess), 2);
  check_limit(context, rank_case, exceeds_limit, ErrorCode::invalid_graph);

  // The valid sizes do not fit in any machine's memory either.
  check_limit(context,
              make_chain_case(describe_limit("a tensor's size"), 2, kMaxTensorBytes / 4 + excess),
              true, exceeds_limit ? ErrorCode::invalid_graph : ErrorCode::out_of_memory);

  if (exceeds_limit || !context.is_quick()) {
    check_limit(context,
                make_chain_case(describe_limit("the default node limit"),
                                Limits().nodes + static_cast<uint64_t>(excess), 0),
                exceeds_limit, ErrorCode::limit_exceeded);
  }
}

void check_other_schedulers_limits(SuiteContext& context, uint64_t offset) {
  for (const uint64_t table_size : {2, 17, 2053, 8209}) {
    Case test_case = make_chain_case(
        fmt::format("{} nodes after a reserve of {}", table_size + offset, table_size + 1),
        table_size + offset);
    test_case.reserved_node_count = table_size + 1;
    context.check_case(test_case);
  }
  context.check_case(make_chain_case("a chain too long to recurse over",
                                     context.select_size(16'199, 130'999) + offset));

  const auto check_family = [&](std::string_view about, Family family, std::string_view rig,
                                const FamilyOptions& options) {
    context.check_case(make_case(make_graph(family, options), rig,
                                 fmt::format("{}, {} nodes on {}", about, options.node_count, rig),
                                 context.get_seed()));
  };
  check_family("a sum with many free blocks", Family::wide, "cpu",
               {.node_count = 2 * (511 + offset)});
  const auto gpu_count = static_cast<uint32_t>(15 + offset);
  check_family("many devices", Family::chain, fmt::format("sim:{}x8.0", gpu_count),
               {.node_count = 100, .gpu_count = gpu_count});
  // The first level is summed on one GPU, and the remaining levels on the other.
  const uint64_t sum_count = 30 + offset;
  check_family("many inputs to one split", Family::wide, "sim:2x8.0",
               {.node_count = 4 * sum_count - 2, .gpu_count = 2, .nodes_per_split = 3 * sum_count});
}

}  // namespace

void run_limits_suite(SuiteContext& context) {
  for (const int64_t excess : {-1, 0, 1}) {
    check_own_limits(context, excess);
    check_other_schedulers_limits(context, static_cast<uint64_t>(excess + 1));
  }
}

}  // namespace temper::stress

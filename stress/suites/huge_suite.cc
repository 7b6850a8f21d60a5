// The `huge` suite: graphs of every family, with up to ten million nodes.
#include "stress/suites/graph_families.h"
#include "stress/suites/suites.h"
#include "stress/suites/workload.h"

namespace temper::stress {

void run_huge_suite(SuiteContext& context) {
  const uint64_t max_node_count = context.select_size(100'000, 10'000'000);
  for (const Family family : kFamilies) {
    const std::string name(get_name(family));
    // A case takes about 500 bytes for each node that it lists explicitly.
    FamilyOptions options{context.select_size(2'000, 200'000), 2, 4, 16, context.get_seed()};
    context.check_case(make_case(make_graph(family, options), "cpu", name, context.get_seed()));
    options.node_count = max_node_count;
    check_self_consistency(context, make_graph(family, options), "cpu", name);
  }

  // `repeat` lists no nodes explicitly, so the reference can check every node at full size.
  fuzz::Case chain{.about = "repeated sum", .reserved_node_count = 64};
  chain.graphs[0].nodes = {fuzz::make_leaf_node("x", Op::input, {ElementType::f32, {4}}),
                           fuzz::make_op_node("sum", Op::add, {"x", "x"})};
  chain.graphs[0].nodes[1].repeat = max_node_count;
  context.check_case(chain);
}

}  // namespace temper::stress

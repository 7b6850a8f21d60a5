#include "fuzz/generate/mutate.h"

#include <algorithm>
#include <cmath>

#include "fuzz/case/adjacency_list.h"
#include "fuzz/generate/generate.h"
#include "fuzz/generate/malformed.h"
#include "fuzz/generate/models.h"
#include "fuzz/generate/rigs.h"
#include "fuzz/generate/rules.h"

namespace temper::fuzz {
namespace {

// Work is measured in values read and written, plus a fixed cost per node.
constexpr double kMaxWork = 2e5;
constexpr double kWorkPerNode = 300;

void add_random_node(Random& random, CaseGraph& graph) {
  GraphBuilder builder(random, Features(), draw_log_uniform(random, 8, 255));
  const size_t count = graph.nodes.size() + 1;
  builder.extend_graph(std::move(graph.nodes), fmt::format("m{}_", random.next_below(1000)));
  add_nodes(builder, count);
  graph.nodes = std::move(builder.get_nodes());
}

// Keeps only the ancestors of a random subset of the outputs.
void prune_graph(Random& random, CaseGraph& graph) {
  const AdjacencyList adjacency(graph.nodes);
  std::vector<size_t> roots = {random.next_below(graph.nodes.size())};
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    if (adjacency.consumers[node].empty() && random.next_bool(0.5)) roots.push_back(node);
  }
  graph.nodes = select_nodes(graph.nodes, adjacency.mark_ancestors(std::move(roots)));
}

void mutate_node(Random& random, CaseNode& node) {
  if (node.op == get_name(Op::dot) && random.next_bool(0.5)) {
    node.precision = pick_one(random, {Precision::ieee, Precision::tf32, Precision::tf32x3});
  } else if (random.next_bool(0.5)) {
    node.device = static_cast<Pin>(random.next_in_range(-2, 3));
  } else if (!node.inputs.empty()) {
    node.repeat = static_cast<uint64_t>(draw_log_uniform(random, 1, 10'000));
  } else if (node.op == get_name(Op::input) && !node.values) {
    node.fill = static_cast<Fill>(random.next_in_range(0, static_cast<int64_t>(kLastFill)));
  }
}

// Changes one extent of `example`. Axes that must agree have equal extents, so all axes with that
// extent change together.
void resize_axes(Random& random, CaseGraph& graph, const CaseNode& example) {
  if (!example.shape || example.shape->empty()) return;
  const int64_t from = random.choose(*example.shape);
  const int64_t to = draw_log_uniform(random, 1, 300);
  for (CaseNode& node : graph.nodes) {
    if (!node.shape || std::ranges::count(*node.shape, from) == 0) continue;
    std::ranges::replace(*node.shape, from, to);
    node.values.reset();
  }
}

void mutate_graph(Random& random, CaseGraph& graph) {
  const uint64_t change = graph.nodes.empty() ? 0 : random.next_below(8);
  const size_t node = random.next_below(graph.nodes.size());
  switch (change) {
    case 1: perturb_graph(random, graph); break;
    case 2:
    case 3: prune_graph(random, graph); break;
    case 4: mutate_node(random, graph.nodes[node]); break;
    case 5: resize_axes(random, graph, graph.nodes[node]); break;
    case 6: graph.seed = random.next_below(1000); break;
    default: add_random_node(random, graph);
  }
}

void mutate_settings(Random& random, Case& test_case) {
  switch (random.next_below(7)) {
    case 0:
      test_case = {.graphs = std::move(test_case.graphs),
                   .model = std::move(test_case.model),
                   .sampler = std::move(test_case.sampler),
                   .tokenizer = std::move(test_case.tokenizer)};
      break;
    case 1: test_case.rig = draw_simulated_rig(random, Features()); break;
    case 2: draw_gpu_quirks(random, Features(), test_case); break;
    case 3: draw_fault(random, test_case); break;
    case 4:
      test_case.reserved_node_count = static_cast<uint64_t>(draw_log_uniform(random, 1, 8192));
      break;
    case 5:
      if (test_case.has_graphs()) test_case.graphs.push_back(test_case.graphs.front());
      break;
    default: test_case.graphs.resize(1);
  }
}

double estimate_work(const CaseGraph& graph) {
  const AdjacencyList adjacency(graph.nodes);
  const auto types = infer_types(graph.nodes, adjacency);
  const auto get_value_count = [&](size_t node) {
    return types[node] ? static_cast<double>(types[node]->get_element_count()) : 0;
  };
  // An empty tensor may still have a long axis that a loop iterates over.
  const auto get_extent_product = [&](size_t node) {
    double product = 1;
    for (const int64_t extent : types[node].value_or(TensorType{}).shape) {
      product *= static_cast<double>(std::max<int64_t>(extent, 1));
    }
    return product;
  };
  double work = 0;
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    double work_per_repeat = kWorkPerNode + get_extent_product(node);
    for (const size_t input : adjacency.inputs[node]) {
      // A matmul does about sqrt(operand size) multiply-adds per result value.
      work_per_repeat +=
          get_value_count(input) + get_value_count(node) * std::sqrt(get_value_count(input)) / 16;
    }
    if (graph.nodes[node].op == get_name(Op::attention) && types[node]) {
      // Each query may read every position of the page tables.
      const auto page_size = static_cast<double>(types[adjacency.inputs[node][1]]->shape[2]);
      work_per_repeat +=
          get_value_count(node) * get_value_count(adjacency.inputs[node][3]) * page_size / 16;
    }
    work += work_per_repeat * static_cast<double>(graph.nodes[node].repeat);
  }
  return work;
}

double estimate_work(const ModelCase& model) {
  const auto to_double = [](uint64_t number) { return static_cast<double>(number); };
  const double attention_size =
      to_double(model.kv_head_count) * to_double(model.group_size + 1) * to_double(model.head_dim);
  const double weight_count = to_double(model.hidden_size) *
                              (to_double(model.layer_count) *
                                   (2 * attention_size + 3 * to_double(model.intermediate_size)) +
                               to_double(model.vocabulary_size));
  double token_count = to_double(model.verified_token_count);
  for (const TraceRequest& request : model.requests) {
    token_count +=
        to_double(request.prompt.size() + std::min(request.max_tokens, model.context_length));
  }
  return weight_count * (1 + token_count / 16) +
         to_double(model.sequence_count) * to_double(model.context_length + model.page_size) *
             attention_size;
}

}  // namespace

void mutate_case(Random& random, Case& test_case) {
  if (random.next_bool(0.25)) {
    mutate_settings(random, test_case);
  } else if (test_case.model) {
    mutate_model(random, *test_case.model);
  } else if (!test_case.has_graphs()) {
    test_case.graphs.front().seed = random.next_below(1000);
  } else {
    mutate_graph(random, test_case.graphs[random.next_below(test_case.graphs.size())]);
  }
  test_case.about.clear();
  for (CaseGraph& graph : test_case.graphs) {
    for (CaseNode& node : graph.nodes) node.expect = {};
    graph.expect = {Outcome{}};
    if (test_case.has_graphs()) graph.permit_outcome({ErrorCode::invalid_graph});
    graph.expected_error_node.reset();
    permit_resource_errors(test_case, graph);
  }
}

bool is_affordable(const Case& test_case) {
  double work = test_case.model ? estimate_work(*test_case.model) : 0;
  if (const auto& sampler = test_case.sampler) {
    work += static_cast<double>((sampler->vocabulary_size + sampler->history_length) *
                                sampler->draw_count);
  }
  if (const auto& tokenizer = test_case.tokenizer) {
    work += 20 * static_cast<double>(tokenizer->merge_count + tokenizer->filler_count +
                                     tokenizer->text.size());
  }
  for (const CaseGraph& graph : test_case.graphs) {
    if (graph.rerun_milliseconds > 0) return false;
    work += kWorkPerNode + estimate_work(graph);
  }
  const bool is_local =
      test_case.rig.kind == RigKind::cpu || test_case.rig.kind == RigKind::simulated;
  return work <= kMaxWork && is_local && test_case.rig.get_gpu_count() <= 128 &&
         test_case.thread_count <= 8 && test_case.reserved_node_count <= 1'000'000;
}

}  // namespace temper::fuzz

#include "fuzz/generate/huge.h"

#include <algorithm>
#include <deque>

#include "fuzz/generate/rules.h"

namespace temper::fuzz {
namespace {

// A node written out in the case costs this many times more to serialize, send and check than a
// repeat.
constexpr int64_t kCaseNodeCost = 8;

Value add_input(GraphBuilder& builder, int64_t width) {
  return builder.add_leaf(Op::input, {ElementType::f32, {width}}, Fill::integers);
}

Value add_sum(GraphBuilder& builder, const Value& left, const Value& right) {
  return builder.add_op(Op::add, {left, right}, left);
}

// Adds a chain of about `count` nodes in a few long segments, each with its own device pin.
void add_repeated_chain(GraphBuilder& builder, int64_t count) {
  const Value input = add_input(builder, builder.get_random().next_in_range(1, 8));
  const int64_t segment_count = draw_log_uniform(builder.get_random(), 1, 32);
  Value last = input;
  for (int64_t segment = 0; segment < segment_count; ++segment) {
    last = add_sum(builder, last, input);
    builder.get_node(last).repeat = static_cast<uint64_t>(count / segment_count + 1);
    // A simulated kernel launch costs several times as much as all other work for a node.
    if (builder.get_features().has(Feature::pins) && builder.get_random().next_bool(0.6)) {
      builder.get_node(last).device = Pin::host;
    }
  }
}

// Adds a chain of `count` nodes that changes device, and so starts a split, at every node.
void add_alternating_device_chain(GraphBuilder& builder, int64_t count) {
  const Value input = add_input(builder, 4);
  const int64_t device_count = draw_log_uniform(builder.get_random(), 2, 40);
  Value last = input;
  for (int64_t node = 0; node < count; ++node) {
    last = add_sum(builder, last, input);
    const auto gpu = static_cast<int32_t>(node % device_count - 1);
    if (builder.get_features().has(Feature::pins))
      builder.get_node(last).device = gpu < 0 ? Pin::host : pin_to_gpu(gpu);
  }
}

// Adds a sum of many simultaneously live values. A tree sum leaves that many free blocks in an
// arena; a sequential sum gives one split that many inputs.
void add_fan_in(GraphBuilder& builder, int64_t count) {
  Random& random = builder.get_random();
  const bool is_tree = random.next_bool(0.5);
  const bool are_terms_computed = random.next_bool(0.5);
  const int64_t width = random.next_in_range(1, 40);
  std::deque<Value> terms;
  for (int64_t term = 0; term < count / (are_terms_computed ? 3 : 2); ++term) {
    const Value input = add_input(builder, width);
    terms.push_back(are_terms_computed ? add_sum(builder, input, input) : input);
  }
  while (terms.size() > 1) {
    const Value sum = add_sum(builder, terms[0], terms[1]);
    terms.erase(terms.begin(), terms.begin() + 2);
    terms.insert(is_tree ? terms.end() : terms.begin(), sum);
  }
}

}  // namespace

std::vector<CaseNode> draw_huge_graph(Random& random, const Features& features,
                                      int64_t max_node_count) {
  const uint64_t topology = features.has(Op::add) ? random.next_below(5) : 0;
  const bool is_chain = topology > 2;
  // Table sizes tend to be powers of two, so half of the counts are just above one.
  int64_t count = draw_log_uniform(random, max_node_count / (is_chain ? 8 : 32), max_node_count);
  if (random.next_bool(0.5)) {
    count = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(count))) +
            random.next_in_range(0, 64);
  }
  GraphBuilder builder(random, features, 8);
  if (topology == 0) {
    add_nodes(builder, static_cast<size_t>(count / kCaseNodeCost / 4));
  } else if (topology == 1) {
    add_alternating_device_chain(builder, count / kCaseNodeCost);
  } else if (topology == 2) {
    add_fan_in(builder, count / kCaseNodeCost);
  } else {
    add_repeated_chain(builder, count);
  }
  return std::move(builder.get_nodes());
}

}  // namespace temper::fuzz

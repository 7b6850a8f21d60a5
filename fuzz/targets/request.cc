#include "fuzz/targets/request.h"

#include <algorithm>

#include "fuzz/case/fill.h"
#include "fuzz/case/hex.h"
#include "fuzz/targets/index_operands.h"
#include "reference/check_output.h"
#include "runtime/base/arithmetic.h"
#include "runtime/base/machine.h"
#include "runtime/base/random.h"
#include "runtime/base/units.h"
#include "runtime/gpu/sim/device_model.h"
#include "runtime/graph/attribute_schema.h"
#include "runtime/graph/views.h"

namespace temper::fuzz {
namespace {

// The response to a traced run contains every value, and must stay within the limits of
// JsonDocument.
constexpr uint64_t kMaxNodeCount = 1'000'000;
constexpr uint64_t kMaxHexadecimalBytes = 64 * kMiB;
constexpr uint64_t kLeafAlignment = 64;

template <class... Arguments>
[[noreturn]] void throw_unsupported(fmt::format_string<Arguments...> reason,
                                    Arguments&&... arguments) {
  fail(ErrorCode::unsupported, reason, std::forward<Arguments>(arguments)...);
}

void require_supported_settings(const Case& test_case, const Description& target) {
  if (test_case.faults != Faults{} || test_case.limits.nodes != Limits{}.nodes ||
      test_case.limits.bytes != Limits{}.bytes) {
    throw_unsupported("external targets do not support faults and limits");
  }
  if (test_case.model) throw_unsupported("external targets do not support model cases");
  if (!test_case.has_graphs()) throw_unsupported("external targets run only graphs");
  if (test_case.get_node_count() > kMaxNodeCount)
    throw_unsupported("the case has over {} nodes", kMaxNodeCount);
  if (!target.has_cpu && test_case.rig.kind == RigKind::cpu) {
    throw_unsupported("{} requires a GPU, and the case has none", target.name);
  }
  const bool is_sequence = test_case.graphs.size() > 1 && !target.accepts_single_nodes;
  if (is_sequence && !target.supported.has(Feature::sequences)) {
    throw_unsupported("the adapter of {} does not support graph sequences", target.name);
  }
  for (const CaseGraph& graph : test_case.graphs) {
    if (!graph.is_permitted(Outcome{}))
      throw_unsupported("the case expects an error from Temper's runtime");
  }
}

// Returns the inputs of `step`. Only those of type i32 have bytes. Indices that the target computes
// are replaced by the worst that they can be.
std::vector<reference::Tensor> evaluate_index_inputs(const Request& request, const Step& step) {
  std::vector<reference::Tensor> inputs;
  for (const size_t input : step.inputs) {
    std::vector<const Step*> chain = {&request.get_steps()[input]};
    reference::Tensor& value = inputs.emplace_back(reference::Tensor{chain.back()->value.type});
    if (value.type.element != ElementType::i32) continue;
    const auto get_first_input = [&] { return &request.get_steps()[chain.back()->inputs[0]]; };
    while (get_definition(chain.back()->op).kind == OpKind::view ||
           (chain.back()->op == Op::cast &&
            get_first_input()->value.type.element == ElementType::i32)) {
      chain.push_back(get_first_input());
    }
    value = chain.back()->value;
    if (!chain.back()->is_leaf()) {
      const int64_t worst =
          chain.back()->op == Op::top_k ? get_first_input()->value.type.shape.back() - 1 : -1;
      value = reference::encode(
          value.type, std::vector(value.type.get_element_count(), static_cast<double>(worst)));
    }
    for (auto view = chain.rbegin() + 1; view != chain.rend(); ++view) {
      const reference::TensorRef source = value;
      value = reference::evaluate((*view)->op, request.get_attributes(**view), {&source, 1});
    }
  }
  return inputs;
}

// Converts the negative axes in `attributes`, of a node whose result has `rank`, to non-negative
// ones.
void normalize_axes(Attributes& attributes, size_t rank) {
  const auto axis_count = static_cast<int64_t>(rank);
  // NOLINTNEXTLINE(modernize-loop-convert): the iterators of Extents are read-only.
  for (size_t index = 0; index < attributes.axes.size(); ++index) {
    if (attributes.axes[index] < 0) attributes.axes[index] += axis_count;
  }
  if (attributes.axis < 0) attributes.axis += axis_count;
}

Extents normalize_start(const TensorType& input, const Extents& start) {
  Extents first = slice_layout(Layout::make_contiguous(input), start, input.shape).shape;
  for (size_t axis = 0; axis < first.size(); ++axis) first[axis] = input.shape[axis] - first[axis];
  return first;
}

void add_rig(JsonObjectText& request, const RigSpec& rig) {
  std::vector<int> gpu_list;
  for (const GpuGroup& group : rig.gpu_groups) {
    gpu_list.insert(gpu_list.end(), group.count,
                    rig.kind == RigKind::simulated
                        ? gpu::sim::find_device_model(group.device)->capability.get_sm_version()
                        : parse_cuda_gpu(group.device).ordinal);
  }
  const std::string text = to_string(rig);
  request.add_member("rig", text.substr(0, text.find(':')))
      .add_member("cards", JsonText::make_array(gpu_list));
}

JsonText to_json_value(float number) { return number; }
JsonText to_json_value(int64_t number) { return number; }
JsonText to_json_value(const Extents& values) { return JsonText::make_array(values); }
template <class Enum>
JsonText to_json_value(Enum value) {
  return get_name(value);
}

}  // namespace

Request::Request(const Case& test_case, const Description& target, uint64_t memory_limit)
    : test_case_(test_case),
      target_(target),
      f32_default_(test_case.f32_default ? *test_case.f32_default
                                         : read_default_precision().value_or(Precision::ieee)),
      memory_limit_(memory_limit) {
  require_supported_settings(test_case, target);
  for (const CaseGraph& graph : test_case.graphs) {
    Analysis analysis;
    try {
      graphs_.push_back(
          resolve_names(std::vector<NamedNode>(graph.nodes.begin(), graph.nodes.end())));
      for (size_t node = 0; node < graph.nodes.size(); ++node) {
        if (graph.nodes[node].output) graphs_.back().graph.mark_as_output(graphs_.back().ids[node]);
      }
      analysis = analyze_graph(graphs_.back().graph);
    } catch (const Error& error) {
      throw_unsupported("only valid graphs are sent: {}", error.what());
    }
    std::vector<Step> steps = make_steps(graphs_.size() - 1, analysis);
    if (target.accepts_single_nodes) {
      add_single_nodes(std::move(steps));
    } else {
      add_graph(std::move(steps));
    }
  }
  if (steps_.empty()) throw_unsupported("the case has none of the ops of {}", target.name);
  for (Step& step : steps_) {
    require_support(step);
    step.offset = leaf_byte_count_;
    leaf_byte_count_ += round_up(step.value.bytes.size(), kLeafAlignment);
  }
}

const Attributes& Request::get_attributes(const Step& step) const {
  return graphs_[step.graph].graph.get_attributes(step.node);
}

Precision Request::get_precision(const Step& step) const {
  return graphs_[step.graph].graph.get_precision(step.node).value_or(f32_default_);
}

const std::string& Request::get_node_id(const Step& step) const {
  return get_case_node(step.graph, step.node).id;
}

std::string Request::describe_step(const Step& step) const {
  return (graphs_.size() > 1 ? fmt::format("graph {}: ", step.graph + 1) : "") +
         graphs_[step.graph].graph.describe(step.node);
}

bool Request::has_unexposed_step(Run run) const {
  return std::ranges::any_of(
      steps_, [&](const Step& step) { return !step.is_leaf() && !step.is_returned(run); });
}

const CaseNode& Request::get_case_node(size_t graph, NodeId node) const {
  const std::vector<NodeId>& ids = graphs_[graph].ids;
  const auto index = static_cast<size_t>(std::ranges::lower_bound(ids, node) - ids.begin());
  return test_case_.graphs[graph].nodes[index];
}

void Request::add_to_byte_count(const TensorType& type) {
  byte_count_ += type.get_size_bytes();
  if (!target_.uses_shared_memory && byte_count_ > kMaxHexadecimalBytes) {
    throw_unsupported(
        "the case has over {} of values, and the adapter of {} does not declare `shared_memory`",
        format_bytes(kMaxHexadecimalBytes), target_.name);
  }
  if (byte_count_ > memory_limit_) {
    throw_unsupported("the case has over {} of values, which is the limit that --memory sets",
                      format_bytes(memory_limit_));
  }
}

// Returns the steps of `graph`. Their input indices are relative to the graph's first step.
std::vector<Step> Request::make_steps(size_t graph, const Analysis& analysis) {
  std::vector<Step> steps;
  std::vector<size_t> step_by_node(analysis.order.size());
  for (const NodeId node : analysis.order) {
    const TensorType& type = analysis.get_layout(node);
    add_to_byte_count(type);
    step_by_node[to_index(node)] = steps.size();
    Step& step =
        steps.emplace_back(Step{graph, node, graphs_[graph].graph.get_node(node).op, {}, {type}});
    for (const NodeId input : graphs_[graph].graph.get_inputs(node)) {
      step.inputs.push_back(step_by_node[to_index(input)]);
    }
    // The choice depends on the id, so that it survives the reducer's removal of other nodes.
    step.is_in_partial_run =
        !step.is_leaf() && Random(~test_case_.graphs[graph].seed, get_node_id(step)).next_bool(0.5);
    step.is_output = !step.is_leaf() && analysis.get_signature(node).is_output;
    if (step.is_leaf())
      step.value = fill_leaf(get_case_node(graph, node), test_case_.graphs[graph].seed);
  }
  return steps;
}

void Request::add_graph(std::vector<Step> steps) {
  const size_t first = steps_.size();
  for (Step& step : steps) {
    for (size_t& input : step.inputs) input += first;
    steps_.push_back(std::move(step));
  }
}

void Request::add_single_nodes(std::vector<Step> steps) {
  for (Step& step : steps) {
    if (step.is_leaf()) continue;
    std::vector<reference::TensorRef> values;
    values.reserve(step.inputs.size());
    for (const size_t input : step.inputs) values.push_back(steps[input].value);
    if (target_.supported.has(step.op)) {
      Step single{step.graph, step.node, step.op, {}, {step.value.type}, true};
      for (const size_t input : step.inputs) {
        const Step& producer = steps[input];
        add_to_byte_count(producer.value.type);
        single.inputs.push_back(steps_.size());
        steps_.push_back({producer.graph,
                          producer.node,
                          producer.op == Op::weights ? producer.op : Op::input,
                          {},
                          producer.value});
      }
      steps_.push_back(std::move(single));
    }
    step.value = reference::evaluate(step.op, get_attributes(step), values);
  }
}

void Request::require_support(const Step& step) const {
  const Features& supported = target_.supported;
  const TensorType& type = step.value.type;
  const auto throw_missing_support = [&](std::string_view what) {
    throw_unsupported("the adapter of {} does not support {}, which {} needs", target_.name, what,
                      describe_step(step));
  };
  if (!supported.has(step.op)) throw_missing_support(get_name(step.op));
  if (!supported.has(type.element)) throw_missing_support(get_name(type.element));
  if (type.get_rank() > target_.max_rank)
    throw_missing_support(fmt::format("rank {}", type.get_rank()));
  if (type.get_element_count() == 0 && !supported.has(Feature::empty_extents))
    throw_missing_support("empty tensors");
  if (get_attributes(step).softcap != 0 && !supported.has(Feature::softcap))
    throw_missing_support("softcap");
  if (step.inputs.size() > get_sinks_position(step.op) && !supported.has(Feature::sinks))
    throw_missing_support("sinks");
  if (!step.is_leaf() && !supported.has(Feature::integer_operands) &&
      has_integer_operands(step.op,
                           steps_[step.inputs[step.op == Op::where ? 1 : 0]].value.type.element,
                           type.element)) {
    throw_missing_support("integer operands");
  }
  if (has_index_operands(step.op) && !supported.has(Feature::out_of_range_indices) &&
      has_out_of_range_indices(step.op, get_attributes(step), evaluate_index_inputs(*this, step))) {
    throw_missing_support("out-of-range indices");
  }
}

JsonObjectText Request::to_json(const Step& step, Run run) const {
  JsonObjectText node{{"op", get_name(step.op)},
                      {"in", JsonText::make_array(step.inputs)},
                      {"type", get_name(step.value.type.element)},
                      {"shape", JsonText::make_array(step.value.type.shape)},
                      {"graph", step.graph}};
  if (step.is_returned(run)) node.add_member("output", true);
  const Pin pin = graphs_[step.graph].graph.get_node(step.node).device;
  if (pin == Pin::host) node.add_member("device", "cpu");
  if (pin > Pin::none) node.add_member("device", static_cast<int32_t>(pin));
  if (step.is_leaf() && target_.uses_shared_memory)
    return node.add_member("offset", step.offset).add_member("size", step.value.bytes.size());
  if (step.is_leaf())
    return node.add_member("data", JsonText::from_serialized('"' + to_hex(step.value.bytes) + '"'));

  Attributes attributes = get_attributes(step);
  normalize_axes(attributes, step.value.type.get_rank());
  if (step.op == Op::slice) {
    attributes.start = normalize_start(steps_[step.inputs[0]].value.type, attributes.start);
  }
  for_each_attribute([&](const auto& field) {
    if (field.kind == AttributeKind::result || !reads_attribute(step.op, field.name)) return;
    if (field.is_omitted(attributes)) return;
    node.add_member(field.name, to_json_value(attributes.*field.value));
  });
  if (reads_attribute(step.op, "precision"))
    node.add_member("precision", get_name(get_precision(step)));
  return node;
}

JsonObjectText Request::to_json(std::string_view task, Run run) const {
  JsonObjectText request{
      {"task", task},
      {"seed", test_case_.graphs.front().seed},
      {"threads", test_case_.thread_count == 0 ? get_usable_core_count() : test_case_.thread_count},
      {"reserve", run != Run::traced ? test_case_.reserved_node_count : 0}};
  add_rig(request, test_case_.rig);
  std::vector<JsonText> nodes;
  nodes.reserve(steps_.size());
  for (const Step& step : steps_) nodes.push_back(to_json(step, run));
  request.add_member("nodes", JsonText::make_array(nodes));
  return request;
}

void Request::write_leaves(const TensorFile& file) const {
  file.reset(leaf_byte_count_);
  for (const Step& step : steps_) file.write(step.offset, step.value.bytes);
}

}  // namespace temper::fuzz

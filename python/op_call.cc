#include "python/op_call.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "fuzz/case/fill.h"
#include "fuzz/check/trace_result.h"
#include "fuzz/generate/rules.h"
#include "fuzz/targets/index_operands.h"
#include "fuzz/trace/contract.h"
#include "reference/propagation.h"
#include "reference/sample.h"
#include "runtime/base/thread_pool.h"

namespace temper::python {
namespace {

using reference::Tensor;
using reference::TensorRef;

constexpr uint64_t kSampleBudget = 10'000'000;  // In nanoseconds.

bool is_narrow_float(ElementType type) { return is_any_float(type) && type != ElementType::f32; }
bool is_matmul(Op op) { return op == Op::dot || op == Op::linear; }

Tensor convert_to_f32(const TensorRef& tensor) {
  return reference::encode({ElementType::f32, tensor.type.shape}, reference::decode(tensor));
}

// Returns the result type of `call`, after converting narrow floats to f32 if `is_widened`.
TensorType infer_type(const OpCall& call, std::span<const TensorRef> inputs, bool is_widened) {
  std::vector<TensorType> types;
  for (const TensorRef& input : inputs) {
    TensorType& type = types.emplace_back(input.type);
    if (is_widened && is_narrow_float(type.element)) type.element = ElementType::f32;
  }
  return infer_result_type(call.op, types, call.attributes);
}

std::optional<ElementType> try_infer_element_type(const OpCall& call,
                                                  std::span<const TensorRef> inputs,
                                                  bool is_widened) {
  try {
    return infer_type(call, inputs, is_widened).element;
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool may_round_to(ElementType type, std::span<const TensorRef> inputs) {
  return is_narrow_float(type) && std::ranges::any_of(inputs, [&](const TensorRef& input) {
           return input.type.element == type || (is_float8(input.type.element) && !is_float8(type));
         });
}

reference::Verdict check_values(const OpCall& call, reference::Operation operation,
                                const TensorRef& output, const CheckOptions& options) {
  const std::span<const TensorRef> inputs = operation.inputs;
  const ElementType output_type = output.type.element;
  const reference::SampleOptions sample{
      .budget = is_matmul(call.op) && !options.is_exhaustive ? kSampleBudget : 0};
  const std::optional<ElementType> result_type = try_infer_element_type(call, inputs, false);
  if (result_type == output_type || (result_type && call.op == Op::cast)) {
    return reference::check_sample(operation, output, sample);
  }
  const bool is_rounded = may_round_to(output_type, inputs);
  if (result_type && is_matmul(call.op) && is_rounded && is_float(output_type) &&
      inputs[0].type.element == output_type) {
    operation.relaxations.rounds_products = true;
    return reference::check_sample(operation, convert_to_f32(output), sample);
  }

  const bool yields_f32 = infer_type(call, inputs, true).element == ElementType::f32;
  std::vector<Tensor> storage(inputs.size());
  std::vector<TensorRef> widened(inputs.begin(), inputs.end());
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!is_narrow_float(inputs[index].type.element)) continue;
    storage[index] = convert_to_f32(inputs[index]);
    widened[index] = storage[index];
  }
  operation.inputs = widened;
  if (!is_rounded || !yields_f32) return reference::check_sample(operation, output, sample);
  const reference::BoundedTensor unrounded = reference::propagate_bounds(operation);
  const TensorRef cast_input = unrounded.center;
  const reference::Uncertainty* const uncertainty = &unrounded.uncertainty;
  return reference::check_output({.op = Op::cast,
                                  .attributes = Attributes{.type = output_type},
                                  .inputs = {&cast_input, 1},
                                  .kernel = KernelInfo{},
                                  .uncertainties = {&uncertainty, 1}},
                                 output);
}

fuzz::Features select_features(Op op, const GenerateOptions& options) {
  using enum fuzz::Feature;
  fuzz::Features features;
  features.max_rank = 4;
  for (uint8_t value = 0; value <= static_cast<uint8_t>(fuzz::kLastFeature); ++value) {
    const auto feature = static_cast<fuzz::Feature>(value);
    const bool is_enabled =
        feature == long_extents || feature == broadcasts || feature == realistic_values ||
        feature == softcap || feature == sinks ||
        (feature == integer_operands && is_integral(options.type)) ||
        (feature == empty_extents && options.allows_empty) ||
        ((feature == extreme_values || feature == infinite_masks) && options.allows_non_finite);
    if (!is_enabled) features.disable(feature);
  }
  const bool has_condition = op == Op::where || op == Op::less || op == Op::dense_attention;
  for (const ElementType type : get_element_types()) {
    if (type != options.type && type != ElementType::i32 &&
        (type != ElementType::boolean || !has_condition)) {
      features.disable(type);
    }
  }
  return features;
}

}  // namespace

Op find_op(const std::string& name) {
  const std::optional<Op> op = parse_op(name);
  if (op && get_definition(*op).kind != OpKind::leaf) return *op;
  std::vector<std::string_view> names;
  for (const Op known : fuzz::Features().list_ops()) {
    if (get_definition(known).kind != OpKind::leaf) names.push_back(get_name(known));
  }
  fail(ErrorCode::invalid_graph, "there is no op '{}'; the ops are {}", name,
       fmt::join(names, ", "));
}

OpCall::OpCall(NamedNode node, size_t input_count) : op(find_op(node.op)) {
  node.id = "output";
  node.inputs.assign(input_count, "input");
  const NamedNode nodes[] = {{.id = "input", .op = "input", .shape = std::vector<int64_t>()}, node};
  resolve_names(nodes);
  attributes = resolve_attributes(node);
}

bool OpCall::accepts_inputs(std::span<const TensorRef> inputs) const {
  if (!try_infer_element_type(*this, inputs, true)) return false;
  if (!fuzz::has_index_operands(op)) return true;
  std::vector<Tensor> copies;
  copies.reserve(inputs.size());
  for (const TensorRef& input : inputs) {
    copies.push_back({input.type, {input.bytes.begin(), input.bytes.end()}});
  }
  return !fuzz::has_out_of_range_indices(op, attributes, copies);
}

CheckResult check_call(const OpCall& call, std::span<const TensorRef> inputs,
                       const TensorRef& output, const CheckOptions& options) {
  const fuzz::Contract contract{.f32 = options.precision, .tensor_cores = true};
  const ElementType operand_type = inputs[is_matmul(call.op) ? 1 : 0].type.element;
  const KernelInfo kernel = contract.infer_kernel(
      call.op, operand_type,
      contract.get_permitted_precision(call.op, operand_type, options.precision),
      options.uses_tensor_cores || options.precision != Precision::ieee);
  ThreadPool pool;
  const reference::Verdict verdict = check_values(call,
                                                  {.op = call.op,
                                                   .attributes = call.attributes,
                                                   .inputs = inputs,
                                                   .kernel = kernel,
                                                   .pool = &pool,
                                                   .relaxations = {.tolerance = options.tolerance}},
                                                  output, options);
  CheckResult result{.stats = verdict.stats};
  const reference::ComparisonStats& stats = verdict.stats;
  if (verdict.mismatch) {
    const reference::Mismatch& wrong = *verdict.mismatch;
    const double ratio = std::abs(wrong.got - wrong.expected) / wrong.bound;
    result.is_wrong = true;
    result.message = wrong.message;
    result.stats.worst_ratio = std::isnan(ratio) ? HUGE_VAL : ratio;
  } else if (stats.vacuous_count > 0 && (stats.vacuous_count == stats.element_count ||
                                         (is_matmul(call.op) && fuzz::is_mostly_vacuous(stats)))) {
    result.message = fmt::format(
        "not checked: {} of {} error bounds are as large as their values. Use inputs whose sums "
        "are exact, such as small integers",
        stats.vacuous_count, stats.element_count);
  } else {
    result.passed = true;
    result.message = fmt::format("{} values are within their bounds", stats.element_count);
  }
  return result;
}

GeneratedCall generate_call(Op op, const GenerateOptions& options, uint64_t seed) {
  Random random(seed, "call");
  const fuzz::Features features = select_features(op, options);
  const int64_t max_value_count =
      random.next_bool(0.01) ? 70'000 : fuzz::draw_log_uniform(random, 8, 2048);
  fuzz::GraphBuilder builder(random, features, max_value_count, {.long_matmul_work = 1 << 22});
  fuzz::add_node(builder, op);

  // A rule may compute an operand with other ops.
  std::map<std::string, Tensor> values;
  const std::vector<fuzz::CaseNode>& nodes = builder.get_nodes();
  for (const fuzz::CaseNode& node : std::span(nodes).first(nodes.size() - 1)) {
    std::vector<TensorRef> inputs;
    inputs.reserve(node.inputs.size());
    for (const std::string& id : node.inputs) inputs.push_back(values.at(id));
    values[node.id] =
        inputs.empty() ? fuzz::fill_leaf(node, seed)
                       : reference::evaluate(*parse_op(node.op), resolve_attributes(node), inputs);
  }
  GeneratedCall call{static_cast<const NamedNode&>(nodes.back())};
  for (const std::string& id : nodes.back().inputs) call.inputs.push_back(values.at(id));
  return call;
}

}  // namespace temper::python

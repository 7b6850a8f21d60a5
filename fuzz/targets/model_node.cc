#include "fuzz/targets/model_node.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "fuzz/case/case_file.h"
#include "runtime/base/units.h"

namespace temper::fuzz {
namespace {

// In hexadecimal, this leaves the case within the size that `replay` reads.
constexpr size_t kMaxWeightBytes = 64 * kMiB;

std::optional<int64_t> find_non_finite(const reference::TensorRef& tensor) {
  const std::vector<double> values = reference::decode(tensor);
  const auto found =
      std::ranges::find_if(values, [](double value) { return !std::isfinite(value); });
  return found == values.end() ? std::nullopt : std::optional(found - values.begin());
}

}  // namespace

SharedBytes read_file_range(JsonObject& object) {
  const SharedBytes file = map_file(object.require("path").get_string());
  const uint64_t offset = object.require("offset").get_unsigned();
  const JsonValue size = object.require("size");
  if (offset > file.span.size() || size.get_unsigned() > file.span.size() - offset) {
    size.throw_expected("a range within the file");
  }
  return file.subspan(offset, size.get_unsigned());
}

ModelNode::ModelNode(JsonObject& announcement)
    : case_(parse_case(announcement.require("case").get_string())) {
  for (const JsonValue& item : announcement.require("leaves").get_items()) {
    JsonObject leaf(item);
    leaves_[leaf.require("node").get_unsigned()] = read_file_range(leaf);
  }
  std::map<std::string_view, size_t> index_by_id;
  for (const CaseNode& case_node : get_case_nodes()) {
    const std::optional<Op> op = parse_op(case_node.op);
    if (!op) fail(ErrorCode::invalid_graph, "there is no op '{}'", case_node.op);
    TraceNode node{*op};
    std::vector<TensorType> input_types;
    for (const std::string& id : case_node.inputs) {
      const auto input = index_by_id.find(id);
      if (input == index_by_id.end()) fail(ErrorCode::invalid_graph, "no earlier node is '{}'", id);
      input_types.push_back(types_[input->second]);
      // A valid case quantizes a product's input in a node, but the runtime's kernel got the
      // floats.
      const bool is_quantized = input_types.back().element == ElementType::q8_activation;
      node.inputs.push_back(is_quantized ? nodes[input->second].inputs.at(0) : input->second);
    }
    const size_t index = index_by_id[case_node.id] = nodes.size();
    types_.push_back(infer_result_type(*op, input_types, resolve_attributes(case_node)));
    if (node.inputs.empty() && leaves_[index].span.size() != types_.back().get_size_bytes()) {
      fail(ErrorCode::invalid_graph, "leaf '{}' is {}, but has {} bytes", case_node.id,
           to_string(types_.back()), leaves_[index].span.size());
    }
    nodes.push_back(std::move(node));
  }
  if (nodes.empty() || nodes.back().inputs.empty())
    fail(ErrorCode::invalid_graph, "the case has no op");
}

Attributes ModelNode::get_attributes(size_t node) const {
  return resolve_attributes(get_case_nodes()[node]);
}

reference::Verdict ModelNode::check_output(std::span<const std::byte> output,
                                           const Contract& contract, bool is_on_gpu,
                                           ThreadPool* pool) const {
  const TraceNode& last = nodes.back();
  const ElementType type = types_[last.inputs[last.inputs.size() > 1 ? 1 : 0]].element;
  const Precision precision = is_on_gpu
                                  ? contract.get_permitted_precision(last.op, type, Precision::ieee)
                                  : Precision::ieee;
  const KernelInfo kernel = contract.infer_kernel(last.op, type, precision, is_on_gpu);
  NodeChecker checker(*this, {.contract = contract,
                              .allows_unexposed_nodes = true,
                              .may_use_gpu = is_on_gpu,
                              .pool = pool});
  const reference::TensorRef value{types_.back(), output};
  const NodeVerdict verdict = checker.check_entry({nodes.size() - 1, 0, value, kernel});
  if (!verdict.violation) return {find_overflow(value), verdict.stats};
  return {verdict.violation->mismatch.value_or(
              reference::Mismatch{.message = verdict.violation->message}),
          verdict.stats};
}

std::optional<reference::Mismatch> ModelNode::find_overflow(
    const reference::TensorRef& output) const {
  const std::optional<int64_t> position = find_non_finite(output);
  if (!position) return std::nullopt;
  for (size_t node = 0; node < nodes.size(); ++node) {
    // A mask has -infinity on purpose; weights do not.
    const bool is_activation = nodes[node].op == Op::input || nodes[node].op == Op::state;
    if (is_activation && find_non_finite({types_[node], leaves_.at(node).span}))
      return std::nullopt;
  }
  return reference::Mismatch{
      .message = fmt::format("element {} is not finite, though the activations are: a weight is "
                             "corrupted, or a value is too large for its type",
                             *position),
      .position = *position};
}

Case ModelNode::make_case(int64_t position) const {
  Case result = case_;
  std::vector<CaseNode>& case_nodes = result.graphs.front().nodes;
  for (size_t node = 0; node < nodes.size(); ++node) {
    if (!nodes[node].inputs.empty()) continue;
    const std::span<const std::byte> bytes = leaves_.at(node).span;
    if (nodes[node].op == Op::input) {
      case_nodes[node].values = reference::decode({types_[node], bytes});
    } else if (nodes[node].op == Op::state || bytes.size() <= kMaxWeightBytes) {
      case_nodes[node].data.emplace(bytes.begin(), bytes.end());
    }
  }
  for (size_t node = 0; node < nodes.size(); ++node) trim_weights(node, position, case_nodes);
  return result;
}

// Keeps a window of the first axis of the oversized weights of `consumer`: rows, or experts.
void ModelNode::trim_weights(size_t consumer, int64_t position,
                             std::vector<CaseNode>& case_nodes) const {
  const auto& inputs = nodes[consumer].inputs;
  const auto weights = std::ranges::find_if(inputs, [&](size_t input) {
    return nodes[input].op == Op::weights && leaves_.at(input).span.size() > kMaxWeightBytes;
  });
  if (weights == inputs.end()) return;
  const std::span<const std::byte> bytes = leaves_.at(*weights).span;
  const int64_t extent = types_[*weights].shape[0];
  const size_t stride = bytes.size() / extent;
  const int64_t count = std::max<int64_t>(static_cast<int64_t>(kMaxWeightBytes / stride), 1);
  const int64_t width = types_[consumer].shape.back();
  std::vector<double> no_ids;
  std::vector<double>& ids =
      nodes[consumer].op == Op::linear ? no_ids : case_nodes[inputs.back()].values.value();
  const int64_t needed = ids.empty()
                             ? position % width
                             : static_cast<int64_t>(ids[position / width % std::ssize(ids)]);
  const int64_t first = std::clamp<int64_t>(needed / count * count, 0, extent - count);
  for (double& id : ids)
    id = std::clamp(id - static_cast<double>(first), 0.0, static_cast<double>(count - 1));
  const std::span window = bytes.subspan(first * stride, count * stride);
  case_nodes[*weights].data.emplace(window.begin(), window.end());
  case_nodes[*weights].shape.value().front() = count;
}

}  // namespace temper::fuzz

#include "runtime/schedule/fusion_matcher.h"

#include <algorithm>

namespace temper {
namespace {

using Role = FusionRole;

bool is_activation(Op op) { return op == Op::silu || op == Op::gelu_tanh || op == Op::gelu_erf; }

bool is_leaf(Op op) { return op == Op::input || op == Op::weights || op == Op::state; }

}  // namespace

FusionMatcher::FusionMatcher(const PlanRequest& request, const Analysis& analysis)
    : graph_(request.graph), analysis_(analysis), device_count_(request.devices.size()) {
  is_fusable_by_signature_.reserve(analysis.signatures.size());
  for (const NodeSignature& signature : analysis.signatures) {
    is_fusable_by_signature_.push_back(has_fusable_operands(signature.first_node) ? 1 : 0);
  }
}

// Returns whether the op and the layouts of `node` occur in the pattern.
bool FusionMatcher::has_fusable_operands(NodeId node) const {
  const Op op = graph_.get_node(node).op;
  const Layout& output = analysis_.get_layout(node);
  const auto inputs = graph_.get_inputs(node);
  const auto is_dense = [&](NodeId input) {
    const Layout& layout = analysis_.get_layout(input);
    return layout.is_contiguous() && layout.get_element_count() > 0;
  };
  if (output.get_rank() == 0 || output.get_element_count() == 0 ||
      !std::ranges::all_of(inputs, is_dense)) {
    return false;
  }
  if (op == Op::rms_norm || op == Op::rope || op == Op::cache_write || op == Op::attention) {
    return true;
  }
  if (inputs.empty()) return false;
  const ElementType input_type = analysis_.get_layout(inputs[0]).element;
  if (op == Op::cast) return output.element == ElementType::q8_activation;
  if (op == Op::linear) {
    return input_type == ElementType::f32 || input_type == ElementType::q8_activation;
  }
  return (op == Op::add || op == Op::mul || is_activation(op)) && input_type == ElementType::f32;
}

std::optional<DeviceIndex> FusionMatcher::find_required_device(NodeId node) const {
  if (const auto input = find_colocated_input(graph_, node)) {
    const NodeId owner = analysis_.get_owner(graph_.get_inputs(node)[*input]);
    return resolve_pin(graph_.get_node(owner).device, device_count_);
  }
  const Pin pin = graph_.get_node(node).device;
  return pin == Pin::none ? std::nullopt : std::optional(resolve_pin(pin, device_count_));
}

// An unpinned node is placed on the host only if no GPU has memory for it, so it does not follow
// another node there.
bool FusionMatcher::can_run_on(NodeId node, DeviceIndex device) const {
  if (device_count_ == 1) return true;
  const std::optional<DeviceIndex> required = find_required_device(node);
  return required ? *required == device : device != kHost;
}

const FusionMatch& FusionMatcher::find_match(size_t position, DeviceIndex device) {
  match_.clear();
  branch_ends_.clear();
  linear_input_.reset();
  head_token_count_.reset();
  activation_ = kOutside;
  for (; position < analysis_.order.size(); ++position) {
    MatchedNode next{analysis_.order[position], static_cast<uint32_t>(position)};
    const NodeSignature& signature = analysis_.get_signature(next.node);
    if (signature.is_view || is_leaf(signature.op)) continue;
    if (!is_fusable(signature) || !can_run_on(next.node, device) || !match_node(next)) break;

    const auto index = static_cast<int>(match_.size());
    for (const NodeId input : graph_.get_inputs(next.node)) {
      const int producer = find_producer(input);
      if (producer == kOutside) continue;
      match_[producer].last_reader = static_cast<uint8_t>(index);
      ++match_[producer].read_count;
    }
    match_.push_back(next);
    if (next.role >= Role::quantization) break;
    if (next.role == Role::activation) {
      activation_ = index;
    } else if (next.role >= Role::linear && next.role < Role::activation) {
      if (next.branch == branch_ends_.size()) branch_ends_.emplace_back();
      branch_ends_[next.branch] = index;
    }
  }
  return match_;
}

// Returns the index of the matched node whose memory `input` reads, or kOutside.
int FusionMatcher::find_producer(NodeId input) const {
  const NodeId owner = analysis_.get_owner(input);
  for (int index = static_cast<int>(match_.size()) - 1; index >= 0; --index) {
    if (analysis_.get_owner(match_[index].node) == owner) return index;
  }
  return kOutside;
}

const Layout& FusionMatcher::get_input_layout(const MatchedNode& node, size_t input) const {
  return analysis_.get_layout(graph_.get_inputs(node.node)[input]);
}

bool FusionMatcher::match_node(MatchedNode& node) {
  const Op op = graph_.get_node(node.node).op;
  const auto inputs = graph_.get_inputs(node.node);
  std::array<int, kMaxArity> producers{};
  std::ranges::transform(inputs, producers.begin(),
                         [&](NodeId input) { return find_producer(input); });
  if (op == Op::attention) {
    node.role = Role::attention;
    return activation_ == kOutside && is_branch_end(producers[0], Role::rope);
  }
  if (op == Op::mul && activation_ != kOutside) {
    return match_product(node, producers[0], producers[1]);
  }

  const bool is_binary = op == Op::add || op == Op::mul;
  node.value_input = op == Op::cache_write || (is_binary && producers[1] != kOutside) ? 1 : 0;
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (input != node.value_input && producers[input] != kOutside) return false;
  }
  const int producer = producers[node.value_input];
  const Layout& value = get_input_layout(node, node.value_input);
  const bool is_head_op =
      op == Op::rope || op == Op::cache_write || (op == Op::rms_norm && !branch_ends_.empty());
  if (producer != kOutside) {
    // Only the result of a projection may be reshaped, into heads.
    const Layout& produced = analysis_.get_layout(match_[producer].node);
    const Role role = match_[producer].role;
    const bool is_reshaped_into_heads = is_head_op && role >= Role::linear &&
                                        role <= Role::addition &&
                                        value.get_element_count() == produced.get_element_count();
    if (value.shape != produced.shape && !is_reshaped_into_heads) return false;
  }
  if (op == Op::linear) return match_linear(node, producer);
  if (is_head_op) return match_head_op(node, op, producer);
  if (value.shape != analysis_.get_layout(node.node).shape) return false;
  return branch_ends_.empty() ? match_prologue(node, op, producer)
                              : match_epilogue(node, op, producer);
}

bool FusionMatcher::match_prologue(MatchedNode& node, Op op, int producer) {
  if (producer != static_cast<int>(match_.size()) - 1) return false;
  const auto follows = [&](Role role) { return !match_.empty() && match_.back().role == role; };
  if (op == Op::rms_norm) {
    node.role = Role::row_norm;
    return match_.empty() || follows(Role::input_addition);
  }
  if (op == Op::cast) {
    node.role = Role::input_quantization;
    return !follows(Role::input_activation) && !follows(Role::input_quantization);
  }
  if (is_activation(op)) {
    node.role = Role::input_activation;
    return match_.empty();
  }
  if (get_input_layout(node, 0).shape != get_input_layout(node, 1).shape) return false;
  if (op == Op::mul) {
    node.role = Role::input_product;
    return follows(Role::input_activation);
  }
  node.role = Role::input_addition;
  if (match_.size() != 1 || !follows(Role::row_norm)) return match_.empty();
  match_.back().role = Role::input_norm;
  return true;
}

bool FusionMatcher::match_linear(MatchedNode& node, int producer) {
  const NodeId input = graph_.get_inputs(node.node)[0];
  node.role = Role::linear;
  node.branch = static_cast<uint8_t>(branch_ends_.size());
  if (!branch_ends_.empty()) {
    const size_t max_branch_count = activation_ == kOutside ? kMaxBranchCount : 2;
    return linear_input_ == input && branch_ends_.size() < max_branch_count;
  }
  if (producer != static_cast<int>(match_.size()) - 1 ||
      (producer != kOutside && match_.back().role == Role::input_activation)) {
    return false;
  }
  linear_input_ = input;
  return true;
}

bool FusionMatcher::match_head_op(MatchedNode& node, Op op, int producer) {
  const Layout& value = get_input_layout(node, node.value_input);
  if (value.get_rank() != 3 || activation_ != kOutside) return false;
  const int64_t token_count = value.shape[0];
  if (head_token_count_.value_or(token_count) != token_count) return false;
  head_token_count_ = token_count;
  node.role = op == Op::rms_norm ? Role::head_norm
              : op == Op::rope   ? Role::rope
                                 : Role::cache_write;

  if (branch_ends_.empty() && !match_.empty()) {
    // What seemed to be a prologue may be the norm of the first branch's heads.
    const Layout& normalized = analysis_.get_layout(match_[0].node);
    if (match_.size() != 1 || match_[0].role != Role::row_norm || normalized.get_rank() != 3 ||
        normalized.shape[0] != token_count) {
      return false;
    }
    match_[0].role = Role::head_norm;
    branch_ends_.push_back(0);
  }
  if (producer == kOutside) {
    node.branch = static_cast<uint8_t>(branch_ends_.size());
    return !linear_input_ && branch_ends_.size() < kMaxBranchCount;
  }
  node.branch = match_[producer].branch;
  if (!is_branch_end(producer, Role::rope) || match_[producer].role >= node.role) return false;
  if (!linear_input_) return true;
  const Layout& linear_input = analysis_.get_layout(*linear_input_);
  return linear_input.get_element_count() == token_count * linear_input.shape.back();
}

bool FusionMatcher::match_epilogue(MatchedNode& node, Op op, int producer) {
  if (producer == kOutside) return false;
  if (op == Op::cast) {
    node.role = Role::quantization;
    return match_[producer].role == Role::product;
  }
  node.branch = match_[producer].branch;
  if (op == Op::add) {
    node.role = Role::addition;
    const Layout& result = analysis_.get_layout(node.node);
    const Layout& addend = get_input_layout(node, 1 - node.value_input);
    const bool is_bias = addend.get_rank() > 0 && addend.shape.back() == result.shape.back() &&
                         addend.get_element_count() == result.shape.back();
    return is_branch_end(producer, Role::linear) && match_[producer].read_count == 0 &&
           match_.back().role != Role::product && (is_bias || addend.shape == result.shape);
  }
  node.role = Role::activation;
  return is_activation(op) && activation_ == kOutside && !head_token_count_ &&
         branch_ends_.size() <= 2 && is_branch_end(producer, Role::addition);
}

bool FusionMatcher::match_product(MatchedNode& node, int first_producer, int second_producer) {
  node.role = Role::product;
  node.value_input = first_producer == activation_ ? 0 : 1;
  const int other = first_producer == activation_ ? second_producer : first_producer;
  if (match_.back().role == Role::product || !is_branch_end(other, Role::addition) ||
      (first_producer != activation_ && second_producer != activation_) ||
      match_[other].branch == match_[activation_].branch) {
    return false;
  }
  const Extents& shape = analysis_.get_layout(match_[other].node).shape;
  return analysis_.get_layout(match_[activation_].node).shape == shape &&
         get_input_layout(node, 0).shape == shape && get_input_layout(node, 1).shape == shape;
}

// Returns whether matched node `index` is the last of a branch, and has at most `max_role`.
bool FusionMatcher::is_branch_end(int index, FusionRole max_role) const {
  return std::ranges::find(branch_ends_, index) != branch_ends_.end() &&
         match_[index].role <= max_role;
}

}  // namespace temper

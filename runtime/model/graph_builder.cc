#include "runtime/model/graph_builder.h"

#include "runtime/base/error.h"

namespace temper {

ModelGraph build_graph(const ModelSpec& spec, const CacheLayout& cache, const Placement& placement,
                       const BatchShape& shape, std::optional<int64_t> only_layer) {
  const int64_t end = only_layer ? *only_layer + 1 : spec.config.layer_count;
  return ModelGraphBuilder(spec, cache, placement, shape).build(only_layer.value_or(0), end);
}

ModelGraphBuilder::ModelGraphBuilder(const ModelSpec& spec, const CacheLayout& cache,
                                     const Placement& placement, const BatchShape& shape)
    : spec_(spec), cache_(cache), placement_(placement), shape_(shape) {
  built_.attention.resize(get_config().attention_kinds.size());
}

ModelGraph ModelGraphBuilder::build(int64_t first_layer, int64_t end_layer) && {
  const Architecture& architecture = spec_.architecture;
  const size_t output_stage = get_config().layer_count;

  enter_stage(get_config().tied_output ? std::optional(output_stage) : std::nullopt, "");
  NodeId value =
      first_layer == 0
          ? architecture.build_embedding(*this)
          : get_or_add_input(built_.hidden, "hidden",
                             {ElementType::f32, {shape_.token_count, get_config().hidden_size}});
  for (int64_t layer = first_layer; layer < end_layer; ++layer) {
    enter_stage(layer, make_layer_name(layer, ""));
    value = architecture.build_layer(*this, value);
    built_.layer_outputs.push_back(value);
  }
  enter_stage(output_stage, "");
  const bool is_last = end_layer == get_config().layer_count;
  if (is_last) value = architecture.build_final_norm(*this, value);
  if (is_last && shape_.output_kind == OutputKind::logits) {
    const TensorRole& role =
        get_config().tied_output ? architecture.tensors.front() : kOutputMatrix;
    value = add_matmul("logits", value, add_matrix(role.name));
  }
  if (is_last && shape_.candidate_count > 0) {
    const NodeId tokens = add_op("candidates", Op::top_k, {value}, {.k = shape_.candidate_count});
    built_.graph.mark_as_output(tokens);
    built_.candidate_tokens = tokens;
    value = add_op("candidates.logits", Op::take_along_axis, {value, tokens}, {.axis = -1});
  }
  built_.result = value;
  return std::move(built_);
}

NodeId ModelGraphBuilder::get_tokens() {
  return get_or_add_input(built_.tokens, "tokens", {ElementType::i32, {shape_.token_count}});
}

NodeId ModelGraphBuilder::get_positions() {
  return get_or_add_input(built_.positions, "positions", {ElementType::i32, {shape_.token_count}});
}

NodeId ModelGraphBuilder::add_embedding_lookup(std::string_view role, NodeId ids) {
  return add_op(role, Op::gather, {add_matrix(role), ids});
}

NodeId ModelGraphBuilder::add_first_row(std::string_view role) {
  return add_op(role, Op::slice, {add_parameter(role, ".weight")},
                {.start = {0, 0}, .stop = {1, get_config().hidden_size}});
}

NodeId ModelGraphBuilder::add_linear(std::string_view role, NodeId input) {
  const NodeId projected = add_matmul(role, input, add_matrix(role));
  if (find_tensor(role, ".bias") == nullptr) return projected;
  return add_op(std::string(role) + ".biased", Op::add, {projected, add_parameter(role, ".bias")});
}

NodeId ModelGraphBuilder::add_expert_linear(std::string_view role, NodeId input, NodeId experts) {
  const std::string name(role);
  const bool is_on_host = placement_.host_tensors.contains(prefix_ + name + ".weight");
  expert_pin_ = is_on_host ? Pin::host : placement_.stages[*stage_];
  const NodeId matrix = add_matrix(role);
  const NodeId projected =
      add_op(role, Op::indexed_linear, {add_input_cast(role, input, matrix), matrix, experts});
  const StoredTensor* biases = find_tensor(role, ".bias");
  if (biases == nullptr) return projected;
  const NodeId ids = add_op(name + ".ids", Op::reshape, {experts}, {.shape = {-1}});
  const NodeId rows = add_op(name + ".bias.rows", Op::gather, {add_parameter(role, ".bias"), ids});
  const Extents shape = {-1, get_config().experts.used_count, biases->type.shape.back()};
  return add_op(
      name + ".biased", Op::add,
      {projected, add_op(name + ".bias.by_token", Op::reshape, {rows}, {.shape = shape})});
}

NodeId ModelGraphBuilder::add_rms_norm(std::string_view role, NodeId input) {
  return add_op(role, Op::rms_norm,
                {input, add_parameter(role, ".weight", get_config().norm_weight_offset)},
                {.epsilon = get_config().epsilon});
}

NodeId ModelGraphBuilder::add_layer_norm(std::string_view role, NodeId input) {
  return add_op(role, Op::layer_norm,
                {input, add_parameter(role, ".weight"), add_parameter(role, ".bias")},
                {.epsilon = get_config().epsilon});
}

NodeId ModelGraphBuilder::add_constant(std::string_view name, float value) {
  return get_or_add_leaf({.kind = Leaf::Kind::parameter,
                          .name = std::string(name) + ".constant",
                          .type = {ElementType::f32, {1}},
                          .offset = value});
}

NodeId ModelGraphBuilder::add_scale(std::string_view name, NodeId input, float factor) {
  return add_op(name, Op::mul, {input, add_constant(name, factor)});
}

NodeId ModelGraphBuilder::add_op(std::string_view name, Op op, std::initializer_list<NodeId> inputs,
                                 const Attributes& attributes) {
  const NodeId node = built_.graph.add(op, inputs, attributes, {.device = get_pin()});
  built_.graph.get_names().assign(node, prefix_ + std::string(name));
  return node;
}

NodeId ModelGraphBuilder::add_head_projection(std::string_view role, NodeId input) {
  return add_op(std::string(role) + ".heads", Op::reshape, {add_linear(role, input)},
                {.shape = {shape_.token_count, -1, get_config().head_dim}});
}

NodeId ModelGraphBuilder::add_rope(std::string_view role, NodeId heads) {
  const Rope& settings = get_config().attention_kinds[get_attention_kind()].rope;
  if (settings.frequencies.empty()) return heads;
  const NodeId cos_sin = get_or_add_input(
      built_.attention[get_attention_kind()].cos_sin,
      fmt::format("cos_sin.{}", get_attention_kind()),
      {ElementType::f32, {shape_.token_count, std::ssize(settings.frequencies), 2}});
  return add_op(std::string(role) + ".rope", Op::rope, {heads, cos_sin},
                {.pairing = settings.pairing});
}

NodeId ModelGraphBuilder::add_attention(NodeId queries, NodeId keys, NodeId values) {
  AttentionInputs& inputs = built_.attention[get_attention_kind()];
  const NodeId tables = get_or_add_input(
      inputs.tables, fmt::format("tables.{}", get_attention_kind()),
      {ElementType::i32, {cache_.limits.sequence_count, cache_.limits.get_entry_count()}});
  NodeId ranges = get_or_add_input(inputs.ranges, fmt::format("ranges.{}", get_attention_kind()),
                                   {ElementType::i32, {shape_.token_count, 3}});
  // A pass without output rows needs only the keys and values of its last layer.
  const bool is_unused = is_last_layer() && shape_.output_count == 0;
  if (is_unused) {
    queries =
        add_op("queries.none", Op::slice, {queries},
               {.start = {0, 0, 0}, .stop = {0, get_config().head_count, get_config().head_dim}});
    ranges = add_op("ranges.none", Op::slice, {ranges}, {.start = {0, 0}, .stop = {0, 3}});
  }
  const std::optional<NodeId> sinks = has_tensor("attn_sinks")
                                          ? std::optional(add_parameter("attn_sinks", ".weight"))
                                          : std::nullopt;
  keys = add_cache_write("keys", keys);
  values = add_cache_write("values", values);
  const Attributes attributes{.scale = get_config().attention_scale,
                              .softcap = get_config().attention_softcap};
  const NodeId attended =
      sinks
          ? add_op("attention", Op::attention, {queries, keys, values, tables, ranges, *sinks},
                   attributes)
          : add_op("attention", Op::attention, {queries, keys, values, tables, ranges}, attributes);
  const NodeId joined = add_op("attention.joined", Op::reshape, {attended},
                               {.shape = {-1, get_config().head_count * get_config().head_dim}});
  return is_unused ? joined : select_output_rows("attention.rows", joined);
}

NodeId ModelGraphBuilder::get_residual_rows(NodeId input) {
  return select_output_rows("in.rows", input);
}

void ModelGraphBuilder::enter_stage(std::optional<size_t> stage, std::string prefix) {
  stage_ = stage;
  prefix_ = std::move(prefix);
}

const StoredTensor* ModelGraphBuilder::find_tensor(std::string_view role,
                                                   std::string_view suffix) const {
  const auto found = spec_.tensors.find(fmt::format("{}{}{}", prefix_, role, suffix));
  return found == spec_.tensors.end() ? nullptr : &found->second;
}

NodeId ModelGraphBuilder::get_or_add_input(std::optional<NodeId>& node, std::string name,
                                           const TensorType& type) {
  if (!node) {
    node = built_.graph.add_leaf(Op::input, type);
    built_.graph.get_names().assign(*node, std::move(name));
  }
  return *node;
}

NodeId ModelGraphBuilder::get_or_add_leaf(Leaf leaf) {
  const auto [entry, is_new] = leaves_.try_emplace(prefix_ + leaf.name);
  if (is_new) {
    const Op op = leaf.kind == Leaf::Kind::matrix ? Op::weights : Op::state;
    entry->second =
        add_op(leaf.name, op, {}, {.type = leaf.type.element, .shape = leaf.type.shape});
    leaf.name = entry->first;
    leaf.node = entry->second;
    leaf.stage = stage_;
    leaf.is_expert = expert_pin_.has_value();
    built_.leaves.push_back(std::move(leaf));
  }
  return entry->second;
}

NodeId ModelGraphBuilder::add_matrix(std::string_view role) {
  const StoredTensor* source = find_tensor(role, ".weight");
  return get_or_add_leaf({Leaf::Kind::matrix, std::string(role) + ".weight", source->type, source});
}

NodeId ModelGraphBuilder::add_parameter(std::string_view role, std::string_view suffix,
                                        float offset) {
  const StoredTensor* source = find_tensor(role, suffix);
  return get_or_add_leaf({.kind = Leaf::Kind::parameter,
                          .name = fmt::format("{}{}", role, suffix),
                          .type = {ElementType::f32, source->type.shape},
                          .source = source,
                          .offset = offset});
}

NodeId ModelGraphBuilder::add_input_cast(std::string_view name, NodeId input, NodeId matrix) {
  if (!is_quantized_weight(built_.graph.get_attributes(matrix).type)) return input;
  const auto [entry, is_new] = quantized_.try_emplace(input);
  if (is_new) {
    entry->second =
        add_op(std::string(name) + ".in", Op::cast, {input}, {.type = ElementType::q8_activation});
  }
  return entry->second;
}

NodeId ModelGraphBuilder::add_matmul(std::string_view name, NodeId input, NodeId matrix) {
  return add_op(name, Op::linear, {add_input_cast(name, input, matrix), matrix});
}

NodeId ModelGraphBuilder::add_cache_write(const std::string& name, NodeId heads) {
  const CacheLimits& limits = cache_.limits;
  const Extents shape = {
      limits.get_page_count(get_config().attention_kinds[get_attention_kind()].window),
      get_config().kv_head_count, limits.page_size, get_config().head_dim};
  const NodeId cache = get_or_add_leaf({Leaf::Kind::cache, name + ".cache", {cache_.type, shape}});
  const NodeId slots = get_or_add_input(built_.attention[get_attention_kind()].slots,
                                        fmt::format("slots.{}", get_attention_kind()),
                                        {ElementType::i32, {shape_.token_count}});
  return add_op(name, Op::cache_write, {cache, heads, slots});
}

bool ModelGraphBuilder::is_last_layer() const {
  return *stage_ + 1 == get_config().attention_kind_by_layer.size();
}

NodeId ModelGraphBuilder::select_output_rows(std::string_view name, NodeId input) {
  if (!is_last_layer() || shape_.output_count == shape_.token_count) return input;
  const NodeId rows = this->get_or_add_input(built_.output_rows, "output_rows",
                                             {ElementType::i32, {shape_.output_count}});
  return add_op(name, Op::gather, {input, rows});
}

}  // namespace temper

#include "fuzz/triage/case_builders.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>

#include "runtime/base/arithmetic.h"

namespace temper::fuzz {
namespace {

using enum ElementType;

// Appends `node` to the first graph and returns its id.
std::string append_node(Case& test_case, CaseNode node, Pin pin = Pin::none) {
  node.device = pin;
  return test_case.graphs.front().nodes.emplace_back(std::move(node)).id;
}

CaseNode& get_last_node(Case& test_case) { return test_case.graphs.front().nodes.back(); }

std::string get_next_id(const Case& test_case) {
  return fmt::format("n{}", test_case.graphs.front().nodes.size());
}

std::string add_input(Case& test_case, const TensorType& type, Pin pin = Pin::none) {
  return append_node(test_case, make_leaf_node(get_next_id(test_case), Op::input, type), pin);
}

std::string add_op(Case& test_case, Op op, std::vector<std::string> inputs,
                   Pin pin = pin_to_gpu(0)) {
  return append_node(test_case, make_op_node(get_next_id(test_case), op, std::move(inputs)), pin);
}

void add_chain_across_gpus(Case& test_case, uint64_t node_count) {
  const std::string input = add_input(test_case, {f32, {4, 8}});
  const size_t gpu_count = test_case.rig.get_gpu_count();
  std::string sum = input;
  for (size_t gpu_index = 0; gpu_index < gpu_count; ++gpu_index) {
    sum = add_op(test_case, Op::add, {sum, input}, pin_to_gpu(static_cast<int32_t>(gpu_index)));
    get_last_node(test_case).repeat =
        std::max<uint64_t>((node_count - 1 + gpu_index) / gpu_count, 1);
  }
}

void add_dot(Case& test_case, const Extents& shape, Precision precision) {
  const std::string left = add_input(test_case, {f32, shape});
  add_op(test_case, Op::dot, {left, add_input(test_case, {f32, shape})});
  get_last_node(test_case).precision = precision;
}

// The extents of one op. Each op uses those that it has.
struct OpExtents {
  int64_t row_count;     // Rows of the input, or tokens.
  int64_t width;         // The length of a row, or the head dimension.
  int64_t column_count;  // Columns of a product, rows of a table, or positions.
};

// Replaces `extents` with the shapes of `facts`. Those of an oversized op are halved in turn.
OpExtents apply_logged_shapes(OpExtents extents, const LogFacts& facts) {
  constexpr double kMaxValueCount = 0x1p24;
  constexpr double kMaxMultiplyAddCount = 0x1p30;
  if (facts.shapes.empty() || std::ranges::count(facts.shapes.front(), 0) > 0) return extents;
  const Extents& first = facts.shapes.front();
  extents.row_count = first[first.size() - 2];
  extents.width = first.back();
  for (const Extents& other : std::span(facts.shapes).subspan(1)) {
    if (other[other.size() - 2] == extents.width && other.back() > 0)
      extents.column_count = other.back();
  }
  for (;;) {
    std::array sorted = {&extents.row_count, &extents.width, &extents.column_count};
    std::ranges::sort(sorted, {}, [](const int64_t* extent) { return -*extent; });
    const double value_count = static_cast<double>(*sorted[0]) * static_cast<double>(*sorted[1]);
    if (value_count <= kMaxValueCount &&
        value_count * static_cast<double>(*sorted[2]) <= kMaxMultiplyAddCount)
      return extents;
    *sorted[0] = (*sorted[0] + 1) / 2;
  }
}

// Adds one op, with its operands, on one GPU.
class OpBuilder {
 public:
  OpBuilder(Case& test_case, const LogFacts& facts, OpExtents extents, Pin pin)
      : test_case_(test_case),
        extents_(extents),
        pin_(pin),
        has_model_ops_(facts.library == "ggml" || facts.library.empty()) {
    const auto float_type = std::ranges::find_if(facts.types, is_float);
    if (float_type != facts.types.end()) float_type_ = *float_type;
    weight_type_ = facts.types.empty() ? float_type_ : facts.types.front();
  }

  void add_nodes(Op op) {
    const auto [row_count, width, column_count] = extents_;
    if (op == Op::dot || (!has_model_ops_ && (op == Op::linear || op == Op::indexed_linear))) {
      const std::string left = add_leaf({float_type_, {row_count, width}});
      add_node(Op::dot, {left, add_leaf({float_type_, {width, column_count}})});
    } else if (op == Op::linear || op == Op::indexed_linear) {
      add_linear(op);
    } else if (op == Op::attention) {
      has_model_ops_ ? add_attention() : add_chained_dots();
    } else if (op == Op::gather) {
      const std::string table = add_leaf({float_type_, {column_count, width}});
      add_node(op, {table, add_indices({row_count}, column_count)});
    } else if (op == Op::cache_write) {
      const std::string cache = add_leaf({f16, {1, 1, row_count, width}}, Op::state);
      const std::string rows = add_leaf({f32, {row_count, 1, width}});
      add_node(op, {cache, rows, add_indices({row_count}, row_count)});
    } else if (op == Op::rope) {
      const int64_t pair_count = (width + 1) / 2;
      const std::string rows = add_leaf({f32, {row_count, 1, 2 * pair_count}});
      add_node(op, {rows, add_leaf({f32, {row_count, pair_count, 2}})});
    } else {
      add_row_op(op);
    }
  }

 private:
  std::string add_leaf(const TensorType& type, Op op = Op::input) {
    return append_node(test_case_, make_leaf_node(get_next_id(test_case_), op, type),
                       op == Op::input ? Pin::none : pin_);
  }

  std::string add_node(Op op, std::vector<std::string> inputs) {
    return add_op(test_case_, op, std::move(inputs), pin_);
  }

  // The indices count down from `limit` - 1, and wrap around.
  std::string add_indices(const Extents& shape, int64_t limit) {
    std::vector<double> values(static_cast<size_t>(shape.get_product()));
    for (int64_t index = 0; index < std::ssize(values); ++index) {
      values[index] = static_cast<double>(limit - 1 - index % limit);
    }
    std::string id = add_leaf({i32, shape});
    get_last_node(test_case_).values = std::move(values);
    return id;
  }

  std::string add_cast(const std::string& input, ElementType type) {
    std::string id = add_node(Op::cast, {input});
    get_last_node(test_case_).type = get_name(type);
    return id;
  }

  void add_linear(Op op) {
    constexpr int64_t kExpertCount = 4;
    const int64_t width = round_up(extents_.width, get_block_size(weight_type_));
    std::string rows = add_leaf({f32, {extents_.row_count, width}});
    if (!is_float(weight_type_)) rows = add_cast(rows, q8_activation);
    if (op == Op::linear) {
      add_node(op, {rows, add_leaf({weight_type_, {extents_.column_count, width}}, Op::weights)});
      return;
    }
    const std::string experts =
        add_leaf({weight_type_, {kExpertCount, extents_.column_count, width}}, Op::weights);
    add_node(op, {rows, experts, add_indices({extents_.row_count, 2}, kExpertCount)});
  }

  void add_attention() {
    const int64_t head_dim = round_up(extents_.width, int64_t{16});
    const TensorType cache{f16, {1, 1, extents_.column_count, head_dim}};
    std::vector inputs = {add_leaf({f32, {extents_.row_count, 2, head_dim}}),
                          add_leaf(cache, Op::state), add_leaf(cache, Op::state),
                          add_indices({1, 1}, 1), add_leaf({i32, {extents_.row_count, 3}})};
    std::vector<double>& ranges = get_last_node(test_case_).values.emplace();
    for (int64_t token = 0; token < extents_.row_count; ++token) {
      ranges.insert(ranges.end(), {0, 0, static_cast<double>(extents_.column_count)});
    }
    add_node(Op::attention, std::move(inputs));
    get_last_node(test_case_).scale = 0.125F;
  }

  void add_chained_dots() {
    add_nodes(Op::dot);
    const std::string scores = get_last_node(test_case_).id;
    const std::string weights = add_cast(add_node(Op::softmax, {scores}), float_type_);
    add_node(Op::dot, {weights, add_leaf({float_type_, {extents_.column_count, extents_.width}})});
  }

  // Adds an op whose inputs after the first have the shape of one row.
  void add_row_op(Op op) {
    std::vector inputs = {add_leaf({f32, {extents_.row_count, extents_.width}})};
    while (inputs.size() < get_definition(op).arity)
      inputs.push_back(add_leaf({f32, {extents_.width}}));
    add_node(op, std::move(inputs));
    if (op == Op::cast) get_last_node(test_case_).type = get_name(float_type_);
    if (op == Op::top_k) get_last_node(test_case_).k = std::min<int64_t>(extents_.width, 8);
  }

  Case& test_case_;
  OpExtents extents_;
  Pin pin_;
  bool has_model_ops_;  // Whether the library has `linear` and paged attention.
  ElementType float_type_ = f16;
  ElementType weight_type_;
};

// Adds `op` on one GPU of each kind that the case has.
void add_op_to_each_group(Case& test_case, const LogFacts& facts, Op op, OpExtents extents) {
  constexpr size_t kMaxGroupCount = 8;
  const std::span groups(test_case.rig.gpu_groups);
  uint32_t gpu_index = 0;
  for (const GpuGroup& group : groups.first(std::min(groups.size(), kMaxGroupCount))) {
    OpBuilder(test_case, facts, extents, pin_to_gpu(static_cast<int32_t>(gpu_index))).add_nodes(op);
    gpu_index += group.count;
  }
}

void add_logged_op(Case& test_case, const LogFacts& facts, Op op, OpExtents default_extents) {
  add_op_to_each_group(test_case, facts, op, apply_logged_shapes(default_extents, facts));
}

}  // namespace

void build_table_overflow(Case& test_case, const LogFacts& /*facts*/) {
  test_case.reserved_node_count = 8192;
  add_chain_across_gpus(test_case, 8240);
}

void build_fragmented_arena(Case& test_case, const LogFacts& /*facts*/) {
  std::deque<std::string> terms;
  while (terms.size() < 513) terms.push_back(add_input(test_case, {f32, {8}}));
  for (; terms.size() > 1; terms.erase(terms.begin(), terms.begin() + 2)) {
    terms.push_back(add_op(test_case, Op::add, {terms[0], terms[1]}));
  }
}

void build_many_input_split(Case& test_case, const LogFacts& /*facts*/) {
  std::string sum = add_input(test_case, {f32, {8}}, Pin::host);
  for (int input = 0; input < 32; ++input) {
    sum = add_op(test_case, Op::add, {sum, add_input(test_case, {f32, {8}}, Pin::host)});
  }
}

void build_all_gpu_chain(Case& test_case, const LogFacts& /*facts*/) {
  add_chain_across_gpus(test_case, 2);
}
void build_tensor_core_dot(Case& test_case, const LogFacts& /*facts*/) {
  add_dot(test_case, {32, 32}, Precision::tf32);
}
void build_batched_ieee_dot(Case& test_case, const LogFacts& /*facts*/) {
  add_dot(test_case, {2, 32, 32}, Precision::ieee);
}

void build_old_architecture_dot(Case& test_case, const LogFacts& /*facts*/) {
  test_case.compiled_capability = gpu::Capability{5, 2};
  add_dot(test_case, {32, 32}, Precision::tf32);
}

void build_misaligned_view(Case& test_case, const LogFacts& /*facts*/) {
  const std::string view =
      add_op(test_case, Op::slice, {add_input(test_case, {f16, {64, 65}})}, Pin::none);
  get_last_node(test_case).start = {0, 1};
  get_last_node(test_case).stop = {64, 65};
  add_op(test_case, Op::dot, {view, view});
}

void build_partial_tiles(Case& test_case, const LogFacts& facts) {
  add_logged_op(test_case, facts, facts.op.value_or(Op::dot), {33, 127, 129});
}

void build_grid_overflow(Case& test_case, const LogFacts& facts) {
  constexpr int64_t kRowCount = 65'537;
  if (facts.op.value_or(Op::dot) == Op::dot) {
    add_dot(test_case, {kRowCount, 1, 1}, Precision::ieee);
  } else {
    add_op_to_each_group(test_case, facts, *facts.op, {kRowCount, 2, 2});
  }
}

void build_wide_tiles(Case& test_case, const LogFacts& facts) {
  const Op op = facts.op.value_or(Op::dot);
  const bool has_row_in_shared_memory = op == Op::softmax || op == Op::top_k;
  add_logged_op(test_case, facts, op,
                has_row_in_shared_memory ? OpExtents{2, 65'536, 1} : OpExtents{128, 256, 128});
}

void build_library_product(Case& test_case, const LogFacts& facts) {
  const bool is_linear = facts.op == Op::linear || facts.op == Op::indexed_linear;
  add_logged_op(test_case, facts, is_linear ? *facts.op : Op::dot, {65, 256, 129});
}

void build_boundary_indices(Case& test_case, const LogFacts& facts) {
  add_op_to_each_group(test_case, facts, Op::gather, {257, 64, 257});
}

void build_allocation_failure(Case& test_case, const LogFacts& facts) {
  test_case.faults.fail_allocation = 0;
  build_all_gpu_chain(test_case, facts);
}

}  // namespace temper::fuzz

// Builds a valid random graph node by node, and supplies operands to the per-op rules. Each rule
// computes its result type itself, so the runtime's shape inference is tested and not trusted.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "fuzz/case/case.h"
#include "fuzz/generate/features.h"
#include "fuzz/generate/random_choices.h"

namespace temper::fuzz {

// The result of a node in the graph under construction.
struct Value : TensorType {
  size_t node_index = 0;
  bool is_contiguous = true;  // False if the layout may be strided.
  // Derived from a realistic fill. Further ops on it could overflow or underflow.
  bool has_wide_range = false;
};

using ValueFilter = std::function<bool(const Value&)>;

// Limits on the rare nodes that do far more work than their tensors' sizes suggest. 0 disables
// them.
struct WorkLimits {
  int64_t long_matmul_work = 0;   // In multiply-adds.
  int64_t long_range_length = 0;  // In attention positions.
};

class GraphBuilder {
 public:
  // Tensors have at most about `max_value_count` values, unless a block format needs more.
  GraphBuilder(Random& random, const Features& features, int64_t max_value_count,
               const WorkLimits& limits = {})
      : random_(random), features_(features), max_value_count_(max_value_count), limits_(limits) {}

  // Continues from `nodes`, whose valid nodes become reusable operands. New ids start with
  // `id_prefix`.
  void extend_graph(std::vector<CaseNode> nodes, std::string id_prefix);

  Random& get_random() { return random_; }
  const Features& get_features() const { return features_; }
  int64_t get_max_value_count() const { return max_value_count_; }
  const WorkLimits& get_work_limits() const { return limits_; }
  std::vector<CaseNode>& get_nodes() { return nodes_; }
  CaseNode& get_node(const Value& value) { return nodes_[value.node_index]; }

  // Returns true with `probability` if `feature` is enabled, and false otherwise.
  bool draw_feature(Feature feature, double probability) {
    return features_.has(feature) && random_.next_bool(probability);
  }

  // Returns an extent of at most `limit`, biased toward small values and neighbours of powers of
  // two.
  int64_t draw_extent(int64_t limit);
  // Returns an extent of at most `budget`, and divides `budget` by it.
  int64_t draw_extent_from_budget(int64_t& budget);
  // Returns `rank` extents whose product is at most about `budget`.
  Extents draw_shape(size_t rank, int64_t budget);
  // Returns the maximum number of multiply-adds of an ordinary (not long) matmul.
  int64_t get_max_matmul_work() const {
    return std::min(32 * max_value_count_, std::max<int64_t>(limits_.long_matmul_work, 1024));
  }
  // Occasionally, and at most once per graph, returns the multiply-add count for a long matmul: one
  // that spans several cache blocks of its kernel.
  std::optional<int64_t> draw_long_matmul_work();
  bool has_long_matmul() const { return has_long_matmul_; }
  // Returns M, N and K of a matmul large enough for tiled kernels. K is a multiple of `k_multiple`.
  std::array<int64_t, 3> draw_matmul_extents(int64_t k_multiple = 1);
  size_t draw_rank(size_t min_rank = 0);
  ElementType draw_float_type();
  // Like draw_float_type(), but it may be an FP8 type.
  ElementType draw_any_float_type();
  Fill draw_fill();
  // Returns a fill for scores that a softmax will read.
  Fill draw_mask_fill();
  Pin draw_pin();

  // These append a node. Later operands can read it only after make_reusable().
  Value add_leaf(Op op, const TensorType& type, Fill fill);
  Value add_index_input(const Extents& shape, std::vector<double> values);
  Value add_op(Op op, std::span<const Value> inputs, const TensorType& type);
  Value add_op(Op op, std::initializer_list<Value> inputs, const TensorType& type) {
    return add_op(op, std::span(inputs), type);
  }
  // Has no effect on a value with a wide range, unless extreme values are enabled.
  void make_reusable(const Value& value);

  // Returns a reusable value that satisfies `filter`, biased toward recent ones. It may return
  // nullopt even if one exists.
  std::optional<Value> draw_reusable_value(const ValueFilter& filter);
  // Returns a reusable float value of at least `min_rank`, or else a new input.
  Value draw_float_operand(size_t min_rank = 0);
  // Returns a reusable value of exactly `type`, or else a new input.
  Value draw_operand(const TensorType& type, OpKind consumer_kind);
  // Adds an input of `type`, possibly as a view of a larger or transposed tensor, in any layout
  // that an op of `consumer_kind` accepts.
  Value add_input_operand(const TensorType& type, OpKind consumer_kind, Fill fill);

  // Adds a copy of the node of `value` that differs in one attribute, if its op has such an
  // attribute.
  void add_near_duplicate(const Value& value);

  Value add_permute(const Value& input, const std::vector<int64_t>& axes);
  // `start` and `shape` must lie within `input`.
  Value add_slice(const Value& input, const Extents& start, const Extents& shape);

 private:
  Value append_node(CaseNode node, const TensorType& type, bool has_wide_range);
  std::string get_next_id() const;

  Random& random_;
  Features features_;
  int64_t max_value_count_;
  WorkLimits limits_;
  bool has_long_matmul_ = false;
  std::string id_prefix_ = "n";
  std::vector<CaseNode> nodes_;
  std::vector<Value> reusable_values_;
};

}  // namespace temper::fuzz

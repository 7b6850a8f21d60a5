#include "fuzz/generate/near_duplicates.h"

#include "fuzz/case/adjacency_list.h"
#include "fuzz/generate/random_choices.h"
#include "runtime/graph/analysis.h"

namespace temper::fuzz {
namespace {

enum class Change : uint8_t { precision, pin, output, constant, extent, stride, offset, axes };
constexpr uint64_t kChangeCount = 8;
// Each attempt at a structural change infers the types of the entire graph.
constexpr size_t kMaxRestructuredNodeCount = 64;

// Returns false if `change` does not apply to `node`.
bool try_change_attribute(const Features& features, Change change, CaseNode& node) {
  const Op op = *parse_op(node.op);
  const bool is_elementwise = get_definition(op).kind == OpKind::elementwise;
  if (change == Change::precision && op == Op::dot) {
    node.precision = node.precision == Precision::ieee ? Precision::tf32 : Precision::ieee;
  } else if (change == Change::pin && is_elementwise && features.has(Feature::pins)) {
    node.device = node.device == Pin::host ? pin_to_gpu(1) : Pin::host;
  } else if (change == Change::output && is_computed(node) &&
             features.has(Feature::extra_outputs)) {
    node.output = !node.output;
  } else if (change == Change::constant && (node.epsilon || node.scale)) {
    *(node.epsilon ? node.epsilon : node.scale) += 0.25F;
  } else if (change == Change::constant && node.pairing) {
    using enum RopePairing;
    node.pairing = node.pairing == adjacent ? halves : adjacent;
  } else {
    return false;
  }
  return true;
}

// Beyond the shape rules, some ops require contiguous inputs.
bool passes_validation(const std::vector<CaseNode>& nodes) {
  try {
    analyze_graph(resolve_names(std::vector<NamedNode>(nodes.begin(), nodes.end())).graph);
  } catch (const Error&) {
    return false;
  }
  return true;
}

// Makes changes that may invalidate a graph, and keeps one only if it does not.
class Restructurer {
 public:
  Restructurer(Random& random, std::vector<CaseNode>& nodes)
      : random_(random), nodes_(nodes), edges_(nodes), types_(infer_types(nodes, edges_)) {}

  bool try_change(Change change, size_t node) {
    std::vector<CaseNode> changed = nodes_;
    const bool applies = (change == Change::extent && grow_extent(changed, node)) ||
                         (change == Change::stride && grow_stride(changed, node)) ||
                         (change == Change::offset && move_slice(changed[node], node)) ||
                         (change == Change::axes && swap_axes(changed[node]));
    if (!applies) return false;
    const auto types = infer_types(changed, edges_);
    for (size_t index = 0; index < types.size(); ++index) {
      // Only a leaf may change its type, unless the change is that of an extent.
      const bool may_differ = change == Change::extent || edges_.inputs[index].empty();
      if (!types[index] || (!may_differ && types[index] != types_[index])) return false;
    }
    if (!passes_validation(changed)) return false;
    nodes_ = std::move(changed);
    return true;
  }

 private:
  // Axes that must agree have equal extents, so all leaves' axes of that extent grow together.
  // Indices stay in range, since nothing shrinks.
  bool grow_extent(std::vector<CaseNode>& nodes, size_t example) {
    if (!edges_.inputs[example].empty() || nodes[example].shape->empty()) return false;
    const int64_t extent = random_.choose(*nodes[example].shape);
    const int64_t grown = extent + (extent % 32 == 0 ? 32 : 1);
    for (CaseNode& node : nodes) {
      if (!node.inputs.empty() || std::ranges::count(*node.shape, extent) == 0) continue;
      if (node.values || extent < 2) return false;
      std::ranges::replace(*node.shape, extent, grown);
    }
    return true;
  }

  // Pads the leaf under the slice `node`, along an inner axis that the slice already narrows.
  bool grow_stride(std::vector<CaseNode>& nodes, size_t node) {
    const std::optional<size_t> axis = find_narrowed_axis(node, 1);
    if (!axis) return false;
    CaseNode& leaf = nodes[edges_.inputs[node].front()];
    if (!leaf.inputs.empty() || leaf.values) return false;
    (*leaf.shape)[*axis] += pick_one(random_, {1, 4, 8});
    return true;
  }

  bool move_slice(CaseNode& slice, size_t node) {
    const std::optional<size_t> axis = find_narrowed_axis(node, 0);
    if (!axis) return false;
    const int64_t extent = types_[node]->shape[*axis];
    const int64_t start = (*slice.start)[*axis] > 0 ? 0 : 1;
    (*slice.start)[*axis] = start;
    (*slice.stop)[*axis] = start + extent;
    return true;
  }

  bool swap_axes(CaseNode& node) {
    if (node.op != get_name(Op::permute) || node.axes->size() < 2) return false;
    std::swap(node.axes->back(), (*node.axes)[random_.next_below(node.axes->size() - 1)]);
    return true;
  }

  // Returns the last axis, from `first_axis`, along which `node` is a slice of part of its input.
  std::optional<size_t> find_narrowed_axis(size_t node, size_t first_axis) const {
    if (nodes_[node].op != get_name(Op::slice)) return std::nullopt;
    const Extents& input_shape = types_[edges_.inputs[node].front()]->shape;
    for (size_t axis = input_shape.size(); axis-- > first_axis;) {
      if (types_[node]->shape[axis] < input_shape[axis]) return axis;
    }
    return std::nullopt;
  }

  Random& random_;
  std::vector<CaseNode>& nodes_;
  AdjacencyList edges_;
  std::vector<std::optional<TensorType>> types_;
};

// Adds a second reader of an f32 intermediate, which a fused kernel must then store. Returns false
// if there is none.
bool try_add_reader(Random& random, const Features& features, std::vector<CaseNode>& nodes) {
  const AdjacencyList edges(nodes);
  const auto types = infer_types(nodes, edges);
  std::vector<size_t> intermediates;
  for (size_t reader = 0; reader < nodes.size(); ++reader) {
    for (const size_t input : edges.inputs[reader]) {
      if (is_computed(nodes[input]) && types[input] && types[input]->element == ElementType::f32)
        intermediates.push_back(input);
    }
  }
  if (intermediates.empty() || !features.has(Op::silu)) return false;
  CaseNode reader;
  reader.id = "reader";
  reader.op = get_name(Op::silu);
  reader.inputs = {nodes[random.choose(intermediates)].id};
  nodes.push_back(std::move(reader));
  return true;
}

}  // namespace

bool is_computed(const CaseNode& node) {
  const Op op = *parse_op(node.op);
  return !node.inputs.empty() && get_definition(op).kind != OpKind::view && op != Op::cache_write;
}

void append_near_duplicate(Random& random, const Features& features, CaseGraph& graph) {
  CaseGraph copy = graph;
  if (!random.next_bool(0.4) || !try_add_reader(random, features, copy.nodes)) {
    change_one_detail(random, features, copy);
  }
  for (CaseNode& node : copy.nodes) {
    node.id += "_copy";
    for (std::string& input : node.inputs) input += "_copy";
    graph.nodes.push_back(std::move(node));
  }
}

void change_one_detail(Random& random, const Features& features, CaseGraph& graph) {
  const size_t count = graph.nodes.size();
  const size_t first = random.next_below(count);
  const auto change = static_cast<Change>(random.next_below(kChangeCount));
  if (change < Change::extent) {
    for (size_t step = 0; step < count; ++step) {
      if (try_change_attribute(features, change, graph.nodes[(first + step) % count])) return;
    }
  } else if (count <= kMaxRestructuredNodeCount) {
    Restructurer restructurer(random, graph.nodes);
    for (size_t step = 0; step < count; ++step) {
      if (restructurer.try_change(change, (first + step) % count)) return;
    }
  }
}

}  // namespace temper::fuzz

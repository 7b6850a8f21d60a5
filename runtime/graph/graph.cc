#include "runtime/graph/graph.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <algorithm>
#include <type_traits>

#include "runtime/base/error.h"
#include "runtime/graph/attribute_schema.h"
#include "runtime/graph/interner.h"
#include "runtime/graph/limits.h"

namespace temper {
namespace {

class Fingerprint {
 public:
  Fingerprint() {
    XXH3_INITSTATE(&state_);
    XXH3_128bits_reset(&state_);
  }

  template <class T>
  void add_all(std::span<const T> values) {
    add(values.size());
    XXH3_128bits_update(&state_, values.data(), values.size_bytes());
  }

  template <class... Values>
  void add(const Values&... values) {
    (XXH3_128bits_update(&state_, &values, sizeof(values)), ...);
  }

  std::array<uint64_t, 2> get_digest() const {
    const XXH128_hash_t hash = XXH3_128bits_digest(&state_);
    return {hash.low64, hash.high64};
  }

 private:
  XXH3_state_t state_;
};

static_assert(std::has_unique_object_representations_v<Graph::Node>);
static_assert(std::has_unique_object_representations_v<Extents>);

}  // namespace

void NodeNames::assign(NodeId first, std::string name, uint32_t count) {
  ranges_.push_back({first, count, std::move(name)});
}

std::string NodeNames::describe(NodeId node) const {
  const auto after = std::ranges::upper_bound(ranges_, node, {}, &Range::first);
  if (after != ranges_.begin()) {
    const Range& range = *std::prev(after);
    const uint32_t ordinal = to_index(node) - to_index(range.first) + 1;
    if (ordinal == range.count) return fmt::format("'{}'", range.name);
    if (ordinal < range.count) {
      return fmt::format("'{}' (repeat {} of {})", range.name, ordinal, range.count);
    }
  }
  return fmt::format("#{}", to_index(node));
}

struct Graph::AttributeTable {
  // Most nodes have default attributes, and get index 0 without a hash lookup.
  AttributeTable() { intern({}); }

  uint32_t get_index(const Attributes& attributes) {
    return attributes == values[0] ? 0 : intern(attributes);
  }

  uint32_t intern(const Attributes& attributes) {
    size_t hash = 0;
    for_each_attribute(
        [&](const auto& field) { hash = compute_hash(hash, attributes.*field.value); });
    return interner.intern(attributes, hash);
  }

  std::vector<Attributes> values;
  Interner<Attributes> interner{values};
};

Graph::Graph()
    : attributes_(translate_bad_alloc([] { return std::make_unique<AttributeTable>(); })) {}
Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

void Graph::reserve(size_t node_count, size_t edge_count) {
  translate_bad_alloc([&] {
    nodes_.reserve(std::min<size_t>(node_count, Limits::kMaxNodeLimit));
    edges_.reserve(std::min<size_t>(edge_count, Limits::kMaxNodeLimit * kMaxArity));
  });
}

NodeId Graph::add(Op op, std::span<const NodeId> inputs, const Attributes& attributes,
                  NodeOptions options) {
  const size_t inputs_begin = nodes_.empty() ? 0 : nodes_.back().inputs_end;
  if (nodes_.size() >= UINT32_MAX || inputs_begin + inputs.size() >= UINT32_MAX) {
    fail(ErrorCode::limit_exceeded, "a graph holds at most {} nodes and as many edges; split it",
         UINT32_MAX - 1);
  }
  translate_bad_alloc([&] {
    edges_.resize(inputs_begin);  // Discards edges left by a failed call.
    edges_.insert(edges_.end(), inputs.begin(), inputs.end());
    const int precision = options.precision ? 1 + static_cast<int>(*options.precision) : 0;
    nodes_.push_back({static_cast<uint32_t>(edges_.size()), attributes_->get_index(attributes),
                      options.device, op, static_cast<uint8_t>(precision), 0});
  });
  return static_cast<NodeId>(nodes_.size() - 1);
}

void Graph::mark_as_output(NodeId node) {
  if (to_index(node) >= size()) {
    fail(ErrorCode::invalid_graph, "cannot mark node #{} as an output: the graph has {} nodes",
         to_index(node), size());
  }
  nodes_[to_index(node)].is_output = 1;
}

const Attributes& Graph::get_attributes(NodeId id) const {
  return attributes_->values[get_node(id).attributes_index];
}

std::optional<Precision> Graph::get_precision(NodeId id) const {
  if (get_node(id).precision == 0) return std::nullopt;
  return static_cast<Precision>(get_node(id).precision - 1);
}

std::string Graph::describe(NodeId id) const {
  return fmt::format("node {} ({})", names_.describe(id), get_name(get_node(id).op));
}

std::array<uint64_t, 2> Graph::compute_fingerprint() const {
  Fingerprint fingerprint;
  fingerprint.add_all(std::span(nodes_));
  fingerprint.add_all(std::span(edges_));
  fingerprint.add(attributes_->values.size());
  for (const Attributes& attributes : attributes_->values) {
    for_each_attribute([&](const auto& field) { fingerprint.add(attributes.*field.value); });
  }
  for (const NodeNames::Range& range : names_.get_ranges()) {
    fingerprint.add(range.first, range.count);
    fingerprint.add_all(std::span(range.name));
  }
  return fingerprint.get_digest();
}

}  // namespace temper

// Reduction passes that shorten and remove axes. Most changes to a single axis make the graph
// invalid, and the search discards those without running them.

#include <algorithm>
#include <set>

#include "fuzz/reduce/search.h"

namespace temper::fuzz {
namespace {

using Nodes = std::vector<CaseNode>;

// Pairs of axes are tried only if there are at most this many axes.
constexpr size_t kMaxAxesForPairs = 32;

constexpr uint64_t kSeedCount = 4;

struct Axis {
  size_t node;
  size_t index;
};

// Keeps the part of the row-major `items` that is below `extent` along `axis` of `shape`. An item
// may be a value, or a byte of a block.
template <class Item>
void shorten_items(std::vector<Item>& items, const std::vector<int64_t>& shape, size_t axis,
                   int64_t extent) {
  if (items.empty()) return;
  size_t stride = items.size();
  for (size_t outer = 0; outer < axis; ++outer) stride /= static_cast<size_t>(shape[outer]);
  if (stride == 0) return;  // The shape is malformed.
  const size_t kept_count = stride * static_cast<size_t>(extent) / static_cast<size_t>(shape[axis]);
  size_t index = 0;
  std::erase_if(items, [&](const Item& /*item*/) { return index++ % stride >= kept_count; });
}

// Sets `axis` of `node` to `extent`. The remaining explicit values keep their coordinates.
void shorten_axis(CaseNode& node, size_t axis, int64_t extent) {
  std::vector<int64_t>& shape = *node.shape;
  if (node.values) shorten_items(*node.values, shape, axis, extent);
  if (node.data) shorten_items(*node.data, shape, axis, extent);
  shape[axis] = extent;
}

std::vector<Axis> find_axes_with_extent(const Nodes& nodes, int64_t extent) {
  std::vector<Axis> axes;
  for (size_t node = 0; node < nodes.size(); ++node) {
    for (size_t index = 0; nodes[node].shape && index < nodes[node].shape->size(); ++index) {
      if ((*nodes[node].shape)[index] == extent) axes.push_back({node, index});
    }
  }
  return axes;
}

// Returns candidate extents below `extent`: 1 to 8, the block sizes 32 and 256, and steps that
// amount to a binary search.
std::vector<int64_t> list_shorter_extents(int64_t extent) {
  std::vector<int64_t> shorter = {1, 2, 3, 4, 5, 6, 7, 8, 32, 256};
  for (int64_t step = extent / 2; step > 0; step /= 2) shorter.push_back(extent - step);
  shorter.push_back(extent - 32);
  std::erase_if(shorter, [&](int64_t other) { return other < 1 || other >= extent; });
  return shorter;
}

class ShapePasses {
 public:
  ShapePasses(Search& search, size_t graph) : search_(search), graph_(graph) {}

  // Returns whether any axis got shorter.
  bool shorten_axes() {
    std::set<int64_t, std::greater<>> extents;
    for (const CaseNode& node : get_nodes()) {
      if (node.shape) extents.insert(node.shape->begin(), node.shape->end());
    }
    const uint64_t success_count = search_.get_success_count();
    for (const int64_t extent : extents) {
      if (extent > 1) shorten_axes_with_extent(extent);
    }
    return search_.get_success_count() > success_count;
  }

  void drop_unit_axes() {
    const auto drop_first = [](CaseNode& node) {
      if (node.shape && node.shape->size() > 1 && node.shape->front() == 1)
        node.shape->erase(node.shape->begin());
    };
    while (search_.try_change([&](Case& candidate) {
      std::ranges::for_each(candidate.graphs[graph_].nodes, drop_first);
    })) {
    }
    const std::vector<Axis> axes = find_axes_with_extent(get_nodes(), 1);
    for (auto axis = axes.rbegin(); axis != axes.rend() && axes.size() <= kMaxAxesForPairs;
         ++axis) {
      search_.try_change([&](Case& candidate) {
        std::vector<int64_t>& shape = *candidate.graphs[graph_].nodes[axis->node].shape;
        shape.erase(shape.begin() + static_cast<ptrdiff_t>(axis->index));
      });
    }
  }

 private:
  const Nodes& get_nodes() const { return search_.get_best_case().graphs[graph_].nodes; }

  // Axes that must agree have equal extents, so this shortens all axes with `extent` together, then
  // each one, then each pair.
  void shorten_axes_with_extent(int64_t extent) {
    const std::vector<Axis> axes = find_axes_with_extent(get_nodes(), extent);
    if (shorten_together(axes, extent) || axes.size() > kMaxAxesForPairs) return;
    for (size_t first = 0; first < axes.size(); ++first) {
      if (shorten_together({axes[first]}, extent)) return;
      for (size_t second = 0; second < first; ++second) {
        if (shorten_together({axes[first], axes[second]}, extent)) return;
      }
    }
  }

  bool shorten_together(const std::vector<Axis>& axes, int64_t extent) {
    return std::ranges::any_of(list_shorter_extents(extent), [&](int64_t shorter) {
      // The few values of a tiny tensor may hide the failure by chance, so other seeds are tried.
      const uint64_t seed_count = shorter == 1 ? kSeedCount : 1;
      for (uint64_t attempt = 0; attempt < seed_count; ++attempt) {
        const auto shorten = [&](Case& candidate) {
          CaseGraph& graph = candidate.graphs[graph_];
          graph.seed += attempt;
          for (const Axis axis : axes) shorten_axis(graph.nodes[axis.node], axis.index, shorter);
        };
        if (search_.try_change(shorten)) return true;
      }
      return false;
    });
  }

  Search& search_;
  size_t graph_;
};

}  // namespace

void shrink_shapes(Search& search, size_t graph) {
  ShapePasses passes(search, graph);
  while (passes.shorten_axes()) {
  }
  passes.drop_unit_axes();
}

}  // namespace temper::fuzz

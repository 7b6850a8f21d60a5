#include "stress/report/graph_drawing.h"

#include <fmt/format.h>

#include <algorithm>

#include "fuzz/campaign/formatting.h"
#include "fuzz/case/adjacency_list.h"

namespace temper::stress {
namespace {

using fuzz::AdjacencyList;
using fuzz::CaseNode;

constexpr size_t kMaxNodeCount = 40;
constexpr size_t kMaxLineLength = 24;

constexpr double kWidth = 184;
constexpr double kHeight = 58;
constexpr double kColumnStep = kWidth + 16;
constexpr double kRowStep = kHeight + 34;
// Space beside the boxes, for edges that skip a row.
constexpr double kMargin = 26;

struct Point {
  double x = 0;
  double y = 0;
};

// Places each node below its inputs, and a leaf directly above its first consumer. Nodes on or
// after a cycle come last, one per row.
std::vector<std::vector<size_t>> assign_rows(const AdjacencyList& adjacency) {
  std::vector<size_t> depths(adjacency.inputs.size(), SIZE_MAX);
  size_t row_count = 0;
  for (const size_t node : adjacency.topological_order) {
    depths[node] = 0;
    for (const size_t input : adjacency.inputs[node]) {
      depths[node] = std::max(depths[node], depths[input] + 1);
    }
    row_count = std::max(row_count, depths[node] + 1);
  }
  for (size_t& depth : depths) {
    if (depth == SIZE_MAX) depth = row_count++;
  }
  std::vector<std::vector<size_t>> rows(row_count);
  for (size_t node = 0; node < depths.size(); ++node) {
    size_t depth = depths[node];
    if (adjacency.inputs[node].empty() && !adjacency.consumers[node].empty()) {
      depth = depths[std::ranges::min(adjacency.consumers[node], {},
                                      [&](size_t reader) { return depths[reader]; })] -
              1;
    }
    rows[depth].push_back(node);
  }
  std::erase_if(rows, [](const auto& row) { return row.empty(); });
  return rows;
}

// From the bottom up, sorts each row in the order in which the next row reads it.
void reduce_crossings(const AdjacencyList& adjacency, std::vector<std::vector<size_t>>& rows) {
  for (size_t row = rows.size(); row-- > 1;) {
    std::vector<size_t> reads;
    for (const size_t reader : rows[row]) {
      reads.insert(reads.end(), adjacency.inputs[reader].begin(), adjacency.inputs[reader].end());
    }
    std::ranges::stable_sort(rows[row - 1], {},
                             [&](size_t node) { return std::ranges::find(reads, node); });
  }
}

std::string truncate_label(const std::string& text) {
  return text.size() <= kMaxLineLength ? text : text.substr(0, kMaxLineLength - 1) + "…";
}

std::string describe_type(const CaseNode& node, const std::optional<TensorType>& type) {
  if (type) return to_string(*type);
  // For a malformed node, show the declared type and shape.
  return node.type.value_or("") +
         (node.shape ? fmt::format("[{}]", fmt::join(*node.shape, ", ")) : "");
}

std::string describe_attributes(const CaseNode& node, size_t found_input_count) {
  std::vector<std::string> parts;
  if (found_input_count < node.inputs.size()) parts.emplace_back("input missing");
  if (node.repeat != 1) parts.push_back("×" + fuzz::format_with_commas(node.repeat));
  if (node.precision) parts.emplace_back(get_name(*node.precision));
  if (node.device == Pin::host) parts.emplace_back("on cpu");
  if (static_cast<int>(node.device) >= 0)
    parts.push_back(fmt::format("on gpu {}", static_cast<int>(node.device)));
  if (node.inputs.empty()) parts.emplace_back(node.values ? "listed values" : get_name(node.fill));
  return fmt::format("{}", fmt::join(parts, ", "));
}

Markup draw_node(const CaseNode& node, Point corner, std::string_view kind, const std::string& type,
                 const std::string& attributes) {
  return format_markup(
      R"svg(<g class="node {}" transform="translate({} {})"><title>{} = {}({}): {} {}</title>)svg"
      R"(<rect width="{}" height="{}" rx="6"/><text x="9" y="18" class="op">{}</text>)"
      R"(<text x="9" y="34">{}</text><text x="9" y="49" class="rest">{}</text></g>)",
      kind, corner.x, corner.y, node.id, node.op, fmt::format("{}", fmt::join(node.inputs, ", ")),
      type, attributes, kWidth, kHeight, truncate_label(node.id + " = " + node.op),
      truncate_label(type), truncate_label(attributes));
}

// `fraction` is the position along the top of `to` at which the edge ends. An edge that skips a row
// is routed along one side, so that no box hides it.
Markup draw_edge(Point from, Point to, double fraction) {
  const Point start{from.x + kWidth / 2, from.y + kHeight};
  const Point end{to.x + kWidth * fraction, to.y - 6};
  const double bend = (kRowStep - kHeight) / 2;
  Markup path = format_markup("M{} {}", start.x, start.y);
  Point last = start;
  if (to.y - from.y != kRowStep) {
    const double side = fraction <= 0.5 ? std::min(from.x, to.x) - kMargin / 2
                                        : std::max(from.x, to.x) + kWidth + kMargin / 2;
    last = {side, to.y - 2 * bend};
    path += format_markup("C{0} {1} {2} {3} {2} {4}V{5}", start.x, start.y + bend, side,
                          start.y + bend / 2, start.y + 2 * bend, last.y);
  }
  path +=
      format_markup("C{0} {1} {2} {3} {2} {4}", last.x, last.y + bend, end.x, end.y - bend, end.y);
  return format_markup(R"(<path class="edge" d="{}"/><path class="tip" d="M{} {}h8l-4 7z"/>)", path,
                       end.x - 4, end.y - 1);
}

}  // namespace

Markup draw_graph(const fuzz::CaseGraph& graph, std::string_view failing_node) {
  const std::vector<CaseNode>& nodes = graph.nodes;
  if (nodes.empty() || nodes.size() > kMaxNodeCount) return {};
  const AdjacencyList adjacency(nodes);
  std::vector<std::vector<size_t>> rows = assign_rows(adjacency);
  reduce_crossings(adjacency, rows);
  const auto max_row_size =
      static_cast<double>(std::ranges::max(rows, {}, std::ranges::size).size());

  std::vector<Point> corners(nodes.size());
  double top = kMargin;
  for (const std::vector<size_t>& row : rows) {
    double left = kMargin + (max_row_size - static_cast<double>(row.size())) * kColumnStep / 2;
    for (const size_t node : row) {
      corners[node] = {left, top};
      left += kColumnStep;
    }
    top += kRowStep;
  }

  const auto types = fuzz::infer_types(nodes, adjacency);
  Markup edges;
  Markup boxes;
  for (size_t node = 0; node < nodes.size(); ++node) {
    const std::vector<size_t>& inputs = adjacency.inputs[node];
    for (size_t input = 0; input < inputs.size(); ++input) {
      edges += draw_edge(corners[inputs[input]], corners[node],
                         static_cast<double>(input + 1) / static_cast<double>(inputs.size() + 1));
    }
    const bool is_failing =
        nodes[node].id == failing_node || nodes[node].id == graph.expected_error_node;
    const char* const default_class = nodes[node].inputs.empty() ? "leaf" : "";
    boxes += draw_node(nodes[node], corners[node], is_failing ? "failing" : default_class,
                       describe_type(nodes[node], types[node]),
                       describe_attributes(nodes[node], inputs.size()));
  }
  return format_markup(
      R"(<svg class="graph" role="img" aria-label="The reduced graph" width="{0}" viewBox="0 0 {0} {1}">{2}{3}</svg>)",
      (max_row_size - 1) * kColumnStep + kWidth + 2 * kMargin, top - kRowStep + kHeight + kMargin,
      edges, boxes);
}

}  // namespace temper::stress

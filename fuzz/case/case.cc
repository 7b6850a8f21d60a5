#include "fuzz/case/case.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "runtime/base/arithmetic.h"

namespace temper::fuzz {

std::string_view get_name(Fill fill) {
  switch (fill) {
    case Fill::normal: return "normal";
    case Fill::integers: return "integers";
    case Fill::signs: return "signs";
    case Fill::probe: return "probe";
    case Fill::probe_columns: return "probe_columns";
    case Fill::wide: return "wide";
    case Fill::special: return "special";
    case Fill::zeros: return "zeros";
    case Fill::positive: return "positive";
    case Fill::large: return "large";
    case Fill::offset: return "offset";
    case Fill::outliers: return "outliers";
    case Fill::ties: return "ties";
    case Fill::masked: return "masked";
    case Fill::masked_finite: return "masked_finite";
  }
  return "?";
}

std::string_view get_name(Outcome outcome) {
  return outcome.error ? temper::get_name(*outcome.error) : "ok";
}

std::string_view get_name(NodeExpectation::DeviceKind device_kind) {
  return device_kind == NodeExpectation::DeviceKind::cpu ? "cpu" : "gpu";
}

std::optional<Outcome> parse_outcome(std::string_view name) {
  const Outcome outcome{parse_error_code(name)};
  return get_name(outcome) == name ? std::optional(outcome) : std::nullopt;
}

uint64_t CaseGraph::get_node_count() const {
  uint64_t count = 0;
  for (const CaseNode& node : nodes) count = checked_add(count, node.repeat).value_or(UINT64_MAX);
  return count;
}

bool CaseGraph::is_permitted(Outcome outcome) const {
  return std::ranges::find(expect, outcome) != expect.end();
}

void CaseGraph::permit_outcome(Outcome outcome) {
  if (!is_permitted(outcome)) expect.push_back(outcome);
}

uint64_t Case::get_node_count() const {
  uint64_t count = 0;
  for (const CaseGraph& graph : graphs) {
    count = checked_add(count, graph.get_node_count()).value_or(UINT64_MAX);
  }
  return count;
}

void Overrides::apply_to(Case& test_case) const {
  if (thread_count) test_case.thread_count = *thread_count;
  if (f32_default) test_case.f32_default = f32_default;
  if (!rig || *rig == test_case.rig) return;
  test_case.rig = *rig;
  for (CaseGraph& graph : test_case.graphs) {
    for (CaseNode& node : graph.nodes) node.expect = {};
  }
}

std::optional<Precision> read_default_precision() {
  const char* name = std::getenv("TEMPER_F32_DEFAULT");
  if (name == nullptr || *name == '\0') return std::nullopt;
  const std::optional<Precision> precision = parse_precision(name);
  if (!precision) {
    fail(ErrorCode::invalid_argument, "TEMPER_F32_DEFAULT is '{}'; use ieee, tf32 or tf32x3", name);
  }
  return precision;
}

CaseNode make_leaf_node(std::string id, Op op, const TensorType& type, Fill fill) {
  CaseNode node = make_op_node(std::move(id), op, {});
  node.type = temper::get_name(type.element);
  node.shape.emplace(type.shape.begin(), type.shape.end());
  node.fill = fill;
  return node;
}

CaseNode make_op_node(std::string id, Op op, std::vector<std::string> inputs) {
  CaseNode node;
  node.id = std::move(id);
  node.op = temper::get_name(op);
  node.inputs = std::move(inputs);
  return node;
}

}  // namespace temper::fuzz

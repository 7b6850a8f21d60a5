// One node of a model that an external runtime runs, as a case with the node's real inputs.
#pragma once

#include <map>
#include <string>

#include "fuzz/case/case.h"
#include "fuzz/trace/node_checker.h"
#include "runtime/formats/strict_json.h"

namespace temper::fuzz {

// Maps the range that the keys `path`, `offset` and `size` of `object` describe.
SharedBytes read_file_range(JsonObject& object);

class ModelNode final : public TraceGraph {
 public:
  // Reads the keys `case` and `leaves` of `announcement`. The leaves' files must not change while
  // this object is used. Throws if the case is invalid.
  explicit ModelNode(JsonObject& announcement);

  Attributes get_attributes(size_t node) const override;
  Precision get_precision(size_t /*node*/) const override { return Precision::ieee; }
  LeafValue load_leaf(size_t node) const override { return {types_[node], leaves_.at(node)}; }

  // Checks `output` as the value of the case's last node. A value that is not finite is wrong
  // whatever the contract allows, unless an input has one too.
  reference::Verdict check_output(std::span<const std::byte> output, const Contract& contract,
                                  bool is_on_gpu, ThreadPool* pool) const;

  // Returns the case with its inputs. Of oversized weights it keeps the part that output element
  // `position` depends on.
  Case make_case(int64_t position) const;

 private:
  const std::vector<CaseNode>& get_case_nodes() const { return case_.graphs.front().nodes; }
  std::optional<reference::Mismatch> find_overflow(const reference::TensorRef& output) const;
  void trim_weights(size_t consumer, int64_t position, std::vector<CaseNode>& case_nodes) const;

  Case case_;
  std::vector<TensorType> types_;
  std::map<size_t, SharedBytes> leaves_;
};

}  // namespace temper::fuzz

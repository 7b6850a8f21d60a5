// A case in the form sent to external targets: valid graphs only, as one topologically ordered list
// of numbered nodes, with all types inferred and all leaves filled. It contains no text from the
// case, so none can be injected into a program that a target generates.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "fuzz/case/case.h"
#include "fuzz/targets/description.h"
#include "fuzz/targets/tensor_file.h"
#include "reference/tensor.h"
#include "runtime/formats/json_writer.h"
#include "runtime/graph/analysis.h"

namespace temper::fuzz {

enum class Run : uint8_t {
  normal,   // Returns the graphs' outputs.
  traced,   // Returns every node, and has no `reserve` hint.
  partial,  // Returns the outputs and a random half of the other nodes.
};

struct Step {
  size_t graph;
  NodeId node;  // In that graph.
  Op op;
  std::vector<size_t> inputs;
  reference::Tensor value;  // Only a leaf has bytes.
  bool is_output = false;
  bool is_in_partial_run = false;
  uint64_t offset = 0;  // Of a leaf's bytes, in the tensor file and in a bug report's input file.

  bool is_leaf() const { return inputs.empty(); }
  bool is_returned(Run run) const {
    return run == Run::traced ? !is_leaf()
                              : is_output || (run == Run::partial && is_in_partial_run);
  }
};

class Request {
 public:
  // `test_case` and `target` must outlive the request. Throws `unsupported`, with the reason, if
  // the case cannot be sent to `target`, or if its tensors exceed `memory_limit` bytes.
  Request(const Case& test_case, const Description& target, uint64_t memory_limit);

  const Case& get_case() const { return test_case_; }
  std::span<const Step> get_steps() const { return steps_; }
  const Attributes& get_attributes(const Step& step) const;
  // Returns the precision that the case permits for `step`.
  Precision get_precision(const Step& step) const;
  const std::string& get_node_id(const Step& step) const;
  // Returns a label such as "node 'c' (dot)".
  std::string describe_step(const Step& step) const;

  // Whether `run` leaves out a node that is not a leaf.
  bool has_unexposed_step(Run run) const;

  JsonObjectText to_json(std::string_view task, Run run) const;
  // Replaces the contents of `file` with the leaves.
  void write_leaves(const TensorFile& file) const;

 private:
  const CaseNode& get_case_node(size_t graph, NodeId node) const;
  void add_to_byte_count(const TensorType& type);
  std::vector<Step> make_steps(size_t graph, const Analysis& analysis);
  void add_single_nodes(std::vector<Step> steps);
  void add_graph(std::vector<Step> steps);
  void require_support(const Step& step) const;
  JsonObjectText to_json(const Step& step, Run run) const;

  const Case& test_case_;
  const Description& target_;
  Precision f32_default_;
  std::vector<NamedGraph> graphs_;
  std::vector<Step> steps_;
  uint64_t memory_limit_;
  uint64_t byte_count_ = 0;
  uint64_t leaf_byte_count_ = 0;  // With padding.
};

}  // namespace temper::fuzz

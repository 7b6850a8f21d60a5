// Verifies a model in an external runtime: the target runs it, and each of its nodes is checked
// from the inputs that it really had. docs/protocol.md specifies the messages.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fuzz/case/case.h"
#include "fuzz/verify/verify.h"

namespace temper::fuzz {

struct ExternalModelOptions {
  std::string path;  // Of a GGUF file.
  std::string prompt;
  RigKind rig = RigKind::automatic;
  size_t thread_count = 1;
  ModelOptions model;  // Its batch size, cache type and GPU layer count apply.
  bool allows_flash_attention = true;
};

struct FailedNode {
  std::string op;  // In the runtime's own terms, as is `backend`.
  std::string backend;
  std::optional<Case> test_case;  // Unset if the node has no equivalent case.
};

struct ExternalModelReport {
  std::string version;
  verify::Report report;
  uint64_t checked_node_count = 0;
  std::map<std::string, uint64_t> unchecked_node_counts;  // Keyed by the op and the reason.
  bool has_crashed = false;
  std::optional<FailedNode> failed_node;
  // These are empty after a failure. `recording.result` is from a run without tracing.
  verify::Recording recording;
  std::vector<float> traced_result;

  // Returns "pass", "mismatch", "crash", or "incomplete" if some node was not checked.
  std::string_view get_verdict() const;
  // Records a violation if the output is mostly error: against the traced run, or against
  // `reference_result`, which is empty if the reference cannot run the model.
  void check_output_distances(std::span<const float> reference_result);
};

// Runs the model in the target `target_name`, up to its first wrong node. Throws if the target
// cannot trace models, or cannot load this one.
ExternalModelReport verify_external_model(const std::string& target_name,
                                          const ExternalModelOptions& options, ThreadPool* pool);

}  // namespace temper::fuzz

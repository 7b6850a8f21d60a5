// The fixed ids of the harness's checks. Findings and baselines store their names, so a name never
// changes.
#pragma once

#include <cstdint>
#include <string_view>

namespace temper::fuzz {

enum class Verdict : uint8_t {
  pass,      // Something was checked, and nothing was wrong.
  mismatch,  // A wrong value, plan, kernel or placement.
  crash,
  hang,
  leak,
  wrong_error,  // An outcome that the case does not permit.
  skipped,      // The case did not run.
  unchecked,    // The case ran, but nothing that it returned could be checked.
};
inline constexpr Verdict kLastVerdict = Verdict::unchecked;

// docs/fuzzing.md describes each check.
enum class Check : uint8_t {
  none,

  // Nodes.
  node_value,
  fused_value,
  normal_run,
  missing_data,
  precision,
  node_order,
  pin,
  node_expectation,

  // Plans.
  graph_outputs,
  plan_memory,
  plan_invariant,
  plan_cache,
  plan_capacity,
  kernel_choice,

  // Outcomes.
  graph_validation,
  missing_error,
  unexpected_error,
  error_message,
  traced_run,
  device_leak,
  host_leak,

  // Models and requests.
  kv_cache_size,
  memory_estimate,
  model_placement,
  load_reservation,
  model_layer,
  token_choice,
  batch_invariance,
  finish_reason,
  completion_text,
  withheld_text,
  completion_stream,
  cancellation,
  request_progress,
  sequence_leak,
  logits,
  embedding,
  conversion,
  quantization,

  // Samplers and tokenizers.
  sampler_support,
  sampler_distribution,
  seeded_draw,
  token_ids,
  token_text,

  // Processes.
  crash,
  hang,
  memory_limit,
  protocol,

  // Stress campaigns.
  suite,
  quarantine,
};
inline constexpr Check kLastCheck = Check::quarantine;

struct CheckDefinition {
  std::string_view name;
  Verdict verdict;  // Of a case that fails the check.
  // The entry of Signature::frames, which stored finding names depend on. Empty if the frames come
  // from the failure itself.
  std::string_view frame;
};

CheckDefinition get_definition(Check check);
std::string_view get_name(Check check);
std::string_view get_name(Verdict verdict);

}  // namespace temper::fuzz

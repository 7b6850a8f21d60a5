#include "fuzz/check/check_id.h"

namespace temper::fuzz {

CheckDefinition get_definition(Check check) {
  using enum Verdict;
  switch (check) {
    case Check::none: break;
    case Check::node_value: return {"node_value", mismatch, "reference"};
    case Check::fused_value: return {"fused_value", mismatch, "plain run"};
    case Check::normal_run: return {"normal_run", mismatch, "plain run"};
    case Check::missing_data: return {"missing_data", mismatch, "missing data"};
    case Check::precision: return {"precision", mismatch, "precision"};
    case Check::node_order: return {"node_order", mismatch, "order"};
    case Check::pin: return {"pin", mismatch, "pin"};
    case Check::node_expectation: return {"node_expectation", mismatch, "expectation"};
    case Check::graph_outputs: return {"graph_outputs", mismatch, "outputs"};
    case Check::plan_memory: return {"plan_memory", mismatch, ""};
    case Check::plan_invariant: return {"plan_invariant", mismatch, ""};
    case Check::plan_cache:
      return {"plan_cache", mismatch, "plan: it is made again though nothing has changed"};
    case Check::plan_capacity: return {"plan_capacity", mismatch, "capacity"};
    case Check::kernel_choice: return {"kernel_choice", mismatch, "kernel choice"};
    case Check::graph_validation: return {"graph_validation", wrong_error, "validation"};
    case Check::missing_error: return {"missing_error", wrong_error, "no error"};
    case Check::unexpected_error: return {"unexpected_error", wrong_error, ""};
    case Check::error_message: return {"error_message", wrong_error, "cause of a refusal"};
    case Check::traced_run: return {"traced_run", wrong_error, ""};
    case Check::device_leak: return {"device_leak", leak, "device memory"};
    case Check::host_leak: return {"host_leak", leak, "host memory"};
    case Check::kv_cache_size: return {"kv_cache_size", mismatch, "size of the KV cache"};
    case Check::memory_estimate: return {"memory_estimate", mismatch, "memory estimate"};
    case Check::model_placement: return {"model_placement", mismatch, "placement"};
    case Check::load_reservation: return {"load_reservation", mismatch, "reserve at load"};
    case Check::model_layer: return {"model_layer", mismatch, ""};
    case Check::token_choice: return {"token_choice", mismatch, "choice of a token"};
    case Check::batch_invariance: return {"batch_invariance", mismatch, "batch invariance"};
    case Check::finish_reason: return {"finish_reason", mismatch, "end of a reply"};
    case Check::completion_text: return {"completion_text", mismatch, "text of a reply"};
    case Check::withheld_text: return {"withheld_text", mismatch, "held text"};
    case Check::completion_stream: return {"completion_stream", mismatch, "stream of a reply"};
    case Check::cancellation: return {"cancellation", mismatch, "cancelling"};
    case Check::request_progress: return {"request_progress", wrong_error, "no ending"};
    case Check::sequence_leak: return {"sequence_leak", leak, "sequences"};
    case Check::logits: return {"logits", mismatch, "logits"};
    case Check::embedding: return {"embedding", mismatch, "embedding"};
    case Check::conversion: return {"conversion", mismatch, "conversion"};
    case Check::quantization: return {"quantization", mismatch, "quantization"};
    case Check::sampler_support: return {"sampler_support", mismatch, "sampler support"};
    case Check::sampler_distribution:
      return {"sampler_distribution", mismatch, "sampler distribution"};
    case Check::seeded_draw: return {"seeded_draw", mismatch, "seeded draw"};
    case Check::token_ids: return {"token_ids", mismatch, "token ids"};
    case Check::token_text: return {"token_text", mismatch, "token text"};
    case Check::crash: return {"crash", crash, ""};
    case Check::hang: return {"hang", hang, ""};
    case Check::memory_limit: return {"memory_limit", crash, "memory cap"};
    case Check::protocol: return {"protocol", crash, "protocol"};
    case Check::suite: return {"suite", mismatch, ""};
    case Check::quarantine: return {"quarantine", crash, ""};
  }
  return {"none", pass, ""};
}

std::string_view get_name(Check check) { return get_definition(check).name; }

std::string_view get_name(Verdict verdict) {
  switch (verdict) {
    case Verdict::pass: return "pass";
    case Verdict::mismatch: return "mismatch";
    case Verdict::crash: return "crash";
    case Verdict::hang: return "hang";
    case Verdict::leak: return "leak";
    case Verdict::wrong_error: return "wrong_error";
    case Verdict::skipped: return "skipped";
    case Verdict::unchecked: break;
  }
  return "unchecked";
}

}  // namespace temper::fuzz

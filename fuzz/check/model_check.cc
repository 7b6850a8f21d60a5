#include "fuzz/check/model_check.h"

#include <algorithm>

#include "fuzz/check/conversion_check.h"
#include "fuzz/check/embedding_check.h"
#include "fuzz/check/failure.h"
#include "fuzz/check/graph_check.h"
#include "fuzz/check/request_check.h"
#include "fuzz/verify/verify.h"
#include "runtime/base/machine.h"
#include "runtime/base/random.h"
#include "runtime/engine/speculation/options.h"

namespace temper::fuzz {
namespace {

ModelOptions make_model_options(const ModelCase& model) {
  const auto to_signed = [](uint64_t number) { return static_cast<int64_t>(number); };
  ModelOptions options{.context_length = to_signed(model.context_length),
                       .sequence_count = to_signed(model.sequence_count),
                       .batch_size = to_signed(model.batch_size),
                       .cache_type = model.cache_type,
                       .page_size = to_signed(model.page_size)};
  // The verdict must not depend on what other processes have allocated.
  options.host_memory_limit = get_usable_memory_bytes();
  if (model.gpu_layer_count) options.gpu_layer_count = to_signed(*model.gpu_layer_count);
  options.gpu_expert_layer_count =
      to_signed(model.layer_count - std::min(model.host_expert_layer_count, model.layer_count));
  return model.verified_token_count > 0
             ? verify::reserve_token_capacity(options, model.context_length)
             : options;
}

// Calls `work` until no injected fault stops it. A fault fires once, so the retry must succeed.
void retry_after_faults(ModelFixture& fixture, const std::function<void()>& work) {
  while (true) {
    const uint64_t previous_fault_count = fixture.get_fired_fault_count();
    try {
      work();
      return;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::device_lost ||
          !fixture.is_caused_by_fault(error.code(), previous_fault_count)) {
        throw;
      }
      fixture.record_expected_error(error);
    }
  }
}

// Checks the planned KV cache size. Each sequence may use its window and a batch, both rounded up
// to pages, one page for short rewinds, and a partial page at each end.
void check_cache_size(const Model& model, ElementType type, const MemoryPlan& plan) {
  constexpr int64_t kAlignment = 256;
  const ModelConfig& config = model.get_config();
  const CacheLimits& limits = model.get_limits();
  uint64_t max_bytes = 0;
  for (const uint8_t kind : config.attention_kind_by_layer) {
    const int64_t window = config.attention_kinds[kind].window;
    const int64_t visible_position_count =
        window == 0 ? limits.context_length : window + limits.batch_size;
    const int64_t position_count =
        limits.sequence_count * (visible_position_count + 5 * limits.page_size);
    const TensorType keys{type, {position_count, config.kv_head_count, config.head_dim}};
    max_bytes += 2 * (keys.get_size_bytes() + kAlignment);
  }
  uint64_t planned_bytes = 0;
  for (const MemoryRequirement& need : plan.requirements) planned_bytes += need.cache_bytes;
  if (planned_bytes <= max_bytes) return;
  throw Failure(Check::kv_cache_size, fmt::format("KV cache size is {} bytes; expected at most {}",
                                                  planned_bytes, max_bytes));
}

void check_memory_estimate(const Rig& rig, const MemoryPlan& plan,
                           std::span<const uint64_t> free_before) {
  for (size_t gpu = 0; gpu < free_before.size(); ++gpu) {
    const uint64_t allocated_bytes = free_before[gpu] - rig.get_gpus()[gpu]->get_available_memory();
    const uint64_t planned_bytes = plan.requirements[gpu + 1].get_total_bytes();
    if (allocated_bytes <= planned_bytes) continue;
    throw Failure(Check::memory_estimate,
                  fmt::format("GPU {}: expected at most {} allocated bytes, got {}", gpu,
                              planned_bytes, allocated_bytes));
  }
}

std::unique_ptr<Model> load_and_check_model(ModelFixture& fixture, const ModelFile& file) {
  ModelOptions options = make_model_options(fixture.model);
  options.lazy_packing = fixture.test_case.packed_row_count.has_value();
  // With spare rows of logits, the engine speculates.
  if (!fixture.model.requests.empty() && fixture.test_case.graphs.front().seed % 2 == 1) {
    options.logit_row_count = std::max(options.logit_row_count, kSpeculationRowCount);
  }
  const MemoryPlan plan = plan_memory(file, fixture.rig.devices(), options);
  std::vector<uint64_t> free_before;
  for (const Device* gpu : fixture.rig.get_gpus())
    free_before.push_back(gpu->get_available_memory());

  std::unique_ptr<Model> model;
  retry_after_faults(fixture, [&] {
    translate_bad_alloc([&] {
      model = fixture.host_fault.run_armed(
          [&] { return std::make_unique<Model>(file, fixture.rig.devices(), options); });
    });
  });
  check_cache_size(*model, options.cache_type, plan);
  // Other processes may also allocate on a real GPU.
  if (fixture.get_fired_fault_count() > 0 || fixture.test_case.rig.kind != RigKind::simulated)
    return model;
  if (model->get_placement() != plan.placement) {
    throw Failure(Check::model_placement, "the model's placement differs from the plan");
  }
  check_memory_estimate(fixture.rig, plan, free_before);
  return model;
}

void verify_layers(ModelFixture& fixture, Model& model) {
  Random random(fixture.test_case.graphs.front().seed, "tokens");
  const std::vector<Token> tokens = generate_tokens(
      random, std::min(fixture.model.verified_token_count, fixture.model.context_length),
      fixture.model.vocabulary_size);

  verify::Report report;
  retry_after_faults(fixture, [&] {
    report =
        verify::compare_layers(fixture.source.get_unmodified(), verify::record_run(model, tokens));
  });
  for (const verify::StageReport& stage : report.stages) {
    fixture.result.checked_value_count += stage.stats.element_count;
    fixture.result.vacuous_value_count += stage.stats.vacuous_count;
  }
  if (report.has_passed()) return;
  const verify::Violation& violation = *report.stages.back().violation;
  Failure failure(
      Check::model_layer, normalize_message(violation.node),
      fmt::format("{}, {}: {}", report.stages.back().name, violation.node, violation.message));
  failure.result.node = violation.node;
  throw std::move(failure);
}

void check_model_is_rejected(ModelFixture& fixture) {
  const std::string& expected_substring = *fixture.source.get_expected_error_substring();
  try {
    plan_memory(fixture.source.open(), fixture.rig.devices(), make_model_options(fixture.model));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_model) throw;
    fixture.record_expected_error(error);
    if (std::string_view(error.what()).find(expected_substring) != std::string_view::npos) return;
    Failure failure(Check::error_message, fmt::format("the error does not name '{}': {}",
                                                      expected_substring, error.what()));
    failure.result.outcome = Outcome{error.code()};
    throw std::move(failure);
  }
  throw Failure(Check::missing_error, fmt::format("a model with corruption {} was accepted",
                                                  get_name(fixture.model.corruption)));
}

void check_valid_model(ModelFixture& fixture, const RigOptions& rig_options) {
  const ModelFile file = fixture.source.open();
  const std::unique_ptr<const Tokenizer> tokenizer =
      load_tokenizer(fixture.model.is_directory ? fixture.source.get_vocabulary_file() : file);
  const std::unique_ptr<Model> model = load_and_check_model(fixture, file);
  std::vector<RecordedRows> completions;
  // Runs first, while the devices contain only the memory that was reserved at load.
  if (!fixture.model.requests.empty()) completions = check_requests(fixture, *model, *tokenizer);
  if (fixture.model.corruption == ModelCorruption::nan_weights) return;
  if (fixture.model.verified_token_count > 0) verify_layers(fixture, *model);
  check_batch_invariance(fixture, file, *model, make_model_options(fixture.model), rig_options,
                         completions);
  if (fixture.rig.get_gpus().empty()) check_embeddings(fixture, *model);
  if (fixture.model.is_directory) check_conversion(fixture, file);
  if (!fixture.model.quantization.empty()) check_quantization(fixture, file);
}

}  // namespace

void check_model(const Case& test_case, const Rig& rig, const RigOptions& rig_options,
                 Result& result) {
  ModelFixture fixture{test_case,
                       *test_case.model,
                       rig,
                       result,
                       ModelSource(*test_case.model, test_case.graphs.front().seed),
                       HostAllocationFault(test_case.faults.fail_host_allocation)};
  try {
    fixture.source.get_expected_error_substring() ? check_model_is_rejected(fixture)
                                                  : check_valid_model(fixture, rig_options);
  } catch (const Error& error) {
    const bool is_expected =
        fixture.is_caused_by_fault(error.code(), fixture.get_fired_fault_count()) ||
        fixture.is_caused_by_corruption(error);
    if (!is_expected) throw;
    fixture.record_expected_error(error);
  }
  result.fired_fault_count = fixture.get_fired_fault_count();
}

}  // namespace temper::fuzz

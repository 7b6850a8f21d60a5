#include "fuzz/generate/production_models.h"

#include <fmt/core.h>

#include "fuzz/generate/extents.h"
#include "fuzz/generate/model_variations.h"
#include "fuzz/generate/models.h"
#include "fuzz/generate/production_graphs.h"
#include "fuzz/generate/random_choices.h"
#include "runtime/quantize/mix.h"

namespace temper::fuzz {
namespace {

// Enough for the longest context.
constexpr double kMaxLongModelCost = 5e8;

struct ModelExtents {
  int64_t layer_count = 1;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t kv_head_count = 1;
  int64_t group_size = 1;
  int64_t head_dim = 8;
  int64_t vocabulary_size = 264;
  int64_t prompt_length = 4;
  int64_t completion_length = 2;
  int64_t request_count = 1;
  int64_t expert_count = 0;
  int64_t used_expert_count = 1;
  // The most positions that a token attends to, if every layer has a sliding window.
  int64_t max_range_length = INT64_MAX;
};

// Returns the approximate nanoseconds that checking a model takes. A served one has a reference
// pass for each request, and a verified one has each of its nodes checked.
double estimate_model_cost(const ModelExtents& extents, const UnitCosts& costs, bool is_verified) {
  const auto [layers, hidden, intermediate, kv_heads, group, head_dim, vocabulary, prompt,
              completion, requests, experts, used_experts, max_range_length] = extents;
  const double head_count = multiply_extents(kv_heads, group);
  const double attention_size = multiply_extents(2, kv_heads, group + 1, head_dim);
  const double layer_weights =
      multiply_extents(hidden, attention_size + multiply_extents(3, used_experts, intermediate));
  const double expert_weights = multiply_extents(experts, 3 * intermediate * hidden + 2000);
  const double layer_values =
      2 * attention_size + multiply_extents(4, used_experts * intermediate + 2 * hidden + experts);
  const double embedding_weights = multiply_extents(vocabulary, hidden);
  const int64_t length = prompt + completion;
  const double token_count = multiply_extents(requests, length);
  const double score_count =
      token_count * head_count * multiply_extents(std::min(length / 2, max_range_length) + 8);
  const double launch_cost = 25 * (600 + 100 * costs.value);

  const double load_cost =
      multiply_extents(vocabulary, 350) + multiply_extents(layers, 1'200'000) +
      (multiply_extents(layers, layer_weights + expert_weights) + embedding_weights) *
          multiply_extents(20 + 6 * requests);
  const double run_cost =
      multiply_extents(
          layers,
          token_count * (layer_weights * costs.multiply_add * 2 + layer_values * costs.value) +
              score_count * (costs.score + multiply_extents(3, head_dim, costs.multiply_add)) +
              launch_cost * multiply_extents(completion + 2 * requests + prompt / 256)) +
      multiply_extents(requests, is_verified ? length : completion, vocabulary,
                       30 + multiply_extents(hidden, 2 * costs.multiply_add + 0.1));
  const double check_cost =
      is_verified
          ? multiply_extents(layers, token_count * (100 * layer_values + layer_weights) +
                                         score_count * multiply_extents(300 + 30 * head_dim))
          : multiply_extents(layers, token_count * (8 * layer_values + layer_weights / 8) +
                                         multiply_extents(requests, 60'000)) +
                multiply_extents(layers - 1, score_count, 20) +
                multiply_extents(requests, completion, head_count, length, 20);
  return load_cost + 2.5 * run_cost + check_cost;
}

// Returns the extents of one to three groups, so that each gets a large share of the budget.
std::vector<ExtentRange> draw_ranges(Random& random, const ModelCase& model, bool is_verified,
                                     ModelExtents& extents) {
  const int64_t step = std::max<int64_t>(get_block_size(find_mix(model.type).base), 8);
  extents.hidden_size = extents.intermediate_size = step;
  const std::vector<ExtentRange> lengths = {
      {&extents.prompt_length, &RealExtents::kContextLengths, 140'000}};
  std::vector<std::vector<ExtentRange>> groups = {
      lengths,
      {{&extents.layer_count, &RealExtents::kSmallCounts, 130}},
      {{&extents.vocabulary_size, &RealExtents::kVocabularySizes, 270'000, 1, 264}},
      {{&extents.kv_head_count, &RealExtents::kSmallCounts, 40},
       {&extents.group_size, &RealExtents::kSmallCounts, 16},
       {&extents.head_dim, &RealExtents::kHeadDims, 256, 8}},
      {{&extents.hidden_size, &RealExtents::kHiddenSizes, 8200, step, extents.hidden_size},
       {&extents.intermediate_size, &RealExtents::kHiddenSizes, 29'000, step}}};
  if (model.expert_count > 0) {
    extents.expert_count = static_cast<int64_t>(model.expert_count);
    extents.used_expert_count = static_cast<int64_t>(model.used_expert_count);
    groups.insert(
        groups.end(), 2,
        {{&extents.expert_count, &RealExtents::kSmallCounts, 260, 1, extents.expert_count}});
  }
  if (!is_verified) {
    const std::vector<ExtentRange> requests = {
        {&extents.request_count, &RealExtents::kSmallCounts, 140}};
    groups.insert(groups.end(), {lengths,
                                 requests,
                                 requests,
                                 {{&extents.completion_length, &RealExtents::kTokenCounts, 5000}}});
  }
  shuffle(random, groups);
  if (extents.max_range_length != INT64_MAX) groups.front() = lengths;
  std::vector<ExtentRange> ranges;
  for (const std::vector<ExtentRange>& group :
       std::span(groups).first(pick_one<size_t>(random, {1, 2, 2, 3}))) {
    if (std::ranges::count(ranges, group.front().value, &ExtentRange::value) > 0) continue;
    ranges.insert(ranges.end(), group.begin(), group.end());
  }
  return ranges;
}

void set_dimensions(const ModelExtents& extents, ModelCase& model) {
  model.layer_count = extents.layer_count;
  model.expert_count = extents.expert_count;
  model.hidden_size = extents.hidden_size;
  model.intermediate_size = extents.intermediate_size;
  model.kv_head_count = extents.kv_head_count;
  model.group_size = extents.group_size;
  model.head_dim = extents.head_dim;
  model.vocabulary_size = extents.vocabulary_size;
  if (model.head_dim % get_block_size(model.cache_type) != 0) model.cache_type = ElementType::f16;
  if (model.gpu_layer_count) model.gpu_layer_count = *model.gpu_layer_count * model.layer_count / 3;
}

void draw_load_options(Random& random, const ModelExtents& extents, ModelCase& model) {
  const int64_t length = extents.prompt_length + extents.completion_length;
  model.context_length = length + pick_one<int64_t>(random, {-1, 0, 1, length / 2});
  model.sequence_count = random.next_bool(0.6) ? extents.request_count
                                               : random.next_in_range(1, extents.request_count);
  model.page_size = pick_one<uint64_t>(random, {32, 32, 32, 16, 16, 64, 256, 5});
  model.batch_size = random.next_bool(0.6) ? pick_one(random, {128, 256, 512, 512, 1024, 2048})
                                           : draw_log_uniform(random, length / 64 + 1, 4096);
  model.batch_size = std::min(model.batch_size, model.context_length * model.sequence_count);
  const int64_t max_window = std::min(length, extents.max_range_length);
  model.window_size = draw_log_uniform(random, max_window / 16 + 1, max_window);
}

// Later requests share a prefix with an earlier one, continue a conversation, or are unrelated.
void draw_requests(Random& random, const ModelExtents& extents, ModelCase& model) {
  const bool is_staggered = random.next_bool(0.5);
  for (int64_t index = 0; index < extents.request_count; ++index) {
    TraceRequest request;
    int64_t length = index == 0 || random.next_bool(0.3)
                         ? extents.prompt_length
                         : random.next_in_range(1, extents.prompt_length);
    const int64_t shared_length = random.next_bool(0.5)
                                      ? length - draw_log_uniform(random, 1, length)
                                      : random.next_in_range(0, length - 1);
    const uint64_t kind = index == 0 ? 0 : random.next_below(3);
    if (kind == 1) {
      request.prompt = random.choose(model.requests).prompt;
      request.prompt.resize(std::min<size_t>(request.prompt.size(), shared_length));
    } else if (kind == 2) {
      request.prefix_token_count = shared_length;
      length -= shared_length;
    }
    // Text that repeats gives speculation its drafts.
    const int64_t period = random.next_bool(0.3) ? draw_log_uniform(random, 1, 64) : length;
    for (int64_t size = std::ssize(request.prompt); size < length; ++size) {
      const bool is_repeated = size >= period && random.next_bool(0.95);
      request.prompt.push_back(is_repeated ? request.prompt[size - period]
                                           : random.next_in_range(0, extents.vocabulary_size - 1));
    }
    request.max_tokens =
        random.next_in_range(index == 0 ? extents.completion_length : 1, extents.completion_length);
    if (is_staggered)
      request.delay_step_count =
          draw_log_uniform(random, 1, 2 * extents.completion_length + extents.prompt_length / 64) -
          1;
    if (index > 0 && random.next_bool(0.1))
      request.cancel_after_step_count = draw_log_uniform(random, 1, 16);
    model.requests.push_back(std::move(request));
  }
  draw_request_sampling(random, model);
  // A long completion must not end at a stop token by chance.
  if (extents.completion_length > 64) model.requests.front().sampling = {};
}

}  // namespace

ModelCase draw_production_model(Random& random, const Case& test_case, double budget) {
  const bool is_verified = random.next_bool(test_case.rig.kind == RigKind::cpu ? 0.25 : 0.5);
  ModelCase model;
  do {
    model = is_verified ? draw_model(random) : draw_served_model(random);
  } while (model.corruption != ModelCorruption::none || is_encoder(model) ||
           get_block_size(find_mix(model.type).base) > 32);
  model.requests.clear();

  ModelExtents extents;
  // Only with a sliding window in every layer does the time grow linearly with the context.
  const bool is_long =
      !is_verified && test_case.rig.kind != RigKind::simulated && random.next_bool(0.25);
  if (is_long) {
    // The first layers of a Qwen have no window.
    if (model.architecture != "gemma3") model.architecture = "llama";
    model.expert_count = 0;
    extents.max_range_length = draw_log_uniform(random, 16, 1024);
    budget = std::max(budget, std::min(4 * budget, kMaxLongModelCost));
  }
  const UnitCosts costs = estimate_unit_costs(test_case);
  const std::vector<ExtentRange> ranges = draw_ranges(random, model, is_verified, extents);
  draw_extents(random, ranges, budget,
               [&] { return estimate_model_cost(extents, costs, is_verified); });
  set_dimensions(extents, model);
  draw_load_options(random, extents, model);
  if (!is_long) {
    if (random.next_bool(0.5)) draw_model_files(random, model);
  } else {
    model.settings = {"rope.freq_base=500000.0",
                      model.architecture == "gemma3"
                          ? "attention.sliding_window_pattern=1000"
                          : fmt::format("temper.sliding_window={}", model.window_size)};
  }
  if (is_verified) {
    model.verified_token_count = model.context_length =
        extents.prompt_length + extents.completion_length;
  } else {
    draw_requests(random, extents, model);
  }
  return model;
}

}  // namespace temper::fuzz

#include "runtime/server/service.h"

#include <algorithm>
#include <bit>

#include "runtime/engine/embedding_input.h"
#include "runtime/engine/parameters.h"
#include "runtime/engine/text_stream.h"
#include "runtime/server/net/http.h"

namespace temper::server {
namespace {

constexpr int64_t kMaxSequences = 1024;
// The output tokens that a context raised for a long prompt has at least, unless fewer are needed.
constexpr size_t kMinOutputTokens = 1024;

size_t get_keep_token_count(const Parameters& parameters) {
  const auto found = parameters.find("num_keep");
  // A negative num_keep wraps to a huge value, which preserves as many tokens as possible.
  return found == parameters.end() ? 4 : static_cast<size_t>(std::get<int64_t>(found->second));
}

void check_token_ids(std::span<const Token> tokens, const Tokenizer& tokenizer) {
  for (const Token token : tokens) {
    if (token < tokenizer.size()) continue;
    fail(ErrorCode::invalid_argument,
         "token {} is outside the model's vocabulary of {}; send text (in LangChain's "
         "OpenAIEmbeddings, set check_embedding_ctx_length=False)",
         token, tokenizer.size());
  }
}

EmbeddingInput prepare_embedding_input(const TextOrTokens& input, const ModelInfo& model,
                                       int64_t context_length, OverflowPolicy policy) {
  const Tokenizer& tokenizer = *model.tokenizer;
  if (const auto* tokens = std::get_if<std::vector<Token>>(&input)) {
    check_token_ids(*tokens, tokenizer);
    return make_embedding_input(*tokens, tokenizer, model.config, context_length, policy);
  }
  const auto& text = std::get<std::string>(input);
  if (policy == OverflowPolicy::reject) {
    reject_oversized_text(text, tokenizer, {.context_length = static_cast<size_t>(context_length)});
  }
  return make_embedding_input(text, tokenizer, model.config, context_length, policy);
}

// Returns the windows of each of `inputs`. An error names the input's index.
std::vector<EmbeddingInput> prepare_embedding_inputs(std::span<const TextOrTokens> inputs,
                                                     const ModelInfo& model, int64_t context_length,
                                                     std::optional<bool> allow_truncation) {
  OverflowPolicy policy = OverflowPolicy::split;
  if (allow_truncation)
    policy = *allow_truncation ? OverflowPolicy::truncate : OverflowPolicy::reject;
  std::vector<EmbeddingInput> prepared;
  prepared.reserve(inputs.size());
  for (const TextOrTokens& input : inputs) {
    const size_t index = prepared.size();
    try {
      prepared.push_back(prepare_embedding_input(input, model, context_length, policy));
      if (prepared.back().windows.empty()) fail(ErrorCode::invalid_argument, "it has no tokens");
    } catch (const Error& error) {
      fail(error.code(), "input {}: {}", index, error.what());
    }
  }
  return prepared;
}

}  // namespace

struct Service::ResolvedModel {
  ModelSettings settings;  // With the request's parameters merged over the model's.
  std::shared_ptr<const ModelInfo> info;
  RunnerRequest runner_request;
  bool has_default_context = false;  // Neither num_ctx nor the server's option is set.
};

struct Service::PreparedCompletion {
  ResolvedModel model;
  Request request;  // Its sampling options and stop strings.
  ContextBudget budget;
  Prompt prompt;
};

Service::Service(ServiceOptions options, PoolOptions pool, StoreOptions store)
    : options_(std::move(options)),
      store_(std::move(store)),
      model_infos_(options_.pre_tokenizer),
      pool_(std::move(pool)) {
  if (options_.context_length.value_or(1) < 1 || options_.sequence_count < 1 ||
      options_.sequence_count > kMaxSequences) {
    fail(ErrorCode::invalid_argument,
         "the context must be at least 1, and the parallel sequences from 1 to {}", kMaxSequences);
  }
}

Service::ResolvedModel Service::resolve_model(const RequestOptions& options) {
  StoredModel stored = store_.get_model(options.model);
  // Opening the weights also checks this, but another model may have loaded the same weights.
  reject_adapter(stored.manifest, stored.name);
  ResolvedModel model{.settings = std::move(stored.settings)};
  try {
    model.info = model_infos_.get(stored.weights_path);
  } catch (const Error& error) {
    // If the cause is corruption, this reports it.
    if (error.code() != ErrorCode::unsupported) store_.open_weights(stored);
    throw;
  }
  for (const auto& [name, value] : options.parameters) model.settings.parameters[name] = value;

  ModelOptions load_options{.context_length = options_.context_length};
  apply_parameters(model.settings.parameters, load_options);
  model.has_default_context = !load_options.context_length;
  const int64_t context_length =
      load_options.context_length.value_or(ModelOptions::kDefaultContextLength);
  model.runner_request = {.model = static_cast<const ModelSummary&>(stored),
                          .spec = LoadSpec{.name = stored.name,
                                           .weights_path = stored.weights_path,
                                           .context_length = std::min(
                                               context_length, model.info->config.context_length),
                                           .sequence_count = options_.sequence_count,
                                           .gpu_layers = load_options.gpu_layer_count,
                                           .cache_type = options_.cache_type,
                                           .pre_tokenizer = options_.pre_tokenizer},
                          .priority = options.priority,
                          .keep_alive = options.keep_alive.value_or(options_.keep_alive),
                          .retained_state = model.info};
  return model;
}

Service::PreparedCompletion Service::prepare_completion(const RequestOptions& options,
                                                        const CompletionRequest& request) {
  PreparedCompletion prepared{resolve_model(options)};
  auto& [model, engine_request, budget, prompt] = prepared;
  if (model.info->config.is_encoder) {
    fail(ErrorCode::unsupported,
         "'{}' is an embedding model, and does not support generate or chat", options.model);
  }
  add_generation_defaults(model.info->file, model.settings.parameters);
  apply_parameters(model.settings.parameters, engine_request);
  // The runner would also reject these, but only after the request has been queued.
  validate(engine_request.sampling);
  const TextStream stop_string_validator(engine_request.stop_strings);
  for (const TokenBias& entry : request.logit_biases) {
    if (entry.token < model.info->tokenizer->size()) continue;
    fail(ErrorCode::invalid_argument, "logit_bias has token {}, and the model has {} tokens",
         entry.token, model.info->tokenizer->size());
  }
  // A stop string could cut the JSON short. The grammar ends it.
  if (!request.schema.empty()) engine_request.stop_strings.clear();
  if (engine_request.sampling.seed) *engine_request.sampling.seed += request.seed_offset;

  int64_t& context_length = model.runner_request.spec.context_length;
  budget = {.context_length = static_cast<size_t>(context_length),
            .max_context_length = static_cast<size_t>(model.info->config.context_length),
            .allow_truncation = options.allow_truncation.value_or(false),
            .max_output_tokens = engine_request.max_tokens,
            .keep_token_count = get_keep_token_count(model.settings.parameters)};
  const bool may_raise_context = model.has_default_context && !budget.allow_truncation;
  if (may_raise_context) budget.context_length = budget.max_context_length;
  prompt = make_prompt(request, model.settings, *model.info, budget);
  if (may_raise_context) {
    // Powers of two bound the number of reloads for a growing chat.
    const size_t output_count =
        std::min(budget.max_output_tokens.value_or(SIZE_MAX), kMinOutputTokens);
    budget.context_length =
        std::clamp(std::bit_ceil(prompt.tokens.size() + output_count),
                   static_cast<size_t>(context_length), budget.max_context_length);
    context_length = static_cast<int64_t>(budget.context_length);
  }
  return prepared;
}

Pool::Lease Service::acquire_runner(const RunnerRequest& request, const std::stop_token& cancel) {
  try {
    return pool_.acquire(request, cancel);
  } catch (const QueueFullError& error) {
    throw HttpError(503, error.what());
  } catch (const Error& error) {
    if (cancel.stop_requested()) throw;
    throw HttpError(500, fmt::format("cannot load '{}': {}", request.model.name, error.what()));
  }
}

size_t Service::count_prompt_tokens(const RequestOptions& options,
                                    const CompletionRequest& request) {
  return prepare_completion(options, request).prompt.tokens.size();
}

CompletionResult Service::generate_completion(const RequestOptions& options,
                                              const CompletionRequest& request,
                                              const std::stop_token& cancel,
                                              const CompletionSink& sink) {
  const Stopwatch stopwatch;
  auto [model, engine_request, budget, prompt] = prepare_completion(options, request);
  const Pool::Lease lease = acquire_runner(model.runner_request, cancel);
  CompletionResult result{.wait_time = stopwatch.get_elapsed()};
  // A shared runner's longer context is not used. A shorter one is all that fits in memory.
  if (const auto loaded_length = static_cast<size_t>(lease.get_context_length());
      loaded_length < budget.context_length) {
    budget.context_length = budget.max_context_length = loaded_length;
    prompt = make_prompt(request, model.settings, *model.info, budget);
  }
  result.dropped = prompt.dropped;

  // The last generated token needs no position in the context.
  const size_t max_tokens = std::min(budget.max_output_tokens.value_or(SIZE_MAX),
                                     budget.context_length - prompt.tokens.size() + 1);
  if (sink.on_start) sink.on_start(prompt.tokens.size());
  ReplyBuilder reply(prompt.plan.format, *model.info->tokenizer, sink);
  result.ending = lease.get_runner().generate(
      {.prompt = prompt.tokens,
       .sampling = engine_request.sampling,
       .max_tokens = max_tokens,
       .stop_strings = std::move(engine_request.stop_strings),
       .constraints = Constraints{std::move(prompt.plan.grammar), request.logit_biases,
                                  prompt.plan.visible_tokens},
       .top_logprob_count = request.top_logprob_count},
      cancel, [&](const Text& text) {
        text.logprobs.empty() ? reply.add_text(text.text) : reply.add_logprobs(text.logprobs);
      });
  result.reply = std::move(reply).finish();
  metrics_.record_completion(result.ending);
  const bool has_bos = prompt.tokens.front() == model.info->tokenizer->get_special_tokens().bos;
  result.transcript.assign(prompt.tokens.begin() + (has_bos ? 1 : 0), prompt.tokens.end());
  std::ranges::copy(result.ending.tokens, std::back_inserter(result.transcript));
  return result;
}

EmbeddingResult Service::embed(const RequestOptions& options, std::span<const TextOrTokens> inputs,
                               const std::stop_token& cancel) {
  const Stopwatch stopwatch;
  const ResolvedModel model = resolve_model(options);
  const int64_t context_length = model.runner_request.spec.context_length;
  std::vector<EmbeddingInput> prepared =
      prepare_embedding_inputs(inputs, *model.info, context_length, options.allow_truncation);
  const Pool::Lease lease = acquire_runner(model.runner_request, cancel);
  EmbeddingResult result{.wait_time = stopwatch.get_elapsed()};
  if (inputs.empty()) return result;
  if (lease.get_context_length() < context_length) {
    prepared = prepare_embedding_inputs(inputs, *model.info, lease.get_context_length(),
                                        options.allow_truncation);
  }

  Embed job;
  for (const EmbeddingInput& input : prepared) {
    std::ranges::copy(input.windows, std::back_inserter(job.texts));
  }
  const std::vector<Embedding> window_embeddings = lease.get_runner().embed(std::move(job), cancel);
  std::span remaining(window_embeddings);
  for (const EmbeddingInput& input : prepared) {
    result.embeddings.push_back(average_windows(input, remaining.first(input.windows.size())));
    remaining = remaining.subspan(input.windows.size());
    result.window_counts.push_back(input.windows.size());
    result.token_count += input.count_tokens();
    result.dropped.token_count += input.dropped_token_count;
  }
  return result;
}

void Service::load_model(const RequestOptions& options, const std::stop_token& cancel) {
  acquire_runner(resolve_model(options).runner_request, cancel);
}

void Service::unload_model(std::string_view model) {
  pool_.unload(store_.get_model(model).weights_path);
}

}  // namespace temper::server

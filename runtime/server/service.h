// The logic that the routes of every API share: find the stored model, build the input tokens,
// acquire the model's runner, and run the job. A bad request fails before it loads or evicts a
// model.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/server/completion_output.h"
#include "runtime/server/metrics.h"
#include "runtime/server/pool/pool.h"
#include "runtime/server/prompt.h"

namespace temper::server {

struct ServiceOptions {
  // For a request and model without num_ctx. If unset, the default, raised for a longer prompt.
  std::optional<int64_t> context_length;
  int64_t sequence_count = 4;
  ElementType cache_type = ElementType::f16;
  Seconds keep_alive{300};
  std::string pre_tokenizer;  // For a vocabulary that names none. May be empty.
};

// The model that a request names, and the options that apply to every kind of request.
struct RequestOptions {
  std::string model;
  Parameters parameters;  // Override the model's own parameters.
  std::optional<Seconds> keep_alive;
  int64_t priority = 0;
  std::optional<bool> allow_truncation;
};

struct CompletionResult {
  std::vector<Token> transcript;  // The prompt and the completion, without BOS.
  Truncation dropped;
  Ending ending;
  Reply reply;
  Seconds wait_time{};  // Time in the queue, including the model's load.
};

using TextOrTokens = std::variant<std::string, std::vector<Token>>;

struct EmbeddingResult {
  std::vector<Embedding> embeddings;  // One for each input. Not normalized.
  std::vector<size_t> window_counts;  // The number of windows that each one averages.
  size_t token_count = 0;
  Truncation dropped;
  Seconds wait_time{};
};

// Thread-safe. Each call blocks until its job finishes or `cancel` is requested.
class Service {
 public:
  Service(ServiceOptions options, PoolOptions pool, StoreOptions store);

  // Returns the length of the prompt. Throws what generate_completion() would throw before it
  // acquires a runner.
  size_t count_prompt_tokens(const RequestOptions& options, const CompletionRequest& request);
  // Generates a completion, and passes its parts to `sink`.
  CompletionResult generate_completion(const RequestOptions& options,
                                       const CompletionRequest& request,
                                       const std::stop_token& cancel, const CompletionSink& sink);
  EmbeddingResult embed(const RequestOptions& options, std::span<const TextOrTokens> inputs,
                        const std::stop_token& cancel);
  void load_model(const RequestOptions& options, const std::stop_token& cancel);
  void unload_model(std::string_view model);

  const ModelStore& get_store() const { return store_; }
  PoolStatus get_status() const { return pool_.get_status(); }
  Metrics& get_metrics() { return metrics_; }

 private:
  struct ResolvedModel;
  struct PreparedCompletion;

  ResolvedModel resolve_model(const RequestOptions& options);
  PreparedCompletion prepare_completion(const RequestOptions& options,
                                        const CompletionRequest& request);
  Pool::Lease acquire_runner(const RunnerRequest& request, const std::stop_token& cancel);

  ServiceOptions options_;
  ModelStore store_;
  ModelInfoCache model_infos_;
  Metrics metrics_;
  Pool pool_;
};

}  // namespace temper::server

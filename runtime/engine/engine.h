// Continuous batching. Requests join and leave between steps. Each step is one forward pass: one
// token for every decoding request, then as many prompt tokens as fit in the batch. A pass without
// prompt tokens may also verify draft tokens, and so generate several tokens for a request.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/engine/sampler.h"
#include "runtime/engine/speculation/options.h"
#include "runtime/model/model.h"

namespace temper {

class Speculator;

enum class FinishReason : uint8_t {
  stop,    // A stop token or a stop string.
  length,  // `max_tokens`, or a full context.
  cancelled,
  failed,
};

std::string_view get_name(FinishReason reason);

// The result of a request, passed to Request::on_end.
struct Ending {
  FinishReason reason = FinishReason::stop;
  std::optional<Error> error;  // Set if `reason` is `failed`.
  size_t prompt_token_count = 0;
  size_t reused_token_count = 0;    // Prompt tokens that were already in the KV cache.
  std::vector<Token> tokens;        // The completion, including its stop token.
  Seconds prompt_time{};            // From start() to the first generated token.
  Seconds completion_time{};        // From there to the last, without the steps that pack weights.
  size_t drafted_token_count = 0;   // Draft tokens that were verified.
  size_t accepted_token_count = 0;  // Those that saved a pass.
  std::string stop_string;          // The one that ended the completion, if any.
};

struct Constraints {
  // The completion is a sentence of this grammar, in XGrammar's EBNF. Empty is no grammar. Stop
  // strings apply only where the sentence may end.
  std::string grammar;
  std::vector<TokenBias> logit_biases;
  // The control tokens that are part of the text. All others are omitted from it.
  std::vector<Token> visible_tokens;
};

// The callbacks run within step(). They must neither throw nor call the engine.
struct Request {
  std::vector<Token> prompt;
  SamplingOptions sampling;
  std::optional<uint64_t> max_tokens;
  std::vector<std::string> stop_strings;
  Constraints constraints;
  std::stop_token cancel;  // Any thread may use it. It takes effect at the next step.

  std::function<void(std::string_view text)> on_text;  // `text` is non-empty, valid UTF-8.
  std::function<void(const Ending&)> on_end;           // Called exactly once, last.
  // Called for each generated token, with the logits that it was sampled from.
  std::function<void(Token, std::span<const float> logits)> on_token;
};

// Not thread-safe. It has no queue: the caller orders the waiting requests.
class Engine {
 public:
  // `model` and `tokenizer` must outlive the engine, which uses all of the model's sequences.
  Engine(Model& model, const Tokenizer& tokenizer, const SpeculationOptions& speculation = {});
  // Ends the remaining requests as cancelled.
  ~Engine();

  bool has_free_sequence() const;
  // Returns the sequences without a request. The caller may use them between steps.
  std::span<const size_t> get_idle_sequences() const { return idle_sequences_; }

  // Adds `request` to the batch. Throws, without calling `on_end`, if the prompt is empty or
  // exceeds the context, an option is invalid, or no sequence is free.
  void start(Request request);

  // Runs one forward pass, or packs a chunk of lazily packed weights, and returns whether any
  // request remains. If that fails, the requests in it finish as `failed`.
  bool step();

 private:
  struct Job;

  Sampler make_sampler(const Request& request);
  size_t choose_sequence(std::span<const Token> prompt) const;
  bool can_speculate() const;
  void build_batch();
  void build_speculative_batch();
  void run_batch(std::span<Job* const> jobs, std::span<const Chunk> chunks, bool is_speculative);
  struct LogitRows;
  static size_t get_candidate_count(std::span<Job* const> jobs);
  void sample_chunk(Job& job, const Chunk& chunk, const LogitRows& rows);
  void sample_next_token(Job& job, const LogitRows& row);
  void remove_finished_jobs();

  Model& model_;
  const Tokenizer& tokenizer_;
  std::optional<GrammarCompiler> grammar_compiler_;  // Created for the first grammar.
  std::unique_ptr<Speculator> speculator_;
  std::list<Job> jobs_;                 // The oldest first.
  std::vector<size_t> idle_sequences_;  // The least recently used first.
  // The batch of one step. Reserved in the constructor, so that step() does not allocate them.
  std::vector<Job*> batched_jobs_;
  std::vector<Chunk> chunks_;
};

}  // namespace temper

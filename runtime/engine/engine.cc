#include "runtime/engine/engine.h"

#include <algorithm>
#include <numeric>

#include "runtime/engine/speculation/speculator.h"
#include "runtime/engine/text_stream.h"

namespace temper {

struct Engine::Job {
  Job(Request source, Sampler token_sampler)
      : request(std::move(source)),
        sampler(std::move(token_sampler)),
        text(std::move(request.stop_strings)),
        tokens(std::move(request.prompt)) {
    ending.prompt_token_count = tokens.size();
  }

  size_t get_generated_count() const { return tokens.size() - ending.prompt_token_count; }
  bool has_reached_max_tokens() const {
    return get_generated_count() >= request.max_tokens.value_or(UINT64_MAX);
  }

  void emit_text(std::string_view fragment) const {
    if (!fragment.empty() && request.on_text) request.on_text(fragment);
  }
  void finish(FinishReason reason, std::optional<Error> error = std::nullopt) {
    ending.reason = reason;
    ending.error = std::move(error);
    is_finished = true;
  }

  Request request;
  Sampler sampler;
  TextStream text;
  std::vector<Token> tokens;  // The prompt and the completion. The KV cache contains a prefix.
  size_t sequence = 0;
  Stopwatch clock;
  Seconds packing_time{};
  Ending ending;
  bool is_finished = false;
};

namespace {

// Runs `work` and returns the Error that it threw, if any.
template <class Work>
std::optional<Error> catch_error(const Work& work) {
  try {
    translate_bad_alloc(work);
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

}  // namespace

std::string_view get_name(FinishReason reason) {
  switch (reason) {
    case FinishReason::stop: return "stop";
    case FinishReason::length: return "length";
    case FinishReason::cancelled: return "cancelled";
    case FinishReason::failed: break;
  }
  return "failed";
}

Engine::Engine(Model& model, const Tokenizer& tokenizer, const SpeculationOptions& speculation)
    : model_(model),
      tokenizer_(tokenizer),
      speculator_(std::make_unique<Speculator>(model, speculation)),
      idle_sequences_(model.get_limits().sequence_count) {
  model.check_output_kind(OutputKind::logits);
  std::iota(idle_sequences_.begin(), idle_sequences_.end(), 0);
  batched_jobs_.reserve(idle_sequences_.size());
  chunks_.reserve(idle_sequences_.size());
}

Engine::~Engine() {
  for (Job& job : jobs_) job.finish(FinishReason::cancelled);
  remove_finished_jobs();
}

bool Engine::has_free_sequence() const { return !idle_sequences_.empty(); }

void Engine::start(Request request) {
  Job& job = translate_bad_alloc([&]() -> Job& {
    if (!has_free_sequence()) {
      fail(ErrorCode::limit_exceeded, "all {} sequences are in use",
           model_.get_limits().sequence_count);
    }
    if (request.prompt.empty()) fail(ErrorCode::invalid_argument, "the prompt is empty");
    model_.check_tokens(request.prompt);
    Sampler sampler = make_sampler(request);
    return jobs_.emplace_back(std::move(request), std::move(sampler));
  });
  // The last prompt token is always computed, because its logits are needed.
  const std::span<const Token> reusable_prefix(job.tokens.data(), job.tokens.size() - 1);
  job.sequence = choose_sequence(reusable_prefix);
  std::erase(idle_sequences_, job.sequence);
  speculator_->reset_sequence(job.sequence);
  job.ending.reused_token_count = model_.get_cache().reuse_prefix(job.sequence, reusable_prefix);
}

Sampler Engine::make_sampler(const Request& request) {
  const auto& [grammar, logit_biases, visible_tokens] = request.constraints;
  for (const TokenBias& entry : logit_biases) model_.check_tokens({&entry.token, 1});
  if (grammar.empty()) return Sampler(request.sampling, logit_biases);
  if (!grammar_compiler_) {
    grammar_compiler_.emplace(tokenizer_, model_.get_row_size(OutputKind::logits));
  }
  return Sampler(request.sampling, logit_biases,
                 grammar_compiler_->make_matcher(grammar, visible_tokens));
}

// Returns the idle sequence that `prompt` continues, or else the least recently used one. A
// sequence that shares less than half of its tokens is not chosen: that would evict another
// conversation, and its common pages can be shared anyway.
size_t Engine::choose_sequence(std::span<const Token> prompt) const {
  const KvCache& cache = model_.get_cache();
  size_t chosen = idle_sequences_.front();
  size_t max_prefix_length = 0;
  for (const size_t sequence : idle_sequences_) {
    const size_t prefix_length = cache.get_common_prefix_length(sequence, prompt);
    if (prefix_length > max_prefix_length && 2 * prefix_length >= cache.get_length(sequence)) {
      chosen = sequence;
      max_prefix_length = prefix_length;
    }
  }
  return chosen;
}

bool Engine::step() {
  for (Job& job : jobs_) {
    if (job.request.cancel.stop_requested()) job.finish(FinishReason::cancelled);
    if (job.has_reached_max_tokens()) job.finish(FinishReason::length);
  }
  remove_finished_jobs();

  // Lazy packing has delivered the first token early. Its remainder is loading, not decoding.
  if (!model_.is_packed() && std::ranges::any_of(jobs_, &Job::get_generated_count)) {
    const Stopwatch clock;
    const auto error = catch_error([&] { model_.pack_next_chunk(); });
    for (Job& job : jobs_) {
      job.packing_time += clock.get_elapsed();
      if (error) job.finish(FinishReason::failed, error);
    }
    remove_finished_jobs();
    return !jobs_.empty();
  }

  batched_jobs_.clear();
  chunks_.clear();
  const bool is_speculative = can_speculate();
  is_speculative ? build_speculative_batch() : build_batch();
  run_batch(batched_jobs_, chunks_, is_speculative);
  remove_finished_jobs();
  return !jobs_.empty();
}

// A pass with prompt tokens is bound by arithmetic, so drafts would not pay off in it.
bool Engine::can_speculate() const {
  return !jobs_.empty() && std::ssize(jobs_) < model_.get_logit_row_count() &&
         std::ranges::all_of(
             jobs_,
             [&](const Job& job) {
               return model_.get_cache().get_length(job.sequence) + 1 == job.tokens.size();
             });
}

void Engine::build_speculative_batch() {
  speculator_->begin_step();
  for (const Job& job : jobs_) {
    const uint64_t remaining_count =
        job.request.max_tokens.value_or(UINT64_MAX) - job.get_generated_count();
    speculator_->add_sequence(
        job.sequence, job.tokens,
        std::min<uint64_t>(remaining_count - 1,
                           model_.get_limits().context_length - job.tokens.size()));
  }
  speculator_->choose_drafts();
  for (Job& job : jobs_) {
    const std::span<const Token> tokens = speculator_->get_pass_tokens(job.sequence);
    chunks_.push_back({job.sequence, tokens, tokens.size()});
    batched_jobs_.push_back(&job);
  }
}

// Decoding requests go first, so that a long prompt stalls none. They always fit in the batch.
void Engine::build_batch() {
  size_t remaining_capacity = model_.get_limits().batch_size;
  for (const bool is_decoding : {true, false}) {
    for (Job& job : jobs_) {
      if (remaining_capacity == 0 || (job.get_generated_count() > 0) != is_decoding) continue;
      const auto rest = std::span(job.tokens).subspan(model_.get_cache().get_length(job.sequence));
      const size_t count = std::min(remaining_capacity, rest.size());
      chunks_.push_back({job.sequence, rest.first(count), count == rest.size() ? 1U : 0U});
      batched_jobs_.push_back(&job);
      remaining_capacity -= count;
    }
  }
}

// Rows of a pass: of the whole vocabulary, or of candidates, whose `tokens` are then not empty.
struct Engine::LogitRows {
  std::span<const float> logits;
  std::span<const Token> tokens;
  size_t row_size;

  LogitRows get_rows(size_t first, size_t count) const {
    return {logits.subspan(first * row_size, count * row_size),
            tokens.empty() ? tokens : tokens.subspan(first * row_size, count * row_size), row_size};
  }
};

// Returns how many candidates serve all of `jobs`, or 0 if one needs whole rows.
size_t Engine::get_candidate_count(std::span<Job* const> jobs) {
  size_t max_count = 0;
  for (const Job* job : jobs) {
    const size_t count = job->request.on_token ? 0 : job->sampler.get_candidate_count();
    if (count == 0) return 0;
    max_count = std::max(max_count, count);
  }
  return max_count;
}

void Engine::run_batch(std::span<Job* const> jobs, std::span<const Chunk> chunks,
                       bool is_speculative) {
  ForwardOptions options{.candidate_count = get_candidate_count(jobs)};
  // A pass with a single request can be cancelled through that request's token.
  if (jobs.size() == 1) options.run.stop = jobs.front()->request.cancel;
  std::span<const float> rows;
  // A pass over unpacked weights is not representative.
  const bool is_timed = is_speculative && model_.is_packed();
  const Stopwatch clock;
  if (const auto error = catch_error([&] { rows = model_.forward(chunks, options); })) {
    const bool is_cancelled = error->code() == ErrorCode::cancelled;
    for (Job* job : jobs) {
      is_cancelled ? job->finish(FinishReason::cancelled)
                   : job->finish(FinishReason::failed, error);
    }
    return;
  }
  size_t row_count = 0;
  for (const Chunk& chunk : chunks) row_count += chunk.output_count;
  if (is_timed) speculator_->record_pass(row_count, clock.get_elapsed());
  const LogitRows all_rows{rows, model_.get_candidate_tokens(),
                           rows.size() / std::max<size_t>(row_count, 1)};
  size_t first_row = 0;
  for (size_t index = 0; index < jobs.size(); ++index) {
    Job& job = *jobs[index];
    const size_t previous_count = job.tokens.size();
    const LogitRows own_rows = all_rows.get_rows(first_row, chunks[index].output_count);
    if (const auto error = catch_error([&] { sample_chunk(job, chunks[index], own_rows); })) {
      job.finish(FinishReason::failed, error);
      model_.get_cache().clear(job.sequence);  // The KV cache may contain NaNs.
    }
    if (is_speculative)
      speculator_->record_generated(job.sequence, std::span(job.tokens).subspan(previous_count));
    first_row += chunks[index].output_count;
  }
}

// Samples from `rows`, those of `chunk`, exactly as separate passes would. A row is valid
// only while each sampled token equals the chunk's next token.
void Engine::sample_chunk(Job& job, const Chunk& chunk, const LogitRows& rows) {
  if (chunk.output_count == 0) return;
  const std::span<const Token> draft = chunk.tokens.last(chunk.output_count - 1);
  job.ending.drafted_token_count += draft.size();
  for (size_t row = 0;; ++row) {
    sample_next_token(job, rows.get_rows(row, 1));
    if (job.is_finished || row == draft.size() || job.tokens.back() != draft[row]) break;
    ++job.ending.accepted_token_count;
  }
  if (!draft.empty()) model_.get_cache().rewind(job.sequence, job.tokens.size() - 1);
}

void Engine::sample_next_token(Job& job, const LogitRows& row) {
  const bool could_stop = job.sampler.can_stop();
  const Token token = row.tokens.empty()
                          ? job.sampler.sample(row.logits, job.tokens)
                          : job.sampler.sample_candidates(row.tokens, row.logits, job.tokens);
  job.tokens.push_back(token);
  job.ending.tokens.push_back(token);
  if (job.request.on_token) job.request.on_token(token, row.logits);
  const Seconds elapsed = job.clock.get_elapsed() - job.packing_time;
  if (job.get_generated_count() == 1) job.ending.prompt_time = elapsed;
  job.ending.completion_time = elapsed - job.ending.prompt_time;

  const bool is_stop = tokenizer_.is_stop_token(token);
  const bool is_visible = !tokenizer_.is_control_token(token) ||
                          std::ranges::count(job.request.constraints.visible_tokens, token) > 0;
  if (!is_stop && is_visible)
    job.emit_text(job.text.push(tokenizer_.decode_token(token), could_stop));
  if (is_stop || job.text.has_stopped()) {
    job.ending.stop_string = job.text.get_matched_stop();
    job.finish(FinishReason::stop);
  } else if (job.has_reached_max_tokens() ||
             std::ssize(job.tokens) > model_.get_limits().context_length) {
    job.finish(FinishReason::length);
  }
  if (job.is_finished) job.emit_text(job.text.finish());
}

void Engine::remove_finished_jobs() {
  jobs_.remove_if([&](const Job& job) {
    if (!job.is_finished) return false;
    idle_sequences_.push_back(job.sequence);
    if (job.request.on_end) job.request.on_end(job.ending);
    return true;
  });
}

}  // namespace temper

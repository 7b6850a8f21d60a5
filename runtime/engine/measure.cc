#include "runtime/engine/measure.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/random.h"
#include "runtime/base/units.h"
#include "runtime/engine/engine.h"
#include "runtime/engine/logprobs.h"

namespace temper {
namespace {

void prefill(Model& model, int64_t length, Random& random) {
  const OutputKind output_kind =
      model.get_config().is_encoder ? OutputKind::hidden : OutputKind::logits;
  std::vector<Token> tokens(length);
  for (size_t sequence = 0; std::cmp_less(sequence, model.get_limits().sequence_count);
       ++sequence) {
    for (Token& token : tokens)
      token = static_cast<Token>(random.next_below(model.get_config().vocabulary_size));
    if (length > 0)
      model.forward_in_batches({sequence, tokens}, require_finite, {.output_kind = output_kind});
  }
}

void decode(Model& model, int64_t step_count) {
  const size_t vocabulary_size = model.get_row_size(OutputKind::logits);
  Sampler greedy({.temperature = 0});
  std::vector<Token> tokens(model.get_limits().sequence_count);
  std::vector<Chunk> chunks;
  for (size_t sequence = 0; sequence < tokens.size(); ++sequence) {
    tokens[sequence] = static_cast<Token>(sequence % vocabulary_size);
    chunks.push_back({sequence, std::span(tokens).subspan(sequence, 1)});
  }
  for (int64_t step = 0; step < step_count; ++step) {
    const std::span<const float> rows = model.forward(chunks);
    for (size_t sequence = 0; sequence < tokens.size(); ++sequence) {
      tokens[sequence] =
          greedy.sample(rows.subspan(sequence * vocabulary_size, vocabulary_size), {});
    }
  }
}

// Rewinds or prefills every sequence to `length` tokens. A sliding window may have dropped earlier
// tokens, which are then recomputed.
void set_sequence_lengths(Model& model, int64_t length, Random& random) {
  size_t retained_length = length;
  for (int64_t sequence = 0; sequence < model.get_limits().sequence_count; ++sequence) {
    retained_length = std::min(retained_length, model.get_cache().rewind(sequence, length));
  }
  prefill(model, length - static_cast<int64_t>(retained_length), random);
}

double compute_negative_log_likelihood(std::span<const float> logits, Token token) {
  require_finite(logits);
  return compute_log_sum_exp(logits) - logits[token];
}

std::vector<Token> make_repeating_prompt(const Tokenizer& tokenizer) {
  constexpr size_t kRepeatedCount = 8;
  std::vector<Token> paragraph = tokenizer.encode(
      "\nThe harbour opened in spring, after six years of work on its northern wall. Ships that "
      "once waited two days for the tide can now enter at any hour, and the market has moved to "
      "the "
      "new quay. Fishermen say that the water is calmer, although some of them miss the old beach. "
      "Next year the council plans a railway to the mines, a second crane and a school for "
      "pilots.\n",
      ControlTokens::as_text);
  paragraph.resize(
      std::min<size_t>(paragraph.size(), kSpeculationPromptLength - kRepeatedCount - 1));
  std::vector<Token> prompt = paragraph;
  std::ranges::copy(std::span(paragraph).first(std::min(paragraph.size(), kRepeatedCount)),
                    std::back_inserter(prompt));
  if (tokenizer.get_special_tokens().add_bos) tokenizer.ensure_bos(prompt);
  return prompt;
}

}  // namespace

int64_t Workload::get_context_length() const {
  return depth + std::max({prompt_token_count, decode_token_count, int64_t{1}});
}

Speed measure_speed(Model& model, const Workload& workload) {
  Random random(0);
  const auto measure_rate = [&](int64_t count, const auto& work) -> std::optional<double> {
    if (count == 0) return std::nullopt;
    set_sequence_lengths(model, workload.depth, random);
    const Stopwatch clock;
    work();
    return static_cast<double>(count * model.get_limits().sequence_count) /
           clock.get_elapsed().count();
  };
  set_sequence_lengths(model, 0, random);
  prefill(model, 1, random);
  Speed speed;
  speed.decode_tokens_per_second =
      measure_rate(model.get_config().is_encoder ? 0 : workload.decode_token_count,
                   [&] { decode(model, workload.decode_token_count); });
  speed.prefill_tokens_per_second = measure_rate(
      workload.prompt_token_count, [&] { prefill(model, workload.prompt_token_count, random); });
  return speed;
}

std::optional<SpeculativeSpeed> measure_speculation(Model& model, const Tokenizer& tokenizer,
                                                    const SpeculationOptions& options,
                                                    int64_t token_count) {
  const std::vector<Token> prompt = make_repeating_prompt(tokenizer);
  if (std::ssize(prompt) + token_count > model.get_limits().context_length) return std::nullopt;
  std::vector<Ending> endings;
  endings.reserve(model.get_limits().sequence_count);
  Engine engine(model, tokenizer, options);
  size_t generated_count = 0;
  while (engine.has_free_sequence()) {
    engine.start({.prompt = prompt,
                  .sampling = {.temperature = 0},
                  .max_tokens = token_count + 1,
                  .on_end = [&](const Ending& ending) { endings.push_back(ending); },
                  .on_token = [&](Token, std::span<const float>) { ++generated_count; }});
  }
  // The clock starts when no prompt token remains.
  const auto is_prefilled = [&] {
    return model.get_cache().get_length(model.get_limits().sequence_count - 1) >= prompt.size();
  };
  while (engine.step() && !is_prefilled()) {
  }
  generated_count = 0;
  const Stopwatch clock;
  while (engine.step()) {
  }
  const Seconds duration = clock.get_elapsed();
  for (const Ending& ending : endings) {
    if (ending.error) throw Error(*ending.error);
  }
  if (generated_count == 0) return std::nullopt;
  const auto count = static_cast<double>(endings.back().tokens.size() - 1);
  const double pass_count = count - static_cast<double>(endings.back().accepted_token_count);
  return SpeculativeSpeed{static_cast<double>(generated_count) / duration.count(),
                          count / std::max(1.0, pass_count)};
}

Perplexity measure_perplexity(Model& model, std::span<const Token> text, std::optional<Token> bos,
                              const std::function<void(const Perplexity&)>& progress) {
  const size_t length = std::min<size_t>(text.size(), model.get_limits().context_length);
  if (length < 3) {
    fail(ErrorCode::invalid_argument,
         "the text has {} tokens and the context length is {}; both must be at least 3",
         text.size(), model.get_limits().context_length);
  }
  Perplexity result;
  double sum = 0;
  double square_sum = 0;
  for (; text.size() >= length; text = text.subspan(length)) {
    std::vector<Token> window(text.data(), text.data() + length);
    window.front() = bos.value_or(window.front());
    model.check_tokens(window);
    model.get_cache().clear(0);
    size_t next = length / 2 + 1;
    model.forward_in_batches({0, std::span(window).first(length - 1), length - next},
                             [&](std::span<const float> logits) {
                               const double value =
                                   compute_negative_log_likelihood(logits, window[next++]);
                               sum += value;
                               square_sum += value * value;
                               ++result.token_count;
                             });
    const auto count = static_cast<double>(result.token_count);
    const double mean = sum / count;
    const double variance = std::max(0.0, square_sum / count - mean * mean);
    result.value = std::exp(mean);
    result.standard_error = result.value * std::sqrt(variance / std::max(1.0, count - 1));
    if (progress) progress(result);
  }
  return result;
}

}  // namespace temper

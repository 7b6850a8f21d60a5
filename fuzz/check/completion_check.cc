#include "fuzz/check/completion_check.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "fuzz/check/failure.h"
#include "fuzz/check/near_ties.h"
#include "fuzz/check/row_distance.h"
#include "fuzz/check/sampler_check.h"
#include "reference/models/forward.h"
#include "runtime/text/unicode.h"

namespace temper::fuzz {
namespace {

// The tolerance of a logit, relative to the RMS of its row. With f32 weights and an f32 cache,
// rounding error is thousands of times smaller. `verify` checks the other types: in a narrow model
// their accumulated rounding error is as large as that of a stale key.
constexpr double kLogitTolerance = 0.01;

// The text, length and finish reason that the generated tokens imply.
struct ExpectedCompletion {
  std::string bytes;
  size_t token_count = 0;
  std::optional<FinishReason> reason;
};

ExpectedCompletion compute_expected_completion(const Tokenizer& tokenizer,
                                               const TraceRequest& request,
                                               const Completion& completion,
                                               uint64_t context_length) {
  ExpectedCompletion expected;
  const uint64_t max_token_count =
      std::min(request.max_tokens, context_length + 1 - completion.prompt.size());
  while (!expected.reason &&
         expected.token_count < std::min<size_t>(max_token_count, completion.tokens.size())) {
    const Token token = completion.tokens[expected.token_count++];
    if (tokenizer.is_stop_token(token)) expected.reason = FinishReason::stop;
    if (!tokenizer.is_control_token(token)) expected.bytes += tokenizer.decode_token(token);
    size_t end = std::string::npos;
    for (const std::string& stop : request.stop_strings) {
      if (!stop.empty()) end = std::min(end, expected.bytes.find(stop));
    }
    if (end == std::string::npos) continue;
    expected.bytes.resize(end);
    expected.reason = FinishReason::stop;
  }
  if (!expected.reason && expected.token_count == max_token_count)
    expected.reason = FinishReason::length;
  return expected;
}

// The row of `logits` from which the token at `index` of a completion was sampled.
template <class T>
std::span<const T> get_row(std::span<const T> logits, size_t index, const ModelCase& model) {
  return logits.subspan(index * model.vocabulary_size, model.vocabulary_size);
}

// A GPU may round its operands, so only the highest logit must be right.
void check_highest_logit(std::span<const float> actual, std::span<const double> expected,
                         size_t position) {
  double sum_of_squares = 0;
  for (const double logit : expected) sum_of_squares += logit * logit;
  const auto token = static_cast<size_t>(std::ranges::max_element(actual) - actual.begin());
  const auto best = std::ranges::max_element(expected);
  if (!(*best - expected[token] <=
        kLogitTolerance * std::sqrt(sum_of_squares / static_cast<double>(expected.size())))) {
    throw Failure(Check::token_choice,
                  fmt::format("position {}: got token {}, whose reference logit is "
                              "{:.4g}; expected token {}, whose logit is {:.4g}",
                              position, token, expected[token], best - expected.begin(), *best));
  }
}

void check_logits(ModelFixture& fixture, const Completion& completion) {
  const size_t row_count = completion.logits.size() / fixture.model.vocabulary_size;
  std::vector<Token> text = completion.prompt;
  text.insert(text.end(), completion.tokens.begin(),
              completion.tokens.begin() + static_cast<ptrdiff_t>(row_count - 1));
  const bool is_on_cpu = fixture.rig.get_gpus().empty();
  NearTieFinder near_ties(text.size(), is_on_cpu ? kMaxRowDistance : kLogitTolerance);
  const std::vector<double> logits = reference::run_forward_pass(
      fixture.source.get_unmodified(), text, nullptr, nullptr,
      {.context_length = static_cast<int64_t>(fixture.model.context_length),
       .on_routing = std::ref(near_ties),
       .output_count = static_cast<int64_t>(row_count)});
  for (size_t index = 0; index < row_count; ++index) {
    const auto actual = get_row<float>(completion.logits, index, fixture.model);
    const auto expected = get_row<double>(logits, index, fixture.model);
    const size_t position = completion.prompt.size() + index;
    if (position > near_ties.get_determined_token_count()) return;
    check_highest_logit(actual, expected, position);
    if (is_on_cpu) check_row_distance(Check::logits, actual, expected, position);
    fixture.result.checked_value_count += is_on_cpu ? actual.size() : 1;
  }
}

// However the requests were batched, each must have had a sampler of its own, with its settings
// and its history.
void check_sampling(const ModelCase& model, const TraceRequest& request,
                    const Completion& completion) {
  // The reference is much slower than the sampler.
  constexpr size_t kReferenceInterval = 8;
  Sampler sampler(make_sampling_options(request.sampling, completion.seed),
                  make_token_biases(request.sampling));
  std::vector<Token> history = completion.prompt;
  for (size_t index = 0; index < completion.logits.size() / model.vocabulary_size; ++index) {
    const auto logits = get_row<float>(completion.logits, index, model);
    const Token token = completion.tokens[index];
    if (const Token expected = sampler.sample(logits, history); token != expected) {
      throw Failure(Check::seeded_draw,
                    fmt::format("position {}: got token {}, but a sampler with the request's seed "
                                "draws token {} from the same logits",
                                history.size(), token, expected));
    }
    if (index % kReferenceInterval == 0)
      check_token_support(request.sampling, logits, history, token);
    history.push_back(token);
  }
}

}  // namespace

std::string replace_invalid_utf8(std::string_view bytes) {
  std::string text;
  while (true) {
    const size_t valid = unicode::get_valid_prefix_size(bytes);
    text += bytes.substr(0, valid);
    if (valid == bytes.size()) return text;
    text += "\uFFFD";
    bytes.remove_prefix(valid + 1);
  }
}

void check_completion(ModelFixture& fixture, const Tokenizer& tokenizer,
                      const TraceRequest& request, const Completion& completion) {
  const ModelCase& model = fixture.model;
  if (model.corruption == ModelCorruption::nan_weights && !completion.tokens.empty()) {
    throw Failure(Check::missing_error, "a model with NaN weights generated tokens");
  }
  const ExpectedCompletion expected =
      compute_expected_completion(tokenizer, request, completion, model.context_length);
  const bool is_complete =
      completion.reason == FinishReason::stop || completion.reason == FinishReason::length;
  if (expected.token_count < completion.tokens.size() ||
      (is_complete && expected.reason != completion.reason)) {
    throw Failure(
        Check::finish_reason,
        fmt::format("expected finish reason '{3}' after {2} tokens, got '{0}' after {1}",
                    get_name(completion.reason), completion.tokens.size(), expected.token_count,
                    expected.reason ? get_name(*expected.reason) : "none"));
  }
  const std::string text = replace_invalid_utf8(expected.bytes);
  if (is_complete ? completion.text != text : !text.starts_with(completion.text)) {
    throw Failure(Check::completion_text, fmt::format("expected text '{1}', got '{0}'",
                                                      replace_invalid_utf8(completion.text), text));
  }
  if (completion.tokens.empty() || completion.logits.empty()) return;
  if (model.type == "f32" && model.cache_type == ElementType::f32)
    check_logits(fixture, completion);
  check_sampling(model, request, completion);
}

void check_withheld_text(const Tokenizer& tokenizer, const TraceRequest& request,
                         const Completion& completion) {
  if (request.stop_strings.empty()) return;
  const std::string bytes =
      compute_expected_completion(tokenizer, request, completion, UINT32_MAX).bytes;
  const auto may_begin_stop_string = [&](const std::string& stop) {
    return stop.size() > 1 && bytes.ends_with(stop.front());
  };
  if (std::ranges::none_of(request.stop_strings, may_begin_stop_string)) return;
  if (completion.text != replace_invalid_utf8(bytes)) return;
  throw Failure(Check::withheld_text,
                fmt::format("'{}' was emitted in full, but its end may begin a stop string",
                            completion.text));
}

}  // namespace temper::fuzz

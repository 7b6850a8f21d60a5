#include "runtime/engine/speculation/speculator.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/base/log.h"

namespace temper {
namespace {

constexpr double kInitialCpuTokenCost = 0.2;
constexpr double kGpuTokenCost = 0.05;
// A draft token must repay this multiple of its cost, as both figures are estimates.
constexpr double kRequiredGain = 1.15;
// The draft model is not run if the first n-gram token is at least this likely.
constexpr double kGoodLookupRate = 0.75;
constexpr double kModelRateSmoothing = 0.1;
// While the draft model is unused, its rate drifts toward 1 by this fraction in each step, so that
// it is tried again.
constexpr double kModelRateRecovery = 0.004;

double get_initial_token_cost(const Model& model) {
  const Placement& placement = model.get_placement();
  const bool is_on_gpus =
      std::ranges::count(placement.stages, Pin::host) == 0 && placement.host_tensors.empty();
  return is_on_gpus ? kGpuTokenCost : kInitialCpuTokenCost;
}

}  // namespace

double Speculator::SequenceState::estimate_survival(size_t length) const {
  double probability = 1;
  for (size_t index = 0; index < length; ++index) probability *= rates.estimate_rate(draft[index]);
  return probability;
}

Speculator::Speculator(const Model& model, const SpeculationOptions& options)
    : draft_model_(options.draft_model),
      cost_(options.token_cost.value_or(get_initial_token_cost(model))),
      measures_cost_(!options.token_cost && count_gpu_layers(model.get_placement()) == 0),
      row_count_(model.get_logit_row_count()),
      // A sliding window retains one page more than it needs, so this many tokens can be rewound.
      max_length_(std::min<size_t>(kMaxDraftLength, model.get_limits().page_size)),
      states_(model.get_limits().sequence_count) {
  if (const double cost = cost_.get_token_cost(); std::isnan(cost) || cost < 0 || cost > 1) {
    fail(ErrorCode::invalid_argument,
         "SpeculationOptions::token_cost is {}; it must be from 0 to 1", cost_.get_token_cost());
  }
  active_.reserve(states_.size());
  continuations_.reserve(states_.size());
}

void Speculator::add_sequence(size_t sequence, std::span<const Token> tokens, size_t max_length) {
  SequenceState& state = states_[sequence];
  state.tokens = tokens;
  state.max_length = std::min(max_length, max_length_);
  state.chosen_length = 0;
  state.uses_model = false;
  state.ngram_draft.clear();
  state.draft.clear();
  active_.push_back(sequence);
}

void Speculator::choose_drafts() {
  if (active_.size() < row_count_) {
    for (const size_t sequence : active_) {
      SequenceState& state = states_[sequence];
      if (state.max_length > 0) state.ngram_draft = state.lookup.find_continuation(state.tokens);
      state.draft = state.ngram_draft;
    }
    double draft_cost = 0;
    try {
      if (draft_model_ != nullptr)
        draft_cost = translate_bad_alloc([&] { return run_draft_model(); });
    } catch (const Error& error) {
      // A lack of memory may be temporary. Its drafts so far remain valid either way.
      if (error.code() != ErrorCode::out_of_memory) {
        draft_model_ = nullptr;
        log(LogLevel::warning, "continuing without the draft model: {}", error.what());
      }
    }
    select_lengths(draft_cost);
  }
  for (const size_t sequence : active_) {
    SequenceState& state = states_[sequence];
    state.pass_tokens[0] = state.tokens.back();
    for (size_t index = 0; index < state.chosen_length; ++index)
      state.pass_tokens[index + 1] = state.draft[index].token;
  }
}

// Sets each `chosen_length`, and returns the expected tokens per unit of cost. The most probable
// token is added while it raises that ratio; with a linear cost, this finds the optimum.
double Speculator::select_lengths(double draft_cost) {
  for (const size_t sequence : active_) states_[sequence].chosen_length = 0;
  auto expected_count = static_cast<double>(active_.size());
  for (size_t token_count = active_.size();; ++token_count) {
    const double throughput = expected_count / (draft_cost + cost_.estimate_cost(token_count));
    SequenceState* best = nullptr;
    // The CPU's kernels pad a batch of several tokens to an even count, so that row is free.
    const bool is_free = measures_cost_ && token_count > 1 && token_count % 2 == 1;
    double best_survival = is_free ? 0 : kRequiredGain * cost_.get_token_cost() * throughput;
    for (const size_t sequence : active_) {
      SequenceState& state = states_[sequence];
      if (state.chosen_length >= std::min(state.max_length, state.draft.size())) continue;
      if (const double survival = state.estimate_survival(state.chosen_length + 1);
          survival > best_survival) {
        best = &state;
        best_survival = survival;
      }
    }
    if (best == nullptr || token_count == row_count_) return throughput;
    ++best->chosen_length;
    expected_count += best_survival;
  }
}

// Lists the sequences for which token `length` + 1 from the draft model is expected to gain more
// than `min_gain` tokens.
void Speculator::list_continuations(size_t length, double min_gain) {
  continuations_.clear();
  for (const size_t sequence : active_) {
    SequenceState& state = states_[sequence];
    const bool is_eligible =
        length == 0 ? state.draft.empty() || state.estimate_survival(1) < kGoodLookupRate
                    : state.uses_model && state.draft.size() == length;
    if (is_eligible && length < state.max_length &&
        draft_model_->can_continue(sequence, state.tokens.size() + length) &&
        state.estimate_survival(length) * state.model_rate > min_gain) {
      continuations_.push_back({sequence, state.tokens, &state.draft});
    }
  }
}

// Runs passes of the draft model while they are expected to pay off, and returns their cost.
double Speculator::run_draft_model() {
  double total_cost = 0;
  size_t token_count = active_.size();
  for (size_t length = 0;; ++length) {
    const double throughput = select_lengths(total_cost);
    const double verify_gain = cost_.get_token_cost() * throughput;
    list_continuations(length, verify_gain);
    continuations_.resize(std::min(continuations_.size(), row_count_ - token_count));
    if (continuations_.empty()) return total_cost;

    double gain = 0;
    for (const DraftModel::Continuation& continuation : continuations_) {
      const SequenceState& state = states_[continuation.sequence];
      gain += state.estimate_survival(length) * state.model_rate - verify_gain;
    }
    const double cost =
        cost_.get_token_cost() == 0
            ? 0
            : draft_model_->get_relative_cost() * cost_.estimate_cost(continuations_.size());
    if (gain <= cost * throughput) return total_cost;

    for (const DraftModel::Continuation& continuation : continuations_) {
      if (length == 0) continuation.draft->clear();
      states_[continuation.sequence].uses_model = true;
    }
    draft_model_->extend_drafts(continuations_);
    total_cost += cost;
    token_count += continuations_.size();
  }
}

std::span<const Token> Speculator::get_pass_tokens(size_t sequence) const {
  return std::span(states_[sequence].pass_tokens).first(states_[sequence].chosen_length + 1);
}

void Speculator::record_generated(size_t sequence, std::span<const Token> generated) {
  SequenceState& state = states_[sequence];
  // Even an n-gram draft that was not verified shows whether its first token was right.
  state.rates.record_outcome(state.ngram_draft, generated);
  if (!state.uses_model) {
    state.model_rate += kModelRateRecovery * (1 - state.model_rate);
    return;
  }
  state.rates.record_outcome(state.draft, generated);
  for (size_t index = 0; index < std::min(state.draft.size(), generated.size()); ++index) {
    const double outcome = state.draft[index].token == generated[index] ? 1 : 0;
    state.model_rate += kModelRateSmoothing * (outcome - state.model_rate);
  }
}

void Speculator::record_pass(size_t token_count, Seconds duration) {
  if (measures_cost_) cost_.record_pass(token_count, duration);
}

}  // namespace temper

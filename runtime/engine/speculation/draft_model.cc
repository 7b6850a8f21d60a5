#include "runtime/engine/speculation/draft_model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/engine/logprobs.h"
#include "runtime/engine/sampler.h"
#include "runtime/engine/speculation/ngram_lookup.h"
#include "runtime/model/model_spec.h"

namespace temper {
namespace {

constexpr size_t kConfidenceClassCount = AcceptanceRates::kClassCount - kNgramClassCount;

double get_weight_bytes(const ModelFile& file) {
  uint64_t bytes = 0;
  for (const StoredTensor& tensor : file.get_tensors()) bytes += tensor.type.get_size_bytes();
  return static_cast<double>(bytes);
}

// A pass reads every weight, and a small model's pass is also bound by the latency of its layers.
double estimate_relative_cost(const ModelFile& draft, const ModelFile& target) {
  const double layer_ratio = static_cast<double>(read_model_config(draft).layer_count) /
                             static_cast<double>(read_model_config(target).layer_count);
  return 0.9 * get_weight_bytes(draft) / get_weight_bytes(target) + 0.1 * layer_ratio;
}

Model load_compatible_model(const ModelFile& draft, const ModelFile& target,
                            std::span<Device* const> devices, const ModelOptions& target_options) {
  check_draft_compatibility(draft, target);
  return {draft, devices, make_draft_options(draft, target_options)};
}

}  // namespace

void check_draft_compatibility(const ModelFile& draft, const ModelFile& target) {
  if (read_model_config(draft).is_encoder) {
    fail(ErrorCode::invalid_argument, "the draft model {} makes embeddings, and predicts no tokens",
         draft.get_name());
  }
  const auto draft_tokenizer = load_tokenizer(draft);
  const auto target_tokenizer = load_tokenizer(target);
  // Fine-tuning often renames reserved tokens, which only lowers the acceptance rate.
  const int64_t count = std::max(draft_tokenizer->size(), target_tokenizer->size());
  int64_t difference_count = 0;
  for (Token token = 0; token < count; ++token) {
    if (draft_tokenizer->decode_token(token) != target_tokenizer->decode_token(token))
      ++difference_count;
  }
  if (difference_count <= count / 100) return;
  fail(ErrorCode::invalid_argument,
       "the draft model {} needs the vocabulary of {}, but {} of their {} tokens differ",
       draft.get_name(), target.get_name(), difference_count, count);
}

ModelOptions make_draft_options(const ModelFile& draft, const ModelOptions& target_options) {
  return {.context_length =
              std::min(target_options.context_length.value_or(ModelOptions::kDefaultContextLength),
                       read_model_config(draft).context_length),
          .sequence_count = target_options.sequence_count,
          .batch_size = target_options.batch_size,
          .page_size = target_options.page_size,
          .gpu_layer_count =
              target_options.gpu_layer_count == 0 ? std::optional<int64_t>(0) : std::nullopt};
}

DraftModel::DraftModel(const ModelFile& file, const ModelFile& target,
                       std::span<Device* const> devices, const ModelOptions& target_options)
    : model_(load_compatible_model(file, target, devices, target_options)),
      shared_token_count_(static_cast<Token>(
          std::min(model_.get_config().vocabulary_size, ModelSpec(target).config.vocabulary_size))),
      relative_cost_(estimate_relative_cost(file, target)),
      inputs_(model_.get_limits().sequence_count) {}

bool DraftModel::can_continue(size_t sequence, size_t token_count) const {
  return sequence < inputs_.size() &&
         std::cmp_less_equal(token_count, model_.get_limits().context_length);
}

// Caches all but the last few of `tokens`, which remain in the sequence's input.
void DraftModel::prefill(size_t sequence, std::span<const Token> tokens) {
  std::vector<Token>& input = inputs_[sequence];
  input.assign(tokens.begin(), tokens.end());
  std::ranges::replace_if(input, [&](Token token) { return token >= shared_token_count_; }, 0);
  size_t cached_count =
      model_.get_cache().reuse_prefix(sequence, std::span(input).first(input.size() - 1));
  const CacheLimits& limits = model_.get_limits();
  if (std::cmp_greater(input.size() - cached_count, limits.batch_size / limits.sequence_count)) {
    const auto rest = std::span(input).first(input.size() - 1).subspan(cached_count);
    model_.forward_in_batches({sequence, rest, 0}, {});
    cached_count += rest.size();
  }
  input.erase(input.begin(), input.begin() + static_cast<ptrdiff_t>(cached_count));
}

DraftToken DraftModel::choose_token(std::span<const float> logits) const {
  logits = logits.first(shared_token_count_);
  require_finite(logits);
  const auto best = std::ranges::max_element(logits);
  const double confidence = std::exp(*best - compute_log_sum_exp(logits));
  const size_t index =
      std::min(static_cast<size_t>(confidence * kConfidenceClassCount), kConfidenceClassCount - 1);
  return {static_cast<Token>(best - logits.begin()), static_cast<uint8_t>(kNgramClassCount + index),
          static_cast<float>(0.2 + 0.75 * confidence)};
}

void DraftModel::extend_drafts(std::span<const Continuation> continuations) {
  chunks_.clear();
  for (const auto& [sequence, tokens, draft] : continuations) {
    if (draft->empty()) {
      prefill(sequence, tokens);
    } else {
      inputs_[sequence].assign(1, (*draft)[draft->size() - 1].token);
    }
    chunks_.push_back({sequence, inputs_[sequence]});
  }
  std::span<const float> rows = model_.forward(chunks_);
  const size_t row_size = model_.get_row_size(OutputKind::logits);
  for (const Continuation& continuation : continuations) {
    continuation.draft->push_back(choose_token(rows.first(row_size)));
    rows = rows.subspan(row_size);
  }
}

}  // namespace temper

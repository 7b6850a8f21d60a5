#include "runtime/engine/embeddings.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/engine/sampler.h"

namespace temper {
namespace {

// Pools the hidden states of one text, which it receives in token order.
class Pooler {
 public:
  Pooler(const ModelConfig& config, size_t token_count)
      : pooling_(config.embedding.pooling),
        row_count_(pooling_ == Pooling::last ? 1 : token_count),
        sums_(config.embedding.dimension_count) {}

  // Returns how many trailing tokens must produce a hidden state.
  size_t get_row_count() const { return row_count_; }

  void add_row(std::span<const float> row) {
    if (pooling_ == Pooling::first && added_count_ > 0) return;
    require_finite(row);
    for (size_t index = 0; index < sums_.size(); ++index) sums_[index] += row[index];
    ++added_count_;
  }

  Embedding get_embedding() const {
    Embedding mean;
    for (const double sum : sums_) mean.push_back(static_cast<float>(sum / added_count_));
    return mean;
  }

 private:
  Pooling pooling_;
  size_t row_count_;
  int32_t added_count_ = 0;
  std::vector<double> sums_;
};

// Returns how many leading `texts` fit into one forward pass; at least 1.
size_t count_texts_in_batch(int64_t batch_size, size_t sequence_count,
                            std::span<const std::vector<Token>> texts) {
  size_t count = 1;
  int64_t token_count = std::ssize(texts.front());
  while (count < std::min(texts.size(), sequence_count)) {
    token_count += std::ssize(texts[count]);
    if (token_count > batch_size) break;
    ++count;
  }
  return count;
}

}  // namespace

std::vector<Embedding> embed(Model& model, std::span<const std::vector<Token>> texts) {
  std::vector<size_t> sequences(model.get_limits().sequence_count);
  std::iota(sequences.begin(), sequences.end(), 0);
  return embed(model, texts, sequences);
}

std::vector<Embedding> embed(Model& model, std::span<const std::vector<Token>> texts,
                             std::span<const size_t> sequences) {
  for (const std::vector<Token>& text : texts) model.check_tokens(text);
  const ForwardOptions options{.output_kind = OutputKind::hidden};
  const size_t hidden_size = model.get_row_size(OutputKind::hidden);
  std::vector<Embedding> embeddings;
  while (!texts.empty()) {
    std::vector<Pooler> poolers;
    std::vector<Chunk> chunks;
    const size_t count =
        count_texts_in_batch(model.get_limits().batch_size, sequences.size(), texts);
    for (const std::vector<Token>& text : texts.first(count)) {
      const size_t sequence = sequences[chunks.size()];
      model.get_cache().clear(sequence);
      chunks.push_back(
          {sequence, text, poolers.emplace_back(model.get_config(), text.size()).get_row_count()});
    }
    if (chunks.size() == 1) {
      model.forward_in_batches(
          chunks.front(), [&](auto row) { poolers.front().add_row(row); }, options);
    } else {
      const float* row = model.forward(chunks, options).data();
      for (Pooler& pooler : poolers) {
        for (size_t index = 0; index < pooler.get_row_count(); ++index, row += hidden_size)
          pooler.add_row({row, hidden_size});
      }
    }
    for (const Pooler& pooler : poolers) embeddings.push_back(pooler.get_embedding());
    texts = texts.subspan(poolers.size());
  }
  return embeddings;
}

std::vector<Embedding> embed(Model& model, std::span<const EmbeddingInput> inputs) {
  std::vector<std::vector<Token>> windows;
  for (const EmbeddingInput& input : inputs) {
    windows.insert(windows.end(), input.windows.begin(), input.windows.end());
  }
  const std::vector<Embedding> window_embeddings = embed(model, windows);
  std::span<const Embedding> rest = window_embeddings;
  std::vector<Embedding> embeddings;
  for (const EmbeddingInput& input : inputs) {
    embeddings.push_back(average_windows(input, rest.first(input.windows.size())));
    rest = rest.subspan(input.windows.size());
  }
  return embeddings;
}

void normalize(Embedding& embedding) {
  double square_sum = 0;
  for (const double value : embedding) square_sum += value * value;
  if (square_sum == 0) return;
  for (float& value : embedding) value = static_cast<float>(value / std::sqrt(square_sum));
}

}  // namespace temper

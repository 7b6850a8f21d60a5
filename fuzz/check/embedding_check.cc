#include "fuzz/check/embedding_check.h"

#include "fuzz/check/row_distance.h"
#include "runtime/engine/embeddings.h"

namespace temper::fuzz {
namespace {

std::vector<double> pool_hidden_states(Model& model, std::span<const Token> text) {
  const EmbeddingConfig& config = model.get_config().embedding;
  std::vector<double> pooled(config.dimension_count);
  size_t position = 0;
  const auto add_row = [&](std::span<const float> row) {
    double weight = 1 / static_cast<double>(text.size());
    if (config.pooling != Pooling::mean) {
      weight = position == (config.pooling == Pooling::first ? 0 : text.size() - 1) ? 1 : 0;
    }
    for (size_t index = 0; index < pooled.size(); ++index) pooled[index] += weight * row[index];
    ++position;
  };
  model.get_cache().clear(0);
  model.forward_in_batches({0, text, text.size()}, add_row, {.output_kind = OutputKind::hidden});
  return pooled;
}

}  // namespace

void check_embeddings(const ModelFixture& fixture, Model& model) {
  if (fixture.model.embedded_text_count == 0) return;
  Random random(fixture.test_case.graphs.front().seed, "embedded texts");
  const uint64_t context_length = fixture.model.context_length;
  std::vector<std::vector<Token>> texts;
  while (texts.size() < fixture.model.embedded_text_count) {
    const size_t length = texts.empty()
                              ? context_length
                              : 1 + (random.next_below(context_length) >> random.next_below(6));
    texts.push_back(generate_tokens(random, length, fixture.model.vocabulary_size));
  }
  std::swap(texts.front(), texts[random.next_below(texts.size())]);
  std::vector<Embedding> embeddings = embed(model, texts);
  embeddings.resize(texts.size());
  for (size_t index = 0; index < texts.size(); ++index) {
    check_row_distance(Check::embedding, embeddings[index], pool_hidden_states(model, texts[index]),
                       index);
    fixture.result.checked_value_count += embeddings[index].size();
  }
}

}  // namespace temper::fuzz

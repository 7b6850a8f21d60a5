// Gemma 3 with 48 layers on eight Pascal GPUs: the setup in which a fragmented KV cache aborted
// Ollama's scheduler.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "reference/models/forward.h"
#include "runtime/engine/engine.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

constexpr size_t kSequenceCount = 24;
constexpr size_t kWindow = 8;
constexpr size_t kContextLength = 3 * kWindow;

using Tokens = std::vector<Token>;

// Simulated clients that continue a conversation, remove its last tokens, or start a new one.
class ClientSimulator {
 public:
  ClientSimulator(Model& model, const Tokenizer& tokenizer)
      : model_(model), engine_(model, tokenizer) {}

  void step() {
    while (engine_.has_free_sequence()) start();
    for (const auto& [request_index, cancel] : running_) {
      if (random_.next_bool(0.25)) cancel.request_stop();
    }
    engine_.step();
  }

  std::map<FinishReason, size_t> finish_counts;
  size_t request_count = 0;
  size_t rewind_count = 0;
  // Keyed by the preceding tokens.
  std::multimap<Tokens, std::vector<float>, std::greater<>> logits;

 private:
  Tokens make_next_prompt() {
    Tokens prompt;
    if (!finished_texts_.empty()) {
      prompt = std::move(finished_texts_.front());
      finished_texts_.pop_front();
      const size_t removed_count = random_.next_below(random_.next_bool(0.9) ? 3 : kContextLength);
      prompt.resize(prompt.size() - std::min(removed_count, prompt.size()));
    }
    if (prompt.empty() || prompt.size() + 4 > kContextLength || random_.next_bool(0.05)) {
      prompt = make_random_tokens(4 + 4 * random_.next_below(3), random_.next_below(8));
    }
    return prompt;
  }

  void start() {
    const size_t request_index = request_count++;
    const auto tokens = std::make_shared<Tokens>(make_next_prompt());
    Request request{.prompt = *tokens,
                    .sampling = {.temperature = 0},
                    .max_tokens = 1 + random_.next_below(3),
                    .cancel = running_[request_index].get_token()};
    request.on_token = [this, tokens](Token token, std::span<const float> row) {
      logits.emplace(*tokens, std::vector(row.begin(), row.end()));
      tokens->push_back(token);
    };
    request.on_end = [this, request_index, tokens](const Ending& result) {
      ++finish_counts[result.reason];
      running_.erase(request_index);
      finished_texts_.push_back(*tokens);
    };
    const size_t before = count_cached_tokens();
    engine_.start(std::move(request));
    rewind_count += count_cached_tokens() < before ? 1 : 0;
  }

  size_t count_cached_tokens() const {
    size_t count = 0;
    for (size_t sequence = 0; sequence < kSequenceCount; ++sequence)
      count += model_.get_cache().get_length(sequence);
    return count;
  }

  Random random_{5};
  std::map<size_t, std::stop_source> running_;
  std::deque<Tokens> finished_texts_;
  Model& model_;
  Engine engine_;
};

TEST(Serving, ThousandsOfInterleavedCancelledAndRewoundSequencesMatchTheReference) {
  const Rig rig = open_rig(parse_rig("sim:8x6.1@11GiB"), {.stream_order_seed = 1});
  const ModelFile file = make_synthetic_model("tiny-gemma3-48", "f16");
  // With an f32 cache, no rounding can hide a stale key.
  Model model(file, rig.devices(),
              {.context_length = kContextLength,
               .sequence_count = kSequenceCount,
               .batch_size = 64,
               .cache_type = ElementType::f32,
               .page_size = 2});
  const std::vector<Pin>& placement = model.get_placement().stages;
  ASSERT_EQ(std::ranges::count(placement, Pin::host), 0);
  ASSERT_EQ(std::set(placement.begin(), placement.end()).size(), 8);

  const std::unique_ptr<const Tokenizer> tokenizer = load_tokenizer(file);
  ClientSimulator clients(model, *tokenizer);
  while (clients.request_count < 2000 + kSequenceCount) clients.step();
  EXPECT_EQ(clients.finish_counts[FinishReason::failed], 0);
  EXPECT_GT(clients.finish_counts[FinishReason::cancelled], 500);
  EXPECT_GT(clients.rewind_count, 500);

  // In descending order a text directly precedes its prefixes, so one reference pass covers them
  // too.
  const size_t vocabulary_size = model.get_row_size(OutputKind::logits);
  Tokens text;
  std::vector<double> expected;
  size_t beyond_window_count = 0;
  double max_error = 0;
  for (const auto& [tokens, row] : clients.logits) {
    if (std::ranges::mismatch(tokens, text).in1 != tokens.end()) {
      text = tokens;
      expected = reference::run_forward_pass(file, text);
    }
    const double error = compute_relative_error(
        row, std::span(expected).subspan((tokens.size() - 1) * vocabulary_size, vocabulary_size));
    ASSERT_LE(error, 1e-3) << testing::PrintToString(tokens);
    max_error = std::max(max_error, error);
    beyond_window_count += tokens.size() > kWindow ? 1 : 0;
  }
  EXPECT_GT(beyond_window_count, 1000);
  RecordProperty("worst_error", fmt::format("{:.2g}", max_error));
}

}  // namespace
}  // namespace temper

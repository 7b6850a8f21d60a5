#include "runtime/engine/engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <numbers>

#include "reference/models/forward.h"
#include "runtime/base/error_testing.h"
#include "runtime/base/file.h"
#include "runtime/engine/conversation.h"
#include "runtime/engine/embeddings.h"
#include "runtime/engine/logprobs.h"
#include "runtime/engine/measure.h"
#include "runtime/engine/open_model.h"
#include "runtime/formats/gguf.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

struct Outcome {
  std::string text;
  std::vector<Ending> results;

  const Ending& get_result() const { return results.at(0); }
};

Request make_seeded_request(size_t prompt_length, uint64_t seed, uint64_t max_tokens = 12) {
  return {.prompt = make_random_tokens(prompt_length, seed),
          .sampling = {.seed = seed},
          .max_tokens = max_tokens};
}

Request attach_outcome(Outcome& outcome, Request request) {
  request.on_text = [&](std::string_view text) { outcome.text += text; };
  request.on_end = [&](const Ending& result) { outcome.results.push_back(result); };
  return request;
}

Outcome run_to_completion(Engine& engine, Request request) {
  Outcome outcome;
  engine.start(attach_outcome(outcome, std::move(request)));
  while (engine.step()) {
  }
  return outcome;
}

class EngineTest : public testing::Test {
 protected:
  Outcome run_alone(Request request,
                    const ModelOptions& options = {.cache_type = ElementType::f32}) {
    Model model(file, rig.devices(), options);
    Engine engine(model, *tokenizer);
    return run_to_completion(engine, std::move(request));
  }

  Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
  ModelFile file = open_model("synthetic:tiny-gemma3:f32");
  std::unique_ptr<const Tokenizer> tokenizer = load_tokenizer(file);
};

TEST(Engine, OnlyCandidatesLeaveAGpuUnlessWholeRowsAreRequested) {
  const Rig rig = open_rig(parse_rig("sim:h100"), {.thread_count = 1});
  const ModelFile file = open_model("synthetic:tiny-llama:q4_0");
  const auto tokenizer = load_tokenizer(file);
  const auto generate = [&](bool needs_whole_rows) {
    Model model(file, rig.devices());
    Engine engine(model, *tokenizer);
    Request request = make_seeded_request(2, 1, 3);
    if (needs_whole_rows) request.on_token = [](Token, std::span<const float>) {};
    const Outcome outcome = run_to_completion(engine, request);
    EXPECT_EQ(model.get_candidate_tokens().empty(), needs_whole_rows);
    return outcome.get_result().tokens;
  };
  EXPECT_EQ(generate(false), generate(true));
}

TEST_F(EngineTest, PacksWeightsInStepsAfterTheFirstToken) {
  const TemporaryDirectory directory;
  write_gguf(directory / "model.gguf", file);
  Model model(open_model_file(directory / "model.gguf"), rig.devices(),
              {.cache_type = ElementType::f32, .lazy_packing = true});
  Engine engine(model, *tokenizer);
  Outcome outcome;
  Request request = attach_outcome(outcome, make_seeded_request(5, 1));
  std::vector<bool> was_packed;
  request.on_token = [&](Token, std::span<const float>) {
    was_packed.push_back(model.is_packed());
  };
  engine.start(request);
  engine.step();
  engine.step();
  EXPECT_EQ(was_packed, std::vector{false});
  while (engine.step()) {
  }
  EXPECT_EQ(std::ranges::count(was_packed, false), 1);
  EXPECT_EQ(outcome.get_result().tokens, run_alone(make_seeded_request(5, 1)).get_result().tokens);
}

TEST_F(EngineTest, CompletionFollowsGrammar) {
  Request request = make_seeded_request(5, 1, 64);
  request.constraints.grammar = R"(root ::= "<s>" [a-c]{5} "\u00e9")";
  request.constraints.visible_tokens = {*tokenizer->get_special_tokens().bos};
  request.stop_strings = {"a", "b", "c"};
  const Outcome outcome = run_alone(request);
  EXPECT_THAT(outcome.text, testing::MatchesRegex("<s>[a-c]{5}\u00e9"));
  EXPECT_EQ(outcome.get_result().reason, FinishReason::stop);

  // A control token matches its text only if it is visible.
  const Token bos = std::exchange(request.constraints.visible_tokens, {}).front();
  request.constraints.logit_biases = {{bos, 100}};
  EXPECT_TRUE(run_alone(request).text.starts_with("<s>"));
  request.constraints.grammar = "root ::= missing";
  EXPECT_THAT([&] { run_alone(request); }, FailsWith(ErrorCode::invalid_argument, "missing"));
}

TEST_F(EngineTest, LogitBiasSelectsToken) {
  Request request = make_seeded_request(5, 1, 3);
  request.constraints.logit_biases = {{300, 100}};
  EXPECT_EQ(run_alone(request).get_result().tokens, std::vector<Token>(3, 300));
  request.constraints.logit_biases = {{1 << 20, 1}};
  EXPECT_THAT([&] { run_alone(request); }, FailsWith(ErrorCode::invalid_argument, "no token"));
}

TEST(Logprobs, AreLogSoftmaxInDescendingOrder) {
  const std::vector<float> logits = {std::log(1.F), std::log(4.F), std::numbers::ln2_v<float>,
                                     std::log(3.F)};
  const std::vector<TokenLogprob> result = compute_logprobs(0, logits, 2);
  ASSERT_EQ(result.size(), 3);
  const std::vector<TokenLogprob> expected = {{0, 0.1F}, {1, 0.4F}, {3, 0.3F}};
  for (size_t index = 0; index < result.size(); ++index) {
    EXPECT_EQ(result[index].token, expected[index].token);
    EXPECT_NEAR(std::exp(result[index].logprob), expected[index].logprob, 1e-6);
  }
}

TEST_F(EngineTest, BatchedRequestsMatchUnbatchedRequests) {
  Model model(file, rig.devices(),
              {.sequence_count = 3, .batch_size = 16, .cache_type = ElementType::f32});
  Engine engine(model, *tokenizer);
  std::deque<Outcome> outcomes;
  const auto make_request = [](size_t request_index) {
    return make_seeded_request(1 + 9 * request_index, request_index);
  };
  do {
    while (outcomes.size() < 7 && engine.has_free_sequence()) {
      const Request next = make_request(outcomes.size());
      engine.start(attach_outcome(outcomes.emplace_back(), next));
    }
  } while (engine.step() || outcomes.size() < 7);
  for (size_t request_index = 0; request_index < outcomes.size(); ++request_index) {
    ASSERT_EQ(outcomes[request_index].results.size(), 1);
    EXPECT_EQ(outcomes[request_index].get_result().tokens,
              run_alone(make_request(request_index)).get_result().tokens)
        << request_index;
  }
}

TEST_F(EngineTest, ReusesAConversationAndASharedPrefix) {
  Model model(file, rig.devices(),
              {.sequence_count = 2, .cache_type = ElementType::f32, .page_size = 8});
  Engine engine(model, *tokenizer);
  Request request = make_seeded_request(20, 1, 5);
  const Outcome first = run_to_completion(engine, request);
  const Outcome sibling = run_to_completion(engine, make_seeded_request(10, 1));
  EXPECT_EQ(sibling.get_result().reused_token_count, 8);
  EXPECT_EQ(sibling.text, run_alone(make_seeded_request(10, 1)).text);

  request.prompt.insert(request.prompt.end(), first.get_result().tokens.begin(),
                        first.get_result().tokens.end());
  const Outcome second = run_to_completion(engine, request);
  EXPECT_EQ(second.get_result().reused_token_count, 24);
  EXPECT_EQ(second.text, run_alone(request).text);
}

TEST_F(EngineTest, EndsAtAStopStringOrToken) {
  Request request = make_seeded_request(5, 4);
  const Outcome unstopped = run_alone(request);
  ASSERT_EQ(unstopped.get_result().reason, FinishReason::length);
  const auto word =
      std::ranges::find_if(unstopped.get_result().tokens, [](Token token) { return token > 400; });
  request.stop_strings = {tokenizer->decode_token(*word)};
  const Outcome truncated = run_alone(request);
  EXPECT_EQ(truncated.get_result().reason, FinishReason::stop);
  EXPECT_EQ(truncated.text, unstopped.text.substr(0, unstopped.text.find(request.stop_strings[0])));

  tokenizer = load_tokenizer(replace_key(file, "tokenizer.ggml.eos_token_id", *word));
  const Outcome stopped = run_alone(make_seeded_request(5, 4));
  EXPECT_EQ(stopped.get_result().reason, FinishReason::stop);
  EXPECT_EQ(stopped.get_result().tokens.back(), *word);
}

TEST_F(EngineTest, RespectsTheContextLength) {
  EXPECT_EQ(
      run_alone(make_seeded_request(15, 1), {.context_length = 16}).get_result().tokens.size(), 2);
  EXPECT_EQ(run_alone(make_seeded_request(16, 1), {.context_length = 16}).get_result().reason,
            FinishReason::length);
  EXPECT_TRUE(run_alone(make_seeded_request(4, 1, 0)).get_result().tokens.empty());
  EXPECT_THAT([&] { run_alone(make_seeded_request(17, 1), {.context_length = 16}); },
              FailsWith(ErrorCode::limit_exceeded, "17 tokens, and the context holds 16"));
}

TEST_F(EngineTest, CancelledAndAbandonedRequestsFinishExactlyOnce) {
  Model model(file, rig.devices(), {.sequence_count = 2, .batch_size = 8});
  Outcome cancelled;
  Outcome abandoned;
  {
    Engine engine(model, *tokenizer);
    const std::stop_source stop;
    Request request = make_seeded_request(30, 1);
    request.cancel = stop.get_token();
    engine.start(attach_outcome(cancelled, request));
    engine.start(attach_outcome(abandoned, make_seeded_request(3, 2)));
    EXPECT_THAT([&] { engine.start(request); }, FailsWith(ErrorCode::limit_exceeded, "in use"));
    engine.step();
    stop.request_stop();
    engine.step();
    EXPECT_TRUE(engine.has_free_sequence());
  }
  for (const Outcome& outcome : {cancelled, abandoned}) {
    ASSERT_EQ(outcome.results.size(), 1);
    EXPECT_EQ(outcome.get_result().reason, FinishReason::cancelled);
  }
}

TEST_F(EngineTest, WeightsThatOverflowGiveAnErrorAndNoText) {
  file = replace_tensor(file, make_filled_tensor("blk.3.attn_k.weight", {64, 256}, 3e38F));
  const Outcome outcome = run_alone(make_seeded_request(5, 1));
  ASSERT_EQ(outcome.get_result().reason, FinishReason::failed);
  EXPECT_EQ(outcome.get_result().error->code(), ErrorCode::invalid_model);
  EXPECT_EQ(outcome.text, "");
}

TEST_F(EngineTest, AChatDropsItsOldestExchangesToFit) {
  const ChatTemplate chat_template = load_chat_template(file, *tokenizer).value();
  const std::vector<ChatMessage> chat = {{"system", "be brief"}, {"user", "one"},
                                         {"assistant", "1"},     {"user", "two"},
                                         {"assistant", "2"},     {"user", "three"}};
  const auto fit = [&](size_t limit) { return fit_chat(chat_template, *tokenizer, chat, limit); };
  const size_t full_length = fit(1000).prompt.size();
  EXPECT_EQ(fit(full_length).messages.size(), 6);
  EXPECT_EQ(fit(full_length - 1).messages.at(1).content, "two");
  EXPECT_EQ(fit(0).messages.size(), 2);
}

TEST_F(EngineTest, PerplexityIsThatOfTheReferencesLogits) {
  const std::vector<Token> text = make_random_tokens(45);
  double sum = 0;
  for (const size_t start : {0, 20}) {
    std::vector<Token> window(&text[start], &text[start + 20]);
    window[0] = 1;
    const std::vector<double> logits = reference::run_forward_pass(file, window);
    for (size_t position = 10; position < 19; ++position) {
      double total = 0;
      for (const double logit : std::span(logits).subspan(position * 1024, 1024))
        total += std::exp(logit);
      sum += std::log(total) - logits[position * 1024 + window[position + 1]];
    }
  }
  Model model(file, rig.devices(), {.context_length = 20, .logit_row_count = 4});
  const Perplexity perplexity = measure_perplexity(model, text, 1);
  EXPECT_EQ(perplexity.token_count, 18);
  EXPECT_NEAR(std::log(perplexity.value), sum / 18, 0.005);
}

TEST_F(EngineTest, MeasuresSpeedAtADepthBeyondTheSlidingWindow) {
  const Workload workload{.depth = 40, .prompt_token_count = 6, .decode_token_count = 12};
  Model model(
      file, rig.devices(),
      {.context_length = workload.get_context_length(), .sequence_count = 2, .page_size = 2});
  const Speed speed = measure_speed(model, workload);
  EXPECT_GT(speed.prefill_tokens_per_second.value(), 0);
  EXPECT_GT(speed.decode_tokens_per_second.value(), 0);
  EXPECT_EQ(model.get_cache().get_length(1), 46);
}

TEST_F(EngineTest, EmbeddingsArePooledFromTheReferencesHiddenStates) {
  const std::vector<std::vector<Token>> texts = {make_random_tokens(7, 1), make_random_tokens(1, 2),
                                                 make_random_tokens(30, 3),
                                                 make_random_tokens(4, 4)};
  for (const uint32_t pooling : {1, 2, 3}) {
    const ModelFile bert =
        replace_key(open_model("synthetic:tiny-bert:f32"), "bert.pooling_type", pooling);
    Model model(bert, rig.devices(), {.context_length = 32, .sequence_count = 3, .batch_size = 1});
    const std::vector<Embedding> embeddings = embed(model, texts);
    for (size_t text = 0; text < texts.size(); ++text) {
      const std::vector<double> hidden = reference::run_forward_pass(bert, texts[text]);
      const size_t row_count = pooling == 1 ? texts[text].size() : 1;
      const auto pooled =
          pooling == 3 ? std::span(hidden).last(256) : std::span(hidden).first(row_count * 256);
      std::vector<double> expected(256);
      for (size_t index = 0; index < pooled.size(); ++index) {
        expected[index % 256] += pooled[index] / static_cast<double>(row_count);
      }
      EXPECT_LE(compute_relative_error(embeddings.at(text), expected), kFloatTolerance)
          << pooling << text;
    }
    EXPECT_THAT([&] { Engine(model, *tokenizer); },
                FailsWith(ErrorCode::unsupported, "embeddings"));
  }
}

}  // namespace
}  // namespace temper

#include <gmock/gmock.h>

#include <deque>

#include "runtime/engine/engine.h"
#include "runtime/engine/open_model.h"
#include "runtime/engine/speculation/speculator.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

using Tokens = std::vector<Token>;
using testing::ElementsAre;

Tokens get_first_tokens(const Draft& draft, size_t count) {
  Tokens tokens;
  for (size_t index = 0; index < std::min(count, draft.size()); ++index)
    tokens.push_back(draft[index].token);
  return tokens;
}

TEST(NgramLookup, ContinuesTheLongestMatch) {
  const Tokens tokens{1, 2, 3, 40, 41, 9, 3, 50, 1, 2, 3};
  EXPECT_THAT(get_first_tokens(NgramLookup().find_continuation(tokens), 3), ElementsAre(40, 41, 9));
  EXPECT_TRUE(NgramLookup().find_continuation(Tokens{1, 2, 3}).empty());
  EXPECT_TRUE(NgramLookup().find_continuation(Tokens{1}).empty());
}

TEST(NgramLookup, RepeatsAShortPeriod) {
  EXPECT_THAT(get_first_tokens(NgramLookup().find_continuation(Tokens{7, 1, 2, 1}), 5),
              ElementsAre(2, 1, 2, 1, 2));
}

TEST(NgramLookup, ResumesACopyAfterAnEdit) {
  Tokens tokens{1, 2, 3, 4, 5, 6, 7};
  for (Token filler = 100; filler < 130; ++filler) tokens.push_back(filler);
  tokens.insert(tokens.end(), {6, 60, 1, 2, 3, 4});
  NgramLookup lookup;
  EXPECT_EQ(lookup.find_continuation(tokens)[0].token, 5);
  tokens.insert(tokens.end(), {55, 6});
  EXPECT_EQ(lookup.find_continuation(tokens)[0].token, 7);
  EXPECT_EQ(NgramLookup().find_continuation(tokens)[0].token, 60);
}

TEST(PassCost, ConvergesDespiteDriftAndOutliers) {
  for (const double true_cost : {0.04, 0.5}) {
    PassCost cost(0.2);
    Random random(1);
    for (int pass = 0; pass < 300; ++pass) {
      const size_t token_count = 1 + random.next_below(8);
      const double scale = (1 + pass / 100.0) * (pass % 37 == 0 ? 20 : 1);
      cost.record_pass(token_count,
                       Seconds(scale * PassCost(true_cost).estimate_cost(token_count)));
    }
    EXPECT_NEAR(cost.get_token_cost(), true_cost, 0.2 * true_cost);
  }
}

class SpeculationTest : public testing::Test {
 protected:
  static constexpr int64_t kContextLength = 64;

  static ModelOptions make_options(int64_t row_count, int64_t sequence_count,
                                   int64_t page_size = 4) {
    return {.context_length = kContextLength,
            .sequence_count = sequence_count,
            .logit_row_count = row_count,
            .page_size = page_size};
  }

  // Requests that end in different ways. Their prompts share prefixes and repeat.
  static Request make_request(size_t index) {
    Request request{.prompt = make_random_tokens(5 + index % 3, index / 2),
                    .sampling = {.repeat_penalty = index % 4 == 1 ? 1.2 : 1,
                                 .top_k = 2,
                                 .temperature = index % 2 == 0 ? 0 : 0.5,
                                 .seed = index}};
    const Tokens period = request.prompt;
    request.prompt.insert(request.prompt.end(), period.begin(), period.end());
    if (index % 3 == 0) request.max_tokens = 9 + index;
    if (index % 5 == 1) request.stop_strings = {"e", "t"};
    if (index % 6 == 4) request.constraints.grammar = R"(root ::= ("abc" | "abd"){12})";
    return request;
  }

  struct Outcome {
    std::string text;
    Ending ending;
  };

  std::deque<Outcome> run_requests(Model& model, const SpeculationOptions& options, size_t count) {
    Engine engine(model, *tokenizer, options);
    std::deque<Outcome> outcomes;
    do {
      while (outcomes.size() < count && engine.has_free_sequence()) {
        Request request = make_request(outcomes.size());
        Outcome& outcome = outcomes.emplace_back();
        request.on_text = [&outcome](std::string_view text) { outcome.text += text; };
        request.on_end = [&outcome](const Ending& ending) { outcome.ending = ending; };
        engine.start(std::move(request));
      }
    } while (engine.step() || outcomes.size() < count);
    return outcomes;
  }

  // Returns the counts of drafted and accepted tokens.
  std::pair<size_t, size_t> expect_same_replies(const Rig& devices, const ModelOptions& options,
                                                const SpeculationOptions& speculation,
                                                size_t count = 12) {
    Model plain(file, devices.devices(), make_options(1, 1));
    Model model(file, devices.devices(), options);
    const std::deque<Outcome> expected = run_requests(plain, {}, count);
    const std::deque<Outcome> actual = run_requests(model, speculation, count);
    std::pair<size_t, size_t> counts;
    for (size_t index = 0; index < count; ++index) {
      EXPECT_NE(expected[index].ending.reason, FinishReason::failed) << index;
      EXPECT_EQ(expected[index].ending.drafted_token_count, 0) << index;
      EXPECT_EQ(actual[index].ending.tokens, expected[index].ending.tokens) << index;
      EXPECT_EQ(actual[index].ending.reason, expected[index].ending.reason) << index;
      EXPECT_EQ(actual[index].text, expected[index].text) << index;
      counts.first += actual[index].ending.drafted_token_count;
      counts.second += actual[index].ending.accepted_token_count;
    }
    return counts;
  }

  Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
  ModelFile file = open_model("synthetic:tiny-gemma3:q8_0");  // It has sliding windows.
  std::unique_ptr<const Tokenizer> tokenizer = load_tokenizer(file);
};

TEST_F(SpeculationTest, LookupNeverChangesAReply) {
  for (const int64_t sequence_count : {1, 3}) {
    for (const int64_t page_size : {2, 32}) {
      for (const std::optional<double> token_cost : {std::optional(0.0), std::optional<double>()}) {
        const auto [drafted, accepted] =
            expect_same_replies(rig, make_options(kSpeculationRowCount, sequence_count, page_size),
                                {.token_cost = token_cost});
        if (!token_cost) continue;
        EXPECT_GT(accepted, 0);
        EXPECT_GT(drafted, accepted);
      }
    }
  }
}

TEST_F(SpeculationTest, DraftModelNeverChangesAReply) {
  const ModelOptions options = make_options(kSpeculationRowCount, 3);
  DraftModel identical(file, file, rig.devices(), options);
  EXPECT_GT(expect_same_replies(rig, options, {&identical, 0}).second, 0);
  // Its context ends early, and it has fewer sequences.
  DraftModel unrelated(open_model("synthetic:tiny-llama:f16"), file, rig.devices(),
                       {.context_length = 20, .sequence_count = 2});
  expect_same_replies(rig, options, {&unrelated, 0});
  expect_same_replies(rig, options, {&unrelated});
}

TEST_F(SpeculationTest, DraftModelDecodesGreedilyFromAnyPreviousDraft) {
  const ModelOptions options{
      .context_length = kContextLength, .sequence_count = 2, .batch_size = 8};
  Model model(file, rig.devices(), options);
  DraftModel draft_model(file, file, rig.devices(), options);
  std::array texts{make_random_tokens(20, 1), make_random_tokens(3, 2)};
  for (size_t accepted_count = 0; accepted_count < 4; ++accepted_count) {
    std::array<Draft, 2> drafts;
    const std::array<DraftModel::Continuation, 2> continuations{
        {{0, texts[0], &drafts.front()}, {1, texts[1], &drafts.back()}}};
    for (int pass = 0; pass < 3; ++pass) draft_model.extend_drafts(continuations);
    for (size_t sequence = 0; sequence < 2; ++sequence) {
      Tokens expected = texts[sequence];
      for (const Token token : get_first_tokens(drafts[sequence], 3)) {
        model.get_cache().clear(0);
        model.forward_in_batches({0, expected}, [&](std::span<const float> row) {
          EXPECT_EQ(token, std::ranges::max_element(row) - row.begin());
        });
        expected.push_back(token);
      }
      expected.resize(texts[sequence].size() + accepted_count);
      expected.push_back(static_cast<Token>(300 + accepted_count));
      texts[sequence] = expected;
    }
  }
}

TEST_F(SpeculationTest, DeterministicGpuGivesTheSameReply) {
  const Rig gpus = open_rig(parse_rig("sim:8.6"), {.is_deterministic = true});
  EXPECT_GT(expect_same_replies(gpus, make_options(4, 1), {}, 1).first, 0);
}

TEST_F(SpeculationTest, DraftLengthFallsWithAcceptanceAndWithLoad) {
  const Model model(file, rig.devices(), make_options(kSpeculationRowCount, 24, 32));
  const Tokens tokens{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 1, 2, 3, 4, 5};
  Speculator speculator(model, {.token_cost = 0.2});
  const auto choose_length = [&](size_t sequence_count) {
    speculator.begin_step();
    for (size_t sequence = 0; sequence < sequence_count; ++sequence)
      speculator.add_sequence(sequence, tokens, kMaxDraftLength);
    speculator.choose_drafts();
    return speculator.get_pass_tokens(0).size() - 1;
  };
  EXPECT_GE(choose_length(1), 2);
  EXPECT_EQ(choose_length(24), 0);
  for (int step = 0; step < 20; ++step) {
    choose_length(1);
    speculator.record_generated(0, Tokens{99});
  }
  EXPECT_EQ(choose_length(1), 0);
  for (int step = 0; step < 60; ++step) {
    choose_length(1);
    speculator.record_generated(0, Tokens{6, 7, 8, 9, 10, 11, 12, 1, 2, 3});
  }
  EXPECT_GE(choose_length(1), 8);
}

TEST_F(SpeculationTest, RejectsAnIncompatibleDraftModel) {
  check_draft_compatibility(file, file);
  const auto expect_rejection = [&](const char* draft, const char* message) {
    EXPECT_THAT([&] { check_draft_compatibility(open_model(draft), file); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
  };
  expect_rejection("synthetic:tiny-bert:f16", "predicts no tokens");
  expect_rejection("synthetic:smollm2-135m:f16", "tokens differ");
}

}  // namespace
}  // namespace temper
